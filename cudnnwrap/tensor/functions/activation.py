"""Activations and softmax. Half types are computed in float32, and rounded once."""

import math
from collections.abc import Callable
from typing import Any

from cudnnwrap.base.arguments import number
from cudnnwrap.base.enums import ActivationMode
from cudnnwrap.base.errors import ArgumentError, ShapeError
from cudnnwrap.graph.composed.basic import real_floating
from cudnnwrap.graph.composed.softmax import log_softmax as log_softmax_of
from cudnnwrap.graph.node import Node
from cudnnwrap.graph.ops.layout import reshape
from cudnnwrap.ir.expr.operand import apply, where, widened
from cudnnwrap.ir.expr.promotion import Symbol
from cudnnwrap.ir.formulas import activation as activations
from cudnnwrap.tensor.indexing import resolve_axis
from cudnnwrap.tensor.tensor import Tensor, run


def _curve(formula: Callable[..., Any], input: Any, **options: Any) -> Tensor:
    if isinstance(input, Symbol):  # within a formula or a kernel
        return _in_float32(input, formula=formula, **options)  # type: ignore[no-any-return]
    return run(_in_float32, input, formula=formula, **options)


def _in_float32(x: Any, *, formula: Callable[..., Any], **options: Any) -> Any:
    y = formula(widened(x), **options)
    return y.astype(x.dtype) if x.dtype.is_half else y


def activation(input: Any, mode: ActivationMode) -> Tensor:
    """The function of that mode with its default coefficient. Half types compute in float32."""
    return _curve(activations.activation, input, mode=ActivationMode.require(mode, "mode"))


def relu(input: Any) -> Tensor:
    """`max(input, 0)`. NaN stays NaN, and the derivative at 0 is 0."""
    return activation(input, ActivationMode.RELU)


def relu6(input: Any) -> Tensor:
    """`input` clipped to [0, 6]. The derivative at both limits is 0."""
    return activation(input, ActivationMode.CLIPPED_RELU)


def silu(input: Any) -> Tensor:
    """`input * sigmoid(input)`, also known as swish."""
    return activation(input, ActivationMode.SWISH)


def elu(input: Any, alpha: float = 1.0) -> Tensor:
    """`input` above 0, and `alpha * (exp(input) - 1)` elsewhere."""
    return _curve(
        activations.activation, input, mode=ActivationMode.ELU, coefficient=number(alpha, "alpha")
    )


def gelu(input: Any, approximate: str = "none") -> Tensor:
    """`input` times the normal distribution function of it. `approximate` may be "tanh"."""
    if approximate not in ("none", "tanh"):
        raise ArgumentError(f'approximate must be "none" or "tanh"; got {approximate!r}')
    return (
        _curve(_gelu, input)
        if approximate == "none"
        else activation(input, ActivationMode.GELU_TANH)
    )


def _gelu(x: Any) -> Any:
    return x * 0.5 * apply("_erfc", x * -math.sqrt(0.5))  # 1 + erf would cancel below 0


def leaky_relu(input: Any, negative_slope: float = 0.01) -> Tensor:
    """`input` above 0, and `negative_slope * input` elsewhere."""
    return _curve(_leaky, input, slope=number(negative_slope, "negative_slope"))


def _leaky(x: Any, slope: Any) -> Any:
    return where(x > 0, x, x * slope)


def prelu(input: Any, weight: Any) -> Tensor:
    """`weight` is one slope, or one for each channel, which is axis 1."""
    return run(_prelu, input, weight)


def _prelu(x: Node, weight: Node) -> Any:
    if weight.size != 1 and weight.shape != x.shape[1:2]:
        raise ShapeError(f"prelu: a weight of shape {weight.shape} for an input of {x.shape}")
    slope = reshape(weight, () if weight.size == 1 else (weight.size, *[1] * (x.ndim - 2)))
    return _in_float32(x, formula=_leaky, slope=slope)


def softplus(input: Any, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """Linear where `beta * input` is above `threshold`."""
    return _curve(_softplus, input, beta=number(beta, "beta"), limit=number(threshold, "threshold"))


def _softplus(x: Any, beta: float, limit: float) -> Any:
    return where(x * beta > limit, x, log_one_plus_exp(x * beta) / beta)


def log_one_plus_exp(x: Any) -> Any:
    """Overflows nowhere, and has the right derivatives at 0 too."""
    return where(x > 0, x, 0) + apply("log1p", apply("exp", where(x > 0, -x, x)))


def threshold(input: Any, threshold: float, value: float) -> Tensor:
    """`value` wherever the input is not above `threshold`."""
    return _curve(
        _threshold, input, limit=number(threshold, "threshold"), value=number(value, "value")
    )


def _threshold(x: Any, limit: float, value: float) -> Any:
    return where(x <= limit, value, x)


def log_softmax(input: Any, dim: int = -1) -> Tensor:
    """`input` less its logsumexp along `dim`. It stays finite where `softmax` rounds to 0."""
    return run(_softmax, input, dim=dim, logarithm=True)


def softmax(input: Any, dim: int = -1) -> Tensor:
    """By default along the last axis, whereas `layers.Softmax` takes axis 1."""
    return run(_softmax, input, dim=dim, logarithm=False)


def _softmax(x: Node, *, dim: int, logarithm: bool) -> Node:
    x, axis = real_floating(x, "softmax"), resolve_axis(dim, max(x.ndim, 1))
    y = log_softmax_of(widened(x), (axis,) * bool(x.ndim and x.size))
    return (y if logarithm else y._apply("exp", y)).astype(x.dtype)
