"""Renders kernels as CUDA C."""
