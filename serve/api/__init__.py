"""The HTTP layer: a module for each protocol, and what they share."""
