"""Floor 3: graphs of ops, their derivatives, and their compilation to handle calls."""
