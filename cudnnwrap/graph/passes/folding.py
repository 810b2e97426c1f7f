"""Folds a steady scale of each channel, as in batch norm at inference, into the filters."""

import functools
import math
import operator
from collections.abc import Callable, Collection, Iterator, Sequence

from cudnnwrap.base.enums import DataType
from cudnnwrap.graph.node import Node, ancestry
from cudnnwrap.graph.ops.convolution import Convolve
from cudnnwrap.graph.ops.elementwise import Cast, Elementwise
from cudnnwrap.graph.ops.layout import packed, reshape
from cudnnwrap.graph.ops.reduction import along_axis
from cudnnwrap.graph.passes.hoisting import steady_values
from cudnnwrap.graph.passes.rewriting import Users, rewrite, sole_readers, users_of
from cudnnwrap.ir.expr.operand import widened
from cudnnwrap.library.calls.convolution import Direction

Link = tuple[Node, Node | None]
"""An op on a convolution's result, with the vector that it adds, subtracts or multiplies by."""


def fold_scales(
    roots: Sequence[Node], steady_inputs: Collection[Node]
) -> tuple[list[Node], Node | None]:
    """The new roots, and if anything was folded, the steady condition under which they are right.

    It is that all folded values are finite: a sum of infinite terms would be NaN.
    """
    nodes = ancestry(roots)
    steady = steady_values(nodes, steady_inputs)
    # A scaled filter might not fit the range of float16.
    products = [
        node
        for node in nodes
        if isinstance(node.op, Convolve)
        and node.op.direction is Direction.FORWARD
        and node.inputs[1] in steady
        and node.dtype is not DataType.FLOAT16
    ]
    if not products:
        return list(roots), None
    users, chains = users_of(roots), {}
    for product in products:
        chain = list(_links(product, users, steady))
        while chain and chain[-1][0].descriptor != product.descriptor:
            chain.pop()
        if any(node.op.name == "multiply" for node, _ in chain):
            chains[chain[-1][0]] = product, chain
    made: list[Node] = []
    roots = rewrite(
        roots, lambda node, new: _folded(*chains[node], new, made) if node in chains else None
    )
    return roots, functools.reduce(operator.and_, map(_is_finite, made)) if made else None


def _is_finite(x: Node) -> Node:
    finite: Node = reshape(abs(widened(x)).reduce("max", tuple(range(x.ndim))), ()) < math.inf
    return finite


def _links(node: Node, users: Users, steady: Collection[Node]) -> Iterator[Link]:
    """The run of ops that are linear in `node` and its only readers."""
    product = node
    for user in sole_readers(node, users):
        vector = None
        if isinstance(user.op, Elementwise) and user.op.name in ("add", "subtract", "multiply"):
            first = user.inputs[0] is node
            vector = along_axis(user.inputs[first], 1)
            if vector not in steady or (user.op.name == "subtract" and not first):
                return
        elif not (
            isinstance(user.op, Cast) and user.dtype in (product.dtype, product.dtype.widened)
        ):
            return  # any other cast changes values
        yield (node := user), vector
        if isinstance(user.op, Cast) and user.dtype.is_half:
            return  # a rounding can stay only at the end


def _folded(
    product: Node, chain: list[Link], new: Callable[[Node], Node], made: list[Node]
) -> Node:
    """Adds the folded filters and bias to `made`."""
    x, w = map(new, product.inputs)
    filters = w.inputs[0] if isinstance(w.op, Cast) else w  # so that they are rounded only once
    filters = filters.astype(w.dtype.widened)
    shift = None
    for node, old in chain:
        if old is None:
            continue
        vector = new(old).astype(filters.dtype)
        if node.op.name == "multiply":
            filters = filters * reshape(vector, (vector.size, *[1] * (w.ndim - 1)))
            shift = None if shift is None else shift * vector
        else:
            vector = -vector if node.op.name == "subtract" else vector
            shift = vector if shift is None else shift + vector
    made.append(packed(filters.astype(w.dtype), w.descriptor.order))
    y = Node(product.op, (x, made[-1]), product.descriptor)
    if shift is None:
        return y
    made.append(shift)
    total: Node = (widened(y) + shift).astype(y.dtype)
    return total
