"""Graphs of ops, their derivatives, and their compilation to calls of the handles."""
