"""A barrier to fusion."""

from dataclasses import dataclass

from cudnnwrap.base.descriptors import TensorDescriptor
from cudnnwrap.graph.node import Batch, Cotangents, Node
from cudnnwrap.graph.op_kinds import View


@dataclass(frozen=True)
class FusionBarrier(View):
    """Its input. Having no `source_index`, it makes its users read that from memory."""

    def vjp(self, node: Node, g: Node) -> Cotangents:
        return [g]

    def batch(self, node: Node, batch: Batch) -> Node:
        return self(*batch.inputs)

    def layout(self, node: Node) -> TensorDescriptor:
        return node.inputs[0].descriptor


def fusion_barrier(x: Node) -> Node:
    return FusionBarrier()(x)
