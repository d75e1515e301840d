"""Tensor and expert parallelism: logical axes, and the mesh that they map to."""
