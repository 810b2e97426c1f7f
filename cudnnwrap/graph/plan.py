"""A Plan: a program on memory of its own, replayed as one graph."""

from collections.abc import Sequence

from cudnnwrap.core.buffer import Buffer
from cudnnwrap.core.runtime import Graph
from cudnnwrap.graph.program import Program
from cudnnwrap.handler import Handler


class Plan:
    """A compiled function. Printing it lists its steps."""

    def __init__(
        self, handler: Handler, program: Program, inputs: Sequence[Buffer], flag: Buffer
    ) -> None:
        self.program, self._handler = program, handler
        memories = [*inputs, flag, *program.allocate()]
        self.results = [
            (memories[number].slice(offset, descriptor.nbytes), descriptor)
            for number, offset, descriptor in program.results
        ]
        """Where a run leaves its results, until the next."""
        self._works = program.bind(memories)
        self._graph: Graph | None = None

    def run(self) -> None:
        if self._graph is not None:
            self._graph.replay()
            return
        # The first run is direct, so that the libraries have loaded their kernels by the capture.
        for work in self._works:
            work()
        with self._handler.capture() as graph:
            for work in self._works:
                work()
        self._graph = graph

    @property
    def steps(self) -> list[str]:
        return [step.label for step in self.program.steps]

    def __repr__(self) -> str:
        title = (
            f"Plan on {self._handler.device}: {len(self.steps)} steps, "
            f"{self.program.arena_size:,} bytes of temporary memory"
        )
        return "\n".join([title, *(f"{n:4}  {step}" for n, step in enumerate(self.steps, 1))])
