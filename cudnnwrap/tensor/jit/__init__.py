"""`jit`: traces a function, compiles the graph, and knows when the trace no longer holds."""
