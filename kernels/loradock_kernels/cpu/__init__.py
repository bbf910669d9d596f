"""Kernels for CPUs, in Numba. They read weights in their stored 16 bits, and compute in fp32."""
