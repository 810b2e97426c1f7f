"""The graphs behind Tensor's own methods."""

import math
from typing import Any

from cudnnwrap.core.descriptors import Shape
from cudnnwrap.core.enums import DataType
from cudnnwrap.core.errors import ShapeError
from cudnnwrap.core.expr.operand import widened
from cudnnwrap.core.expr.promotion import promote
from cudnnwrap.core.formulas.pooling import first_maximum
from cudnnwrap.graph.node import Node
from cudnnwrap.graph.ops import matmul as products
from cudnnwrap.graph.ops.elementwise import positions
from cudnnwrap.graph.ops.layout import reshape, transpose
from cudnnwrap.graph.ops.reduction import counting_type, drop_axes
from cudnnwrap.graph.ops.slicing import Ranges, take_slice

Axes = tuple[int, ...]


def elementwise(*operands: Node, name: str, common: DataType) -> Node:
    return operands[0].apply_in(common, name, *operands)


def astype(x: Node, *, dtype: DataType) -> Node:
    return x.astype(dtype)


def index(x: Node, *, ranges: Ranges, shape: Shape) -> Node:
    return reshape(take_slice(x, ranges), shape)


def floating(x: Node) -> Node:
    return x if x.dtype.is_float else x.astype(DataType.FLOAT32)


def reduction(x: Node, *, kind: str, axes: Axes, keepdims: bool) -> Node:
    count = math.prod(x.shape[axis] for axis in axes)
    if kind == "mean":
        x = floating(x)
        result = (widened(x).reduce("sum", axes) / count).astype(x.dtype)
    elif kind == "argmax":
        numbers = positions(x.shape, axes, counting_type(count))
        first = first_maximum(x, x.reduce("max", axes), numbers, count, axes)
        result = first.astype(DataType.INT64)
    else:
        counts = kind == "sum" and not x.dtype.is_float
        result = (x.astype(DataType.INT64) if counts else x).reduce(kind, axes)
    return result if keepdims else drop_axes(result, axes)


def for_product(operands: Any, autocast: DataType | None) -> list[Node]:
    """The operands of a convolution or a matrix product, in the type in which it runs."""
    dtype = promote(x.dtype for x in operands)
    dtype = dtype if dtype.is_float else DataType.FLOAT32
    return [
        x.astype(autocast if autocast and dtype is not DataType.FLOAT64 else dtype)
        for x in operands
    ]


def matmul(a: Node, b: Node, *, autocast: DataType | None) -> Node:
    """`b` is a matrix or a vector; any leading axes of `a` are rows."""
    if not a.ndim or b.ndim not in (1, 2) or a.shape[-1] != b.shape[0]:
        raise ShapeError(
            f"matmul of shapes {a.shape} and {b.shape}: the second must be a matrix or a vector "
            "with as many rows as the first has columns"
        )
    a, b = for_product((a, b), autocast)
    rows = reshape(a, (math.prod(a.shape[:-1]), a.shape[-1]))
    columns = b if b.ndim == 2 else transpose(reshape(b, (1, b.size)))
    return reshape(products.matmul(rows, columns), a.shape[:-1] + b.shape[1:])
