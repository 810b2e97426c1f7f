"""Functions of tensors, by family. Each accepts NumPy arrays wherever it accepts tensors."""
