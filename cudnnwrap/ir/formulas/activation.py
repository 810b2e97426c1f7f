"""Activation functions."""

import math
from typing import Any

from cudnnwrap.base.enums import ActivationMode
from cudnnwrap.ir.expr.operand import Operand, apply, where, widened

COEFFICIENTS = {
    ActivationMode.CLIPPED_RELU: 6.0,
    ActivationMode.ELU: 1.0,
    ActivationMode.SWISH: 1.0,
}
"""The modes that have a coefficient, and its default."""


def activation(x: Operand, mode: ActivationMode, coefficient: float | None = None) -> Any:
    """The mode's function of x. A half type computes in float32 and is rounded once."""
    if mode is ActivationMode.IDENTITY:
        return x
    if mode is ActivationMode.RELU:
        return apply("_at_least", x, 0)
    coefficient = COEFFICIENTS.get(mode, 0) if coefficient is None else coefficient
    y = _function_of(widened(x), mode, coefficient)
    return y.astype(x.dtype) if x.dtype.is_half else y


def _function_of(x: Operand, mode: ActivationMode, coefficient: float) -> Any:
    match mode:
        case ActivationMode.CLIPPED_RELU:
            return where(x >= coefficient, coefficient, apply("_at_least", x, 0))
        case ActivationMode.ELU:
            # The branch that is not taken must stay finite, or its derivative would be NaN.
            return where(x > 0, x, apply("expm1", where(x > 0, 0, x)) * coefficient)
        case ActivationMode.SWISH:
            return x * apply("sigmoid", x * coefficient)
        case ActivationMode.GELU_TANH:
            # (1 + tanh(u)) / 2 is sigmoid(2 * u), which keeps its digits for negative u.
            return x * apply("sigmoid", (x + x * 0.044715 * x * x) * math.sqrt(8 / math.pi))
    return apply(mode.name.lower(), x)


def nan_as(x: Operand, substitute: float) -> Any:
    return where(apply("equal", x, x), x, substitute)
