"""Stores an activation's mask as bits, where the gradient would read a whole tensor to find it.

The kernel that writes the activation packs eight neighbours into a byte. In a residual block that
saves the backward pass one of five tensors.
"""

from collections.abc import Collection, Sequence

from cudnnwrap.base.descriptors import Shape
from cudnnwrap.base.enums import DataType
from cudnnwrap.graph.node import Node, ancestry
from cudnnwrap.graph.op_kinds import LibraryCall
from cudnnwrap.graph.ops.constants import Constant, positions
from cudnnwrap.graph.ops.elementwise import Cast, Elementwise
from cudnnwrap.graph.ops.gather import gather
from cudnnwrap.graph.ops.layout import copy, reshape
from cudnnwrap.graph.ops.reduction import drop_axes
from cudnnwrap.graph.passes.fusion import LAUNCH_BOUND_SIZE
from cudnnwrap.graph.passes.layout import assign_layouts
from cudnnwrap.graph.passes.materialize import needed_in_memory
from cudnnwrap.graph.passes.reshapes import expression, in_shape
from cudnnwrap.graph.passes.rewriting import Rewritten, Users, rewrite, users_of
from cudnnwrap.graph.passes.simplify import simplify
from cudnnwrap.ir.expr.operand import apply, where
from cudnnwrap.library.backend import Info

_BITS = 8


def pack_masks(roots: Sequence[Node], info: Info) -> list[Node]:
    """The same values in the same layouts. It pays only where arithmetic is all but free."""
    nodes = ancestry(roots) if info.cheap_functions else []
    masks = set(filter(_is_mask, nodes))
    if not masks:
        return list(roots)
    stored, users = needed_in_memory(nodes), users_of(roots)
    chosen: dict[Node, tuple[Node, list[Node]]] = {}
    for mask in filter(masks.__contains__, nodes):
        value = mask.inputs[0]
        casts = [x for x in users[value] if x is not None and isinstance(x.op, Cast)]
        y = next((x for x in (value, *casts) if x in stored and x.serial < mask.serial), None)
        if y is None or not _has_whole_bytes(y):
            continue
        ops = expression(y, _split_shape(y), stored - {y})
        if ops and _saves_a_tensor(mask, [] if y is value else ops[:-1], users, masks):
            chosen.setdefault(y, (mask, ops))
    if not chosen:
        return list(roots)
    bits: dict[Node, tuple[Node, int]] = {}

    def replace(node: Node, new: Rewritten) -> Node | None:
        if node in bits:
            return copy(_unpacked(*bits[node]), node.descriptor.order)
        if node not in chosen:
            return None
        (mask, ops), axis = chosen[node], _inner_axis(node)
        y, split_mask = (in_shape(x, _split_shape(node), new) for x in (ops, [*ops, mask]))
        bits[mask] = assign_layouts([_packed(split_mask, axis + 1)])[0], axis
        return node.remade([y], reshape(y, node.shape).op)

    return simplify(rewrite(roots, replace))


def _is_mask(node: Node) -> bool:
    """Whether it compares a float with a constant, as the gradient of a ReLU does."""
    if not (isinstance(node.op, Elementwise) and node.dtype is DataType.BOOL):
        return False
    x, *others = node.inputs
    return x.dtype.is_float and [type(each.base.op) for each in others] == [Constant]


def _inner_axis(x: Node) -> int:
    return x.descriptor.order[-1]


def _has_whole_bytes(x: Node) -> bool:
    return x.size > LAUNCH_BOUND_SIZE and x.shape[_inner_axis(x)] % _BITS == 0


def _split_shape(x: Node) -> Shape:
    axis = _inner_axis(x)
    return (*x.shape[:axis], x.shape[axis] // _BITS, _BITS, *x.shape[axis + 1 :])


def _saves_a_tensor(mask: Node, ops: list[Node], users: Users, masks: Collection[Node]) -> bool:
    """Whether `ops`, which give the mask's operand, read a tensor that no later kernel needs."""

    def sources(node: Node) -> Sequence[Node]:
        return node.inputs if node in ops else ()

    def is_later_kernel(user: Node | None) -> bool:
        if user is None or user in masks or isinstance(user.op, LibraryCall):
            return False
        return user.serial > mask.serial

    nodes = ancestry(mask.inputs[:1], sources)
    read_anyway = ancestry((x for x in nodes if any(map(is_later_kernel, users[x]))), sources)
    return any(x.base.size == mask.size for x in set(nodes).difference(ops, read_anyway))


def _packed(mask: Node, axis: int) -> Node:
    """A byte for each `_BITS` values, which are all those along `axis`."""
    bit = 1 << positions(mask.shape, [axis], DataType.INT32)
    return drop_axes(where(mask, bit, 0).astype(DataType.UINT8).reduce("sum", (axis,)), (axis,))


def _unpacked(bits: Node, axis: int) -> Node:
    at = positions((bits.shape[axis] * _BITS,), [0], DataType.INT32)
    byte = gather(bits, axis, [apply("_quotient", at, _BITS)])
    bit = reshape(1 << (at & _BITS - 1), (at.size, *[1] * (bits.ndim - axis - 1)))
    result: Node = apply("not_equal", byte.astype(DataType.INT32) & bit, 0)
    return result
