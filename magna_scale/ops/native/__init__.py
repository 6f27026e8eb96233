"""What the numba kernels share: how they are compiled, aligned memory, and rearranging edges."""
