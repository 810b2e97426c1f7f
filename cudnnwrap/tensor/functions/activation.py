"""Activations and softmax. Half types are computed in float32, and rounded once."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from cudnnwrap.base.arguments import number
from cudnnwrap.base.enums import ActivationMode
from cudnnwrap.base.errors import ArgumentError
from cudnnwrap.graph.composed import activation as composed
from cudnnwrap.graph.composed import softmax as softmaxes
from cudnnwrap.tensor.functions.operands import run_formula
from cudnnwrap.tensor.impl import Function
from cudnnwrap.tensor.tensor import (
    Tensor,
    run,
)

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

_OP_OF_MODE: dict[ActivationMode, tuple[Function, dict[str, Any]]] = {
    ActivationMode.RELU: (composed.relu, {}),
    ActivationMode.CLIPPED_RELU: (composed.relu6, {}),
    ActivationMode.SWISH: (composed.silu, {}),
    ActivationMode.ELU: (composed.elu, {"alpha": 1.0}),
    ActivationMode.GELU_TANH: (composed.gelu, {"approximate": "tanh"}),
}
"""The modes that have an op of their own, which then gives its name to the node."""


def activation(input: ArrayLike, mode: ActivationMode) -> Tensor:
    """Applies one of cuDNN's activation functions to each element.

    Args:
        input: a tensor of any shape.
        mode: which function. One that has a coefficient takes its default.

    Returns:
        A tensor of the input's shape.
    """
    op = _OP_OF_MODE.get(ActivationMode.require(mode, "mode"))
    if op is None:
        return run_formula(composed.activation, input, mode=mode)
    function, options = op
    return run_formula(function, input, **options)


def relu(input: ArrayLike) -> Tensor:
    """`max(input, 0)` for each element. NaN stays NaN, and the derivative at 0 is 0.

    Args:
        input: a tensor of any shape.

    Returns:
        A tensor of the input's shape and dtype.

    Example:
        >>> cw.relu([-1.0, 0.0, 2.0]).tolist()
        [0.0, 0.0, 2.0]
    """
    return run_formula(composed.relu, input)


def relu6(input: ArrayLike) -> Tensor:
    """`min(max(input, 0), 6)` for each element. The derivative at both limits is 0.

    Args:
        input: a tensor of any shape.

    Returns:
        A tensor of the input's shape.
    """
    return run_formula(composed.relu6, input)


def silu(input: ArrayLike) -> Tensor:
    """`input * sigmoid(input)` for each element, also known as swish.

    Args:
        input: a tensor of any shape.

    Returns:
        A tensor of the input's shape.
    """
    return run_formula(composed.silu, input)


def elu(input: ArrayLike, alpha: float = 1.0) -> Tensor:
    """`input` where that is above 0, and `alpha * (exp(input) - 1)` elsewhere.

    Args:
        input: a tensor of any shape.
        alpha: the result tends to `-alpha` for very negative inputs.

    Returns:
        A tensor of the input's shape.
    """
    return run_formula(composed.elu, input, alpha=number(alpha, "alpha"))


def gelu(input: ArrayLike, approximate: str = "none") -> Tensor:
    """`x * Phi(x)` for each element, where Phi is the standard normal distribution function.

    Args:
        input: a tensor of any shape.
        approximate: "none", or "tanh" for `x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 *
            x**3)))`.

    Returns:
        A tensor of the input's shape.

    Example:
        >>> round(cw.gelu(1.0).item(), 4)
        0.8413
    """
    if approximate not in ("none", "tanh"):
        raise ArgumentError(f'approximate must be "none" or "tanh"; got {approximate!r}')
    return run_formula(composed.gelu, input, approximate=approximate)


def leaky_relu(input: ArrayLike, negative_slope: float = 0.01) -> Tensor:
    """`input` where that is above 0, and `negative_slope * input` elsewhere.

    Args:
        input: a tensor of any shape.
        negative_slope: the slope at and below 0.

    Returns:
        A tensor of the input's shape.

    Example:
        >>> cw.leaky_relu([-2.0, 3.0], 0.25).tolist()
        [-0.5, 3.0]
    """
    slope = number(negative_slope, "negative_slope")
    return run_formula(composed.leaky_relu, input, negative_slope=slope)


def prelu(input: ArrayLike, weight: ArrayLike) -> Tensor:
    """`leaky_relu` with slopes that are a tensor, and so can be learned.

    Args:
        input: shape (N, C, ...), or any shape if there is one slope.
        weight: one slope, or shape (C,) with one for each channel.

    Returns:
        A tensor of the input's shape.
    """
    return run(composed.prelu, input, weight)


def softplus(input: ArrayLike, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """`log(1 + exp(beta * input)) / beta` for each element: a smooth `relu`.

    Args:
        input: a tensor of any shape.
        beta: the larger it is, the sharper the bend at 0.
        threshold: where `beta * input` is above this, the result is `input` itself.

    Returns:
        A tensor of the input's shape.
    """
    beta, threshold = number(beta, "beta"), number(threshold, "threshold")
    return run_formula(composed.softplus, input, beta=beta, threshold=threshold)


def threshold(input: ArrayLike, threshold: float, value: float) -> Tensor:
    """`value` where `input <= threshold`, and `input` elsewhere.

    Args:
        input: a tensor of any shape.
        threshold: the largest input that is replaced.
        value: what replaces it.

    Returns:
        A tensor of the input's shape.
    """
    threshold, value = number(threshold, "threshold"), number(value, "value")
    return run_formula(composed.threshold, input, threshold=threshold, value=value)


def hardsigmoid(input: ArrayLike) -> Tensor:
    """`relu6(input + 3) / 6` for each element: a straight line in place of `sigmoid`'s curve.

    Args:
        input: a tensor of any shape.

    Returns:
        A tensor of the input's shape.

    Example:
        >>> cw.hardsigmoid([-4.0, 0.0, 3.0]).tolist()
        [0.0, 0.5, 1.0]
    """
    return run_formula(composed.hardsigmoid, input)


def hardswish(input: ArrayLike) -> Tensor:
    """`input * hardsigmoid(input)` for each element.

    Args:
        input: a tensor of any shape.

    Returns:
        A tensor of the input's shape.
    """
    return run_formula(composed.hardswish, input)


def mish(input: ArrayLike) -> Tensor:
    """`input * tanh(softplus(input))` for each element.

    Args:
        input: a tensor of any shape.

    Returns:
        A tensor of the input's shape.
    """
    return run_formula(composed.mish, input)


def glu(input: ArrayLike, dim: int = -1) -> Tensor:
    """The gated linear unit: `a * sigmoid(b)`, where a and b are the two halves of the input.

    Args:
        input: a tensor with at least one axis.
        dim: the axis to split, whose length must be even.

    Returns:
        A tensor that is half as long along that axis.

    Example:
        >>> cw.glu([4.0, 6.0, 0.0, 0.0]).tolist()
        [2.0, 3.0]
    """
    return run(composed.glu, input, dim=dim)


def softmax(input: ArrayLike, dim: int = -1, *, axis: int | None = None) -> Tensor:
    """`exp(input) / sum(exp(input))` along one axis, computed so that nothing overflows.

    Args:
        input: real logits, of any shape.
        dim: the axis along which the result adds up to 1. `layers.Softmax` has another default, 1.
        axis: NumPy's name for `dim`. If given, it is used instead.

    Returns:
        Probabilities of the input's shape. Integers give float32.

    Example:
        >>> cw.softmax([[3.0, 3.0], [0.0, -np.inf]]).tolist()
        [[0.5, 0.5], [1.0, 0.0]]
    """
    return run(softmaxes.softmax, input, dim=dim if axis is None else axis)


def log_softmax(input: ArrayLike, dim: int = -1, *, axis: int | None = None) -> Tensor:
    """`input - logsumexp(input)` along one axis. It stays finite where `softmax` rounds to 0.

    Args:
        input: real logits, of any shape.
        dim: the axis of the classes.
        axis: NumPy's name for `dim`. If given, it is used instead.

    Returns:
        Logarithms of probabilities, of the input's shape. Integers give float32.

    Example:
        >>> cw.log_softmax([0.0, -1000.0]).tolist()
        [0.0, -1000.0]
    """
    return run(softmaxes.log_softmax, input, dim=dim if axis is None else axis)
