"""The "exp_rest" reduction, the sum of exp(x - max(x)) less the 1 of a maximum, in one pass.

Each thread rescales its sum when its maximum grows (Milakov and Gimelshein's online softmax).
Leaving the 1 out keeps the digits of a small rest. The result has no meaning unless the maximum is
finite. Only devices with `cheap_functions` are given this reduction.
"""

import numpy as np

from cudnnwrap.ir.expr.operand import apply, where
from cudnnwrap.ir.expr.scalar import Expr, make


def _reduced(kind: str, value: Expr, axes: int) -> Expr:
    return make("reduce", value.dtype, (value,), (kind, axes))


def _joined(rest: Expr, largest: Expr, axes: int) -> Expr:
    """The rest of all values, from the rest and the maximum of each group of them."""
    gap = largest - _reduced("max", largest, axes)
    is_top = apply("equal", gap, 0)
    # All groups with the overall maximum but one add a 1 back, which they share equally.
    ties = _reduced("sum", is_top.astype(rest.dtype), axes)
    rescaled = (rest + 1) * apply("exp", gap)
    return _reduced("sum", where(is_top, rest + (ties - 1) / ties, rescaled), axes)


def parts(reduction: Expr) -> list[Expr]:
    """The partial results that each chunk must store."""
    return [reduction, _reduced("max", reduction.args[0], reduction.detail[1])]


def from_parts(reduction: Expr, loaded: list[Expr]) -> Expr:
    """The reduction's value, by reductions over the `parts` that its chunks stored."""
    rest, largest = loaded
    return _joined(rest, largest, reduction.detail[1])


class OnlineSum:
    """As `m2.Welford`. The maximum starts finite, so that no gap is inf - inf."""

    def __init__(self, reduction: Expr) -> None:
        (x,), axes = reduction.args, reduction.detail[1]
        rest, largest = (make("variable", x.dtype, (), (n, x.axes | axes, x)) for n in (3, 4))
        gap = x - largest
        grows, power = gap > 0, apply("exp", -abs(gap))
        self.starts = {rest: -1.0, largest: float(np.finfo(x.dtype.dtype).min)}
        self.updates = {
            rest: where(grows, rest * power, rest) + power,
            largest: where(grows, x, largest),
        }
        self.result = _joined(rest, largest, axes)
