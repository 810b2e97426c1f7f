"""A loop that carries values from step to step. Its body is compiled once, for any length."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from cudnnwrap.base.descriptors import TensorDescriptor, dense
from cudnnwrap.graph.control.body import (
    BodySummary,
    ControlOp,
    Guarded,
    compiled,
    summary_of,
    types_of,
)
from cudnnwrap.graph.control.operations import LoopOperation
from cudnnwrap.graph.derivatives import pull_back
from cudnnwrap.graph.node import Batch, Cotangents, Node, NodeFunction, ValueType
from cudnnwrap.graph.ops.layout import move_axes, packed
from cudnnwrap.graph.ops.reduction import zeros
from cudnnwrap.handler import Handler
from cudnnwrap.library.operation import Operation


@dataclass(frozen=True)
class Scan(ControlOp):
    """From the first carries, the sequences and the shared values, to the last carries and stacks.

    The body takes the carries, one item of each sequence, and the shared values. It gives the new
    carries and one item of each stack. The last stacks hold each step's old carries, for `vjp`.
    """

    body: NodeFunction
    carries: int
    sequences: int
    shared: int
    length: int
    reverse: bool
    used: frozenset[int] | None = None
    """If it is known, the outputs that are read. Any other stack is left empty."""

    def _summary(self, inputs: Sequence[Node]) -> BodySummary:
        types = types_of(inputs)
        for at in range(self.carries, self.carries + self.sequences):
            types[at] = inputs[at].shape[1:], inputs[at].dtype
        return summary_of(self.body, *types)

    def infer_outputs(self, *inputs: Node) -> Sequence[ValueType]:
        types = self._summary(inputs).results
        return types[: self.carries] + [
            ((self.length if self.used is None or number in self.used else 0, *shape), dtype)
            for number, (shape, dtype) in enumerate(types[self.carries :], self.carries)
        ]

    def vjp_outputs(self, node: Node, cotangents: Cotangents, wanted: Sequence[bool]) -> Cotangents:
        """A scan the other way, which computes each step again from its old carries."""
        count, first_shared = self.carries, self.carries + self.sequences
        outputs, inputs = self.outputs(node), node.inputs
        needed = self._needed(inputs, cotangents, wanted)
        if not any(needed):
            return [None] * len(inputs)
        of_carries = [
            zeros(x.shape, x.dtype) if g is None else g
            for x, g in itertools.compress(zip(inputs[:count], cotangents), needed)
        ]
        shared = list(itertools.compress(inputs[first_shared:], needed[first_shared:]))
        totals = [zeros(x.shape, x.dtype.widened) for x in shared]
        has_cotangent = tuple(g is not None for g in cotangents[count:])
        sequences = [
            *(g for g in cotangents[count:] if g is not None),
            *outputs[len(outputs) - count :],
            *inputs[count:first_shared],
        ]
        body = _StepBack(self.body, count, first_shared, needed, has_cotangent)
        carries = [*of_carries, *totals]
        found = scan(body, carries, sequences, inputs[first_shared:], self.length, not self.reverse)
        totals = [g.astype(x.dtype) for g, x in zip(found[len(of_carries) :], shared)]
        in_order = iter([*found[: len(of_carries)], *found[len(carries) :], *totals])
        return [next(in_order) if is_needed else None for is_needed in needed]

    def _needed(
        self, inputs: Sequence[Node], cotangents: Cotangents, wanted: Sequence[bool]
    ) -> tuple[bool, ...]:
        """For each input, whether it lies between a wanted input and a given cotangent.

        Any other carry would get a cotangent of zeros, which an infinite slope turns into NaN.
        """
        reaches = self._summary(inputs).reaches
        active = self._propagated(reaches, wanted)
        given = [at for at, g in enumerate(cotangents) if g is not None]
        carried = {at for at in given if at < self.carries}
        reached = carried.union(*(reaches[at] for at in given))
        for _ in range(self.carries):
            reached = reached.union(*(reaches[at] for at in reached if at < self.carries))
        return tuple(
            active[at] and at in reached and x.dtype.is_inexact for at, x in enumerate(inputs)
        )

    def _propagated(
        self, sources: Sequence[frozenset[int]], marks: Sequence[bool]
    ) -> tuple[bool, ...]:
        """The inputs' `marks`, with each carry marked that a marked input leads to in any steps."""
        marked = {at for at, is_marked in enumerate(marks) if is_marked}
        while more := {at for at in range(self.carries) if sources[at] & marked} - marked:
            marked |= more
        return tuple(at in marked for at in range(len(marks)))

    def batch(self, node: Node, batch: Batch) -> list[Node]:
        count, first_shared = self.carries, self.carries + self.sequences
        summary = self._summary(node.inputs)
        has_axis = self._propagated(summary.reads, batch.has_axis)
        results = has_axis[:count] + summary.with_axis(has_axis)[count:]
        inputs = [
            a if is_batched else b for a, b, is_batched in zip(batch.inputs, batch.given, has_axis)
        ]
        for at in range(count, first_shared):
            if has_axis[at]:
                inputs[at] = move_axes(inputs[at], 0, 1, 1)
        outputs = replace(self, body=batch.mapped(self.body, has_axis, results)).results(*inputs)
        return [
            move_axes(y, 1, 1, 0) if at >= count and results[at] else y
            for at, y in enumerate(outputs)
        ]

    def can_fault(self, node: Node) -> bool:
        return self._summary(node.inputs).can_fault

    def guarded(self) -> "Scan":
        return replace(self, body=Guarded(self.body), shared=self.shared + 1)

    def keeping(self, used: frozenset[int]) -> "Scan":
        return replace(self, used=used)

    def readable_inputs(self, *inputs: Node) -> Sequence[Node]:
        first_shared = self.carries + self.sequences
        return [*map(packed, inputs[:first_shared]), *inputs[first_shared:]]

    def prepare(self, layouts: Sequence[TensorDescriptor], handler: Handler) -> Operation:
        count, first_shared = self.carries, self.carries + self.sequences
        first_output = first_shared + self.shared
        carries, stacks = layouts[first_output:][:count], layouts[first_output + count : -1]
        items = [dense(x.shape[1:], x.dtype) for x in layouts[count:first_shared]]
        inputs = [*carries, *items, *layouts[first_shared:first_output]]
        outputs = [dense(y.shape[1:], y.dtype) for y in stacks if y.size]
        numbers = itertools.count(len(inputs))
        targets = [*range(count), *(next(numbers) if y.size else None for y in stacks)]
        program = compiled(handler, self.body, inputs, outputs, targets)
        steps = range(self.length)[:: -1 if self.reverse else 1]
        return LoopOperation(program, layouts, count, self.sequences, self.shared, steps)


def scan(
    body: NodeFunction,
    carries: Sequence[Node],
    sequences: Sequence[Node],
    shared: Sequence[Node],
    length: int,
    reverse: bool = False,
) -> list[Node]:
    """The last carries, and then a stack of each of the body's further results."""
    count, inputs = len(carries), [*carries, *sequences, *shared]
    op = Scan(_WithOldCarries(body, count), count, len(sequences), len(shared), length, reverse)
    if length:
        outputs = op.results(*inputs)
    else:
        outputs = [*carries, *(zeros(*each) for each in op.infer_outputs(*inputs)[count:])]
    return outputs[: len(outputs) - count]


@dataclass(frozen=True)
class _WithOldCarries:
    body: NodeFunction
    carries: int

    def __call__(self, *inputs: Node) -> list[Node]:
        return [*self.body(*inputs), *inputs[: self.carries]]


@dataclass(frozen=True)
class _StepBack:
    """The body of a scan's derivative.

    It carries the cotangents of the carries, and the sums of those of the shared values. Its items
    are the given cotangents of the stacks, and then what the forward step took.
    """

    forward: NodeFunction
    carries: int
    first_shared: int
    needed: tuple[bool, ...]
    """For each input of `forward`, whether its cotangent is."""
    has_cotangent: tuple[bool, ...]
    """For each stack."""

    def __call__(self, *nodes: Node) -> list[Node]:
        rest, of_carries = iter(nodes), self.needed[: self.carries]
        cotangents = [next(rest) if is_given else None for is_given in of_carries]
        totals = [next(rest) for is_needed in self.needed[self.first_shared :] if is_needed]
        cotangents += [next(rest) if is_given else None for is_given in self.has_cotangent]
        found = pull_back(self.forward, list(rest), cotangents, self.needed)
        first_item, first_total = sum(of_carries), len(found) - len(totals)
        totals = [total + g for total, g in zip(totals, found[first_total:])]
        return [*found[:first_item], *totals, *found[first_item:first_total]]
