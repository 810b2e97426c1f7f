"""Losses. They are computed, and returned, in float32 at least.

`reduction` is "mean", "sum" or "none".
"""

import math
from collections.abc import Callable
from typing import Any

from cudnnwrap.base.arguments import integer, number
from cudnnwrap.base.enums import DataType
from cudnnwrap.base.errors import ArgumentError, ShapeError
from cudnnwrap.graph.composed import statistics
from cudnnwrap.graph.composed.basic import floating, real_floating
from cudnnwrap.graph.composed.softmax import log_softmax
from cudnnwrap.graph.node import Node
from cudnnwrap.graph.ops.elementwise import CheckIndices, checked, positions
from cudnnwrap.graph.ops.layout import reshape
from cudnnwrap.graph.ops.reduction import broadcast_to, drop_axes
from cudnnwrap.ir.expr.operand import apply, times_mask, where, widened
from cudnnwrap.tensor.functions.activation import log_one_plus_exp
from cudnnwrap.tensor.functions.linear import if_given
from cudnnwrap.tensor.tensor import Tensor, as_tensor, context_of, host_array, run


def cross_entropy(
    input: Any,
    target: Any,
    weight: Any = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Of logits of shape (N, C, ...) or (C,).

    The target is integer labels, which lack the C axis, or probabilities of the logits' shape.
    """
    smoothing = number(label_smoothing, "label_smoothing", 0, 1)
    return _by_class("cross_entropy", input, target, weight, ignore_index, reduction, smoothing)


def nll_loss(
    input: Any,
    target: Any,
    weight: Any = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """Like `cross_entropy`, of logarithms of probabilities."""
    return _by_class("nll_loss", input, target, weight, ignore_index, reduction, 0.0)


def _by_class(
    name: str, input: Any, target: Any, weight: Any, ignored: int, reduction: str, smoothing: float
) -> Tensor:
    scores = as_tensor(input, context_of([input, target, weight]))
    if not scores.ndim:
        raise ShapeError(f"{name} takes shape (N, C, ...) or (C,); got ()")
    check = CheckIndices(
        scores.shape[scores.ndim > 1], are_labels=True, ignored=integer(ignored, "ignore_index")
    )
    if not isinstance(target, Tensor) and (labels := host_array(target)).dtype.kind in "iu":
        check.check_on_host(labels)
    return run(
        _class_loss,
        scores,
        target,
        *if_given(weight),
        name=name,
        check=check,
        reduction=reduction,
        smoothing=smoothing,
    )


def _class_loss(
    scores: Node,
    target: Node,
    *given: Node,
    name: str,
    check: CheckIndices,
    reduction: str,
    smoothing: float,
) -> Any:
    axis, classes = int(scores.ndim > 1), check.limit
    each = scores.shape[:axis] + scores.shape[axis + 1 :]
    soft = target.dtype.is_float and target.shape == scores.shape and name == "cross_entropy"
    if not soft and target.shape != each:
        raise ShapeError(
            f"{name}: scores of shape {scores.shape} do not fit a target of shape {target.shape}; "
            "(N, C) scores take N labels"
        )
    if given and given[0].shape != (classes,):
        raise ShapeError(f"{name}: the weight must have shape ({classes},); got {given[0].shape}")
    logarithms = widened(real_floating(scores, name))
    if not soft:  # first, so that the count is there when one kernel does the loss and its gradient
        column = reshape(target, (*each[:axis], 1, *each[axis:]))
        labels = checked(column, check)
        counts = apply("not_equal", column.astype(DataType.INT64), check.ignored)
        divisor = _reduced(counts.astype(logarithms.dtype), "sum")
    if name == "cross_entropy":
        logarithms = log_softmax(logarithms, (axis,) * bool(scores.size))
    weights = reshape(given[0], (classes, *[1] * (scores.ndim - axis - 1))) if given else None
    costs = -logarithms if weights is None else times_mask(-logarithms, weights)
    if soft:
        target = target * (1 - smoothing) + smoothing / classes if smoothing else target
        masked = apply("equal", target, 0) & ~(costs < math.inf)  # 0 * inf counts as 0
        return _reduced(
            drop_axes((where(masked, 0, costs) * target).reduce("sum", (axis,)), (axis,)), reduction
        )

    is_label = apply("equal", positions(scores.shape, [axis], DataType.INT64), labels)
    # Selected, not multiplied: a masked logit's cost is infinite.
    losses = where(is_label, costs, 0).reduce("sum", (axis,))
    if smoothing:
        losses = losses * (1 - smoothing) + costs.reduce("sum", (axis,)) * (smoothing / classes)
    losses = where(apply("equal", labels, column), losses, math.nan)  # a bad label's, if read again
    losses = reshape(where(counts, losses, 0), each)
    if reduction != "mean":
        return _reduced(losses, reduction)
    if weights is not None:
        divisor = _reduced(where(is_label & counts, weights, 0).astype(losses.dtype), "sum")
    return _reduced(losses, "sum") / divisor


def mse_loss(input: Any, target: Any, *, reduction: str = "mean") -> Tensor:
    """Of squared differences. The shapes must be equal: unlike PyTorch's, it never broadcasts."""
    return run(_paired, input, target, name="mse_loss", cost=_squared, reduction=reduction)


def l1_loss(input: Any, target: Any, *, reduction: str = "mean") -> Tensor:
    """Of absolute differences. The shapes must be equal: unlike PyTorch's, it never broadcasts."""
    return run(_paired, input, target, name="l1_loss", cost=_absolute, reduction=reduction)


def huber_loss(input: Any, target: Any, reduction: str = "mean", delta: float = 1.0) -> Tensor:
    """Squared within `delta` of the target, and linear beyond."""
    delta = number(delta, "delta", least=1e-300)
    return run(
        _paired, input, target, name="huber_loss", cost=_huber, reduction=reduction, delta=delta
    )


def binary_cross_entropy_with_logits(
    input: Any, target: Any, weight: Any = None, *, reduction: str = "mean", pos_weight: Any = None
) -> Tensor:
    """`weight` scales each loss, and `pos_weight` the part for a target of 1; both broadcast."""
    return run(
        _paired,
        input,
        target,
        *(True if x is None else x for x in (weight, pos_weight)),
        name="binary_cross_entropy_with_logits",
        cost=_binary,
        reduction=reduction,
    )


def _squared(x: Node, target: Node) -> Any:
    return (abs(x - target) if x.dtype.is_complex or target.dtype.is_complex else x - target) ** 2


def _absolute(x: Node, target: Node) -> Any:
    return abs(x - target)


def _huber(x: Node, target: Node, delta: float) -> Any:
    near = abs(x - target) < delta
    return where(near, where(near, x - target, 0) ** 2 / 2, (abs(x - target) - delta / 2) * delta)


def _binary(x: Node, target: Node, weight: Node, pos_weight: Node) -> Any:
    weight, pos_weight, target = (
        broadcast_to(v, x.shape) for v in (weight, pos_weight, widened(floating(target)))
    )
    positive = times_mask(log_one_plus_exp(-x), pos_weight * target)
    return times_mask(positive + times_mask(log_one_plus_exp(x), 1 - target), weight)


def _paired(
    x: Node,
    target: Node,
    *more: Node,
    name: str,
    cost: Callable[..., Node],
    reduction: str,
    **options: float,
) -> Node:
    if x.shape != target.shape:
        raise ShapeError(
            f"{name}: the input has shape {x.shape} and the target {target.shape}; "
            "reshape one, since broadcasting would compare every pair"
        )
    return _reduced(cost(widened(floating(x)), target, *more, **options), reduction)


def _reduced(losses: Node, reduction: str) -> Node:
    if reduction not in ("mean", "sum", "none"):
        raise ArgumentError(f'reduction must be "mean", "sum" or "none"; got {reduction!r}')
    if reduction == "none":
        return losses
    kind = statistics.mean if reduction == "mean" else statistics.total
    return statistics.reduction(losses, kind=kind, axes=tuple(range(losses.ndim)), keepdims=False)
