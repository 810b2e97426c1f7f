"""Kernels and products as NumPy calls, which need no compiler."""
