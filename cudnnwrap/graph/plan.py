"""A Plan: a program on fixed addresses, replayed as one captured graph."""

import itertools
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from cudnnwrap.base.descriptors import TensorDescriptor
from cudnnwrap.graph.direct_runs import DirectRuns
from cudnnwrap.graph.node import Node
from cudnnwrap.graph.passes.memory import ARENA, spans
from cudnnwrap.graph.profile import Profile, trace_target
from cudnnwrap.graph.program import Program
from cudnnwrap.graph.shared_buffers import SharedBuffer, SharedBuffers
from cudnnwrap.handler import Handler
from cudnnwrap.library.algorithm import Algorithm
from cudnnwrap.runtime.buffer import Buffer
from cudnnwrap.runtime.memory import MemoryBlock
from cudnnwrap.runtime.pool import size_class
from cudnnwrap.runtime.runtime import Work


@dataclass(slots=True)
class Binding:
    """A plan's steps on the memory that it has now."""

    buffers: list[Buffer]
    """Numbered as the program's."""
    arena: Buffer | None
    results: list[tuple[Buffer, TensorDescriptor]]
    graph: Callable[[], None] | None
    """Enqueues all steps as one launch."""
    works: list[Work] | None = None
    """One for each step. They are made when they are first needed."""
    has_run: bool = False
    direct: DirectRuns | None = None
    """For a jitted function whose arguments and results are small."""


class Plan:
    """A compiled function: a jitted function's `plan`, or the result of `cw.compile`.

    Printing it lists its steps, its buffers and its peak memory. You do not make one yourself.

    Args:
        handler: runs it.
        program: the compiled steps.
        inputs: for each of the program's inputs a buffer, or a shared one and the bytes it needs.
        flag: the buffer in which kernels report a bad index.
        names: of the inputs, for the printout.
        shared: gives the arena and the buffers of the results.

    Example:
        >>> f = cw.jit(lambda x, w: (cw.tanh(x) + 1) @ w)
        >>> y = f(cw.normal((4, 3)), cw.normal((3, 2)))
        >>> f.plan.steps
        ['kernel [4, 3]: tanh add', 'matmul']
    """

    cause: str | None = None
    """Why its jitted function's Python must run at every call, or None."""

    def __init__(
        self,
        handler: Handler,
        program: Program,
        inputs: Sequence[Buffer | tuple[SharedBuffer, int]],
        flag: Buffer,
        names: Sequence[str],
        shared: SharedBuffers,
    ) -> None:
        self.program, self._handler, self._names = program, handler, [*names, "the fault flag"]
        self._memory = [*inputs, flag]
        for number, nbytes in enumerate(program.graph.result_sizes):
            self._memory.append((shared.get(("result", number)), nbytes))
        self._flag, self._arena = flag, shared.get("arena")
        self._lane = 0
        """That of the stream whose shared buffers it takes."""
        self._binding: Binding | None = None
        """None until it first runs, so that its memory can be read before it takes any."""

    def _bind(self) -> Binding:
        program, arena_size = self.program, self.program.arena.size
        with self._handler._runtime.lock:
            buffers = [
                x if isinstance(x, Buffer) else x[0].on(self._lane).take(x[1], self)
                for x in self._memory
            ]
            arena = self._arena.on(self._lane).take(arena_size, self) if arena_size else None
            results = [
                (buffers[number].slice(offset, layout.nbytes), layout)
                for number, offset, layout in program.results
            ]
            graph = program.bind_as_graph(buffers, arena)
            works = None if graph else program.bind(buffers, arena)
            binding = self._binding = Binding(buffers, arena, results, graph, works)
        return binding

    def _works(self) -> list[Work]:
        binding = self._binding or self._bind()
        if binding.works is None:
            binding.works = self.program.bind(binding.buffers, binding.arena)
        return binding.works

    def _unbind(self) -> None:
        """Lets go of the shared buffers. The next run takes them anew."""
        self._binding = None

    def run_steps(self) -> None:
        """Enqueues the steps one by one. It is an `evaluator` for `cw.defaults`."""
        for work in self._works():
            work()

    def replay(self) -> None:
        """Enqueues all steps as one graph, which a GPU captures at the second run.

        It is the usual `evaluator` for `cw.defaults`.
        """
        binding = self._binding or self._bind()
        if binding.graph is not None:
            binding.graph()
        elif self._handler._runtime.capturing:
            self.run_steps()
        elif not binding.has_run:
            # The libraries load their kernels now, and a plan that runs once is never captured.
            self.run_steps()
            binding.has_run = True
        else:
            with self._handler._runtime.capture() as graph:
                self.run_steps()
                graph._placements = self.program.placements()
            binding.graph = graph.replay
            graph.replay()

    @property
    def steps(self) -> list[str]:
        """A label for each step: a library call, or a kernel's loop and the ops fused in it."""
        return [step.label for step in self.program.steps]

    @property
    def peak_memory(self) -> int:
        """The most bytes that the pool has in use for it, while it is called again and again.

        That counts the handler's variables; the plan's constants, arguments and temporaries; and
        the results of two calls, since `y = f(x)` still holds the last ones. It is known before the
        first call. If the handler holds nothing else, it is the `peak` of `memory_stats`, and so is
        enough as a `memory_limit`.
        """
        pool = self._handler._runtime.pool
        shared = sum(size_class(nbytes) for _, nbytes in self._shared_needs())
        return pool.bytes_of(self._fixed_blocks()) + shared + self._bytes_of_calls()

    def _fixed_blocks(self) -> set[MemoryBlock]:
        """The memory that it has from the start."""
        return {x._allocation.block for x in self._memory if isinstance(x, Buffer)}

    def _shared_needs(self) -> list[tuple[SharedBuffer, int]]:
        """What it takes when it is bound."""
        needs = [x for x in self._memory if not isinstance(x, Buffer)]
        return [*needs, (self._arena, size)] if (size := self.program.arena.size) else needs

    def _bytes_of_calls(self) -> int:
        """What its calls have in use besides."""
        return 0

    @property
    def algorithms(self) -> list[tuple[str, Algorithm]]:
        """For each convolution and matrix product, its label in `steps` and its algorithm."""
        return [
            (step.label, operation.algorithm)
            for step, operation in zip(self.program.steps, self.program.operations)
            if step.product
        ]

    def profile(self, runs: int = 5, trace: str | os.PathLike[str] | None = None) -> Profile:
        """Times each step on the arguments that were last copied in. No variable is changed.

        Args:
            runs: how often each step is timed.
            trace: a file to write a Chrome trace to, for Perfetto or `chrome://tracing`. Missing
                folders are made, and only an earlier trace is replaced.

        Returns:
            A list with a `(step, seconds)` pair for each step, with its shortest time. It prints as
            a table, with each step's layers, shapes and share, and the totals of each layer.

        Example:
            >>> f = cw.jit(layers.Sequential(layers.Linear(4, 2, bias=False)))
            >>> y = f(cw.normal((8, 4)))
            >>> [(row.step, row.layers, row.share) for row in f.plan.profile().rows]
            [('matmul', ['0 (Linear)'], 1.0)]
        """
        if trace is not None:
            trace_target(trace)
        times: list[list[float]] = []
        with self._handler._runtime.lock:
            binding, works = self._binding or self._bind(), self._works()
            written = [self._flag, *(binding.buffers[n] for n in self.program.graph.assigned)]
            backups = [self._handler.allocate(buffer.nbytes) for buffer in written]
            for backup, buffer in zip(backups, written):
                backup.copy_from(buffer)
            for _ in range(max(runs, 1)):
                events = [self._handler.stream.record()]
                try:
                    for work in works:
                        work()
                        events.append(self._handler.stream.record())
                finally:
                    for backup, buffer in zip(backups, written):
                        buffer.copy_from(backup)
                times.append([start.elapsed(end) for start, end in itertools.pairwise(events)])
        profile = Profile(self.program.steps, [min(each) for each in zip(*times)])
        if trace is not None:
            profile.write_trace(trace)
        return profile

    def to_dot(self, path: str | os.PathLike[str] | None = None) -> str:
        """Draws the steps and their buffers.

        Args:
            path: a file to write the drawing to.

        Returns:
            The drawing in Graphviz's language.
        """
        descriptions, flow = self._data_flow()
        lines = ["digraph plan {"]
        for name, text in descriptions.items():
            lines.append(f'  "{name}" [label={_quoted(f"{name} {text}")}];')
        for number, (label, (reads, writes)) in enumerate(zip(self.steps, flow), 1):
            lines.append(f"  step{number} [shape=box, label={_quoted(f'{number}. {label}')}];")
            lines += [f'  "{name}" -> step{number};' for name in reads]
            lines += [f'  step{number} -> "{name}";' for name in writes]
        text = "\n".join([*lines, "}", ""])
        if path is not None:
            Path(path).write_text(text, encoding="utf-8")
        return text

    def __repr__(self) -> str:
        (descriptions, flow), program = self._data_flow(), self.program
        lines = [
            f"Plan on {self._handler.device}: {len(flow)} steps, peak memory "
            f"{self.peak_memory:,} bytes ({program.arena.size:,} temporary)",
            f"{program.launches} launches; {program.multiplications:,} multiplications in "
            f"products, and {program.traffic(products=False):,} bytes moved outside them",
        ]
        if self.cause:
            lines.append(f"The function's Python runs at every call, since {self.cause}")
        rows = zip(self.steps, flow, program.graph.on_side_branch)
        for number, (label, (reads, writes), on_side_branch) in enumerate(rows, 1):
            branch = "side branch: " if on_side_branch else ""
            lines.append(f"{number:4}  {branch}{' '.join(writes)} = {label} ({' '.join(reads)})")
        lines += ["Buffers", *(f"{name:>6}  {text}" for name, text in descriptions.items())]
        return "\n".join(lines)

    def _data_flow(self) -> tuple[dict[str, str], list[tuple[list[str], list[str]]]]:
        """Each value's description by its short name, and the names each step reads and writes."""
        names: dict[Node, str] = {}
        descriptions, flow = {}, []
        graph, arena = self.program.graph, self.program.arena
        for step in graph.steps:
            for ref, (buffer, offset, _) in zip(step.operands, spans(graph, arena, step.operands)):
                if (value := ref.base) in names:
                    continue
                if buffer == ARENA:
                    role = f"temporary at {offset - ref.offset:,}"
                else:
                    role = self._names[buffer] if buffer < len(self._names) else "a result"
                names[value] = f"%{len(names)}"
                layout = graph.layouts[graph.numbers[value]]
                descriptions[names[value]] = (
                    f"{layout.dtype}{list(layout.shape)}, {layout.nbytes:,} bytes, {role}"
                )
            reads = list(dict.fromkeys(names[ref.base] for ref in step.reads))
            flow.append((reads, [names[ref.base] for ref in step.writes]))
        return descriptions, flow


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
