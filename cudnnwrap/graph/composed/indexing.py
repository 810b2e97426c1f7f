"""Reading and writing `x[key]`, with slices and with integer tensors."""

import math
from dataclasses import dataclass

from cudnnwrap.base.descriptors import Shape
from cudnnwrap.base.enums import DataType
from cudnnwrap.base.errors import BadIndexError
from cudnnwrap.graph.node import Node
from cudnnwrap.graph.ops.bounds_check import CheckIndices, checked
from cudnnwrap.graph.ops.constants import positions
from cudnnwrap.graph.ops.gather import gather, ravel_index, scatter
from cudnnwrap.graph.ops.layout import move_axes, reshape, transpose
from cudnnwrap.graph.ops.reduction import broadcast_shapes, broadcast_to
from cudnnwrap.graph.ops.slicing import Slices, replace_slice, shape_of, take_slice
from cudnnwrap.ir.expr.operand import apply, where


@dataclass(frozen=True)
class Key:
    """An index in a normal form: slices, then a reshape, then indexing by integer tensors."""

    slices: Slices
    shape: Shape
    """The shape after slicing: None adds an axis, and an integer drops one."""
    axes: tuple[int, ...] = ()
    """The axes of `shape` that the integer tensors index."""
    adjacent: bool = True
    """Whether the indices' axes replace `axes` in place. If not, they come first, as in NumPy."""

    @property
    def order(self) -> tuple[int, ...]:
        """The axes of `shape`, the indexed ones first."""
        return (*self.axes, *(axis for axis in range(len(self.shape)) if axis not in self.axes))

    def checked(self, indices: tuple[Node, ...]) -> list[Node]:
        """The indices, checked against their axes and broadcast to one shape."""
        shape = broadcast_shapes([each.shape for each in indices])
        if shape is None:
            listed = " and ".join(str(each.shape) for each in indices)
            raise BadIndexError(f"indices of shapes {listed} do not broadcast")
        checks = (CheckIndices(self.shape[axis], wraps=True) for axis in self.axes)
        return [broadcast_to(each, shape) for each in map(checked, indices, checks)]


def get(x: Node, *indices: Node, key: Key) -> Node:
    """`x[key]`, where `indices` are the key's integer tensors."""
    x = reshape(take_slice(x, key.slices), key.shape)
    if not indices:
        return x
    if key.adjacent:
        return gather(x, key.axes[0], key.checked(indices))
    return gather(transpose(x, key.order), 0, key.checked(indices))


def put(old: Node, new: Node, *indices: Node, key: Key) -> Node:
    """`old` with `old[key] = new`. Of several values for one place, the last one stays."""
    if indices:
        new = _put_rows(reshape(take_slice(old, key.slices), key.shape), new, indices, key)
    sliced = reshape(broadcast_to(new, key.shape), shape_of(key.slices))
    return replace_slice(old, sliced, key.slices)


def _put_rows(old: Node, new: Node, given: tuple[Node, ...], key: Key) -> Node:
    """`put`, for the integer tensors alone."""
    indices, rows = key.checked(given), transpose(old, key.order)
    extents, rest, shape = rows.shape[: len(given)], rows.shape[len(given) :], indices[0].shape
    if not indices[0].size:
        return old
    at = key.axes[0] if key.adjacent else 0
    count = indices[0].size
    new = move_axes(
        broadcast_to(new.astype(old.dtype), rest[:at] + shape + rest[at:]), at, len(shape), 0
    )
    new, places = reshape(new, (count, *rest)), ravel_index(indices, extents)
    if count == 1:  # as in a cache of keys and values
        is_written = apply("equal", positions((math.prod(extents),), [0], DataType.INT64), places)
        chosen = reshape(new, rest)
    else:
        # The writes are numbered from 1. Each row takes the last that names it, or else has 0.
        numbers = positions((count, 1), [0], DataType.INT32) + 1
        last = reshape(scatter("max", places, numbers, math.prod(extents)), extents)
        is_written, chosen = last > 0, gather(new, 0, [apply("maximum", last - 1, 0)])
    merged = where(reshape(is_written, extents + (1,) * len(rest)), chosen, rows)
    return transpose(merged, tuple(map(key.order.index, range(old.ndim))))
