"""The `cublas` handle on cuBLAS and cuBLASLt."""
