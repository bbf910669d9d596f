"""Holds the pool, the kernels and the graphs to a plain reference, on the device and the model that will serve."""
