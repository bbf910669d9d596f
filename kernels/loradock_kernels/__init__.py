"""Triton kernels, each beside its twin in torch for CPUs, and a plain reference for both."""
