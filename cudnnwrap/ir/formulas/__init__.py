"""Formulas, each written once, for expressions, nodes and tensors alike."""
