"""Turns a sum of slices padded with zeros, which is the gradient of a split, into a concatenation.

The sum tests the position of every element against every part. A concatenation has each part
written to its place by the kernel that computes it.
"""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from cudnnwrap.base.enums import DataType
from cudnnwrap.graph.node import Node, ancestry
from cudnnwrap.graph.ops.constants import Constant
from cudnnwrap.graph.ops.elementwise import Cast, Elementwise
from cudnnwrap.graph.ops.layout import Copy, Transpose, transpose
from cudnnwrap.graph.ops.slicing import Concatenate, ReplaceSlice, from_start
from cudnnwrap.graph.passes.layout import assign_layouts
from cudnnwrap.graph.passes.rewriting import Rewritten, rewrite


class _Part(NamedTuple):
    axis: int
    start: int
    value: Node
    casts: tuple[DataType, ...] = ()
    """The types that the sum goes through afterwards. Half types are added in float32."""


def join_slices(roots: Sequence[Node]) -> list[Node]:
    """The same values in the same layouts."""
    sums: dict[Node, list[_Part]] = {}
    for node in (nodes := ancestry(roots)):
        is_sum = isinstance(node.op, Elementwise) and node.op.name == "add"
        if part := _padded_part(node):
            sums[node] = [part]
        elif _is_cast_within_sum(node, sums):
            sums[node] = [x._replace(casts=(*x.casts, node.dtype)) for x in sums[node.inputs[0]]]
        elif is_sum and all(x in sums for x in node.inputs):
            parts = [part for x in node.inputs for part in sums[x]]
            if len(parts) <= node.shape[parts[0].axis]:  # more would overlap
                sums[node] = parts
    joined = {node: found for node in sums if (found := _in_order(sums[node], node))}
    if not joined:
        return list(roots)
    # A copy of the sum in another order, which a reshape needs, is written directly too.
    for node in nodes:
        if isinstance(node.op, Copy) and _untransposed(node.inputs[0]) in joined:
            joined[node] = joined[_untransposed(node.inputs[0])]

    def join(node: Node, new: Rewritten) -> Node | None:
        if node not in joined:
            return None
        view = node.inputs[0].op if isinstance(node.op, Copy) else None
        axes = view.axes if isinstance(view, Transpose) else tuple(range(node.ndim))
        # Adding 0 turns -0 into 0, as the sum does.
        values = [reduce(Node.astype, x.casts, new(x.value)) + 0 for x in joined[node]]
        values = assign_layouts([transpose(x, axes) for x in values])
        return node.remade(values, Concatenate(axes.index(joined[node][0].axis)))

    return rewrite(roots, join)


def _is_cast_within_sum(node: Node, sums: dict[Node, list[_Part]]) -> bool:
    """Whether it rounds such a sum to a half type, or widens one that still lacks a part."""
    if not (isinstance(node.op, Cast) and (x := node.inputs[0]) in sums):
        return False
    return node.dtype.is_half or (x.dtype.is_half and not _in_order(sums[x], x))


def _untransposed(x: Node) -> Node:
    return x.inputs[0] if isinstance(x.op, Transpose) else x


def _padded_part(node: Node) -> _Part | None:
    """The part, if the node is zero but for one stretch of one axis."""
    if not (isinstance(node.op, ReplaceSlice) and node.dtype.is_inexact):
        return None
    whole, value = node.inputs
    if not (isinstance(whole.base.op, Constant) and whole.base.op.value == 0):
        return None
    slices, everything = node.op.slices, from_start(node.shape)
    axis, *others = (n for n in range(node.ndim) if slices[n] != everything[n])
    return None if others or slices[axis].step != 1 else _Part(axis, slices[axis].start, value)


def _in_order(parts: list[_Part], total: Node) -> list[_Part] | None:
    """The parts from first to last, if they cover one axis of their sum exactly once."""
    axis, end = parts[0].axis, 0
    if len(parts) == 1 or any(part.axis != axis for part in parts):
        return None
    parts = sorted(parts, key=lambda part: part.start)
    for part in parts:
        if part.start != end:
            return None
        end += part.value.shape[axis]
    return parts if end == total.shape[axis] else None
