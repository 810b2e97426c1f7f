"""With the `cpu` extra: kernels and products as machine code, made at run time by LLVM."""
