"""The hot operations. Each has a plain JAX reference, a TPU and a GPU kernel, and one signature."""
