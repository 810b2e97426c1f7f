"""Activations and softmax."""

from typing import Any

from cudnnwrap.core.enums import ActivationMode
from cudnnwrap.core.expr.operand import widened
from cudnnwrap.core.expr.promotion import Symbol
from cudnnwrap.core.formulas import activation as activations
from cudnnwrap.core.formulas import softmax as softmaxes
from cudnnwrap.graph.node import Node
from cudnnwrap.tensor.indexing import resolve_axes
from cudnnwrap.tensor.methods import floating
from cudnnwrap.tensor.tensor import Tensor, run


def activation(input: Any, mode: ActivationMode) -> Tensor:
    ActivationMode.require(mode, "mode")
    if isinstance(input, Symbol):  # within a formula or a kernel
        return activations.activation(input, mode)  # type: ignore[no-any-return]
    return run(activations.activation, input, mode=mode)


def relu(input: Any) -> Tensor:
    return activation(input, ActivationMode.RELU)


def log_softmax(input: Any, dim: int = -1) -> Tensor:
    return run(_softmax, input, dim=dim, logarithm=True)


def softmax(input: Any, dim: int = -1) -> Tensor:
    return run(_softmax, input, dim=dim, logarithm=False)


def _softmax(x: Node, *, dim: int, logarithm: bool) -> Node:
    x = floating(x)
    y = softmaxes.log_softmax(widened(x), resolve_axes(dim, x.ndim))
    return (y if logarithm else y.apply("exp", y)).astype(x.dtype)
