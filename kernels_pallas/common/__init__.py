"""What the kernels share: the quantized weight type, tiling and precision."""
