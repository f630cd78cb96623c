"""The C source of the native kernels. It is in modules because Flower bundles no .c files."""
