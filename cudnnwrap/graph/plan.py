"""A Plan: a program on memory of its own, replayed as one graph."""

import itertools
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from cudnnwrap.graph.node import Node
from cudnnwrap.graph.program import Program
from cudnnwrap.handler import Handler
from cudnnwrap.runtime.buffer import Buffer
from cudnnwrap.runtime.runtime import Graph


class Timing(NamedTuple):
    step: str
    seconds: float


class Plan:
    """A compiled function. Printing it lists its steps, its buffers and its peak memory."""

    cause: str | None = None
    """Why the latest call of its jitted function ran the Python, if no replay can do without."""

    def __init__(
        self,
        handler: Handler,
        program: Program,
        inputs: Sequence[Buffer],
        flag: Buffer,
        names: Sequence[str],
    ) -> None:
        self.program, self._handler, self._names = program, handler, [*names, "the fault flag"]
        self._memories = [*inputs, flag, *program.allocate()]
        self._changed = [flag, *(inputs[number] for number in program.assigned)]
        self._results = [
            (self._memories[number].slice(offset, descriptor.nbytes), descriptor)
            for number, offset, descriptor in program.results
        ]
        self._works = program.bind(self._memories)
        self._graph: Graph | None = None

    def run_steps(self) -> None:
        """An evaluator: enqueues the steps one by one."""
        for work in self._works:
            work()

    def replay(self) -> None:
        """The usual evaluator: one launch of a graph."""
        if self._graph is not None:
            self._graph.replay()
            return
        self.run_steps()  # so that the libraries have loaded their kernels by the capture
        with self._handler.capture() as graph:
            self.run_steps()
            graph.placements = self.program.placements()
        self._graph = graph

    @property
    def steps(self) -> list[str]:
        """Each library call, and each kernel with its loop and the ops that are fused in it."""
        return [step.label for step in self.program.steps]

    @property
    def peak_memory(self) -> int:
        """In bytes: its inputs, variables among them, its results and its temporaries."""
        return self.program.arena_size + sum(memory.nbytes for memory in self._memories)

    def profile(self, runs: int = 5) -> list[Timing]:
        """Each step's shortest time, on the latest arguments. No variable is changed."""
        saved = [self._handler.allocate(memory.nbytes) for memory in self._changed]
        times: list[list[float]] = []
        with self._memories[0].runtime.lock:
            for copy, memory in zip(saved, self._changed):
                copy.copy_from(memory)
            for _ in range(max(runs, 1)):
                events = [self._handler.stream.record()]
                try:
                    for work in self._works:
                        work()
                        events.append(self._handler.stream.record())
                finally:
                    for copy, memory in zip(saved, self._changed):
                        memory.copy_from(copy)
                times.append([start.elapsed(end) for start, end in itertools.pairwise(events)])
        return [Timing(step, min(each)) for step, each in zip(self.steps, zip(*times))]

    def _flow(self) -> tuple[dict[Node, tuple[str, str]], list[tuple[list[str], list[str]]]]:
        """Each value's short name and description, and what each step reads and writes."""
        program, flow = self.program, []
        values: dict[Node, tuple[str, str]] = {}
        for step, operation, located in zip(program.steps, program.operations, program.operands):
            for place, (number, offset, _) in zip(step.places, located):
                if place.base not in values:
                    names = self._names[number : number + 1] or ["a result"]
                    role = f"temporary at {offset - place.offset:,}" if number < 0 else names[0]
                    kind = f"{place.base.dtype}{list(place.base.shape)}"
                    nbytes = place.base.descriptor.nbytes
                    values[place.base] = f"%{len(values)}", f"{kind}, {nbytes:,} bytes, {role}"
            used, split = [values[place.base][0] for place in step.places], len(operation.inputs)
            flow.append((list(dict.fromkeys(used[:split])), used[split:]))
        return values, flow

    def to_dot(self, path: str | os.PathLike[str] | None = None) -> str:
        """The steps and their buffers in Graphviz's language, also written to `path` if given."""
        (values, flow), lines = self._flow(), ["digraph plan {"]
        for name, text in values.values():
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
        (values, flow), program = self._flow(), self.program
        lines = [
            f"Plan on {self._handler.device}: {len(flow)} steps, peak memory "
            f"{self.peak_memory:,} bytes ({program.arena_size:,} temporary)",
            f"{program.launches} launches; {program.multiplications:,} multiplications in "
            f"products, and {program.traffic(products=False):,} bytes moved outside them",
        ]
        if self.cause:
            lines.append(f"The function's Python runs at every call, since {self.cause}")
        for number, (label, (reads, writes)) in enumerate(zip(self.steps, flow), 1):
            branch = "  " + "aside: " * program.on_side_branch[number - 1]
            lines.append(f"{number:4}{branch}{' '.join(writes)} = {label} ({' '.join(reads)})")
        return "\n".join([*lines, "Buffers", *(f"{n:>6}  {text}" for n, text in values.values())])


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
