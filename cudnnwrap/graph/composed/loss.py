"""Losses. They are computed, and returned, in float32 at least."""

import math

from cudnnwrap.base.descriptors import Shape
from cudnnwrap.base.enums import DataType
from cudnnwrap.base.errors import ArgumentError, ShapeError
from cudnnwrap.graph.composed import reduction as reductions
from cudnnwrap.graph.composed import statistics
from cudnnwrap.graph.composed.activation import log_one_plus_exp
from cudnnwrap.graph.composed.basic import floating, on_axis, real_floating
from cudnnwrap.graph.composed.softmax import at_labels, log_probabilities, log_probabilities_at
from cudnnwrap.graph.composite import composite
from cudnnwrap.graph.derivatives import with_derivative
from cudnnwrap.graph.node import Node
from cudnnwrap.graph.ops.bounds_check import CheckIndices, Mistake, checked, unless_mistaken
from cudnnwrap.graph.ops.layout import reshape
from cudnnwrap.graph.ops.reduction import broadcast_to, drop_axes
from cudnnwrap.ir.expr.operand import apply, times_mask, where, widened

_LEAST_LOGARITHM, _LEAST_DIVISOR = -100, 1e-12
"""PyTorch's bounds, which keep `binary_cross_entropy` and its gradient finite at 0 and 1."""


@composite
def cross_entropy(
    x: Node,
    target: Node,
    weight: Node | None = None,
    *,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
) -> Node:
    if target.dtype.is_float and target.shape == x.shape:
        return _against_probabilities(x, target, weight, reduction, label_smoothing)
    return _against_labels(
        "cross_entropy", x, target, weight, ignore_index, reduction, label_smoothing
    )


@composite
def nll_loss(
    x: Node, target: Node, weight: Node | None = None, *, ignore_index: int, reduction: str
) -> Node:
    return _against_labels("nll_loss", x, target, weight, ignore_index, reduction, 0.0)


def _class_axis(shape: Shape) -> int:
    """The axis C of (N, C, ...) or of (C,)."""
    return 1 if len(shape) > 1 else 0


def label_check(shape: Shape, ignore_index: int) -> CheckIndices:
    """The check of the labels for scores of that shape."""
    return CheckIndices(shape[_class_axis(shape)], are_labels=True, ignored=ignore_index)


def _widened_scores(name: str, scores: Node, weight: Node | None) -> Node:
    """The scores in float32 at least, after a check that `weight` has one value for each class."""
    classes = scores.shape[_class_axis(scores.shape)]
    if weight is not None and weight.shape != (classes,):
        raise ShapeError(f"{name}: the weight must have shape ({classes},); got {weight.shape}")
    return widened(real_floating(scores, name))


def _class_costs(logarithms: Node, weight: Node | None) -> Node:
    """The loss if each class were the true one."""
    if weight is None:
        return -logarithms
    weight = on_axis(weight, _class_axis(logarithms.shape), logarithms.ndim)
    costs: Node = times_mask(-logarithms, weight)
    return costs


def _against_probabilities(
    logits: Node, target: Node, weight: Node | None, reduction: str, smoothing: float
) -> Node:
    axis = _class_axis(logits.shape)
    logits = _widened_scores("cross_entropy", logits, weight)
    costs = _class_costs(log_probabilities(logits, axis), weight)
    if smoothing:
        target = target * (1 - smoothing) + smoothing / logits.shape[axis]
    masked = apply("equal", target, 0) & ~(costs < math.inf)  # 0 * inf counts as 0
    losses = (where(masked, 0, costs) * target).reduce("sum", (axis,))
    return reduced(drop_axes(losses, (axis,)), reduction)


def _against_labels(
    name: str,
    scores: Node,
    target: Node,
    weight: Node | None,
    ignore_index: int,
    reduction: str,
    smoothing: float,
) -> Node:
    """`cross_entropy` or `nll_loss`, as `name` says, for integer labels."""
    axis = _class_axis(scores.shape)
    before, classes, after = scores.shape[:axis], scores.shape[axis], scores.shape[axis + 1 :]
    if target.shape != before + after:
        raise ShapeError(
            f"{name}: scores of shape {scores.shape} do not fit a target of shape {target.shape}; "
            "(N, C) scores take N labels"
        )
    scores = _widened_scores(name, scores, weight)

    # The labels are counted before the softmax. The gradient needs the count, and in this order
    # one kernel can compute both the loss and its gradient.
    given = reshape(target, (*before, 1, *after))
    labels = checked(given, label_check(scores.shape, ignore_index))
    is_counted = apply("not_equal", given.astype(DataType.INT64), ignore_index)
    divisor = reduced(is_counted.astype(scores.dtype), "sum")

    if name == "cross_entropy" and not smoothing:
        losses = 0 - log_probabilities_at(scores, labels, axis)  # a certain answer costs 0, not -0
    else:
        logarithms = log_probabilities(scores, axis) if smoothing else scores
        losses = -at_labels(logarithms, labels, axis)
    if weight is not None:
        weights = broadcast_to(on_axis(weight, axis, scores.ndim), scores.shape)
        label_weights = at_labels(weights, labels, axis)
        losses = times_mask(losses, label_weights)
        divisor = reduced(where(is_counted, label_weights, 0).astype(losses.dtype), "sum")
    if smoothing:
        costs = _class_costs(logarithms, weight)
        losses = losses * (1 - smoothing) + costs.reduce("sum", (axis,)) * (smoothing / classes)
    # The check replaces a label that is out of range. Its error is raised once, so a later read
    # of this loss must not find a plausible number.
    losses = where(apply("equal", labels, given), losses, math.nan)
    losses = reshape(where(is_counted, losses, 0), target.shape)
    if reduction != "mean":
        return reduced(losses, reduction)
    mean: Node = reduced(losses, "sum") / divisor
    return mean


@composite
def mse_loss(x: Node, target: Node, *, reduction: str) -> Node:
    difference = _widened_prediction("mse_loss", x, target) - target
    if difference.dtype.is_complex:
        difference = abs(difference)
    return reduced(difference**2, reduction)


@composite
def l1_loss(x: Node, target: Node, *, reduction: str) -> Node:
    return reduced(abs(_widened_prediction("l1_loss", x, target) - target), reduction)


@composite
def huber_loss(x: Node, target: Node, *, reduction: str, delta: float) -> Node:
    difference = _widened_prediction("huber_loss", x, target) - target
    return reduced(_rounded_at_zero(difference, delta, slope=delta), reduction)


@composite
def smooth_l1_loss(x: Node, target: Node, *, reduction: str, beta: float) -> Node:
    difference = _widened_prediction("smooth_l1_loss", x, target) - target
    losses = _rounded_at_zero(difference, beta, slope=1.0) if beta else abs(difference)
    return reduced(losses, reduction)


def _rounded_at_zero(difference: Node, radius: float, slope: float) -> Node:
    """A parabola within `radius` of zero, which goes on as straight lines of that `slope`."""
    distance = abs(difference)
    is_near = distance < radius
    near = where(is_near, difference, 0)  # the square of a far one might overflow
    result: Node = where(is_near, near**2 * (slope / radius / 2), (distance - radius / 2) * slope)
    return result


@composite
def kl_div(x: Node, target: Node, *, reduction: str, log_target: bool) -> Node:
    x, target = _widened_prediction("kl_div", x, target), widened(floating(target))
    # A class that cannot occur adds 0, even where both logarithms are minus infinity.
    is_absent = apply("equal", target, -math.inf if log_target else 0)
    x, target = where(is_absent, 0, x), where(is_absent, 0 if log_target else 1, target)
    if log_target:
        losses = apply("exp", target) * (target - x)
    else:
        losses = target * (apply("log", target) - x)
    if reduction != "batchmean":
        return reduced(losses, reduction, others='"batchmean", ')
    mean: Node = reduced(losses, "sum") / (x.shape[0] if x.ndim else 1)
    return mean


@composite
def binary_cross_entropy(x: Node, target: Node, weight: Node, *, reduction: str) -> Node:
    x, target = _widened_prediction("binary_cross_entropy", x, target), widened(floating(target))
    of_yes, of_no = (
        apply("maximum", logarithm, _LEAST_LOGARITHM)
        for logarithm in (apply("log", x), apply("log1p", -x))
    )
    losses = (target - 1) * of_no - target * of_yes

    def gradients(g: Node) -> list[Node]:
        of_x = g * (x - target) / apply("maximum", x * (1 - x), _LEAST_DIVISOR)
        return [of_x.astype(x.dtype), (g * (of_no - of_yes)).astype(target.dtype)]

    losses = times_mask(
        with_derivative(losses, [x, target], gradients), broadcast_to(weight, x.shape)
    )
    is_outside = (x < 0) | (x > 1) | (target < 0) | (target > 1)
    is_wrong = is_outside.astype(DataType.INT32).reduce("sum", tuple(range(x.ndim))) > 0
    return unless_mistaken(reduced(losses, reduction), reshape(is_wrong, ()), Mistake.PROBABILITY)


@composite
def binary_cross_entropy_with_logits(
    x: Node, target: Node, weight: Node, pos_weight: Node, *, reduction: str
) -> Node:
    x = _widened_prediction("binary_cross_entropy_with_logits", x, target)
    weight, pos_weight, target = (
        broadcast_to(each, x.shape) for each in (weight, pos_weight, widened(floating(target)))
    )
    positive = times_mask(log_one_plus_exp(-x), pos_weight * target)
    negative = times_mask(log_one_plus_exp(x), 1 - target)
    return reduced(times_mask(positive + negative, weight), reduction)


def _widened_prediction(name: str, x: Node, target: Node) -> Node:
    """`x` in float32 at least, after a check that it has the target's shape."""
    if x.shape != target.shape:
        raise ShapeError(
            f"{name}: the input has shape {x.shape} and the target {target.shape}; "
            "reshape one, since broadcasting would compare every pair"
        )
    return widened(floating(x))


def reduced(losses: Node, reduction: str, others: str = "") -> Node:
    """`others` names, for the error, any further reductions that the caller does itself."""
    if reduction not in ("mean", "sum", "none"):
        raise ArgumentError(f'reduction must be {others}"mean", "sum" or "none"; got {reduction!r}')
    if reduction == "none":
        return losses
    reduce = statistics.mean if reduction == "mean" else reductions.sum
    return reduce(losses, axes=tuple(range(losses.ndim)), keepdims=False)
