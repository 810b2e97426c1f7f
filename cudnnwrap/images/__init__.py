"""Picture files, and pictures as tensors."""
