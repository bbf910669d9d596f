"""Triton kernels, each beside its torch fallback, and a plain reference for both."""
