"""Flax NNX layers and model families, their cache, sharding and checkpoints."""
