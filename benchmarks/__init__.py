"""Benchmarks beside PyTorch, and the run on a real card."""
