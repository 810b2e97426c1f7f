"""A graph compiled to prepared operations, which can run on any buffers."""

from collections.abc import Sequence

from cudnnwrap.base.descriptors import dense
from cudnnwrap.base.enums import DataType
from cudnnwrap.base.gc_pause import collector_paused
from cudnnwrap.graph.node import LibraryCall, Node, Product, placeholder
from cudnnwrap.graph.ops.elementwise import Cast, CheckIndices
from cudnnwrap.graph.passes.anchors import choose_anchors
from cudnnwrap.graph.passes.assignments import Assignment, assign
from cudnnwrap.graph.passes.branches import choose_branch, order_branches
from cudnnwrap.graph.passes.epilogues import use_epilogues
from cudnnwrap.graph.passes.fusion import Step, fuse
from cudnnwrap.graph.passes.launches import share_launches
from cudnnwrap.graph.passes.lowering import Place
from cudnnwrap.graph.passes.memory import place_temporaries
from cudnnwrap.graph.passes.padding import pad_channels
from cudnnwrap.graph.passes.simplify import simplify
from cudnnwrap.handler import Handler
from cudnnwrap.ir.kernel import Kernel
from cudnnwrap.library.composite import in_sequence
from cudnnwrap.library.operation import Operation
from cudnnwrap.runtime.buffer import Buffer, addresses, allocate
from cudnnwrap.runtime.pool import padded
from cudnnwrap.runtime.runtime import Work
from cudnnwrap.runtime.stream import BranchPlacement

FAULT_FLAG = dense((2,), DataType.INT64)
"""Zeros, or a check's code and the index that failed it."""


class Program:
    """Computes `results` from `inputs`, then does the `assignments` to some of those.

    Its memories are numbered: the inputs, the fault flag, one for each of `fresh`, the arena.
    """

    @collector_paused()
    def __init__(
        self,
        handler: Handler,
        inputs: Sequence[Node],
        results: Sequence[Node],
        assignments: Sequence[Assignment] = (),
        fused: bool = True,
        timed: bool = False,
        replayed: bool = False,
    ) -> None:
        roots = simplify([*results, *(value for _, value in assignments)])
        roots = for_libraries(roots, handler) if fused else roots
        results, values = roots[: len(results)], roots[len(results) :]
        assignments = [(x, value) for (x, _), value in zip(assignments, values) if value is not x]
        flag = placeholder(FAULT_FLAG)
        anchors = choose_anchors(results, values, handler.info, fused)
        last = assign(assignments, anchors, flag)
        self.steps = (
            fuse(anchors, flag, {p.base for step in last for p in step.places}, fused) + last
        )
        if fused:
            self.steps = share_launches(self.steps, handler.kernels.share_of_launch)
        self.operations = [_prepare(step, handler) for step in self.steps]
        if timed:
            self.operations = [handler.fastest(operation) for operation in self.operations]
        self._handler = handler
        self.on_side_branch = [False] * len(self.steps)
        """For each step, whether it runs on the graph's side branch."""
        if replayed and fused and handler.info.branches:
            self.on_side_branch = choose_branch(self.steps)

        given = {node: number for number, node in enumerate([*inputs, flag])}
        fresh = list(dict.fromkeys(x.base for x in results if x.base not in given))
        numbers = given | {node: number for number, node in enumerate(fresh, len(given))}
        offsets, temporaries = place_temporaries(self.steps, set(numbers), self.on_side_branch)
        self.fresh = [node.descriptor.nbytes for node in fresh]
        self._workspaces = [0, 0]  # of the main branch, and of the side
        for operation, on_side_branch in zip(self.operations, self.on_side_branch):
            self._workspaces[on_side_branch] = max(
                self._workspaces[on_side_branch], padded(operation.workspace_size)
            )
        self.workspace_size = sum(self._workspaces)
        self.arena_size = self.workspace_size + temporaries

        def locate(place: Place) -> tuple[int, int, int]:
            start = 0 if place.base in numbers else self.workspace_size + offsets[place.base]
            return numbers.get(place.base, -1), start + place.offset, place.descriptor.nbytes

        self.operands = [list(map(locate, step.places)) for step in self.steps]
        """For each step's operands: the number of the memory, or -1, the offset and the size."""
        self.assigned = [given[target] for target, _ in assignments]
        self.results = [(numbers[x.base], x.offset, x.descriptor) for x in results]
        """For each result: the number of its memory, its offset there, and its descriptor."""
        checks = [
            (node.inputs[0], node.op) for node in anchors.nodes if isinstance(node.op, CheckIndices)
        ]
        self.ordered = any(node.op.ordered for node in anchors.nodes)
        self.can_fault = bool(checks)
        self.checks = [
            (given[source.base], op)
            for x, op in checks
            for source in [x.inputs[0] if isinstance(x.op, Cast) else x]
            if source.base in given and source.size == source.base.size
        ]
        """The inputs that are checked as a whole, by number, with their checks."""

    def allocate(self) -> list[Buffer]:
        """The memories that follow the fault flag."""
        return [self._handler.allocate(nbytes) for nbytes in self.fresh]

    def run(self, given: Sequence[Buffer]) -> list[Buffer]:
        """Once, on the inputs and the fault flag. Returns the memories that follow those."""
        runtime, fresh = given[-1].runtime, []
        for nbytes in self.fresh:
            fresh.append(allocate(runtime, nbytes))
        arena = allocate(runtime, self.arena_size) if self.arena_size else None
        key = self, arena and arena.address, *addresses([*given, *fresh])
        with runtime.lock:
            # The pool hands out the same addresses again and again, so most calls were seen before.
            if (stream := runtime.free_stream()) and (task := runtime.tasks.find(key)):
                for number in self.assigned:
                    given[number].lease.block.writes += 1
                stream.run(task)
                return fresh
            works = self.bind([*given, *fresh], arena)
            for work in works:
                work()
            if not any(work.seen_outside or work.borrows for work in works):
                runtime.tasks.put(key, in_sequence([work.task for work in works]))
        return fresh

    def bind(self, memories: Sequence[Buffer], arena: Buffer | None = None) -> list[Work]:
        """All steps, on `memories` and an arena that lives as long as they do."""
        arena = arena or (self._handler.allocate(self.arena_size) if self.arena_size else None)
        main, side = self._workspaces
        workspaces = [arena.slice(0, main), arena.slice(main, side)] if arena else []
        memories = [*memories, arena] if arena else memories
        return [
            operation.bind(
                *[
                    memories[n].slice(offset, nbytes) if offset else memories[n]
                    for n, offset, nbytes in operands
                ],
                workspace=workspaces[on_side_branch] if operation.workspace_size else None,
            )
            for operation, operands, on_side_branch in zip(
                self.operations, self.operands, self.on_side_branch
            )
        ]

    def placements(self) -> list[BranchPlacement]:
        """How the steps may overlap in a graph."""
        if not any(self.on_side_branch):
            return []
        splits = [(spans, len(x.inputs)) for spans, x in zip(self.operands, self.operations)]
        reads, writes = [s[:at] for s, at in splits], [s[at:] for s, at in splits]
        return order_branches(self.on_side_branch, reads, writes)

    @property
    def launches(self) -> int:
        """Kernels, library calls and memsets."""
        return sum(operation.launches for operation in self.operations)

    @property
    def multiplications(self) -> int:
        """In convolutions and matrix products."""
        calls = [step.what for step in self.steps if isinstance(step.what, Node)]
        return sum(x.op.multiplications(x) for x in calls if isinstance(x.op, Product))

    def traffic(self, products: bool) -> int:
        """The bytes read and written by convolutions and matrix products, or by the other steps."""
        total = 0
        for step, operation in zip(self.steps, self.operations):
            if (isinstance(step.what, Node) and isinstance(step.what.op, Product)) == products:
                split = len(operation.inputs)
                for places in (step.places[:split], step.places[split:]):
                    total += sum(place.descriptor.nbytes for place in set(places))
                if operation.launches > 1 and not products:  # partial sums
                    total += 2 * operation.workspace_size
        return total


def for_libraries(roots: Sequence[Node], handler: Handler) -> list[Node]:
    """The same values, by library calls that do as much as they can, as fast as they can."""
    return pad_channels(use_epilogues(roots, handler), handler.info.tensor_cores)


def _prepare(step: Step, handler: Handler) -> Operation:
    if isinstance(step.what, Kernel):
        return handler.kernels.loop(step.what)
    if isinstance(step.what, tuple):
        return handler.kernels.launch_together(step.what)
    assert isinstance(step.what.op, LibraryCall)
    return step.what.op.prepare(step.what, handler)
