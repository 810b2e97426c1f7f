"""Reverse-mode derivatives of tensors: the tape, and the gradients of variables."""
