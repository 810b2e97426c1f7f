"""Softmax."""

from cudnnwrap.core.expr.operand import X, apply


def log_softmax(x: X, axes: tuple[int, ...]) -> X:
    shifted = x - x.detach().reduce("max", axes)  # the shift cancels, so it needs no derivative
    result: X = shifted - apply("log", apply("exp", shifted).reduce("sum", axes))
    return result
