"""Takes work out of a graph that need not be done at every call."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from cudnnwrap.graph.node import Input, LibraryCall, Node, View, ancestry, placeholder
from cudnnwrap.graph.ops.elementwise import Cast, CheckIndices
from cudnnwrap.graph.ops.layout import copy
from cudnnwrap.graph.passes.assignments import Assignment
from cudnnwrap.graph.passes.rewriting import rewrite


class Hoisted(NamedTuple):
    results: list[Node]
    assignments: list[Assignment]
    values: dict[Node, Node]
    """For each new input, the value that it must hold when a call starts."""


def steady_values(nodes: Sequence[Node], inputs: Collection[Node]) -> dict[Node, int]:
    """The nodes that depend on `inputs` alone, each with the size of its largest source."""
    largest: dict[Node, int] = {}
    for node in nodes:
        must_run = node.op.ordered or isinstance(node.op, (Input, CheckIndices))
        if node in inputs:
            largest[node] = node.size
        elif not must_run and all(x in largest for x in node.inputs):
            largest[node] = max((largest[x] for x in node.inputs), default=0)
    return largest


def hoist(
    results: Sequence[Node],
    assignments: Sequence[Assignment],
    constants: set[Node],
    weights: set[Node],
) -> Hoisted:
    """`weights` are the variables that seldom change, unless by the `assignments`.

    What comes from them is kept only if it would be in memory anyway. Their copies in another type
    are written beside them. A value that is larger than all it comes from costs less to compute
    than to read, unless a library needs it.
    """
    written = dict(assignments)
    roots = [*results, *written.values()]
    nodes = ancestry(roots)
    constant = steady_values(nodes, constants)
    steady = steady_values(nodes, constants | (weights - written.keys()))
    operands = {x.base for node in nodes if isinstance(node.op, LibraryCall) for x in node.inputs}
    stored = operands | {x.base for node in nodes for x in node.inputs if x.size > x.base.size}
    values: dict[Node, Node] = {}

    def is_copy(node: Node) -> bool:
        return isinstance(node.op, Cast) and node in operands and node.inputs[0] in written

    def is_kept(node: Node) -> bool:
        if not node.inputs or isinstance(node.op, View) or not node.size:
            return False
        if node.size <= constant.get(node, 0) or is_copy(node):
            return True
        room = steady.get(node, 0) * (8 if node in operands else 1)  # for padded channels
        return node.size <= room and (node in stored or isinstance(node.op, LibraryCall))

    def stand_in(node: Node, _: object) -> Node | None:
        if not is_kept(node):
            return None
        values[new := placeholder(node.descriptor)] = node
        return new

    roots = rewrite(roots, stand_in)
    values = {node: values[node] for node in ancestry(roots) if node in values}
    copies = [(new, old.inputs[0]) for new, old in values.items() if is_copy(old)]
    # A result must be set aside before the copy that it lies in is written.
    overwritten = dict(copies)
    results = [copy(x) if x.base in overwritten else x for x in roots[: len(results)]]
    assignments = []
    for target, value in zip(written, roots[len(results) :]):
        assignments.append((target, value))
        assignments += [(x, value.astype(x.dtype)) for x, source in copies if source is target]
    return Hoisted(results, assignments, values)
