"""A reader for each syntax that a call can be written in."""
