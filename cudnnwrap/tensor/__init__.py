"""Level 2: tensors and variables, functions of them, derivatives and `jit`."""
