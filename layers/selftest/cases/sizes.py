"""Plain calls on changing sizes, whose kernels take their extents and strides as arguments."""

from collections.abc import Callable

import numpy as np

import cudnnwrap as cw
from cudnnwrap import DataType
from layers.selftest.case import Case, Trial

_FIRST_LENGTHS = 3, 5, 6
"""An op is compiled exactly for its first lengths, and shares its code after those."""
_LENGTHS = 7, 34, 132, 1000, 2051
"""Odd, even and multiples of 4 and 8, for which a reduction gets a thread, a block or several."""
_COLUMNS = 24

Results = dict[str, cw.Tensor]


def _tensor(t: Trial, *shape: int) -> cw.Tensor:
    return cw.tensor(t.sample(shape, mean=0.5))  # so that a sum does not cancel


def elementwise(t: Trial, n: int) -> Results:
    x, bias, scale = _tensor(t, n, _COLUMNS), _tensor(t, _COLUMNS), _tensor(t, n, 1)
    return {"tanh": cw.tanh(x), "bias": x + bias, "scale": x * scale, "transposed": x.T * scale.T}


def rows(t: Trial, n: int) -> Results:
    x = _tensor(t, 3, 9 * n)
    return {"sum": x.sum(1), "max": x.max(1), "var": x.var(1), "mean": x.mean()}


def columns(t: Trial, n: int) -> Results:
    x = _tensor(t, n, _COLUMNS)
    return {"sum": x.sum(0), "max": x.max(0), "var": x.var(0)}


def softmax(t: Trial, n: int) -> Results:
    y, pullback = cw.vjp(lambda x: cw.softmax(x, 1), _tensor(t, 17, n))
    return {"y": y, "dx": pullback(_tensor(t, 17, n))[0]}


def norm(t: Trial, n: int) -> Results:
    def normalize(x: cw.Tensor, weight: cw.Tensor, bias: cw.Tensor) -> cw.Tensor:
        return cw.layer_norm(x, (_COLUMNS,), weight, bias)

    inputs = _tensor(t, n, _COLUMNS), _tensor(t, _COLUMNS), _tensor(t, _COLUMNS)
    y, pullback = cw.vjp(normalize, *inputs)
    return dict(zip(["y", "dx", "dweight", "dbias"], [y, *pullback(_tensor(t, n, _COLUMNS))]))


def gather(t: Trial, n: int) -> Results:
    table, indices = _tensor(t, n, _COLUMNS), np.random.default_rng(n).integers(-n, n, 2 * n)
    return {"rows": table[indices], "flattened": table.T.reshape(-1), "reversed": table[::-1] * 2}


def shared_launch(t: Trial, n: int) -> Results:
    """The parts of a concatenation are independent kernels, which a GPU launches together."""
    parts = [_tensor(t, n, width) for width in (4, 33, 8)]
    return {"joined": cw.concatenate(parts, 1)}


def convolution(t: Trial, n: int) -> Results:
    """Depthwise engines add no bias, so a kernel follows them."""
    x, w, bias = _tensor(t, 2, 8, n), _tensor(t, 8, 1, 3), _tensor(t, 8)
    return {"y": cw.conv1d(x, w, bias, padding=1, groups=8)}


def changing(t: Trial, compute: Callable[[Trial, int], Results]) -> None:
    for n in (*_FIRST_LENGTHS, *_LENGTHS):
        for label, result in compute(t, n).items():
            t.check(f"{label} at length {n}", result.numpy())


_FUNCTIONS = shared_launch, elementwise, rows, columns, softmax, norm, gather, convolution
CASES = [
    *(
        Case(f"sizes {compute.__name__.replace('_', ' ')}", changing, compute=compute)
        for compute in _FUNCTIONS
    ),
    *(
        Case(f"sizes {compute.__name__}", changing, DataType.BFLOAT16, compute=compute)
        for compute in (elementwise, rows, softmax)
    ),
]
