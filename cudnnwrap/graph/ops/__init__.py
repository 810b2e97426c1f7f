"""Ops by family. Each has its shape rule, its derivative and its execution in one place."""
