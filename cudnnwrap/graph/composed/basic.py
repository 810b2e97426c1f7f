"""Types, and products of matrices."""

import math
from collections.abc import Sequence

import numpy as np

from cudnnwrap.base.enums import DataType
from cudnnwrap.base.errors import ArgumentTypeError, ShapeError
from cudnnwrap.graph.node import Node
from cudnnwrap.graph.ops import matmul as products
from cudnnwrap.graph.ops.layout import part, reshape
from cudnnwrap.graph.ops.reduction import broadcast_to, drop_axes
from cudnnwrap.ir.expr.promotion import promote


def elementwise(*operands: Node, name: str, common: DataType) -> Node:
    return operands[0].apply_in(common, name, *operands)


def astype(x: Node, *, dtype: DataType) -> Node:
    return x.astype(dtype)


def floating(x: Node) -> Node:
    return x if x.dtype.is_inexact else x.astype(DataType.FLOAT32)


def real_floating(x: Node, call: str) -> Node:
    if x.dtype.is_complex:
        raise ArgumentTypeError(f"{call} is not defined for {x.dtype}")
    return floating(x)


def complex_part(x: Node, *, imaginary: bool) -> Node:
    if x.dtype.is_complex:
        return part(x, imaginary)
    return broadcast_to(x.constant(0, x.dtype), x.shape) if imaginary else x


def for_product(operands: Sequence[Node], autocast: DataType | None) -> list[Node]:
    """The operands of a convolution or a matrix product, in the type in which it runs."""
    dtype = promote(x.dtype for x in operands)
    narrows = autocast and dtype.widened is DataType.FLOAT32
    return [x.astype(autocast if autocast and narrows else dtype) for x in operands]


def matmul(a: Node, b: Node, *, autocast: DataType | None) -> Node:
    """As in NumPy: a vector is a row or a column, and leading axes broadcast."""
    problem = f"matmul of shapes {a.shape} and {b.shape}"
    if not (a.ndim and b.ndim) or a.shape[-1] != b.shape[max(b.ndim - 2, 0)]:
        raise ShapeError(f"{problem}: the first needs as many columns as the second has rows")
    try:
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise ShapeError(f"{problem}: the leading axes do not broadcast") from None
    shape = batch + a.shape[-2:-1] + (b.shape[-1:] if b.ndim > 1 else ())
    a, b = for_product((a, b), autocast)
    b = b if b.ndim > 1 else reshape(b, (b.size, 1))
    if math.prod(b.shape[:-2]) == 1:  # one product with many rows beats a batch
        a, b = reshape(a, (math.prod(a.shape[:-1]), a.shape[-1])), reshape(b, b.shape[-2:])
    else:
        a = a if a.ndim > 1 else reshape(a, (1, a.size))
        a, b = (
            reshape(broadcast_to(x, batch + x.shape[-2:]), (math.prod(batch), *x.shape[-2:]))
            for x in (a, b)
        )
    return reshape(_product(a, b), shape)


def _product(a: Node, b: Node) -> Node:
    if a.dtype.is_float:
        return products.matmul(a, b)
    if a.dtype.is_complex:
        (p, q), (r, s) = ([part(z, imaginary) for imaginary in (False, True)] for z in (a, b))
        result: Node = _product(p, r) - _product(q, s) + (_product(p, s) + _product(q, r)) * 1j
        return result
    terms = reshape(a, (*a.shape, 1)) * reshape(
        b, (*b.shape[:-2], 1, *b.shape[-2:])
    )  # BLAS has no integers
    return drop_axes(terms.reduce("sum", (a.ndim - 1,)), (a.ndim - 1,))
