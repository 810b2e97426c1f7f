"""`jit`: records a function, compiles it, and knows when the recording no longer holds."""
