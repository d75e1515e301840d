"""Checkpoint formats. Each yields named tensors, and has a row in `FORMATS` in load.py."""
