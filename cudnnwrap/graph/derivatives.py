"""Reverse-mode derivatives from nodes to nodes, so that they can be taken again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cudnnwrap.graph.node import Cotangents, Node, View, ancestry, primitive
from cudnnwrap.graph.ops.reduction import broadcast_to


@dataclass(frozen=True)
class Derivative(View):
    """Its first input's value, with `rule` as its derivative by the other inputs."""

    rule: Callable[[Node], Cotangents]

    def vjp(self, node: Node, g: Node) -> Cotangents:
        return [None, *self.rule(g)]


@primitive
def with_derivative(
    value: Node, inputs: Sequence[Node], rule: Callable[[Node], Cotangents]
) -> Node:
    """`value`, with `rule` in place of the chain rule: from its cotangent to those of `inputs`."""
    return Node(Derivative(rule), (value, *inputs), value.descriptor)


def pull_back(
    function: Callable[..., Sequence[Node]],
    inputs: Sequence[Node],
    cotangents: Cotangents,
    wanted: Sequence[bool],
) -> list[Node]:
    """The cotangents of the wanted inputs of `function`, from those of its outputs."""
    # Stand-ins keep two inputs apart even if they are one node, or one depends on the other.
    sources = [with_derivative(x, [x], lambda g: [g]) for x in inputs]
    seeds = [(y, g) for y, g in zip(function(*sources), cotangents) if g is not None]
    nodes = ancestry([y for y, _ in seeds], since=sources[-1].serial + 1)
    varying = {source for source, want in zip(sources, wanted) if want}
    for node in nodes:
        if node.dtype.is_inexact and any(x in varying for x in node.inputs):
            varying.add(node)

    totals: dict[Node, Node] = {}

    def add(node: Node, g: Node | None) -> None:
        if g is not None and node in varying:
            totals[node] = totals[node] + g if node in totals else g

    for y, g in seeds:
        add(y, g)
    for node in reversed(nodes):
        if node in totals and node not in sources:
            for source, cotangent in zip(node.inputs, node.op.vjp(node, totals.pop(node))):
                add(source, cotangent)
    return [
        totals[x] if x in totals else broadcast_to(x.constant(0, x.dtype), x.shape)
        for x, want in zip(sources, wanted)
        if want
    ]
