"""The "m2" reduction, the sum of squared distances from the mean, in one stable pass.

Each thread follows Welford's recurrence, and their results are joined as Chan et al. do.
"""

from cudnnwrap.ir.expr.scalar import Expr, constant, make


def _total(value: Expr, axes: int) -> Expr:
    return make("reduce", value.dtype, (value,), ("sum", axes))


def _joined(m2: Expr, mean: Expr, count: Expr, axes: int) -> Expr:
    """The m2 of all values, from the m2, mean and count of each group of them."""
    distance = mean - _total(mean * count, axes) / _total(count, axes)
    return _total(m2 + distance * distance * count, axes)


def parts(reduction: Expr) -> list[Expr]:
    """The partial results that each chunk must store."""
    axes, (value,) = reduction.detail[1], reduction.args
    return [reduction, _total(value, axes), _total(constant(1, value.dtype), axes)]


def from_parts(reduction: Expr, loaded: list[Expr]) -> Expr:
    """The reduction's value, by reductions over the `parts` that its chunks stored."""
    m2, total, count = loaded
    return _joined(m2, total / count, count, reduction.detail[1])


class Welford:
    """Welford's recurrence: `updates` gives the next value of each variable, after `starts`.

    `result` is in terms of their last values. Its reductions run over the threads alone.
    """

    def __init__(self, reduction: Expr) -> None:
        (x,), axes = reduction.args, reduction.detail[1]
        m2, mean = (make("variable", x.dtype, (), (n, x.axes | axes, x)) for n in (0, 1))
        count = make("variable", x.dtype, (), (2, 0, x))
        distance = x - mean
        # An exact division has a branch, across which no later load could be started early.
        new_mean = mean + distance * make("inverse", x.dtype, (count + 1,))
        self.updates = {m2: m2 + distance * (x - new_mean), mean: new_mean, count: count + 1}
        self.starts = dict.fromkeys(self.updates, 0.0)
        self.result = _joined(m2, mean, count, axes)


def in_two_passes(reduction: Expr) -> Expr:
    """The m2 as a mean and then a sum of squares, for a renderer whose chunks stay in the cache."""
    _, total, count = parts(reduction)
    distance = reduction.args[0] - total / count
    return _total(distance * distance, reduction.detail[1])
