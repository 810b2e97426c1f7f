"""Everything else that users call, on the CPU, beside PyTorch, NumPy or Pillow."""
