"""The handles of a Handler. Each method makes a call from its arguments, and prepares it."""
