"""Chooses the anchors: the nodes that are computed once. Any other is inlined into its users."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from cudnnwrap.graph.node import FusibleOp, LibraryCall, Node, View, ancestry
from cudnnwrap.graph.ops.elementwise import Cast, Elementwise
from cudnnwrap.graph.ops.reduction import Reduce
from cudnnwrap.ir.expr.scalar import ZERO
from cudnnwrap.library.backend import Info

_MOST_INLINED = 48
_MOST_REPEATED = 24
"""Both in ops."""


@dataclass
class Anchors:
    nodes: list[Node]
    """In an order in which they can run. Library calls and the inputs in use are among them."""
    in_memory: set[Node]
    """Those that a library, a view or the caller needs in memory, whatever the fusion."""
    reads: dict[Node, frozenset[Node]]
    """For each node, the anchors that its inlined expression ends in."""


def choose_anchors(
    results: Sequence[Node], assigned: Sequence[Node], info: Info, fuse: bool = True
) -> Anchors:
    """`assigned` are the values that go to variables, once everything else has run."""
    nodes = ancestry([*results, *assigned])
    in_memory = {result.base for result in results}
    if not fuse:
        in_memory.update(node for node in nodes if node.inputs and not isinstance(node.op, View))
    assigned_bases = {x.base for x in assigned}
    users: defaultdict[Node, set[Node]] = defaultdict(set)
    broadcast = {x.base for x in assigned if x.size > x.base.size}
    for node in nodes:
        if not isinstance(node.op, View):
            for x in node.inputs:
                users[x.base].add(node)
            broadcast.update(x.base for x in node.inputs if x.size > x.base.size)
            if isinstance(node.op, LibraryCall):
                in_memory.update(x.base for x in node.inputs)
        elif node.op.source_index(node, (ZERO,) * node.ndim) is None:
            in_memory.add(node.base)

    # A half-precision value is kept as it is, and widened by each of its readers.
    widening = {x for x in nodes if isinstance(x.op, Cast) and x.inputs[0].dtype.is_half}
    for node in widening - in_memory:
        source = node.inputs[0].base
        users[source] = users[source] - {node} | users[node]
        broadcast.update([source] * (node in broadcast))

    # What only feeds assignments belongs in their kernel, which computes it once anyway.
    late: set[Node] = set()
    for node in reversed(nodes):
        pointwise = isinstance(node.op, FusibleOp) and node.op.pointwise
        if pointwise and node not in in_memory and node not in broadcast and users[node] <= late:
            late.add(node)

    anchors = Anchors([], in_memory, {})
    inlined: dict[Node, frozenset[Node]] = {}
    for node in nodes:
        if isinstance(node.op, View):
            continue
        bases = [x.base for x in node.inputs]
        reads = frozenset().union(*(anchors.reads[x] if x in inlined else {x} for x in bases))
        anchors.reads[node] = reads
        if isinstance(node.op, FusibleOp) and node not in in_memory:
            ops = frozenset([node] if bases else []).union(*(inlined.get(x, ()) for x in bases))
            shared = len(users[node]) + (node in assigned_bases) > 1 and node not in late
            cheap = info.cheap_functions or (info.cheap_arithmetic and not any(map(_calls, ops)))
            if node in widening or not _worth_keeping(
                node, reads, len(ops), node in broadcast, shared, cheap
            ):
                inlined[node] = ops
                continue
        anchors.nodes.append(node)
    return anchors


def _calls(node: Node) -> bool:
    return isinstance(node.op, Elementwise) and node.op.row.calls_function


def _worth_keeping(
    node: Node, reads: frozenset[Node], ops: int, broadcast: bool, shared: bool, cheap: bool
) -> bool:
    assert isinstance(node.op, FusibleOp)
    if ops > _MOST_INLINED:
        return True
    if not reads:
        return False
    if broadcast and (ops > 1 or any(isinstance(x.op, Reduce) for x in reads)):
        return True
    # Keeping it costs a write and a read. The quarter is for vectors beside two large sources.
    traffic = sum(x.descriptor.nbytes for x in reads)
    light = ops * node.op.repeats() <= _MOST_REPEATED and traffic <= 2.25 * node.descriptor.nbytes
    return shared and not (cheap and light)
