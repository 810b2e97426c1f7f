"""Hands a bias, and an activation after it, to the library call before them."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from cudnnwrap.base.enums import ActivationMode
from cudnnwrap.graph.node import LibraryCall, Node, Product, View, ancestry
from cudnnwrap.graph.ops.layout import packed, reshape
from cudnnwrap.graph.ops.reduction import along_axis
from cudnnwrap.graph.passes.rewriting import Users, rewrite, sole_readers, users_of
from cudnnwrap.graph.passes.simplify import simplify
from cudnnwrap.handler import Handler
from cudnnwrap.ir.formulas.activation import activation


class _Epilogue(NamedTuple):
    product: Node
    bias: Node
    mode: ActivationMode


def use_epilogues(roots: Sequence[Node], handler: Handler) -> list[Node]:
    """Only where that saves a kernel: any other reader would do the same work in passing."""
    products = [node for node in ancestry(roots) if isinstance(node.op, Product)]
    if not products:
        return list(roots)
    users, found = users_of(roots), {}
    for product in products:
        assert isinstance(product.op, Product)
        if product.op.epilogue is None and (biased := _with_bias(product, users)):
            for mode in product.op.epilogues(handler):
                end = _activated(biased[0], mode, users)
                fits = end is not None and end.descriptor == product.descriptor
                if end is not None and fits and _is_stored(end, users):
                    found[end] = _Epilogue(product, biased[1], mode)
    if not found:
        return list(roots)

    def fused(node: Node, new: Callable[[Node], Node]) -> Node | None:
        if node not in found:
            return None
        product, bias, mode = found[node]
        assert isinstance(product.op, Product)
        vector = packed(reshape(new(bias).astype(node.dtype), (bias.size,)))
        return Node(
            replace(product.op, epilogue=mode), (*map(new, product.inputs), vector), node.descriptor
        )

    return simplify(rewrite(roots, fused))


def _with_bias(product: Node, users: Users) -> tuple[Node, Node] | None:
    """The sum of a product and a vector, in the product's type, and that vector."""
    assert isinstance(product.op, Product)
    axis, chain = product.op.bias_axis(product), [product]
    names = ["cast", "add", "cast"] if product.dtype.is_half else ["add"]
    chain += itertools.islice(sole_readers(product, users), len(names))
    if axis is None or [x.op.name for x in chain[1:]] != names:
        return None
    term, total = chain[len(names) // 2 :][:2]
    bias = along_axis(total.inputs[total.inputs[0] is term], axis)
    return None if bias is None or chain[-1].dtype is not product.dtype else (chain[-1], bias)


def _activated(x: Node, mode: ActivationMode, users: Users) -> Node | None:
    """The node that is this activation of x, if nothing else reads x or the steps between."""
    model = activation(x, mode)
    twins: dict[Node, Node] = {x: x}
    for step in ancestry([model], since=x.serial + 1):
        sources = [twins[s] for s in step.inputs if s in twins]
        if sources and step is not x:
            alike = (u for u in users[sources[0]] if u is not None and _is_twin(step, u, twins))
            if (twin := next(alike, None)) is None:
                return None
            twins[step] = twin
    inside = set(twins.values())
    private = all(set(users[node]) <= inside for node in inside - {twins[model]})
    return twins[model] if private else None


def _is_twin(model: Node, node: Node, twins: dict[Node, Node]) -> bool:
    """The model's other inputs are constants."""
    return (model.op, model.dtype) == (node.op, node.dtype) and all(
        twins[a] is b if a in twins else a.base.op == b.base.op
        for a, b in zip(model.inputs, node.inputs)
    )


def _is_stored(node: Node, users: Users) -> bool:
    return any(
        user is None
        or isinstance(user.op, LibraryCall)
        or (isinstance(user.op, View) and _is_stored(user, users))
        for user in users[node]
    )
