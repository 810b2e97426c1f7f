"""Chooses the nodes to materialize, which are computed once. Others are computed in each user.

Every node but a view or a `FusibleOp` is. A materialized node is stored only if a later step reads
it; within its own kernel it stays in registers.
"""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cudnnwrap.base.enums import DataType
from cudnnwrap.base.sizes import minimum
from cudnnwrap.graph.node import Assignment, Node, ancestry
from cudnnwrap.graph.op_kinds import FusibleOp, LibraryCall, View
from cudnnwrap.graph.ops.elementwise import Cast, Elementwise
from cudnnwrap.graph.ops.layout import Copy
from cudnnwrap.graph.ops.reduction import Reduce
from cudnnwrap.ir.expr.scalar import ZERO
from cudnnwrap.library.backend import Info

_MOST_INLINED_OPS = 48
"""A longer expression is materialized, which keeps kernels quick to compile."""
_MOST_REPEATED_OPS = 24
"""A longer expression costs more to repeat in a second user than to store and load."""
_SMALL_READS = 0.25
"""Beside an expression's large inputs, this part of its size is allowed for small ones, such as a
vector for each channel."""
_MOST_COUNTED_KERNELS = 5
_LEAST_TRANSPOSED = 1 << 20
"""Strided reads of fewer elements cost less than one more launch."""


@dataclass
class Materialized:
    nodes: list[Node]
    """In an order in which they can run."""
    in_memory: set[Node]
    """Those that a library, a view or the caller needs in memory, whatever the fusion."""
    dependencies: dict[Node, frozenset[Node]]
    """For each node, the materialized nodes that its expression reads."""
    transposes: set[Node]
    """Copies that start a kernel, since only one without reductions can transpose in tiles."""


def choose_materialized(
    results: Sequence[Node], assignments: Sequence[Assignment], info: Info, fused: bool = True
) -> Materialized:
    assigned = [value for _, value in assignments]
    nodes = ancestry([*results, *assigned])
    in_memory = {result.base for result in results} | needed_in_memory(nodes, fused)
    nodes = [node for node in nodes if not node.op.is_view]

    users = defaultdict[Node, set[Node]](set)
    broadcast = {x.base for x in assigned if x.size > x.base.size}
    for node in nodes:
        for x in node.inputs:
            users[x.base].add(node)
            if x.size > x.base.size:
                broadcast.add(x.base)

    # A half-precision value is stored as it is, and widened by each of its users.
    widening = {x for x in nodes if isinstance(x.op, Cast) and x.inputs[0].dtype.is_half}
    for node in widening - in_memory:
        source = node.inputs[0].base
        users[source] = users[source] - {node} | users[node]
        if node in broadcast:
            broadcast.add(source)

    # What only feeds assignments belongs in their kernel, which computes it once anyway.
    only_assigned: set[Node] = set()
    for node in reversed(nodes):
        can_move = isinstance(node.op, FusibleOp) and node.op.pointwise and node not in in_memory
        if can_move and node not in broadcast and users[node] <= only_assigned:
            only_assigned.add(node)

    assigned_bases = {x.base for x in assigned}
    kernels = _kernels_using(nodes, users, in_memory)
    transposes = set(filter(_is_large_transpose, nodes if info.cheap_functions else ()))
    transposed = {x.inputs[0].base for x in transposes}
    materialized = Materialized([], in_memory, {}, transposes)
    inlined: dict[Node, frozenset[Node]] = {}
    """For each node that is not materialized, the ops of its expression."""
    for node in nodes:
        sources = [x.base for x in node.inputs]
        dependencies = frozenset().union(
            *(materialized.dependencies[x] if x in inlined else {x} for x in sources)
        )
        materialized.dependencies[node] = dependencies
        if isinstance(node.op, FusibleOp) and node not in in_memory:
            ops = frozenset([node] if sources else []).union(*(inlined.get(x, ()) for x in sources))
            uses = len(users[node]) + (1 if node in assigned_bases else 0)
            is_shared = uses > 1 and node not in only_assigned
            is_broadcast, count = node in broadcast, kernels[node] if is_shared else 1
            # A transpose is done once, and in another kernel than a reduction that it follows.
            is_tiled = (node in transposes and (is_broadcast or is_shared)) or (
                node in transposed
                and any(isinstance(x.op, Reduce) and x.size == node.size for x in dependencies)
            )
            if node in widening or (
                not is_tiled and _is_inlined(node, ops, dependencies, is_broadcast, count, info)
            ):
                inlined[node] = ops
                continue
        materialized.nodes.append(node)
    return materialized


def needed_in_memory(nodes: Sequence[Node], fused: bool = True) -> set[Node]:
    """What the library calls and the views among `nodes` read from memory."""
    needed = set()
    for node in nodes:
        if isinstance(node.op, View):
            if node.op.source_index(node, (ZERO,) * node.ndim) is None:
                needed.add(node.base)
            continue
        if isinstance(node.op, LibraryCall):
            needed.update(x.base for x in node.inputs)
        if node.inputs and not fused:
            needed.add(node)
    return needed


def _kernels_using(
    nodes: Sequence[Node], users: Mapping[Node, set[Node]], in_memory: set[Node]
) -> dict[Node, int]:
    """An estimate of how many kernels would compute each node if it were shared and not stored.

    Between two library calls it counts a kernel for each kind of reduction, and one for the stores.
    """
    calls, reached = 0, dict[Node, frozenset[object]]()
    counts = {}
    for node in reversed(nodes):
        found = frozenset[object]().union(*(reached.get(x, ()) for x in users[node]))
        if node.dtype is DataType.BOOL:  # a mask is cheap to store, so it shields its inputs
            found = frozenset([node])
        counts[node] = min(max(len(found), 2), _MOST_COUNTED_KERNELS)
        if isinstance(node.op, LibraryCall):
            calls += 1
        elif isinstance(node.op, Reduce):
            reached[node] = frozenset([(calls, node.op.axes)])
        elif node in in_memory or not isinstance(node.op, FusibleOp):
            reached[node] = frozenset([calls])
        else:
            reached[node] = frozenset(itertools.islice(found, _MOST_COUNTED_KERNELS))
    return counts


def _is_inlined(
    node: Node,
    ops: frozenset[Node],
    dependencies: frozenset[Node],
    is_broadcast: bool,
    kernels: int,
    info: Info,
) -> bool:
    """Whether each user should compute the node itself, by `ops` from `dependencies`.

    Storing it costs a write, and a read in each of the `kernels` that use it but the first.
    """
    assert isinstance(node.op, FusibleOp)
    if len(ops) > _MOST_INLINED_OPS:
        return False
    if not dependencies:
        return True
    if is_broadcast and (len(ops) > 1 or any(isinstance(x.op, Reduce) for x in dependencies)):
        return False  # it would be computed again for each element that it is broadcast to
    if kernels == 1:
        return True
    calls_libm = any(isinstance(x.op, Elementwise) and x.op.row.calls_function for x in ops)
    most_reads = kernels / (kernels - 1) + _SMALL_READS
    return (
        (info.cheap_functions or (info.cheap_arithmetic and not calls_libm))
        and len(ops) * node.op.reads_per_element() <= _MOST_REPEATED_OPS
        and _bytes_read(node, dependencies) <= most_reads * node.descriptor.nbytes
    )


def _is_large_transpose(node: Node) -> bool:
    """Whether it copies many elements to a layout with another innermost axis."""
    if not isinstance(node.op, Copy) or not node.inputs[0].descriptor.is_dense:
        return False
    own, given = (
        [axis for axis in x.descriptor.order if x.shape[axis] != 1][-1:]
        for x in (node, *node.inputs)
    )
    return own != given and node.size > _LEAST_TRANSPOSED


def _bytes_read(node: Node, dependencies: frozenset[Node]) -> int:
    """Of a larger input, such as an embedding's table, an expression reads only a part."""
    assert isinstance(node.op, FusibleOp)
    elements = node.size * node.op.reads_per_element()
    return sum(minimum(x.size, elements) * x.dtype.itemsize for x in dependencies)
