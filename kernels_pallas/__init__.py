"""The hot operations. Each is a folder with one signature, a plain JAX reference, and kernels."""
