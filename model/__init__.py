"""Flax NNX layers and model families, their weights, and the layout of their cache."""
