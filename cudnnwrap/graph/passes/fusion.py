"""Groups the materialized nodes into kernels, and puts those and the library calls in order."""

import math
from collections import defaultdict
from collections.abc import Sequence

from cudnnwrap.base.sizes import maximum
from cudnnwrap.graph.node import Input, Node
from cudnnwrap.graph.op_kinds import Index, LibraryCall, MultiOutputOp, Output
from cudnnwrap.graph.ops.layout import copy
from cudnnwrap.graph.ops.reduction import Reduce
from cudnnwrap.graph.ops.slicing import Concatenate
from cudnnwrap.graph.ops.windows import Windows
from cudnnwrap.graph.passes.layout import assign_layouts
from cudnnwrap.graph.passes.lowering import CannotFuse, Lowering, kernel_step, loads
from cudnnwrap.graph.passes.materialize import Materialized
from cudnnwrap.graph.step import CallStep, MemoryRef, Step
from cudnnwrap.ir.expr.scalar import axis_mask
from cudnnwrap.ir.kernel import LoopNest

MOST_OPERANDS = 64
_MOST_MEMBERS = 24
"""These two bound a kernel's arguments and the registers that it needs."""
LAUNCH_BOUND_SIZE = 1 << 14
"""On up to this many elements, launching a kernel costs more than its work."""
_LONGEST_COLUMN, LONGEST_ROW = 256, 1 << 14
"""A kernel that uses the result of its own reduction cannot split that among cores or blocks.

So it may only be this long: along the innermost axis, as a row, or along outer ones, as a column.
"""
MANY_ROWS, _LONGEST_OF_MANY_ROWS = 512, 1 << 17
"""This many rows fill the device with no splitting, so each need only fit in a cache."""


class _FusionGroup:
    """Materialized nodes that one loop computes. All its reductions are over the same axes."""

    def __init__(self, first: Node, materialized: set[Node], flag: Node) -> None:
        domain = first.inputs[0] if isinstance(first.op, Reduce) else first
        # Windows are gathered in any order alike, so a copy of them follows its own layout.
        sources = [x for x in domain.inputs if not isinstance(x.op, Windows)]
        layouts = [x.descriptor for x in (domain, *sources) if x.shape == domain.shape]
        self.nest = LoopNest(domain.shape, layouts)
        self.members: list[tuple[Node, Index]] = []
        self.parts: list[tuple[Node, Node]] = []
        """Parts of concatenations, each with the member that is stored there."""
        loaded: dict[MemoryRef, int] = {}
        self.loaded = loaded
        self._reduced_axes = 0
        self._lowering = Lowering(
            self.nest, materialized, flag, lambda ref: loaded.setdefault(ref, len(loaded))
        )
        added = self.try_add(first)
        assert added

    @property
    def reduces(self) -> bool:
        return bool(self._reduced_axes)

    def try_add(self, node: Node) -> bool:
        """Adds a node if it fits this loop, and says whether it did."""
        reduced_axes, is_reduction = self._reduced_axes, isinstance(node.op, Reduce)
        index = self.nest.index(node.inputs[0].shape if is_reduction else node.shape)
        in_every_iteration = index is not None
        if isinstance(node.op, Reduce):
            reduced_axes = axis_mask(index[axis].detail for axis in node.op.axes) if index else 0
        elif index is None:  # it may still be computed once for each result of the reductions
            index = self.nest.index(node.shape, without=reduced_axes)
        if index is None or self._reduced_axes not in (0, reduced_axes):
            return False
        if len(self.members) == _MOST_MEMBERS:
            return False

        loaded_before = len(self.loaded)
        try:
            own_index, value = self._lowering.compute(node, index)
            # The stage of a value counts the reductions in a row that it waits for, with its own.
            waits = in_every_iteration and value.stage > (1 if is_reduction else 0)
            too_large = len(self.loaded) > MOST_OPERANDS or (waits and self._reduction_is_long())
            if self.members and too_large:
                raise CannotFuse
        except CannotFuse:
            while len(self.loaded) > loaded_before:
                self.loaded.popitem()
            self._lowering.clear_cache()
            return False
        self._lowering.members[node] = own_index, value
        self._reduced_axes = reduced_axes
        self.members.append((node, index))
        return True

    def _reduction_is_long(self) -> bool:
        shape = self.nest.shape
        axes = [axis for axis in range(len(shape)) if self._reduced_axes >> axis & 1]
        length = math.prod(shape[axis] for axis in axes)
        if len(shape) - 1 not in axes:
            return length > _LONGEST_COLUMN
        rows = math.prod(n for axis, n in enumerate(shape) if axis not in axes)
        return length > LONGEST_ROW and (rows < MANY_ROWS or length > _LONGEST_OF_MANY_ROWS)


def fuse(
    materialized: Materialized, flag: Node, later_steps: Sequence[Step], fused: bool = True
) -> list[Step]:
    """The steps that compute the materialized nodes. They store what any other step reads."""
    nodes = set(materialized.nodes)
    sequence = _group(materialized, nodes, flag, fused)
    readers = [*later_steps, *(x for x in sequence if isinstance(x, Step))]
    stored = materialized.in_memory | {ref.base for step in readers for ref in step.operands}
    stored.update(ref.base for x in sequence if isinstance(x, _FusionGroup) for ref in x.loaded)
    used_outputs = defaultdict[Node, dict[int, Node]](dict)
    for node in materialized.nodes:
        if isinstance(node.op, Output):
            used_outputs[node.inputs[0]][node.op.number] = node

    steps: list[Step] = []
    for item in sequence:
        if isinstance(item, _FusionGroup):
            stores = [(node, node) for node, _ in item.members if node in stored] + item.parts
            steps.append(kernel_step(item.nest, nodes, flag, item.members, stores, item.loaded))
        elif isinstance(item, Step):
            steps.append(item)
        elif isinstance(item.op, MultiOutputOp):  # an output that nobody reads needs memory too
            outputs = enumerate(assign_layouts(item.op.outputs(item)))
            written = [used_outputs[item].get(n, y) for n, y in outputs]
            assert isinstance(item.op, LibraryCall)
            steps.append(
                CallStep.of(item, [*written, flag] if item.op.takes_fault_flag else written)
            )
        else:
            steps.append(CallStep.of(item, [item]))
    return steps


def _part_step(part: Node, x: Node, nodes: set[Node], flag: Node) -> Step:
    nest = LoopNest(part.shape, [part.descriptor])
    return kernel_step(nest, nodes, flag, (), [(part, x)], loads(nest, x, nodes, flag))


def _is_empty(node: Node) -> bool:
    if isinstance(node.op, MultiOutputOp):
        return not any(math.prod(shape) for shape, _ in node.op.infer_outputs(*node.inputs))
    return not node.size


def _group(
    materialized: Materialized, nodes: set[Node], flag: Node, fused: bool
) -> list[_FusionGroup | Node | Step]:
    """Groups, library calls and the steps of concatenations, in the order in which they run."""
    sequence: list[_FusionGroup | Node | Step] = []
    made_in: dict[Node, int] = {}
    last_read_in: dict[Node, int] = {}

    def join_earlier_group(node: Node, reads: frozenset[Node]) -> int | None:
        producers = [made_in[x] for x in reads if x in made_in]
        largest = max(reads, key=lambda x: (x.size, x.serial), default=node)
        # Joining its last producer's group, or one that reads its largest input, saves a load.
        candidates = [max(producers, default=-1), last_read_in.get(largest, -1)]
        if maximum(node.size, largest.size) <= LAUNCH_BOUND_SIZE:  # any group saves it a launch
            candidates += [len(sequence) - 1, len(sequence) - 2]
        for position in dict.fromkeys(candidates):
            if position >= max(producers, default=0):
                group = sequence[position]
                if not isinstance(group, _FusionGroup):
                    continue
                if not (group.reduces and node in materialized.transposes) and group.try_add(node):
                    return position
        return None

    def join_reduction(part: Node, x: Node) -> bool:
        """Lets the reduction that x waits for write it, which saves a pass over their input."""
        reads = () if x.base in nodes else materialized.dependencies[x.base]
        position = max((made_in[each] for each in reads if each in made_in), default=None)
        group = None if position is None else sequence[position]
        if not (fused and isinstance(group, _FusionGroup) and group.reduces):
            return False
        # Past a library call, the concatenation would live longer.
        if any(isinstance(item, Node) for item in sequence[position:]):
            return False
        (member,) = assign_layouts([copy(x, x.descriptor.order)])
        # One kernel's outputs may not interleave, as two parts of one concatenation could.
        if group.parts or part.descriptor.order != x.descriptor.order or not group.try_add(member):
            return False
        group.parts.append((part, member))
        return True

    for node in materialized.nodes:
        op, reads = node.op, materialized.dependencies[node]
        if isinstance(op, Output):
            if node.inputs[0] in made_in:
                made_in[node] = made_in[node.inputs[0]]
            continue
        if isinstance(op, Input) or _is_empty(node):
            continue
        position = None
        if isinstance(op, Concatenate):
            for part, x in zip(assign_layouts(op.parts(node, node)), node.inputs):
                # The last part has a step of its own, which keeps all readers after the writers.
                if x is node.inputs[-1] or not join_reduction(part, x):
                    sequence.append(_part_step(part, x, nodes, flag))
        elif isinstance(op, LibraryCall):
            sequence.append(node)
        elif not fused or (position := join_earlier_group(node, reads)) is None:
            sequence.append(_FusionGroup(node, nodes, flag))
        if position is None:
            position = len(sequence) - 1
        made_in[node] = position
        for x in reads:
            last_read_in[x] = max(position, last_read_in.get(x, -1))
    return sequence
