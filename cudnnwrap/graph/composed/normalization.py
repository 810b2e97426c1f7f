"""The normalisations of networks. Half types are computed in float32, and rounded once."""

import math
from typing import Any

import numpy as np

from cudnnwrap.base.descriptors import Shape
from cudnnwrap.graph.composed.axes import Axes
from cudnnwrap.graph.composed.basic import on_axis, real_floating
from cudnnwrap.graph.composite import composite
from cudnnwrap.graph.derivatives import with_derivative
from cudnnwrap.graph.node import Node
from cudnnwrap.graph.ops.layout import reshape
from cudnnwrap.graph.ops.reduction import broadcast_to
from cudnnwrap.graph.ops.slicing import first_along
from cudnnwrap.ir.expr.operand import times_mask, where, widened
from cudnnwrap.ir.formulas import normalization as formulas


@composite
def batch_norm(
    x: Node, weight: Node, bias: Node, mean: Node, variance: Node, *, eps: float
) -> Node:
    """Normalises by given moments, as in inference. All operands but `x` have shape (C,)."""
    x = real_floating(x, "normalisation")
    wide = widened(x)
    weight, bias, mean, variance = _per_channel(wide, weight, bias, mean, variance)
    inverse = formulas.inverse_deviation(variance, eps)
    y: Node = formulas.normalize(wide, mean, inverse, weight, bias)
    return y.astype(x.dtype)


@composite
def batch_norm_training(
    x: Node, weight: Node, bias: Node, *, eps: float
) -> tuple[Node, Node, Node]:
    """Normalises by the batch's own mean and biased variance, and gives those too."""
    x = real_floating(x, "normalisation")
    wide = widened(x)
    y, mean, variance = _standardized(
        wide, *_per_channel(wide, weight, bias), axes=_all_but_channels(x), eps=eps
    )
    return y.astype(x.dtype), reshape(mean, (-1,)), reshape(variance, (-1,))


@composite
def layer_norm(x: Node, weight: Node, bias: Node, *, normalized_shape: Shape, eps: float) -> Node:
    x = real_floating(x, "normalisation")
    wide, axes = widened(x), tuple(range(x.ndim - len(normalized_shape), x.ndim))
    y, _, _ = _standardized(wide, axes=axes, eps=eps)
    result: Node = y * weight.astype(wide.dtype) + bias.astype(wide.dtype)
    return result.astype(x.dtype)


@composite
def group_norm(x: Node, weight: Node, bias: Node, *, num_groups: int, eps: float) -> Node:
    """Sums over each channel, and then over the few channels of a group.

    So x keeps its shape, and fuses with the ops before and after. One pair of sums also serves the
    gradients of all three operands.
    """
    x = real_floating(x, "normalisation")
    wide, spatial = widened(x), tuple(range(2, x.ndim))
    if not x.size:
        empty: Node = wide * on_axis(weight, 1, x.ndim) + on_axis(bias, 1, x.ndim)
        return empty.astype(x.dtype)
    grouped = x.shape[0], num_groups, x.shape[1] // num_groups
    pixels = math.prod(x.shape[2:])
    weight, bias = (
        reshape(broadcast_to(v.astype(wide.dtype), x.shape[1:2]), (1, *grouped[1:]))
        for v in (weight, bias)
    )

    def by_group(of_channels: Node) -> Node:
        return reshape(of_channels, grouped)

    def by_channel(of_groups: Node) -> Node:
        return reshape(broadcast_to(of_groups, grouped), (*x.shape[:2], *[1] * len(spatial)))

    mean, remainder, variance = _pooled_moments(*map(by_group, _moments(wide, spatial, pixels)))
    inverse = formulas.inverse_deviation(variance, eps)
    offset, centered = remainder * inverse, wide - by_channel(mean)

    def gradients(g: Node) -> list[Node]:
        of_bias = by_group(g.reduce("sum", spatial))
        of_weight = by_group((g * centered).reduce("sum", spatial)) * inverse - offset * of_bias
        slope, level = (
            times_mask(each, weight).reduce("sum", (2,)) / (pixels * grouped[2])
            for each in (of_weight, of_bias)
        )
        through_moments = centered * by_channel(slope * inverse) + by_channel(
            level - offset * slope
        )
        of_x = (g * by_channel(weight) - through_moments) * by_channel(inverse)
        return [of_x, of_weight.reduce("sum", (0,)), of_bias.reduce("sum", (0,))]

    y = centered * by_channel(inverse * weight) + by_channel(bias - offset * weight)
    return with_derivative(y, [wide, weight, bias], gradients).astype(x.dtype)


@composite
def instance_norm(x: Node, weight: Node, bias: Node, *, eps: float) -> tuple[Node, Node, Node]:
    """Also gives the batch's averages of its samples' means and biased variances."""
    x = real_floating(x, "normalisation")
    wide = widened(x)
    y, *moments = _standardized(wide, axes=tuple(range(2, x.ndim)), eps=eps)
    weight, bias = _per_channel(wide, weight, bias)
    mean, variance = (reshape(each.reduce("sum", (0,)), (-1,)) / x.shape[0] for each in moments)
    return (y * weight + bias).astype(x.dtype), mean, variance


@composite
def rms_norm(x: Node, weight: Node, *, normalized_shape: Shape, eps: float | None) -> Node:
    x = real_floating(x, "normalisation")
    wide, axes = widened(x), tuple(range(x.ndim - len(normalized_shape), x.ndim))
    square = (wide * wide).reduce("sum", axes) / math.prod(normalized_shape)
    square = where(square < math.inf, square, math.nan)  # or an overflow would silently give zeros
    eps = float(np.finfo(wide.dtype.dtype).eps) if eps is None else eps
    y: Node = wide * formulas.inverse_deviation(square, eps) * weight.astype(wide.dtype)
    return y.astype(x.dtype)


def widened_input(x: Node) -> Node:
    """The input of a normalisation, in the type in which that is computed."""
    return widened(real_floating(x, "normalisation"))


def channel_moments(x: Node) -> tuple[Node, Node]:
    """The mean and the biased variance of each channel. They are 0 for an empty batch."""
    count = max(x.size // max(x.shape[1], 1), 1)
    mean, _, variance = _moments(x, _all_but_channels(x), count)
    return reshape(mean, (-1,)), reshape(variance, (-1,))


def finite_running_moments(*values: Any, **options: Any) -> list[Node]:
    """`formulas.running_moments`, but a channel whose moments overflowed keeps its old ones."""
    mean, variance = formulas.running_moments(*values, **options)
    is_finite = (abs(mean) < math.inf) & (variance < math.inf)
    return [where(is_finite, new, old) for new, old in zip((mean, variance), values)]


def _all_but_channels(x: Node) -> Axes:
    return (0, *range(2, x.ndim))


def _per_channel(x: Node, *vectors: Node) -> list[Node]:
    """The vectors in the dtype of `x`, shaped to broadcast along its channels."""
    return [reshape(v.astype(x.dtype), (1, v.size, *[1] * (x.ndim - 2))) for v in vectors]


def _moments(x: Node, axes: Axes, count: int) -> tuple[Node, Node, Node]:
    """`formulas.moments`, measured from the first element."""
    return formulas.moments(x, first_along(x, axes).detach() if x.size else 0, axes, count)


def _pooled_moments(means: Node, remainders: Node, variances: Node) -> tuple[Node, Node, Node]:
    """The moments of groups, from those of their equally large parts along the last axis."""
    axes, count = (means.ndim - 1,), means.shape[-1]
    mean, _, _ = _moments(means, axes, count)
    distances = means - mean.detach() + remainders
    remainder = distances.reduce("sum", axes) / count
    variance = (variances + (distances - remainder) ** 2).reduce("sum", axes) / count
    return mean, remainder.detach(), where(variance < math.inf, variance, math.nan)


def _standardized(x: Node, *affine: Node, axes: Axes, eps: float) -> tuple[Node, Node, Node]:
    """x normalised by its own mean and variance along `axes`, and those two.

    `affine` is empty, or a weight and a bias that are constant along `axes`.
    """
    count = math.prod(x.shape[axis] for axis in axes)
    weight, bias = affine or (1, 0)
    mean, remainder, variance = _moments(x, axes, count)
    inverse = formulas.inverse_deviation(variance, eps)
    # The rounding error of the mean shifts all values alike, so it is corrected through the bias,
    # at no cost for each element.
    offset = remainder * inverse

    def gradients(g: Node) -> list[Node]:
        weight_gradient, bias_gradient = formulas.affine_gradients(g, x, mean, inverse, axes)
        weight_gradient = weight_gradient - offset * bias_gradient
        totals = weight_gradient, bias_gradient - offset * weight_gradient
        x_gradient = formulas.input_gradient(g, x, mean, inverse, weight, *totals, count)
        return [x_gradient, weight_gradient, bias_gradient]

    y = formulas.normalize(x, mean, inverse, weight, bias - offset * weight)
    return with_derivative(y, [x, *affine], gradients), mean, variance
