"""Times the basic kernels, and gives the shapes and programs that the compile tests share."""
