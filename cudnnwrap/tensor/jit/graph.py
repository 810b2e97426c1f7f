"""The graph of a trace, in which numbers, arrays and closed-over tensors are still inputs."""

from collections.abc import Collection, Hashable, Sequence

from cudnnwrap.graph.node import Assignment, Changes, Node, ancestry, placeholder
from cudnnwrap.graph.ops.constants import constant
from cudnnwrap.graph.passes.rewriting import rewrite
from cudnnwrap.graph.passes.simplify import deduplicate
from cudnnwrap.tensor.jit.tracer import CONSTANTS, Source, SourceKind, Tracer


class TracedGraph:
    """`roots` has the numbers of so many `results`, then of written variables, then of values."""

    def __init__(self, tracer: Tracer, roots: Sequence[int], results: int) -> None:
        made = tracer.nodes()
        self._roots, self._results = deduplicate([made[number] for number in roots]), results
        numbers = {made[number]: number for number in tracer.sources}
        self._nodes = ancestry(self._roots)
        self._inputs = [node for node in self._nodes if node in numbers]
        self.numbers = [numbers[node] for node in self._inputs]
        """The tracer's numbers of its inputs."""
        sources = {node: tracer.sources[numbers[node]] for node in self._inputs}
        # The fingerprint has their ids, which no other object may take.
        self._keep_alive = [x.value for x in sources.values() if x.kind not in CONSTANTS]
        position = {node: at for at, node in enumerate(self._nodes)}
        lines: list[Hashable] = []
        for node in self._nodes:
            if source := sources.get(node):
                key = None if source.kind in CONSTANTS else source.key
                lines.append((source.kind, key, node.descriptor))
            else:
                lines.append((node.op, tuple(position[x] for x in node.inputs)))
        self.fingerprint = (*lines, (results, *(position[x] for x in self._roots)))
        """Equal for graphs that one plan can serve."""

    def difference(self, earlier: "TracedGraph") -> str | None:
        """The first node that differs from that of an earlier graph, in words."""
        if self.fingerprint == earlier.fingerprint:
            return None
        lines = zip(self.fingerprint, earlier.fingerprint, self._nodes, earlier._nodes)
        changes = (f"{then} became {now}" for a, b, now, then in lines if a != b)
        return next(changes, "what is returned or assigned changed")

    def specialized(
        self, sources: Sequence[Source], varying: Collection[int], hoists: bool
    ) -> tuple[list[Node], list[Assignment], dict[Node, int]]:
        """The results, the assignments, and the new inputs with the position of each in `sources`.

        Numbers whose position is not `varying` become constants, and equal arrays one input. Unless
        it `hoists`, the compiler is told that every input changes at every call.
        """
        new: dict[Node, Node] = {}
        positions: dict[Node, int] = {}
        arrays: dict[Hashable, Node] = {}
        for at, (node, source) in enumerate(zip(self._inputs, sources)):
            changes = Changes.EVERY_CALL
            if source.kind in CONSTANTS and at not in varying:
                changes = Changes.NEVER
            elif source.kind is SourceKind.VARIABLE and node.ndim:
                changes = Changes.SELDOM  # not a single number, such as a rate, which changes often
            if changes is Changes.NEVER and source.kind is SourceKind.NUMBER:
                new[node] = constant(source.value, node.dtype)
                continue
            new[node] = placeholder(node.descriptor, changes if hoists else Changes.EVERY_CALL)
            if changes is Changes.NEVER and source.kind is SourceKind.ARRAY:
                new[node] = arrays.setdefault((source.key, node.descriptor), new[node])
            positions.setdefault(new[node], at)
        roots = rewrite(self._roots, lambda node, _: new.get(node))
        results, rest = roots[: self._results], roots[self._results :]
        return results, list(zip(rest, rest[len(rest) // 2 :])), positions
