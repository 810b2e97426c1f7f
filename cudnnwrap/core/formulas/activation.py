"""Activation functions."""

from cudnnwrap.core.enums import ActivationMode
from cudnnwrap.core.expr.operand import X


def activation(x: X, mode: ActivationMode) -> X:
    match mode:
        case ActivationMode.IDENTITY:
            return x
        case ActivationMode.RELU:
            return x.apply("_at_least", x, 0)
        case ActivationMode.SIGMOID:
            return x.apply("sigmoid", x)
        case ActivationMode.TANH:
            return x.apply("tanh", x)
