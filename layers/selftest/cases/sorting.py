"""Sorting, searching and sets."""

from collections.abc import Sequence

import numpy as np

import cudnnwrap as cw
from cudnnwrap import DataType
from layers.selftest.case import Case, Trial
from layers.state import Array

_SHAPES = {"short rows": (301, 13), "rows of three tiles": (3, 4100), "one long row": (33_001,)}
"""A GPU sorts several short rows in one block, and merges the tiles of a long one."""


def argsort(t: Trial, shape: Sequence[int]) -> None:
    values = t.sample(shape)
    values[..., ::3] = values[..., 1:2]  # ties, which show whether it is stable
    if t.dtype.is_float:
        values[..., 2:8] = np.nan, 0.0, np.inf, -0.0, -np.nan, -np.inf
    keys: Array = values.astype(np.float64) if t.dtype.is_float else values
    for label, wanted in (
        ("ascending", keys),
        ("descending", -keys if t.dtype.is_float else ~keys),
    ):
        (indices,) = t.run(t.h.kernels.argsort(t.layout(shape), label == "descending"), values)
        t.check(label, indices, np.argsort(wanted, kind="stable"), 0)


def searches(t: Trial) -> None:
    def search(x: cw.Tensor, queries: cw.Tensor) -> dict[str, cw.Tensor]:
        places = cw.searchsorted(cw.sort(x), queries)
        return {"topk": cw.topk(x, 3).indices, "searchsorted": places}

    t.jit(search, t.sample((4, 300)), t.sample((4, 50)), tolerance=0)


_OTHER_TYPES = DataType.UINT8, DataType.INT64, DataType.BFLOAT16, DataType.FLOAT64
CASES = [
    *(Case(f"argsort {name}", argsort, shape=shape) for name, shape in _SHAPES.items()),
    *(Case("argsort rows of two tiles", argsort, dtype, shape=(2, 2100)) for dtype in _OTHER_TYPES),
    Case("argsort topk searchsorted", searches),
]
