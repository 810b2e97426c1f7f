"""The graph of a recording, in which numbers, arrays and closed-over tensors are still inputs."""

from collections.abc import Collection, Hashable, Sequence

from cudnnwrap.graph.node import Node, ancestry
from cudnnwrap.graph.ops.elementwise import constant
from cudnnwrap.graph.ops.layout import copy
from cudnnwrap.graph.passes.assignments import Assignment
from cudnnwrap.graph.passes.rewriting import rewrite
from cudnnwrap.graph.passes.simplify import simplify
from cudnnwrap.tensor.jit.tracer import CONSTANTS, Source, SourceKind, Tracer


class TracedGraph:
    def __init__(self, tracer: Tracer, roots: Sequence[int], results: int) -> None:
        """`roots` are the `results`, then the variables that are written, then their values."""
        made = tracer.nodes()
        self._roots, self._results = simplify([made[number] for number in roots]), results
        numbers = {made[number]: number for number in tracer.sources}
        self._nodes = ancestry(self._roots)
        self._inputs = [node for node in self._nodes if node in numbers]
        self.numbers = [numbers[node] for node in self._inputs]
        """Those of its inputs in the recording."""
        sources = {node: tracer.sources[numbers[node]] for node in self._inputs}
        self._hoisted_values = [
            x.thing for x in sources.values() if x.kind not in CONSTANTS
        ]  # for their ids
        position = {node: at for at, node in enumerate(self._nodes)}
        lines: list[Hashable] = []
        for node in self._nodes:
            if source := sources.get(node):
                key = None if source.kind in CONSTANTS else source.key
                lines.append((source.kind, key, node.descriptor))
            else:
                lines.append((node.op, node.descriptor, tuple(position[x] for x in node.inputs)))
        self.fingerprint = (*lines, (results, *(position[x] for x in self._roots)))
        """Equal for graphs that one plan can serve."""

    def difference(self, earlier: "TracedGraph") -> str | None:
        if self.fingerprint == earlier.fingerprint:
            return None
        lines = zip(self.fingerprint, earlier.fingerprint, self._nodes, earlier._nodes)
        changes = (f"{then} became {now}" for a, b, now, then in lines if a != b)
        return next(changes, "what is returned or assigned changed")

    def specialized(
        self, sources: Sequence[Source], varying: Collection[int]
    ) -> tuple[list[Node], list[Assignment], dict[Node, int]]:
        """Results, assignments, and the position of each input that is left.

        Numbers that are not `varying` become constants, and equal arrays one.
        """
        positions = {node: at for at, node in enumerate(self._inputs)}
        built_in: dict[Node, Node] = {}
        arrays: dict[Hashable, Node] = {}
        for at, (node, source) in enumerate(zip(self._inputs, sources)):
            if at not in varying and source.kind is SourceKind.NUMBER:
                built_in[node] = constant(source.thing, node.dtype)
            elif at not in varying and source.kind is SourceKind.ARRAY:
                built_in[node] = arrays.setdefault((source.key, node.descriptor), node)
        roots = self._roots
        if built_in:
            roots = simplify(rewrite(roots, lambda node, _: built_in.get(node)))
        # A result that is only a view of an input must be set aside before variables are written.
        results = [copy(x) if x.base in positions else x for x in roots[: self._results]]
        rest = roots[self._results :]
        assignments = list(zip(rest, rest[len(rest) // 2 :]))
        return results, assignments, {x: positions[x] for x in ancestry(roots) if x in positions}
