"""Elementwise ops, casts, and small helpers that the other families share."""

from cudnnwrap.base.enums import DataType
from cudnnwrap.base.errors import ArgumentTypeError
from cudnnwrap.graph.node import Node
from cudnnwrap.graph.ops.layout import part, reshape
from cudnnwrap.graph.ops.reduction import broadcast_to


def elementwise(*operands: Node, name: str, common: DataType) -> Node:
    """The table's row `name`, computed in the operands' promoted type `common`."""
    return operands[0].apply_in(common, name, *operands)


def astype(x: Node, *, dtype: DataType) -> Node:
    return x.astype(dtype)


def real(x: Node) -> Node:
    return part(x, False) if x.dtype.is_complex else x


def imag(x: Node) -> Node:
    return part(x, True) if x.dtype.is_complex else broadcast_to(x.constant(0, x.dtype), x.shape)


def floating(x: Node) -> Node:
    """Casts integers and bools to float32."""
    return x if x.dtype.is_inexact else x.astype(DataType.FLOAT32)


def real_floating(x: Node, call: str) -> Node:
    """Like `floating`, for a `call` that is not defined for complex numbers."""
    if x.dtype.is_complex:
        raise ArgumentTypeError(f"{call} is not defined for {x.dtype}")
    return floating(x)


def on_axis(vector: Node, axis: int, ndim: int) -> Node:
    """Reshapes a vector so that it broadcasts along `axis` of `ndim` axes."""
    return reshape(vector, (vector.size, *[1] * (ndim - axis - 1)))
