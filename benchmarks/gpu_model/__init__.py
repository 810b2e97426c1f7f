"""Estimates a plan's time on an H100 from its machine code. Nothing here is a measurement."""
