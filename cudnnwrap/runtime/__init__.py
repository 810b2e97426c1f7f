"""Memory, streams and processes, as every backend offers them."""
