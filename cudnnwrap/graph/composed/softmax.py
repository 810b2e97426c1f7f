"""Softmax, with a derivative that stays accurate where one probability is nearly 1."""

from cudnnwrap.base.enums import DataType
from cudnnwrap.graph.composed.along_axis import take_in_range
from cudnnwrap.graph.composed.axes import resolve_axis
from cudnnwrap.graph.composed.basic import real_floating
from cudnnwrap.graph.composite import composite
from cudnnwrap.graph.derivatives import with_derivative
from cudnnwrap.graph.node import Node
from cudnnwrap.graph.ops.constants import positions
from cudnnwrap.ir.expr.operand import apply, times_mask, where, widened
from cudnnwrap.ir.formulas import softmax as formulas


@composite
def softmax(x: Node, *, dim: int) -> Node:
    x = real_floating(x, "softmax")
    return _probabilities(widened(x), dim).astype(x.dtype)


def _probabilities(x: Node, dim: int) -> Node:
    """It is `exp(log_probabilities)` to a derivative, but needs no logarithm for its value."""
    return with_derivative(
        formulas.softmax(x, _axes(x, dim)),
        [log_probabilities(x, dim)],
        lambda g: [times_mask(_probabilities(x, dim), g)],
    )


@composite
def log_softmax(x: Node, *, dim: int) -> Node:
    x = real_floating(x, "softmax")
    return log_probabilities(widened(x), dim).astype(x.dtype)


def _axes(x: Node, dim: int) -> tuple[int, ...]:
    axis = resolve_axis(dim, max(x.ndim, 1))
    return (axis,) if x.ndim and x.size else ()


def log_probabilities(x: Node, dim: int) -> Node:
    """`log_softmax` of float32 or float64 values."""
    axes = _axes(x, dim)
    shifted, powers, total = formulas.exponentials(x, axes)

    def gradient(g: Node) -> list[Node]:
        # The usual g - p * sum(g) cancels where p is nearly 1, so that element's gradient is
        # computed from sums over the other elements.
        is_top = apply("equal", shifted, 0)
        g_total = g.reduce("sum", axes)
        g_others = where(is_top, 0, g).reduce("sum", axes)
        others = formulas.sum_of_others(shifted, powers, total, axes)
        usual = g - times_mask(powers / total, g_total)
        dominates = is_top & (total < formulas.DOMINATED_BELOW)
        return [where(dominates, (g * others - g_others * powers) / total, usual)]

    return with_derivative(shifted - apply("log", total), [x], gradient)


def is_at_label(x: Node, labels: Node, axis: int) -> Node:
    """Whether an element of x is the one that its label names. Labels have `axis` of extent 1."""
    dtype = DataType.INT32 if x.shape[axis] < 1 << 31 else DataType.INT64
    result: Node = apply("equal", positions(x.shape, [axis], dtype), labels.astype(dtype))
    return result


def at_labels(x: Node, labels: Node, axis: int) -> Node:
    """The elements that the labels name. The gradient is a select, which fuses, not a scatter."""
    taken = take_in_range(x, labels, axis)
    return with_derivative(taken, [x], lambda g: [where(is_at_label(x, labels, axis), g, 0)])


def log_probabilities_at(x: Node, labels: Node, axis: int) -> Node:
    """`at_labels` of `log_probabilities`, with no pass over x but those for its maximum and sum."""
    if not x.size:
        return at_labels(x, labels, axis)
    axes = (axis,)
    shifted, powers, total = formulas.exponentials(x, axes)
    others = formulas.sum_of_others(shifted, powers, total, axes)
    chosen = at_labels(x, labels, axis) - x.detach().reduce("max", axes)

    def gradient(g: Node) -> list[Node]:
        dominates = apply("equal", chosen, 0) & (total < formulas.DOMINATED_BELOW)
        rest = where(dominates, others, total - apply("exp", chosen))
        scale = apply("_keep_zero", g, g / total)
        of_label, of_others = times_mask(rest, scale), times_mask(powers, -scale)
        return [where(is_at_label(x, labels, axis), of_label, of_others)]

    return with_derivative(chosen - apply("log", total), [x], gradient)
