"""Guards: the Python values that a trace depended on, and whether they still hold."""
