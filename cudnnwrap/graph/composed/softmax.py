"""log_softmax, with a derivative that stays accurate where one probability is nearly 1."""

from cudnnwrap.graph.derivatives import with_derivative
from cudnnwrap.graph.node import Node
from cudnnwrap.ir.expr.operand import apply, times_mask, where
from cudnnwrap.ir.formulas import softmax as formulas


def log_softmax(x: Node, axes: tuple[int, ...]) -> Node:
    """Of float32 or float64 values."""
    shifted, powers, total = formulas.exponentials(x, axes)

    def gradient(g: Node) -> list[Node]:
        # The usual g - p * sum(g) cancels where p is nearly 1. There it is taken from the others.
        is_top = apply("equal", shifted, 0)
        g_total = g.reduce("sum", axes)
        g_others = where(is_top, 0, g).reduce("sum", axes)
        others = where(is_top, 0, powers).reduce("sum", axes)
        usual = g - times_mask(powers / total, g_total)
        dominates = is_top & (total < 1.5)  # so no other element is as large
        return [where(dominates, (g * others - g_others * powers) / total, usual)]

    return with_derivative(shifted - apply("log", total), [x], gradient)
