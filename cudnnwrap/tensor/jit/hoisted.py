"""The values that were hoisted out of a plan, such as bfloat16 copies and folded filters."""

from cudnnwrap.graph.compile import compile_graph
from cudnnwrap.graph.node import Node, ancestry
from cudnnwrap.graph.program import Program
from cudnnwrap.runtime.buffer import Buffer
from cudnnwrap.tensor.context import TensorContext


class HoistedValues:
    """Keeps the hoisted values of `program` up to date with the `buffers` of its other inputs."""

    def __init__(
        self, context: TensorContext, program: Program, buffers: dict[Node, Buffer]
    ) -> None:
        roots = list(program.hoisted.values())
        if program.folds_are_valid is not None:
            roots.append(program.folds_are_valid)
        sources = [node for node in ancestry(roots) if node in buffers]
        self._context, self._program = context, compile_graph(context.handler, sources, roots)
        self._buffers = [*(buffers[node] for node in sources), context.fault_flag]
        self._buffers += self._program.allocate_results()
        results = [(self._buffers[number], layout) for number, _, layout in self._program.results]
        self.buffers = {node: buffer for node, (buffer, _) in zip(program.hoisted, results)}
        self._validity = None if program.folds_are_valid is None else results[-1]
        self.folds_are_valid = True
        self._source_blocks = [buffers[node]._allocation.block for node in sources]
        self._writes_seen: int | None = None

    def refresh(self) -> None:
        """Computes them again if a source may have been written since `mark_current`."""
        if self._writes_seen is not None and self._writes_seen == self._count_writes():
            return
        for work in self._program.bind(self._buffers):
            work()
        if self._validity and not self._context.fault_flag._runtime.capturing:
            buffer, layout = self._validity
            self.folds_are_valid = bool(buffer.read(layout))

    def mark_current(self) -> None:
        """For after a run of the plan, which updates the copies of the weights that it writes."""
        self._writes_seen = self._count_writes()

    def _count_writes(self) -> int | None:
        """None if writes can go uncounted: by another library, or by the replays of a capture."""
        if self._context.fault_flag._runtime.capturing:
            return None
        total = 0
        for block in self._source_blocks:
            if block.shared or block.borrowed:
                return None
            total += block.writes
        return total
