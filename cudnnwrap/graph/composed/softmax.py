"""Softmax, with a derivative that stays accurate where one probability is nearly 1."""

from cudnnwrap.graph.composed.axes import resolve_axis
from cudnnwrap.graph.composed.basic import real_floating
from cudnnwrap.graph.composite import composite
from cudnnwrap.graph.derivatives import with_derivative
from cudnnwrap.graph.node import Node
from cudnnwrap.ir.expr.operand import apply, times_mask, where, widened
from cudnnwrap.ir.formulas import softmax as formulas

_DOMINATED_BELOW = 1.5
"""The largest exponential is 1. If their sum is below this, no second one is as large."""


@composite
def softmax(x: Node, *, dim: int) -> Node:
    x = real_floating(x, "softmax")
    y: Node = apply("exp", log_probabilities(widened(x), dim))
    return y.astype(x.dtype)


@composite
def log_softmax(x: Node, *, dim: int) -> Node:
    x = real_floating(x, "softmax")
    return log_probabilities(widened(x), dim).astype(x.dtype)


def log_probabilities(x: Node, dim: int) -> Node:
    """`log_softmax` of float32 or float64 values."""
    axis = resolve_axis(dim, max(x.ndim, 1))
    axes = (axis,) if x.ndim and x.size else ()
    shifted, powers, total = formulas.exponentials(x, axes)

    def gradient(g: Node) -> list[Node]:
        # The usual g - p * sum(g) cancels where p is nearly 1, so that element's gradient is
        # computed from sums over the other elements.
        is_top = apply("equal", shifted, 0)
        g_total = g.reduce("sum", axes)
        g_others = where(is_top, 0, g).reduce("sum", axes)
        others = where(is_top, 0, powers).reduce("sum", axes)
        usual = g - times_mask(powers / total, g_total)
        dominates = is_top & (total < _DOMINATED_BELOW)
        return [where(dominates, (g * others - g_others * powers) / total, usual)]

    return with_derivative(shifted - apply("log", total), [x], gradient)
