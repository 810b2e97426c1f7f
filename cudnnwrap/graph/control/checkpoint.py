"""A body whose derivative computes its values again, so that they need not be kept."""

from collections.abc import Sequence
from dataclasses import dataclass

from cudnnwrap.graph.control.body import summary_of, types_of
from cudnnwrap.graph.derivatives import input_cotangents
from cudnnwrap.graph.node import Batch, Cotangents, Node, NodeFunction, ValueType
from cudnnwrap.graph.op_kinds import Expandable
from cudnnwrap.graph.ops.barrier import OptimizationBarrier


@dataclass(frozen=True)
class Checkpoint(Expandable):
    body: NodeFunction

    def infer_outputs(self, *inputs: Node) -> Sequence[ValueType]:
        return summary_of(self.body, *types_of(inputs)).results

    def vjp_outputs(self, node: Node, cotangents: Cotangents, wanted: Sequence[bool]) -> Cotangents:
        return input_cotangents(
            self.body, list(map(OptimizationBarrier(), node.inputs)), cotangents, wanted
        )

    def batch(self, node: Node, batch: Batch) -> Sequence[Node]:
        results = summary_of(self.body, *types_of(node.inputs)).with_axis(batch.has_axis)
        return Checkpoint(batch.mapped(self.body, batch.has_axis, results)).results(*batch.given)

    def expand(self, *inputs: Node) -> Sequence[Node]:
        return self.body(*inputs)
