"""Combines rows of values into the rows of an output that indices name."""

import numpy as np

from cudnnwrap.base.descriptors import Array
from cudnnwrap.ir.expr.table import REDUCTIONS


def scatter(kind: str, indices: Array, values: Array, out: Array) -> None:
    """Starts from zeros, and skips an index that is out of range."""
    out.fill(0)
    rows, columns = out.shape
    inside = (indices >= 0) & (indices < rows)
    if not inside.all():
        indices, values = indices[inside], values[inside]
    flat = indices[:, None] * columns + np.arange(columns)  # `at` is fast only in one dimension
    REDUCTIONS[kind].numpy.at(out.reshape(-1), flat.ravel(), values.ravel())  # type: ignore[attr-defined]
