"""Scalar expressions, the elementwise table, and the operators that are built on it."""
