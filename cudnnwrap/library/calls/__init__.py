"""The library calls, by family: their descriptors, their checks, and the loops that define them."""
