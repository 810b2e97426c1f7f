"""Losses. They are computed, and returned, in float32 at least."""

import math
from typing import Any

from cudnnwrap.core.enums import DataType
from cudnnwrap.core.errors import ArgumentError, ArgumentTypeError, ShapeError
from cudnnwrap.core.expr.operand import apply, where, widened
from cudnnwrap.core.formulas.softmax import log_softmax
from cudnnwrap.graph.node import Node
from cudnnwrap.graph.ops.elementwise import checked, positions
from cudnnwrap.graph.ops.layout import reshape
from cudnnwrap.tensor import methods
from cudnnwrap.tensor.session import check_labels
from cudnnwrap.tensor.tensor import Tensor, as_tensor, host_array, run, session_of


def cross_entropy(input: Any, target: Any, *, reduction: str = "mean") -> Tensor:
    """Of logits of shape (N, C, ...) or (C,), and the right classes, which lack the C axis.

    `reduction` is "mean", "sum" or "none".
    """
    logits = as_tensor(input, session_of([input, target]))
    if logits.ndim and not isinstance(target, Tensor):
        check_labels(host_array(target), logits.shape[logits.ndim > 1])
    return run(_cross_entropy, logits, target, reduction=reduction)


def mse_loss(input: Any, target: Any, *, reduction: str = "mean") -> Tensor:
    """The squared difference of two tensors of the same shape."""
    return run(_mse_loss, input, target, reduction=reduction)


def _cross_entropy(logits: Node, labels: Node, *, reduction: str) -> Node:
    axis = int(logits.ndim > 1)
    if not logits.ndim or labels.shape != logits.shape[:axis] + logits.shape[axis + 1 :]:
        raise ShapeError(
            f"cross_entropy: logits of shape {logits.shape} do not fit labels of shape "
            f"{labels.shape}; (N, C) logits take N labels"
        )
    if labels.dtype.is_float or labels.dtype is DataType.BOOL:
        raise ArgumentTypeError(f"cross_entropy takes integer labels; got {labels.dtype}")
    logarithms = log_softmax(widened(methods.floating(logits)), (axis,))
    column = reshape(labels, (*logits.shape[:axis], 1, *logits.shape[axis + 1 :]))
    classes = positions(logits.shape, [axis], DataType.INT64)
    valid = checked(column, logits.shape[axis])
    is_label = apply("equal", classes, valid)
    # Selected, not multiplied: a masked logit's logarithm is -inf.
    losses = -where(is_label, logarithms, 0).reduce("sum", (axis,))
    losses = where(apply("equal", valid, column), losses, math.nan)  # if it is read again
    return _reduced(reshape(losses, labels.shape), reduction)


def _mse_loss(x: Node, target: Node, *, reduction: str) -> Node:
    if x.shape != target.shape:
        raise ShapeError(
            f"mse_loss: the input has shape {x.shape} and the target {target.shape}; "
            "reshape one, since broadcasting would compare every pair"
        )
    return _reduced((widened(methods.floating(x)) - target) ** 2, reduction)


def _reduced(losses: Node, reduction: str) -> Node:
    if reduction not in ("mean", "sum", "none"):
        raise ArgumentError(f'reduction must be "mean", "sum" or "none"; got {reduction!r}')
    if reduction == "none":
        return losses
    return methods.reduction(losses, kind=reduction, axes=tuple(range(losses.ndim)), keepdims=False)
