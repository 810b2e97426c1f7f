"""Barriers: ops that give their input as it is, and keep a pass from looking through them."""

from dataclasses import dataclass

from cudnnwrap.base.descriptors import TensorDescriptor
from cudnnwrap.graph.node import Batch, Cotangents, Node
from cudnnwrap.graph.op_kinds import Index, View


class _SameValues(View):
    def vjp(self, node: Node, g: Node) -> Cotangents:
        return [g]

    def batch(self, node: Node, batch: Batch) -> Node:
        return self(*batch.inputs)

    def layout(self, node: Node) -> TensorDescriptor:
        return node.inputs[0].descriptor


@dataclass(frozen=True)
class FusionBarrier(_SameValues):
    """Having no `source_index`, it makes its users read its input from memory."""


@dataclass(frozen=True)
class OptimizationBarrier(_SameValues):
    """What is computed from it is not merged with the same work on its input."""

    def source_index(self, node: Node, index: Index) -> Index:
        return index


def fusion_barrier(x: Node) -> Node:
    return FusionBarrier()(x)
