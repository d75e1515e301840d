"""Runs the model on its devices."""
