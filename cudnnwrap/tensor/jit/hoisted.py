"""The values that were hoisted out of plans, such as bfloat16 copies and folded filters.

They are computed in groups that have no work in common. Plans that need the same group share it,
and its bits do not depend on which plan came first.
"""

import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from cudnnwrap.base.sizes import example_of
from cudnnwrap.base.templates import map_leaves
from cudnnwrap.graph.compile import link, lower
from cudnnwrap.graph.fitting import fit_workspaces
from cudnnwrap.graph.node import Input, Node, ancestry
from cudnnwrap.graph.program import Program
from cudnnwrap.graph.step import LoweredGraph
from cudnnwrap.graph.template import with_generic_kernels
from cudnnwrap.handler import Handler
from cudnnwrap.runtime.buffer import Buffer
from cudnnwrap.runtime.memory import MemoryBlock
from cudnnwrap.runtime.pool import size_class
from cudnnwrap.tensor.context import TensorContext


class HoistedGraph:
    """Hoisted values that have work in common: `roots`, and the input of the plan for each.

    That is None for the truth value which says that the plan's folds are valid.
    """

    def __init__(self, roots: list[Node], targets: list[Node | None]) -> None:
        self.roots, self.targets = roots, targets
        nodes = ancestry(roots)
        self.sources = [node for node in nodes if isinstance(node.op, Input)]
        position = {node: at for at, node in enumerate(nodes)}
        lines = [
            (x.descriptor,)
            if isinstance(x.op, Input)
            else (x.op, x.has_layout and x.descriptor, *(position[y] for y in x.inputs))
            for x in nodes
        ]
        self.fingerprint = (*lines, tuple(position[x] for x in roots))
        """Equal for graphs that compute the same from their sources."""


class HoistedGroup(NamedTuple):
    """A hoisted graph, in the form that a template can fill in."""

    graph: HoistedGraph
    lowered: LoweredGraph | None
    """Its steps, if it has symbolic sizes. Its nodes and its fingerprint are then of no use."""


def hoisted_groups(handler: Handler, graph: LoweredGraph) -> list[HoistedGroup]:
    """What must be computed before the steps of a plan can run."""
    values: dict[Node | None, Node] = dict(graph.hoisted.items())
    if graph.folds_are_valid is not None:
        values[None] = graph.folds_are_valid
    groups = []
    for targets in _connected(values):
        hoisted, lowered = HoistedGraph([values[x] for x in targets], targets), None
        if map_leaves(hoisted.fingerprint, example_of) is not hoisted.fingerprint:  # it has Sizes
            lowered = with_generic_kernels(lower(handler, hoisted.sources, hoisted.roots))
        groups.append(HoistedGroup(hoisted, lowered))
    return groups


def _connected(values: Mapping[Node | None, Node]) -> list[list[Node | None]]:
    """The keys, in groups whose values share nothing but inputs, their views, and constants."""
    parents: dict[Node, Node] = {}

    def representative(node: Node) -> Node:
        while (parent := parents.get(node, node)) is not node:
            node = parent
        return node

    from_inputs: set[Node] = set()
    for node in ancestry(values.values()):
        if isinstance(node.op, Input) or not from_inputs.isdisjoint(node.inputs):
            from_inputs.add(node)
        for x in node.inputs:
            if x in from_inputs and not isinstance(x.base.op, Input):
                parents[representative(x)] = node
    groups: dict[Node, list[Node | None]] = {}
    for key, value in values.items():
        groups.setdefault(representative(value), []).append(key)
    return list(groups.values())


def _count_writes(context: TensorContext, blocks: Sequence[MemoryBlock]) -> int | None:
    """None if writes can go uncounted: by another library, or by the replays of a capture."""
    if context.fault_flag._runtime.capturing:
        return None
    total = 0
    for block in blocks:
        if block.shared or block.borrowed:
            return None
        total += block.writes
    return total


class StoredGroup:
    """The values of one group, kept up to date with the buffers of its `sources`."""

    def __init__(self, context: TensorContext, program: Program, sources: list[Buffer]) -> None:
        self._context, self._program = context, program
        self._buffers = [*sources, context.fault_flag, *program.allocate_results()]
        self.results = [(self._buffers[number], layout) for number, _, layout in program.results]
        self.blocks = [buffer._allocation.block for buffer in sources]
        self.writes_seen: int | None = None
        self._is_true: bool | None = None

    def refresh(self) -> None:
        writes = _count_writes(self._context, self.blocks)
        if writes is None or writes != self.writes_seen:
            self.writes_seen = self._is_true = None
            fit_workspaces(self._program, lambda: size_class(self._program.arena.size))
            for work in self._program.bind(self._buffers):
                work()
            self.writes_seen = writes

    def last_is_true(self) -> bool:
        if self._is_true is None:
            buffer, layout = self.results[-1]
            self._is_true = bool(buffer._read(layout))
        return self._is_true


StoredGroups = weakref.WeakValueDictionary[Hashable, StoredGroup]
"""By the fingerprint of the graph and the memory of its sources."""


class HoistedValues:
    """The hoisted values of one plan.

    Args:
        context: of the handler.
        groups: what to compute.
        buffers: of the plan's inputs that are variables or constants.
        written: the inputs that the plan writes, copies of weights among them.
        stored: the groups that other plans have. New ones are added.
    """

    def __init__(
        self,
        context: TensorContext,
        groups: Sequence[HoistedGroup],
        buffers: Mapping[Node, Buffer],
        written: set[Node],
        stored: StoredGroups,
    ) -> None:
        self._context = context
        self.buffers: dict[Node, Buffer] = {}
        self.folds_are_valid = True
        self._groups: list[StoredGroup] = []
        self._validity: StoredGroup | None = None
        self._updated: list[tuple[StoredGroup, MemoryBlock]] = []
        """The copies that the plan writes itself, each with the memory of its weight."""
        for group in groups:
            found = _stored(context, group, [buffers[x] for x in group.graph.sources], stored)
            self._groups.append(found)
            for target, (buffer, _) in zip(group.graph.targets, found.results):
                if target is None:
                    self._validity = found
                else:
                    self.buffers[target] = buffer
            if written.issuperset(group.graph.targets):
                self._updated.append((found, found.blocks[0]))
        self._blocks = list({x: None for group in self._groups for x in group.blocks})
        self._writes_seen: int | None = None

    def refresh(self) -> None:
        """Computes again those whose sources may have been written."""
        writes = _count_writes(self._context, self._blocks)
        if writes is not None and writes == self._writes_seen:
            return
        for group in self._groups:
            group.refresh()
        if self._validity:  # a graph could not change course when a fold stops being valid
            capturing = self._context.runtime.capturing
            self.folds_are_valid = not capturing and self._validity.last_is_true()
        self._writes_seen = writes

    def blocks(self) -> set[MemoryBlock]:
        """The memory of the values and of their sources."""
        return {x._allocation.block for group in self._groups for x in group._buffers}

    def arena_size(self) -> int:
        """The most bytes of temporaries that a refresh has at once."""
        return max(group._program.arena.size for group in self._groups)

    def mark_current(self) -> None:
        """For after a run of the plan, which updates the copies of the weights that it writes."""
        if self._updated and self._writes_seen is not None:
            for group, block in self._updated:
                group.writes_seen = block.writes
            self._writes_seen = _count_writes(self._context, self._blocks)


def _stored(
    context: TensorContext, group: HoistedGroup, sources: list[Buffer], stored: StoredGroups
) -> StoredGroup:
    graph, handler = group.graph, context.handler
    if group.lowered is not None:
        return StoredGroup(context, link(handler, group.lowered), sources)
    key = graph.fingerprint, *[(buffer._allocation, buffer.address) for buffer in sources]
    if (found := stored.get(key)) is None:
        program = context.programs.get(
            graph.fingerprint, lambda: link(handler, lower(handler, graph.sources, graph.roots))
        )
        found = stored[key] = StoredGroup(context, program, sources)
    return found
