"""The "m2" reduction, the sum of squared distances from the mean, in one stable pass.

Each worker follows Welford's recurrence, and their results are joined as Chan et al. do.
"""

from cudnnwrap.ir.expr.scalar import Expr, constant, make


def _total(value: Expr, axes: int) -> Expr:
    return make("reduce", value.dtype, (value,), ("sum", axes))


def _joined(spread: Expr, mean: Expr, count: Expr, axes: int) -> Expr:
    distance = mean - _total(mean * count, axes) / _total(count, axes)
    return _total(spread + distance * distance * count, axes)


def parts(reduction: Expr) -> list[Expr]:
    """What each piece of any reduction must hand on."""
    (kind, axes), (value,) = reduction.detail, reduction.args
    if kind != "m2":
        return [reduction]
    return [reduction, _total(value, axes), _total(constant(1, value.dtype), axes)]


def from_parts(reduction: Expr, loaded: list[Expr]) -> Expr:
    """Its value, by reductions over the pieces."""
    kind, axes = reduction.detail
    if kind != "m2":
        return make("reduce", reduction.dtype, (loaded[0],), reduction.detail)
    spread, total, count = loaded
    return _joined(spread, total / count, count, axes)


class Recurrence:
    """For a renderer: `updates` gives the next value of each variable, which starts as 0.

    `result` is in terms of their last values. Its reductions run over the workers alone.
    """

    def __init__(self, reduction: Expr) -> None:
        (x,), axes = reduction.args, reduction.detail[1]
        spread, mean = (make("variable", x.dtype, (), (n, x.axes | axes, x)) for n in (0, 1))
        count = make("variable", x.dtype, (), (2, 0, x))
        distance = x - mean
        moved = mean + distance * (1 / (count + 1))
        self.updates = {spread: spread + distance * (x - moved), mean: moved, count: count + 1}
        self.result = _joined(spread, mean, count, axes)


def in_two_passes(reduction: Expr) -> Expr:
    """For a renderer whose pieces stay in the cache."""
    _, total, count = parts(reduction)
    distance = reduction.args[0] - total / count
    return _total(distance * distance, reduction.detail[1])
