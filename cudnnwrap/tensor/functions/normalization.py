"""Batch, layer and group normalisation."""

import math
from typing import Any

from cudnnwrap.base.arguments import Ints, integer, integers, number
from cudnnwrap.base.descriptors import Shape
from cudnnwrap.base.enums import DataType
from cudnnwrap.base.errors import ArgumentError, ArgumentTypeError, ShapeError
from cudnnwrap.graph.composed.basic import real_floating
from cudnnwrap.graph.derivatives import with_derivative
from cudnnwrap.graph.node import Node
from cudnnwrap.graph.ops.layout import reshape
from cudnnwrap.graph.ops.slicing import first_along
from cudnnwrap.ir.expr.operand import where, widened
from cudnnwrap.ir.formulas import normalization as formulas
from cudnnwrap.tensor import undo
from cudnnwrap.tensor.functions.elementwise import clip
from cudnnwrap.tensor.modes import modes
from cudnnwrap.tensor.tensor import Tensor, as_tensor, context_of, filled, run, run_all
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
    or None; otherwise it uses the running ones. Within `World.sync_batch_norm`, the batch is that
    of all ranks.
    """
    context = context_of([input, running_mean, running_var, weight, bias])
    x, running = as_tensor(input, context), [running_mean, running_var]
    eps, momentum = number(eps, "eps", least=0), number(momentum, "momentum", 0, 1)
    if x.ndim < 2:
        raise ShapeError(f"batch_norm takes shape (N, C, ...); got {x.shape}")
    weight, bias = _affine("batch_norm", x, x.shape[1:2], weight, bias)
    for name, given in zip(("running_mean", "running_var"), running):
        if given is not None:
            _of_shape("batch_norm", name, given, x, x.shape[1:2])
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
    if modes.shared_batch is not None:
        y, *moments = _over_ranks(x, weight, bias, count, eps)
        options: dict[str, Any] = {}
    elif count < 2:
        raise ShapeError(
            f"batch_norm in training needs more than one value for each channel; got shape "
            f"{x.shape}; use a larger batch, or eval() for inference"
        )
    else:
        y, *moments = run_all(_with_own_moments, x, weight, bias, eps=eps)
        options = {"count": count}
    if not tracks:
        return y
    earlier, may_overflow = undo.values(running), DataType.FLOAT16 in (x.dtype, modes.autocast)
    formula = _finite_running_moments if may_overflow else formulas.running_moments
    update(formula, running, *moments, momentum=momentum, **options)
    return undo.note(y, earlier)


def _finite_running_moments(*values: Any, **options: Any) -> list[Node]:
    """For a forward pass that no trainer can take back, such as one under `no_grad`."""
    mean, variance = formulas.running_moments(*values, **options)
    fits = (abs(mean) < math.inf) & (variance < math.inf)
    return [where(fits, new, old) for new, old in zip((mean, variance), values)]


def _over_ranks(x: Tensor, weight: Tensor, bias: Tensor, count: int, eps: float) -> list[Tensor]:
    """The result, and the whole batch's mean, variance and count."""
    wide = run(_widened, x)  # once, so that its two cotangents cancel before they are rounded
    mean, variance, total = modes.shared_batch.moments(*run_all(_moments, wide), count)
    y = run(_with_given_moments, wide, weight, bias, mean, variance, eps=eps)
    return [y.astype(x.dtype) if x.dtype.is_half else y, mean, variance, clip(total, 2, None)]


def _widened(x: Node) -> Node:
    return widened(real_floating(x, "normalisation"))


def _moments(x: Node) -> list[Node]:
    axes, count = (0, *range(2, x.ndim)), max(x.size // max(x.shape[1], 1), 1)
    mean, _, variance = _own_moments(x, axes, count)
    return [reshape(moment, (-1,)) for moment in (mean, variance)]


def _own_moments(x: Node, axes: tuple[int, ...], count: int) -> tuple[Node, Node, Node]:
    return formulas.moments(x, first_along(x, axes).detach() if x.size else 0, axes, count)


def _per_channel(x: Node, *vectors: Node) -> list[Node]:
    return [reshape(v.astype(x.dtype), (1, v.size, *[1] * (x.ndim - 2))) for v in vectors]


def _with_given_moments(x: Node, *vectors: Node, eps: float) -> Node:
    wide = widened(x := real_floating(x, "normalisation"))
    weight, bias, mean, variance = _per_channel(wide, *vectors)
    inverse = formulas.inverse_deviation(variance, eps)
    result: Node = formulas.normalize(wide, mean, inverse, weight, bias).astype(x.dtype)
    return result


def _with_own_moments(x: Node, *vectors: Node, eps: float) -> tuple[Node, Node, Node]:
    wide = widened(x := real_floating(x, "normalisation"))
    y, mean, variance = _standardized(
        wide, *_per_channel(wide, *vectors), axes=(0, *range(2, x.ndim)), eps=eps
    )
    return y.astype(x.dtype), reshape(mean, (-1,)), reshape(variance, (-1,))


def _standardized(
    x: Node, *affine: Node, axes: tuple[int, ...], eps: float
) -> tuple[Node, Node, Node]:
    """x by its own moments, and those. A weight and a bias must not vary along the axes."""
    count, (weight, bias) = math.prod(x.shape[axis] for axis in axes), affine or (1, 0)
    mean, remainder, variance = _own_moments(x, axes, count)
    inverse = formulas.inverse_deviation(variance, eps)
    # The mean's remainder moves all values alike, so it joins the bias and costs no more work.
    offset = remainder * inverse

    def gradients(g: Node) -> list[Node]:
        weight_gradient, bias_gradient = formulas.affine_gradients(g, x, mean, inverse, axes)
        weight_gradient = weight_gradient - offset * bias_gradient
        totals = weight_gradient, bias_gradient - offset * weight_gradient
        x_gradient = formulas.input_gradient(g, x, mean, inverse, weight, *totals, count)
        return [x_gradient, weight_gradient, bias_gradient]

    y = formulas.normalize(x, mean, inverse, weight, bias - offset * weight)
    return with_derivative(y, [x, *affine], gradients), mean, variance


def layer_norm(
    input: Any, normalized_shape: Ints, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    """Normalises over the last axes, which have `normalized_shape`, as do weight and bias."""
    x, shape = (
        as_tensor(input, context_of([input, weight, bias])),
        integers(normalized_shape, "normalized_shape", 1),
    )
    if not shape or x.shape[-len(shape) :] != shape:
        raise ShapeError(f"layer_norm: an input of shape {x.shape} does not end in {shape}")
    affine = _affine("layer_norm", x, shape, weight, bias)
    return run(
        _within_samples,
        x,
        *affine,
        split=x.shape,
        first=x.ndim - len(shape),
        eps=number(eps, "eps", 0),
    )


def group_norm(
    input: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    """Normalises each sample's groups of channels. Weight and bias have one value a channel."""
    x, groups = (
        as_tensor(input, context_of([input, weight, bias])),
        integer(num_groups, "num_groups", 1),
    )
    if x.ndim < 2 or x.shape[1] % groups:
        raise ShapeError(f"group_norm: the channels of shape {x.shape} do not make {groups} groups")
    affine = [
        v.reshape(v.size, *[1] * (x.ndim - 2))
        for v in _affine("group_norm", x, x.shape[1:2], weight, bias)
    ]
    split = (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:])
    return run(_within_samples, x, *affine, split=split, first=2, eps=number(eps, "eps", 0))


def _within_samples(
    x: Node, weight: Node, bias: Node, *, split: Shape, first: int, eps: float
) -> Any:
    wide = widened(x := real_floating(x, "normalisation"))
    y, _, _ = _standardized(reshape(wide, split), axes=tuple(range(first, len(split))), eps=eps)
    return (reshape(y, x.shape) * weight.astype(wide.dtype) + bias.astype(wide.dtype)).astype(
        x.dtype
    )


def _affine(call: str, x: Tensor, shape: Shape, weight: Any, bias: Any) -> list[Tensor]:
    """The weight and the bias, or ones and zeros."""
    return [
        filled(x._context, shape, int(name == "weight"), x.dtype)
        if given is None
        else _of_shape(call, name, given, x, shape)
        for name, given in (("weight", weight), ("bias", bias))
    ]


def _of_shape(call: str, name: str, given: Any, x: Tensor, shape: Shape) -> Tensor:
    if (tensor := as_tensor(given, x._context)).shape != shape:
        raise ShapeError(f"{call}: {name} has shape {tensor.shape}, for an input of {x.shape}")
    return tensor
