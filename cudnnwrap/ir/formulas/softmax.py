"""Softmax."""

from typing import TypeVar

from cudnnwrap.ir.expr.operand import apply
from cudnnwrap.ir.expr.promotion import Symbol

X = TypeVar("X", bound=Symbol)


def exponentials(x: X, axes: tuple[int, ...]) -> tuple[X, X, X]:
    """x minus its maximum, the exponentials of that, and their sum."""
    largest = x.detach().reduce("max", axes)  # the shift cancels, so it needs no derivative
    shifted = apply("subtract", x, largest)
    powers = apply("exp", shifted)
    return shifted, powers, powers.reduce("sum", axes)


def log_softmax(x: X, axes: tuple[int, ...]) -> X:
    shifted, _, total = exponentials(x, axes)
    result: X = shifted - apply("log", total)
    return result
