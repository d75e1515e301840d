"""Code that more than one protocol uses."""
