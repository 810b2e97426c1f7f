"""A Program: a graph compiled to prepared operations, which can run on any buffers."""

from collections.abc import Sequence

from cudnnwrap.graph.op_kinds import Product
from cudnnwrap.graph.passes.branches import synchronize_branches
from cudnnwrap.graph.passes.memory import MemoryPlan
from cudnnwrap.graph.step import CallStep, KernelStep, LoweredGraph
from cudnnwrap.handler import Handler
from cudnnwrap.library.compound import in_sequence
from cudnnwrap.library.operation import Operation
from cudnnwrap.runtime.buffer import Buffer, addresses, allocate
from cudnnwrap.runtime.runtime import Work
from cudnnwrap.runtime.stream import BranchPlacement

_HOT_BYTES_ON_CPU, _HOT_BYTES_ON_GPU = 40 << 30, 4 << 40
"""Moving this much takes a second or two, of which compiling a few kernels is a small part."""


class Program:
    """What `link` makes of a lowered graph.

    Its buffers are numbered in this order: the inputs, the fault flag, the result buffers. The
    arena, which holds all temporaries and workspaces, comes last.
    """

    def __init__(
        self, handler: Handler, graph: LoweredGraph, operations: list[Operation], memory: MemoryPlan
    ) -> None:
        self._handler, self.graph, self.inputs, self.steps = (
            handler,
            graph,
            graph.inputs,
            graph.steps,
        )
        self.operations, self.memory = operations, memory
        self.hoisted, self.folds_are_valid = graph.hoisted, graph.folds_are_valid
        numbers = memory.numbers
        self.assigned = [numbers[target] for target in graph.assigned]
        """The numbers of the inputs that it writes."""
        self.results = [(numbers[ref.base], ref.offset, ref.descriptor) for ref in graph.results]
        """For each result: the number of its buffer, its offset there, and its layout."""
        self.can_fault = bool(graph.checks)
        """Whether it checks indices, and so may set the fault flag."""
        self.input_checks = {numbers[x]: check for x, check in graph.checks if x is not None}
        """By number, the inputs that are all indices, which the host can check before an upload."""

        generic_bytes = sum(
            ref.descriptor.nbytes
            for step in graph.steps
            if isinstance(step, KernelStep) and step.is_generic
            for ref in step.operands
        )
        hot_bytes = _HOT_BYTES_ON_GPU if handler.info.asynchronous else _HOT_BYTES_ON_CPU
        self.runs_until_hot = hot_bytes // generic_bytes + 1 if generic_bytes else 0
        """If it has generic kernels, after how many runs an exact compile will have paid."""

    def turns_hot(self) -> bool:
        """Counts a run of a program with generic kernels. True once it should be made exact."""
        self.runs_until_hot = max(self.runs_until_hot - 1, 0)
        return not self.runs_until_hot

    @property
    def has_side_effects(self) -> bool:
        return any(step.op.has_side_effects for step in self._calls())

    def allocate_results(self) -> list[Buffer]:
        return [self._handler.allocate(nbytes) for nbytes in self.memory.result_sizes]

    def run(self, given: Sequence[Buffer]) -> list[Buffer]:
        """Runs once, on the inputs and the fault flag. Returns new result buffers."""
        runtime, memory, results = given[-1]._runtime, self.memory, []
        for nbytes in memory.result_sizes:
            results.append(allocate(runtime, nbytes))
        arena = allocate(runtime, memory.arena_size) if memory.arena_size else None
        key = self, arena and arena.address, *addresses([*given, *results])
        with runtime.lock:
            # The pool hands out the same addresses again and again, so most calls were seen before.
            if (stream := runtime.fast_path_stream()) and (task := runtime.tasks.find(key)):
                for number in self.assigned:
                    given[number]._allocation.block.writes += 1
                stream._run(task)
                return results
            works = self.bind([*given, *results], arena)
            for work in works:
                work()
            if not any(work.needs_events or work.borrows for work in works):
                runtime.tasks.put(key, in_sequence([work.task for work in works]))
        return results

    def bind(self, buffers: Sequence[Buffer], arena: Buffer | None = None) -> list[Work]:
        """All steps, on the numbered `buffers` and an arena that lives as long as the steps do."""
        memory = self.memory
        if memory.arena_size:
            arena = arena or self._handler.allocate(memory.arena_size)
            buffers = [*buffers, arena]
        works = []
        for operation, spans, scratch in zip(self.operations, memory.spans, memory.workspaces):
            operands = [
                buffers[n].slice(at, nbytes) if at else buffers[n] for n, at, nbytes in spans
            ]
            workspace = None
            if arena and operation.workspace_size:
                workspace = arena.slice(scratch.offset, scratch.nbytes)
            works.append(operation.bind(*operands, workspace=workspace))
        return works

    def placements(self) -> list[BranchPlacement]:
        """How the steps may overlap in a captured graph. Empty if they run one after the other."""
        memory = self.memory
        if not any(memory.on_side_branch):
            return []
        reads = [spans[: len(step.reads)] for step, spans in zip(self.steps, memory.spans)]
        writes = [spans[len(step.reads) :] for step, spans in zip(self.steps, memory.spans)]
        return synchronize_branches(memory.on_side_branch, reads, writes)

    def _calls(self) -> list[CallStep]:
        return [step for step in self.steps if isinstance(step, CallStep)]

    @property
    def launches(self) -> int:
        """Of kernels, library calls and memsets."""
        return sum(operation.launches for operation in self.operations)

    @property
    def multiplications(self) -> int:
        """In convolutions and matrix products."""
        return sum(
            x.op.multiplications(x.node()) for x in self._calls() if isinstance(x.op, Product)
        )

    def traffic(self, products: bool) -> int:
        """The bytes read and written by convolutions and matrix products, or by the other steps."""
        total = 0
        for step, operation in zip(self.steps, self.operations):
            if products != (isinstance(step, CallStep) and isinstance(step.op, Product)):
                continue
            total += sum(ref.descriptor.nbytes for ref in [*set(step.reads), *set(step.writes)])
            if operation.launches > 1 and not products:  # partial sums are written, then read
                total += 2 * operation.workspace_size
        return total
