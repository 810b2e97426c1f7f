"""A choice between two bodies, by a truth value that is known only when the program runs."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace

from cudnnwrap.base.descriptors import TensorDescriptor
from cudnnwrap.graph.control.body import ControlOp, Guarded, compiled, summary_of, types_of
from cudnnwrap.graph.control.operations import BranchOperation
from cudnnwrap.graph.derivatives import Pullback
from cudnnwrap.graph.node import Batch, Cotangents, Node, NodeFunction, ValueType
from cudnnwrap.graph.op_kinds import Expandable, MultiOutputOp
from cudnnwrap.handler import Handler
from cudnnwrap.ir.expr.operand import where
from cudnnwrap.library.operation import Operation


@dataclass(frozen=True)
class _Choice(MultiOutputOp):
    """From a bool with no axes and the operands, to the results of one of the bodies on those."""

    bodies: tuple[NodeFunction, NodeFunction]
    """For false, and for true."""
    operands: int

    def infer_outputs(self, *inputs: Node) -> Sequence[ValueType]:
        # The first has the same results, but its summary raises for an op that no body may have.
        _, summary = (summary_of(body, *types_of(inputs[1:])) for body in self.bodies)
        return summary.results

    def vjp_outputs(self, node: Node, cotangents: Cotangents, wanted: Sequence[bool]) -> Cotangents:
        """The same choice between the derivatives, so that no NaN of the other body gets in."""
        settings = tuple(g is not None for g in cotangents), tuple(wanted[1:])
        if_false, if_true = (Pullback(body, *settings) for body in self.bodies)
        inputs = [*node.inputs, *(g for g in cotangents if g is not None)]
        found = iter(type(self)((if_false, if_true), len(inputs) - 1).results(*inputs))
        return [None, *(next(found) if is_wanted else None for is_wanted in wanted[1:])]

    def batch(self, node: Node, batch: Batch) -> Sequence[Node] | None:
        if batch.has_axis[0]:
            return None
        types, has_axis = types_of(node.inputs[1:]), batch.has_axis[1:]
        results = tuple(
            map(operator.or_, *(summary_of(x, *types).with_axis(has_axis) for x in self.bodies))
        )
        if_false, if_true = (batch.mapped(body, has_axis, results) for body in self.bodies)
        return replace(self, bodies=(if_false, if_true)).results(*batch.given)


@dataclass(frozen=True)
class Cond(_Choice, ControlOp):
    """Runs only the chosen body. The host reads the condition, so it is not for a GPU."""

    def batch(self, node: Node, batch: Batch) -> Sequence[Node] | None:
        if not batch.has_axis[0]:
            return super().batch(node, batch)
        select = Select(self.bodies, self.operands)  # each sample makes its own choice
        return batch.mapped(select.results, batch.has_axis)(*batch.given)

    def can_fault(self, node: Node) -> bool:
        types = types_of(node.inputs[1:])
        return any(summary_of(body, *types).can_fault for body in self.bodies)

    def guarded(self) -> "Cond":
        if_false, if_true = map(Guarded, self.bodies)
        return Cond((if_false, if_true), self.operands + 1)

    def prepare(self, layouts: Sequence[TensorDescriptor], handler: Handler) -> Operation:
        inputs, outputs = layouts[1 : self.operands + 1], layouts[self.operands + 1 : -1]
        targets = range(len(inputs), len(inputs) + len(outputs))
        programs = [compiled(handler, body, inputs, outputs, targets) for body in self.bodies]
        return BranchOperation(programs, layouts, self.operands + 1)


@dataclass(frozen=True)
class Select(_Choice, Expandable):
    """Computes both bodies, and selects their results."""

    def expand(self, *inputs: Node) -> Sequence[Node]:
        condition, *operands = inputs
        if_false = Guarded(self.bodies[0])(*operands, ~condition)
        if_true = Guarded(self.bodies[1])(*operands, condition)
        return [where(condition, a, b) for a, b in zip(if_true, if_false)]
