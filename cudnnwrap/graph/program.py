"""A Program: a graph compiled to prepared operations, which can run on any buffers."""

import functools
from collections.abc import Iterator, Sequence

from cudnnwrap.base.descriptors import ALIGNMENT
from cudnnwrap.base.enums import MemoryKind
from cudnnwrap.graph import nvtx_ranges
from cudnnwrap.graph.passes.branches import synchronize_branches
from cudnnwrap.graph.passes.memory import Arena, spans
from cudnnwrap.graph.step import CallStep, LoweredGraph
from cudnnwrap.handler import Handler
from cudnnwrap.library.compound import in_sequence
from cudnnwrap.library.operation import Operation
from cudnnwrap.runtime.buffer import Buffer, allocate, part_of
from cudnnwrap.runtime.pool import Allocation
from cudnnwrap.runtime.runtime import Runtime, Work
from cudnnwrap.runtime.stream import BranchPlacement, Stream, Task

_HOT_BYTES_ON_CPU, _HOT_BYTES_ON_GPU = 40 << 30, 4 << 40
"""Moving this much takes a second or two, of which compiling a few kernels is a small part."""
_RUNS_BEFORE_CACHING = 16
"""A program from a template may serve only one training step. A cached task would keep it alive."""
_SMALL_ARENA = 1 << 16
"""On the CPU, programs with up to this many bytes of temporaries reuse one arena. They are so quick
that taking one from the pool would be a large part of their time."""


class Program:
    """What `link` makes of a lowered graph. It runs on buffers that are numbered as the graph's."""

    def __init__(
        self, handler: Handler, graph: LoweredGraph, operations: list[Operation], arena: Arena
    ) -> None:
        self._handler, self.graph, self.operations, self.arena = handler, graph, operations, arena
        self.inputs, self.steps, self.results = graph.inputs, graph.steps, graph.results
        self.only_views = not operations and not graph.result_sizes
        """Whether a run would do nothing, since its results are views of its inputs."""
        self.can_fault = graph.can_fault
        self._runs_until_cached = _RUNS_BEFORE_CACHING if graph.is_template else 0
        is_gpu = handler.info.asynchronous
        self._has_ranges = is_gpu and nvtx_ranges.is_tool_attached()
        self._has_small_arena = 0 < arena.size <= _SMALL_ARENA and not is_gpu
        hot_bytes = _HOT_BYTES_ON_GPU if is_gpu else _HOT_BYTES_ON_CPU
        self.runs_until_hot = graph.generic_bytes and hot_bytes // graph.generic_bytes + 1
        """If it has generic kernels, after how many runs an exact compile will have paid."""

    def turns_hot(self) -> bool:
        """Counts a run of a program with generic kernels. True once it should be made exact."""
        self.runs_until_hot = max(self.runs_until_hot - 1, 0)
        return not self.runs_until_hot

    @property
    def has_side_effects(self) -> bool:
        return any(step.op.has_side_effects for step in self._calls())

    @functools.cached_property
    def unread_inputs(self) -> set[int]:
        """The numbers of those whose buffers make no difference."""
        used = {self.graph.numbers[ref.base] for step in self.steps for ref in step.operands}
        return set(range(len(self.inputs))) - used - {number for number, _, _ in self.results}

    def allocate_results(self) -> list[Buffer]:
        return [self._handler.allocate(nbytes) for nbytes in self.graph.result_sizes]

    def run(self, given: Sequence[Buffer]) -> list[Buffer]:
        """Runs once, on the inputs and the fault flag. Returns new result buffers."""
        runtime = given[-1]._runtime
        key: list[object] = [self]
        for buffer in given:
            key.append(buffer._held and buffer.address)  # None if it is closed
        results = []
        for nbytes in self.graph.result_sizes:
            allocation = runtime.allocate(nbytes)
            key.append(address := allocation.block.address)
            results.append(Buffer(runtime, allocation, address, nbytes))
        with runtime.lock:
            if (stream := runtime.fast_path_stream()) is None:
                for work in self.bind([*given, *results]):
                    work()
                return results
            arena, spares = None, runtime.spare_arenas
            if self._has_small_arena:
                arena = spares.pop() if spares else _small_arena(runtime)
            elif self.arena.size:
                arena = allocate(runtime, self.arena.size)
            key.append(arena and arena.address)
            # The pool hands out the same addresses again and again, so most calls were seen before.
            if task := runtime.tasks.find(tuple(key)):
                for number in self.graph.assigned:
                    given[number]._allocation.block.writes += 1
                stream._run(task)
            elif task := self._run_on_new_addresses([*given, *results], arena, stream):
                if self._runs_until_cached:
                    self._runs_until_cached -= 1
                else:
                    runtime.tasks.put(tuple(key), task)
            if self._has_small_arena:
                spares.append(arena)
        return results

    def _run_on_new_addresses(
        self, buffers: list[Buffer], arena: Buffer | None, stream: Stream
    ) -> Task | None:
        """Runs all steps. Returns one task that does so again, unless they need ordering."""
        runtime = buffers[-1]._runtime
        if self.needs_checks(buffers):
            works = self.bind(buffers, arena)
            for work in works:
                work()
            if any(work.needs_events or work.borrows for work in works):
                return None
            return _joined([work.task for work in works], stream, runtime)
        for number in self.graph.assigned:
            buffers[number]._allocation.block.writes += 1
        stream._run(task := _joined(self.unchecked_tasks(buffers, arena), stream, runtime))
        return task

    def needs_checks(self, buffers: Sequence[Buffer]) -> bool:
        """Whether its steps must be bound to these buffers one by one, with all checks."""
        return self.graph.has_foreign_calls or not need_no_checks(buffers, buffers[-1]._runtime)

    def unchecked_tasks(self, buffers: Sequence[Buffer], arena: Buffer | None) -> list[Task]:
        """A task for each step, unless it `needs_checks`."""
        tasks = [
            operation.task(operands, workspace, 1.0, operation.default_beta or 0.0)
            for operation, operands, workspace in self._operands(buffers, arena)
        ]
        return list(map(nvtx_ranges.in_range, self.steps, tasks)) if self._has_ranges else tasks

    def bind_as_graph(self, buffers: Sequence[Buffer], arena: Buffer | None) -> Work | None:
        """All steps as one work, where that takes no capture: on the CPU, and on pooled memory."""
        runtime = buffers[-1]._runtime
        if runtime.asynchronous or self.needs_checks(buffers):
            return None
        written = [
            *(buffers[number] for number in self.graph.assigned),
            *buffers[len(self.inputs) :],
        ]
        task = _joined(self.unchecked_tasks(buffers, arena), runtime.stream, runtime)
        reads = [x._allocation for x in buffers[: len(self.inputs)]]
        return Work(runtime, task, reads, [x._allocation for x in (*written, arena) if x])

    def task(self, buffers: Sequence[Buffer], arena: Buffer | None) -> Task:
        """All steps as one task, for an operation of which they are a part."""
        runtime = buffers[-1]._runtime
        return _joined([work.task for work in self.bind(buffers, arena)], runtime.stream, runtime)

    def bind(self, buffers: Sequence[Buffer], arena: Buffer | None = None) -> list[Work]:
        """All steps, on the numbered `buffers` and an arena that lives as long as the steps do."""
        if self.arena.size:
            arena = arena or self._handler.allocate(self.arena.size)
        works = [
            operation.bind(*operands, workspace=workspace)
            for operation, operands, workspace in self._operands(buffers, arena)
        ]
        if self._has_ranges:
            for step, work in zip(self.steps, works):
                work.task = nvtx_ranges.in_range(step, work.task)
        return works

    def _operands(
        self, buffers: Sequence[Buffer], arena: Buffer | None
    ) -> Iterator[tuple[Operation, list[Buffer], Buffer | None]]:
        """Each step's operation, with its buffers and its workspace."""
        graph, numbers = self.graph, self.graph.numbers
        if temporaries := self.arena.temporaries:  # without an arena, they are all empty
            buffers = [*buffers, *[part_of(arena or buffers[-1], *span) for span in temporaries]]
        for step, operation, branch in zip(graph.steps, self.operations, graph.on_side_branch):
            operands = []
            for base, offset, layout, _ in step.reads + step.writes:
                buffer = buffers[numbers[base]]
                operands.append(part_of(buffer, offset, layout.nbytes) if offset else buffer)
            workspace = None
            if arena and operation.workspace_size:
                workspace = part_of(arena, *self.arena.workspaces[branch])
            yield operation, operands, workspace

    def placements(self) -> list[BranchPlacement]:
        """How the steps may overlap in a captured graph. Empty if they run one after the other."""
        graph = self.graph
        if not any(graph.on_side_branch):
            return []
        reads = [spans(graph, self.arena, step.reads) for step in graph.steps]
        writes = [spans(graph, self.arena, step.writes) for step in graph.steps]
        return synchronize_branches(graph.on_side_branch, reads, writes)

    def _calls(self) -> list[CallStep]:
        return [step for step in self.steps if isinstance(step, CallStep)]

    @property
    def launches(self) -> int:
        """Of kernels, library calls and memsets."""
        return sum(operation.launches for operation in self.operations)

    @property
    def multiplications(self) -> int:
        """In convolutions and matrix products, those of attention and recurrent networks too."""
        return sum(
            x.op.multiplications([ref.descriptor for ref in x.operands]) for x in self._calls()
        )

    def traffic(self, products: bool) -> int:
        """The bytes read and written by convolutions and matrix products, or by the other steps."""
        total = 0
        for step, operation in zip(self.steps, self.operations):
            if products != bool(step.product):
                continue
            total += step.traffic
            if operation.launches > 1 and not products:  # partial sums are written, then read
                total += 2 * operation.workspace_size
        return total


def _small_arena(runtime: Runtime) -> Buffer:
    block = runtime.memory.allocate(_SMALL_ARENA, MemoryKind.DEVICE)
    return Buffer(runtime, Allocation(block, None), block.address, block.nbytes)


def need_no_checks(buffers: Sequence[Buffer], runtime: Runtime) -> bool:
    """Whether all are open, aligned and its pool's, and the host never waits for work on them."""
    is_gpu = runtime.asynchronous
    for buffer in buffers:
        if buffer._held is None or buffer._runtime is not runtime or buffer.address % ALIGNMENT:
            return False
        block = buffer._held.block
        if block.borrowed or (is_gpu and block.host is not None):
            return False
    return True


def _joined(tasks: list[Task], stream: Stream, runtime: Runtime) -> Task:
    """On the CPU, a graph costs little to build, and runs compiled steps in one call."""
    if runtime.asynchronous or len(tasks) == 1:
        return in_sequence(tasks)
    return stream._build_graph(tasks, ())
