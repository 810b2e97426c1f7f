"""Array functions that are composed of ops, and so need no derivative of their own."""
