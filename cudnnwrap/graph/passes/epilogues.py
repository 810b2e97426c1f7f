"""Moves a bias, and an activation after it, into the convolution or matrix product before them."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from cudnnwrap.base.enums import ActivationMode
from cudnnwrap.graph.node import Node, ancestry, ancestry_after
from cudnnwrap.graph.op_kinds import LibraryCall, Product
from cudnnwrap.graph.ops.elementwise import Cast, Elementwise
from cudnnwrap.graph.ops.layout import ReshapeOp, packed, reshape
from cudnnwrap.graph.ops.reduction import broadcast_vector
from cudnnwrap.graph.passes.layout import assign_layouts
from cudnnwrap.graph.passes.rewriting import Rewritten, Users, rewrite, sole_users, users_of
from cudnnwrap.graph.passes.simplify import simplify
from cudnnwrap.graph.scope import in_scope
from cudnnwrap.handler import Handler
from cudnnwrap.ir.formulas.activation import activation


class _Epilogue(NamedTuple):
    product: Node
    bias: Node
    mode: ActivationMode


def fuse_epilogues(roots: Sequence[Node], handler: Handler) -> list[Node]:
    """Fuses only where that saves a kernel. One that reads the result adds a bias for free."""
    products = [node for node in ancestry(roots) if isinstance(node.op, Product)]
    if not products:
        return list(roots)
    users = users_of(roots)
    by_last_node: dict[Node, _Epilogue] = {}
    for product in products:
        assert isinstance(product.op, Product)
        if product.op.epilogue is not None:
            continue
        result = _with_leading_axes(product, users)
        if (match := _match_bias(product, result, users)) is None:
            continue
        biased, bias = match
        for mode in product.op.epilogues(handler):
            last = _match_activation(biased, mode, users)
            if last is None or last.descriptor != result.descriptor:
                continue
            if _must_be_stored(last, users):
                by_last_node[last] = _Epilogue(product, bias, mode)
    if not by_last_node:
        return list(roots)

    def with_epilogue(node: Node, new: Rewritten) -> Node | None:
        if node not in by_last_node:
            return None
        product, bias, mode = by_last_node[node]
        assert isinstance(product.op, Product)
        vector = packed(reshape(new(bias).astype(node.dtype), (bias.size,)))
        op = replace(product.op, epilogue=mode)
        return reshape(in_scope(product.scope, op, *map(new, product.inputs), vector), node.shape)

    return simplify(rewrite(roots, with_epilogue))


def _with_leading_axes(product: Node, users: Users) -> Node:
    """The product, or its only user if that splits its rows, as in a dense layer on sequences."""
    user = next(sole_users(product, users), product)
    splits = isinstance(user.op, ReshapeOp) and user.shape[-1:] == product.shape[1:]
    return user if splits else product


def _match_bias(product: Node, result: Node, users: Users) -> tuple[Node, Node] | None:
    """Returns (product + bias, bias), if only a vector is added, and the type stays."""
    assert isinstance(product.op, Product)
    pattern = ["cast", "add", "cast"] if product.dtype.is_half else ["add"]
    chain = [result, *itertools.islice(sole_users(result, users), len(pattern))]
    axis = product.op.bias_axis(result)
    names = [x.op.name for x in chain[1:] if isinstance(x.op, (Cast, Elementwise))]
    if axis is None or names != pattern:
        return None
    term, total = chain[pattern.index("add") :][:2]
    left, right = total.inputs
    bias = broadcast_vector(right if left is term else left, axis)
    return None if bias is None or chain[-1].dtype is not product.dtype else (chain[-1], bias)


def _match_activation(x: Node, mode: ActivationMode, users: Users) -> Node | None:
    """The node that is this activation of x, if nothing else reads x or the nodes between."""
    (pattern,) = assign_layouts([activation(x, mode)])
    matches: dict[Node, Node] = {x: x}
    for wanted in ancestry_after([pattern], x):
        sources = [matches[source] for source in wanted.inputs if source in matches]
        if wanted is x or not sources:  # the pattern's other nodes are constants
            continue
        alike = (u for u in users[sources[0]] if u is not None and _matches(wanted, u, matches))
        if (match := next(alike, None)) is None:
            return None
        matches[wanted] = match
    matched, last = set(matches.values()), matches[pattern]
    return last if all(set(users[node]) <= matched for node in matched - {last}) else None


def _matches(wanted: Node, node: Node, matches: dict[Node, Node]) -> bool:
    return wanted.op == node.op and all(
        matches[a] is b if a in matches else a.base.op == b.base.op
        for a, b in zip(wanted.inputs, node.inputs)
    )


def _must_be_stored(node: Node, users: Users) -> bool:
    """Whether it is a root, or a library call reads it."""
    return any(
        user is None
        or isinstance(user.op, LibraryCall)
        or (user.op.is_view and _must_be_stored(user, users))
        for user in users[node]
    )
