"""Softmax."""

import math
from typing import TypeVar

from cudnnwrap.ir.expr.operand import apply, where
from cudnnwrap.ir.expr.promotion import Symbol

X = TypeVar("X", bound=Symbol)
DOMINATED_BELOW = 1.5
"""The largest exponential is 1. If their sum is below this, no second one is as large."""


def exponentials(x: X, axes: tuple[int, ...]) -> tuple[X, X, X]:
    """x minus its maximum, the exponentials of that, and their sum."""
    largest = x.detach().reduce("max", axes)  # the shift cancels, so it needs no derivative
    return shifted_exponentials(x, largest, axes)


def finite_or_0(largest: X) -> X:
    """A shift for log-sum-exp, which is defined for infinities, where inf - inf would be NaN."""
    result: X = where(abs(largest) < math.inf, largest, 0)
    return result


def shifted_exponentials(x: X, shift: X, axes: tuple[int, ...]) -> tuple[X, X, X]:
    """x minus `shift`, the exponentials of that, and their sum."""
    shifted = apply("subtract", x, shift)
    powers = apply("exp", shifted)
    return shifted, powers, powers.reduce("sum", axes)


def sum_of_others(shifted: X, powers: X, total: X, axes: tuple[int, ...]) -> X:
    """`total - 1` for the results of `exponentials`, but accurate where that would cancel."""
    below_largest = where(apply("equal", shifted, 0), 0, powers).reduce("sum", axes)
    result: X = where(total < DOMINATED_BELOW, below_largest, total - 1)
    return result


def softmax(x: X, axes: tuple[int, ...]) -> X:
    _, powers, total = exponentials(x, axes)
    result: X = powers * apply("divide", 1, total)
    return result


def log_softmax(x: X, axes: tuple[int, ...]) -> X:
    shifted, _, total = exponentials(x, axes)
    result: X = shifted - apply("log", total)
    return result
