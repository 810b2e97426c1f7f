"""Benchmarks beside PyTorch and JAX, and the run on a real GPU."""
