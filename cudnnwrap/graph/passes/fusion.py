"""Puts anchors together in kernels, and the kernels and library calls in order."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from cudnnwrap.graph.node import Index, Input, LibraryCall, Node
from cudnnwrap.graph.ops.reduction import Reduce
from cudnnwrap.graph.passes.anchors import Anchors
from cudnnwrap.graph.passes.lowering import Lowering, Misaligned, Place, build_kernel
from cudnnwrap.ir.expr.scalar import Expr, bits
from cudnnwrap.ir.kernel import Kernel, Nest

MOST_OPERANDS = 64
_MOST_MEMBERS = 24
SMALL = 1 << 14
"""Up to this many elements, a launch costs more than the work."""
_SHORT_COLUMN, _SHORT_ROW = 256, 1 << 14
"""A reduction that its own loop waits for cannot be shared out, so it must be this short."""


@dataclass
class Step:
    """A kernel, kernels side by side, or a node's library call, with its operands' places."""

    what: Kernel | tuple[Kernel, ...] | Node
    places: list[Place]
    label: str


class Group:
    def __init__(self, nest: Nest, anchors: set[Node], flag: Node) -> None:
        self.nest, self.reduced = nest, 0
        self.members: list[tuple[Node, Index]] = []
        self.loaded: dict[Place, int] = {}
        loaded = self.loaded
        self.lowering = Lowering(nest, anchors, flag, lambda p: loaded.setdefault(p, len(loaded)))

    def admit(self, node: Node) -> bool:
        """Add an anchor, if it fits this loop."""
        reduced = self.reduced
        if isinstance(node.op, Reduce):
            index = self.nest.index(node.inputs[0].shape)
            reduced = bits(index[axis].detail for axis in node.op.axes) if index else 0
            whole = True
        elif not (whole := (index := self.nest.index(node.shape)) is not None):
            index = self.nest.index(node.shape, without=reduced)
        if index is None or self.reduced not in (0, reduced) or len(self.members) == _MOST_MEMBERS:
            return False
        count = len(self.loaded)
        try:
            member = self.lowering.member(node, index)
            waits = whole and _waits_for_reduction(node, member[1])
            if self.members and (len(self.loaded) > MOST_OPERANDS or (waits and self._is_long())):
                raise Misaligned
        except Misaligned:
            while len(self.loaded) > count:
                self.loaded.popitem()
            self.lowering.forget()
            return False
        self.lowering.members[node], self.reduced = member, reduced
        self.members.append((node, index))
        return True

    def _is_long(self) -> bool:
        shape = self.nest.shape
        length = math.prod(n for axis, n in enumerate(shape) if self.reduced >> axis & 1)
        return length > (_SHORT_ROW if self.reduced >> (len(shape) - 1) else _SHORT_COLUMN)


def _waits_for_reduction(node: Node, value: Expr) -> bool:
    return value.stage > isinstance(node.op, Reduce)


def fuse(
    anchors: Anchors, flag: Node, needed_later: set[Node], together: bool = True
) -> list[Step]:
    """The steps that compute all anchors, and store those that another step or the caller needs."""
    known = set(anchors.nodes)
    sequence: list[Group | Node] = []
    made_in: dict[Node, int] = {}
    last_read_in: dict[Node, int] = {}
    for node in anchors.nodes:
        if isinstance(node.op, Input) or not node.size:
            continue
        reads = anchors.reads[node]
        position = None
        if together and not isinstance(node.op, LibraryCall):
            earliest = max((made_in.get(x, 0) for x in reads), default=0)
            largest = max(reads, key=lambda x: (x.size, x.serial), default=node)
            # With its last producer, with a reader of the same data, or in the last two steps.
            wishes = [earliest] * any(x in made_in for x in reads)
            wishes += [last_read_in.get(largest, -1)]
            wishes += [len(sequence) - 1, len(sequence) - 2] * (
                max(node.size, largest.size) <= SMALL
            )
            position = _join(sequence, node, [wish for wish in wishes if wish >= earliest])
        if position is None:
            position = len(sequence)
            sequence.append(node if isinstance(node.op, LibraryCall) else _found(node, known, flag))
        made_in[node] = position
        last_read_in.update((x, position) for x in reads if position > last_read_in.get(x, -1))

    groups = [group for group in sequence if isinstance(group, Group)]
    stored = anchors.in_memory | needed_later | {p.base for group in groups for p in group.loaded}
    steps = []
    for item in sequence:
        if isinstance(item, Node):
            steps.append(Step(item, [*map(Place.of, item.inputs), Place.of(item)], item.op.name))
        else:
            outputs = [(node, node) for node, _ in item.members if node in stored]
            kernel, places = build_kernel(
                item.nest, known, flag, item.members, outputs, item.loaded
            )
            steps.append(Step(kernel, places, describe(kernel)))
    return steps


def _join(sequence: Sequence[Group | Node], node: Node, positions: list[int]) -> int | None:
    for position in dict.fromkeys(positions):
        group = sequence[position]
        if isinstance(group, Group) and group.admit(node):
            return position
    return None


def _found(node: Node, anchors: set[Node], flag: Node) -> Group:
    domain = node.inputs[0] if isinstance(node.op, Reduce) else node
    layouts = [x.descriptor for x in (domain, *domain.inputs) if x.shape == domain.shape]
    group = Group(Nest(domain.shape, layouts), anchors, flag)
    admitted = group.admit(node)
    assert admitted
    return group


def describe(kernel: Kernel) -> str:
    names = [
        expr.detail.name.lstrip("_") if expr.op == "apply" else expr.detail[0]
        for expr in kernel.expressions
        if expr.op in ("reduce", "apply")
    ]
    return f"kernel {list(kernel.shape)}: {' '.join(dict.fromkeys(names)) or 'copy'}"
