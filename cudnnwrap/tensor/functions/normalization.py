"""Batch normalisation."""

from typing import Any

from cudnnwrap.core.arguments import number
from cudnnwrap.core.errors import ArgumentError, ArgumentTypeError, ShapeError
from cudnnwrap.core.expr.operand import widened
from cudnnwrap.core.formulas import normalization as formulas
from cudnnwrap.graph.derivatives import with_derivative
from cudnnwrap.graph.node import Node
from cudnnwrap.graph.ops.layout import reshape
from cudnnwrap.tensor.methods import floating
from cudnnwrap.tensor.tensor import Tensor, as_tensor, filled, run, run_all, session_of
from cudnnwrap.tensor.variable import Variable, update


def batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalises each channel, which is axis 1.

    In training it uses the batch's statistics and moves the running ones, which are Variables
    or None; otherwise it uses the running ones.
    """
    session = session_of([input, running_mean, running_var, weight, bias])
    x, running = as_tensor(input, session), [running_mean, running_var]
    eps, momentum = number(eps, "eps", least=0), number(momentum, "momentum", 0, 1)
    if x.ndim < 2:
        raise ShapeError(f"batch_norm takes shape (N, C, ...); got {x.shape}")
    channels = x.shape[1:2]
    names = "running_mean", "running_var", "weight", "bias"
    for name, given in zip(names, (*running, weight, bias)):
        if given is not None and (shape := as_tensor(given, session).shape) != channels:
            raise ShapeError(f"batch_norm: {name} has shape {shape}, for an input of {x.shape}")
    weight = filled(session, channels, 1, x.dtype) if weight is None else weight
    bias = filled(session, channels, 0, x.dtype) if bias is None else bias
    if not training:
        if any(statistic is None for statistic in running):
            raise ArgumentError("batch_norm needs running_mean and running_var unless training")
        return run(_with_given_moments, x, weight, bias, *running, eps=eps)

    tracks = any(statistic is not None for statistic in running)
    if tracks and not all(isinstance(statistic, Variable) for statistic in running):
        raise ArgumentTypeError(
            "batch_norm in training writes to running_mean and running_var, "
            "so both must be Variables, or None"
        )
    count = x.size // max(x.shape[1], 1)
    if count < 2:
        raise ShapeError(
            f"batch_norm in training needs more than one value for each channel; got shape "
            f"{x.shape}; use a larger batch, or eval() for inference"
        )
    y, mean, variance = run_all(_with_own_moments, x, weight, bias, eps=eps)
    if tracks:
        update(formulas.running_moments, running, mean, variance, count=count, momentum=momentum)
    return y


def _per_channel(x: Node, *vectors: Node) -> list[Node]:
    return [reshape(v.astype(x.dtype), (1, v.size, *[1] * (x.ndim - 2))) for v in vectors]


def _with_given_moments(x: Node, *vectors: Node, eps: float) -> Node:
    wide = widened(x := floating(x))
    weight, bias, mean, variance = _per_channel(wide, *vectors)
    inverse = formulas.inverse_deviation(variance, eps)
    result: Node = formulas.normalize(wide, mean, inverse, weight, bias).astype(x.dtype)
    return result


def _with_own_moments(x: Node, *vectors: Node, eps: float) -> tuple[Node, Node, Node]:
    wide = widened(x := floating(x))
    weight, bias = _per_channel(wide, *vectors)
    axes, count = (0, *range(2, x.ndim)), x.size // x.shape[1]
    mean = formulas.mean_of(wide, axes, count)
    variance = formulas.variance_of(wide, mean, axes, count)
    inverse = formulas.inverse_deviation(variance, eps)

    def gradients(g: Node) -> list[Node]:
        affine = formulas.affine_gradients(g, wide, mean, inverse, axes)
        return [formulas.input_gradient(g, wide, mean, inverse, weight, *affine, count), *affine]

    plain = formulas.normalize(wide, mean, inverse, weight, bias)
    y = with_derivative(plain, [wide, weight, bias], gradients)
    return y.astype(x.dtype), reshape(mean, (-1,)), reshape(variance, (-1,))
