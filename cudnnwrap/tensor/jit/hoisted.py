"""Values that a plan keeps between calls, such as bfloat16 copies and folded filters."""

from cudnnwrap.graph.node import Node, ancestry
from cudnnwrap.graph.program import Program
from cudnnwrap.runtime.buffer import Buffer
from cudnnwrap.tensor.context import TensorContext


class HoistedValues:
    """They are computed again whenever the memory that they come from has been written."""

    def __init__(
        self,
        context: TensorContext,
        values: dict[Node, Node],
        memories: dict[Node, Buffer],
        condition: Node | None,
    ) -> None:
        """`condition` is a truth value from the same sources, without which they are of no use."""
        roots = [*values.values(), *([] if condition is None else [condition])]
        sources = [node for node in ancestry(roots) if node in memories]
        self._context, self._sources = context, [memories[node] for node in sources]
        self._program = Program(context.handler, sources, roots)
        self._fresh = self._program.allocate()
        results = [self._fresh[number - len(sources) - 1] for number, _, _ in self._program.results]
        self.memories = dict(zip(values, results))
        self._condition = None if condition is None else (results[-1], condition.descriptor)
        self.usable = True
        self._blocks = [memory.lease.block for memory in self._sources]
        self._writes: int | None = None

    def refresh(self) -> None:
        if self._writes is None or self._writes != self._count_writes():
            for work in self._program.bind([*self._sources, self._context.flag, *self._fresh]):
                work()
            if self._condition and not self._context.flag.runtime.capturing:
                buffer, descriptor = self._condition
                self.usable = bool(buffer.read(descriptor))

    def settle(self) -> None:
        """After the plan has run, which writes the copies of the variables that it changes."""
        self._writes = self._count_writes()

    def _count_writes(self) -> int | None:
        """None where we cannot know. A capture's replays would pass this check by."""
        if self._context.flag.runtime.capturing:
            return None
        total = 0
        for block in self._blocks:
            if block.shared or block.borrowed:
                return None
            total += block.writes
        return total
