"""Floor 4: tensors and variables, functions of them, derivatives and `jit`."""
