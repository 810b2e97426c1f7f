"""Ops that make, move, index and sort elements."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from cudnnwrap.base.descriptors import Shape
from cudnnwrap.base.enums import DataType
from cudnnwrap.graph.derivatives import CustomDerivative
from cudnnwrap.graph.node import Node
from cudnnwrap.graph.ops import layout, slicing
from cudnnwrap.graph.ops.barrier import FusionBarrier, OptimizationBarrier
from cudnnwrap.graph.ops.batched_scatter import BatchedScatter
from cudnnwrap.graph.ops.bounds_check import CheckIndices
from cudnnwrap.graph.ops.constants import Constant, Position, positions
from cudnnwrap.graph.ops.gather import Gather, Scatter, gather
from cudnnwrap.graph.ops.layout import move_axes, reshape
from cudnnwrap.graph.ops.reduction import Broadcast, broadcast_to, zeros
from cudnnwrap.graph.ops.slicing import AxisSlice, Slices
from cudnnwrap.graph.ops.sort import Argsort
from cudnnwrap.graph.ops.windows import OverlapAdd, Windows
from cudnnwrap.ir.expr.operand import apply, where
from cudnnwrap.ir.formulas.pooling import WindowAxis
from cudnnwrap.onnx.rules.elementwise import arithmetic_type
from cudnnwrap.onnx.translator import Result, Translator, rule

_INT64 = DataType.INT64
_PAST_THE_END, _BEFORE_THE_START = (1 << 63) - 1, -(1 << 63)


@rule(CustomDerivative, layout.Copy, layout.Packed, OptimizationBarrier, FusionBarrier)
def _same_values(t: Translator, y: Node, x: Node, *others: Node, **settings: Any) -> Result:
    return x


@rule(layout.WithLayoutOf)
def _with_layout(t: Translator, y: Node, *inputs: Node, op: layout.MatchesLayout) -> Result:
    return op(*inputs[:-1])


@rule("uniform", "normal", "randint", "bernoulli", "randperm", "multinomial")
@rule("dropout", "dropout2d")
def _random(t: Translator, y: Node, *inputs: Node, **settings: Any) -> NoReturn:
    t.refuse("it draws random numbers; leave it out in evaluation mode, or make them an input")


@rule(Constant)
def _constant(t: Translator, y: Node, *, value: Any, **settings: Any) -> Result:
    scalar = np.array(value, y.dtype.dtype)
    return t.op("Expand", scalar, y.shape) if y.shape else t.value(scalar)


@rule(Position)
def _position(t: Translator, y: Node, *, axis: int, **settings: Any) -> Result:
    extent = y.shape[axis]
    line = t.node(t.op("Range", *map(np.array, (0, extent, 1))), (extent,), _INT64)
    shape = tuple(extent if at == axis else 1 for at in range(y.ndim))
    return broadcast_to(reshape(line.astype(y.dtype), shape), y.shape)


@rule(layout.ReshapeOp)
def _reshape(t: Translator, y: Node, x: Node, *, shape: Shape) -> Result:
    while isinstance(x.op, layout.ReshapeOp):
        (x,) = x.inputs
    return x if x.shape == shape else t.op("Reshape", x, shape)


@rule(layout.Transpose)
def _transpose(t: Translator, y: Node, x: Node, *, axes: Shape) -> Result:
    return t.op("Transpose", x, perm=axes)


@rule(Broadcast)
def _broadcast(t: Translator, y: Node, x: Node, *, shape: Shape) -> Result:
    return t.op("Expand", x, [1 if old == new else new for old, new in zip(x.shape, shape)])


@rule(slicing.Concatenate)
def _concatenate(t: Translator, y: Node, *parts: Node, axis: int) -> Result:
    return t.op("Concat", *parts, axis=axis)


def _partial(slices: Slices, shape: Shape) -> list[tuple[int, AxisSlice]]:
    """The slices that do not take their whole axis as it is, each with that axis."""
    return [(at, taken) for at, taken in enumerate(slices) if taken != AxisSlice(0, shape[at])]


@rule(slicing.Slice, slicing.FirstElement)
def _slice(t: Translator, y: Node, x: Node, *, slices: Slices) -> Result:
    flips, columns = [], []
    for axis, (start, length, step) in _partial(slices, x.shape):
        extent = x.shape[axis]
        if step < 0:  # ONNX clamps the start of such a slice, which then cannot be empty
            flips.append((-1, _BEFORE_THE_START, axis, -1))
            start, step = extent - 1 - start, -step
        end = start + length * step
        if length < extent:
            columns.append(
                (start, _PAST_THE_END if step > 1 and end >= extent else end, axis, step)
            )
    result: Result = x
    for each in filter(None, (flips, columns)):
        result = t.op("Slice", result, *zip(*each))
    return result


@rule(slicing.ReplaceSlice)
def _replace_slice(t: Translator, y: Node, whole: Node, part: Node, *, slices: Slices) -> Result:
    hits = []
    for axis, (start, length, step) in _partial(slices, y.shape):
        distance = positions(y.shape, [axis], _INT64) - start
        at = distance if step == 1 else distance // step
        hits.append(apply("equal", at * step, distance) & (at >= 0) & (at < length))
        part = gather(part, axis, [reshape(where(hits[-1], at, 0), (y.shape[axis],))])
    result: Node = where(functools.reduce(operator.and_, hits), part, whole)
    return result


@rule("pad")
def _pad(
    t: Translator, y: Node, x: Node, *value: Node, widths: Sequence[tuple[int, int]], mode: str
) -> Result | None:
    fits = mode != "reflect" or all(max(sides) < n for sides, n in zip(widths, x.shape))
    if mode not in ("constant", "edge", "reflect") or not (fits and x.dtype.is_float and x.size):
        return None
    if any(each.ndim for each in value) or not x.ndim:
        return None
    pads = [sides[end] for end in (0, 1) for sides in widths]
    return t.op("Pad", x, pads, *(each.astype(x.dtype) for each in value), mode=mode)


@rule(Windows)
def _windows(
    t: Translator, y: Node, x: Node, *, window_axes: Sequence[WindowAxis], fill: float
) -> Result:
    first = x.ndim - len(window_axes)
    for axis, window_axis in enumerate(window_axes, first):
        shape = window_axis.count, window_axis.taps
        at, is_inside = window_axis.source(*(positions(shape, [n], _INT64) for n in (0, 1)))
        x = gather(x, axis, [at])
        if is_inside is not None:
            x = where(reshape(is_inside, shape + (1,) * (x.ndim - axis - 2)), x, fill)
        x = move_axes(x, axis + 1, 1, x.ndim - 1)
    return x


@rule(OverlapAdd)
def _overlap_add(t: Translator, y: Node, x: Node, **settings: Any) -> NoReturn:
    t.refuse("a sum of overlapping windows, such as a pooling's gradient, has no translation")


@rule(CheckIndices)
def _check_indices(t: Translator, y: Node, indices: Node, **settings: Any) -> Result:
    """ONNX has no assertion, so a bad index is left to the runtime."""
    result: Node = CheckIndices(**settings).normalized(indices)
    return result


def _coordinates(*indices: Node) -> Node:
    """Indices of one shape, side by side along a new last axis."""
    columns = [reshape(x.astype(_INT64), (*x.shape, 1)) for x in indices]
    return slicing.concatenate(*columns, axis=indices[0].ndim)


@rule(Gather)
def _gather(t: Translator, y: Node, x: Node, *indices: Node, axis: int) -> Result:
    if len(indices) == 1:
        return t.op("Gather", x, indices[0].astype(_INT64), axis=axis)
    x, found = move_axes(x, axis, len(indices), 0), indices[0].shape
    taken = t.op("GatherND", x, _coordinates(*indices))
    return move_axes(t.node(taken, found + x.shape[len(indices) :], y.dtype), 0, len(found), axis)


@rule(Scatter)
def _scatter(
    t: Translator, y: Node, indices: Node, values: Node, *, kind: str, rows: int
) -> Result:
    dtype, reduction = arithmetic_type(t, y.dtype), "add" if kind == "sum" else kind
    operands = zeros(y.shape, dtype), _coordinates(indices), values.astype(dtype)
    return t.computed_in(dtype, y, t.op("ScatterND", *operands, reduction=reduction))


@rule(BatchedScatter)
def _batched_scatter(
    t: Translator, y: Node, indices: Node, values: Node, *start: Node, rows: int
) -> Result:
    dtype = arithmetic_type(t, y.dtype)
    at = broadcast_to(_coordinates(indices), values.shape)
    operands = (
        (start[0].astype(dtype) if start else zeros(y.shape, dtype)),
        at,
        values.astype(dtype),
    )
    return t.computed_in(dtype, y, t.op("ScatterElements", *operands, axis=1, reduction="add"))


@rule(Argsort)
def _argsort(t: Translator, y: Node, x: Node, *, descending: bool, nan_first: bool) -> Result:
    def order(keys: Node, largest: bool) -> Node:
        keys = keys.astype(arithmetic_type(t, keys.dtype).widened)
        return t.node(t.ops("TopK", 2, keys, y.shape[-1:], largest=largest)[1], y.shape, _INT64)

    def in_order(values: Node, at: Node) -> Node:
        return t.node(t.op("GatherElements", values, at, axis=-1), y.shape, values.dtype)

    if not x.dtype.is_float:
        return order(x, descending)
    # TopK is stable, and leaves NaN undefined. So a second sort moves NaN to one end.
    is_number = apply("equal", x, x)
    by_value = order(where(is_number, x, 0), descending)
    return in_order(by_value, order(in_order(is_number, by_value), not nan_first))


@rule("topk")
def _topk(
    t: Translator, y: Node, x: Node, *, count: int, axis: int, largest: bool
) -> Sequence[Result]:
    keys = x.astype(arithmetic_type(t, x.dtype).widened)
    if x.dtype.is_float:
        keys = where(apply("equal", keys, keys), keys, math.inf)
    indices = t.ops("TopK", 2, keys, [count], axis=axis, largest=largest)[1]
    return t.op("GatherElements", x, indices, axis=axis), indices
