"""Matrix products, dense layers and embeddings."""

import math
from collections.abc import Sequence

from cudnnwrap.base.enums import DataType
from cudnnwrap.base.errors import ShapeError
from cudnnwrap.graph.composed.basic import on_axis
from cudnnwrap.graph.composite import composite
from cudnnwrap.graph.node import Node
from cudnnwrap.graph.ops import matmul as primitives
from cudnnwrap.graph.ops.bounds_check import CheckIndices, checked
from cudnnwrap.graph.ops.gather import gather
from cudnnwrap.graph.ops.layout import part, reshape, transpose
from cudnnwrap.graph.ops.reduction import broadcast_shapes, broadcast_to, drop_axes
from cudnnwrap.ir.expr.operand import apply, where, widened
from cudnnwrap.ir.expr.promotion import promote


def product_type(dtypes: Sequence[DataType], autocast: DataType | None) -> DataType:
    """The type in which a convolution or a matrix product of such operands runs."""
    dtype = promote(dtypes)
    return autocast if autocast is not None and dtype.widened is DataType.FLOAT32 else dtype


def cast_for_product(operands: Sequence[Node], autocast: DataType | None) -> list[Node]:
    dtype = product_type([x.dtype for x in operands], autocast)
    return [x.astype(dtype) for x in operands]


def add_bias(call: str, y: Node, bias: Node | None, axis: int) -> Node:
    """Adds `bias`, if there is one, along `axis`. A half-precision `y` keeps its type."""
    if bias is None:
        return y
    if bias.shape != (y.shape[axis],):
        raise ShapeError(f"{call}: the bias must have shape ({y.shape[axis]},); got {bias.shape}")
    total: Node = y + on_axis(bias, axis, y.ndim)
    return total.astype(y.dtype) if y.dtype.is_half and total.dtype.is_float else total


@composite
def matmul(a: Node, b: Node, *, autocast: DataType | None) -> Node:
    """As in NumPy: a vector is a row or a column, and leading axes broadcast."""
    problem = f"matmul of shapes {a.shape} and {b.shape}"
    if not (a.ndim and b.ndim) or a.shape[-1] != b.shape[max(b.ndim - 2, 0)]:
        raise ShapeError(f"{problem}: the first needs as many columns as the second has rows")
    batch = broadcast_shapes([a.shape[:-2], b.shape[:-2]])
    if batch is None:
        raise ShapeError(f"{problem}: the leading axes do not broadcast")
    shape = batch + a.shape[-2:-1] + (b.shape[-1:] if b.ndim > 1 else ())
    a, b = cast_for_product((a, b), autocast)
    if not shape and a.dtype.is_float:  # a library would not divide one sum among threads
        return drop_axes((widened(a) * widened(b)).reduce("sum", (0,)), (0,)).astype(a.dtype)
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
    """Multiplies two matrices, or two batches of them, of any one dtype."""
    if a.dtype.is_float:
        return primitives.matmul(a, b)
    if a.dtype.is_complex:
        (p, q), (r, s) = ([part(z, imaginary) for imaginary in (False, True)] for z in (a, b))
        result: Node = _product(p, r) - _product(q, s) + (_product(p, s) + _product(q, r)) * 1j
        return result
    # BLAS has no integers, so this is a sum of elementwise products.
    terms = reshape(a, (*a.shape, 1)) * reshape(b, (*b.shape[:-2], 1, *b.shape[-2:]))
    return drop_axes(terms.reduce("sum", (a.ndim - 1,)), (a.ndim - 1,))


@composite
def linear(x: Node, weight: Node, bias: Node | None = None, *, autocast: DataType | None) -> Node:
    if weight.ndim != 2 or x.shape[-1:] != weight.shape[1:]:
        raise ShapeError(
            f"linear: an input of shape {x.shape} does not fit a weight of shape {weight.shape}, "
            "which is (out_features, in_features)"
        )
    y = matmul(x, transpose(weight), autocast=autocast)
    return add_bias("linear", y, bias, y.ndim - 1)


@composite
def embedding(indices: Node, weight: Node, *, padding_idx: int | None) -> Node:
    """`padding_idx` is not negative."""
    indices = checked(indices, CheckIndices(weight.shape[0]))
    rows = gather(weight, 0, [indices])
    if padding_idx is not None:
        is_padding = apply("equal", reshape(indices, (*indices.shape, 1)), padding_idx)
        rows = where(is_padding, rows.detach(), rows)
    return rows
