"""Makes the last steps of a program, which write to variables in place unless an index was bad."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from cudnnwrap.graph.node import Assignment, Node
from cudnnwrap.graph.ops.layout import copy
from cudnnwrap.graph.passes.fusion import LAUNCH_BOUND_SIZE, MOST_OPERANDS
from cudnnwrap.graph.passes.layout import assign_layouts
from cudnnwrap.graph.passes.lowering import kernel_step, loads
from cudnnwrap.graph.passes.materialize import Materialized
from cudnnwrap.graph.step import MemoryRef, Step
from cudnnwrap.ir.kernel import LoopNest


@dataclass
class _AssignmentGroup:
    """Assignments to variables of one shape and order, which one kernel does."""

    nest: LoopNest
    assignments: list[Assignment] = field(default_factory=list)
    loaded: dict[MemoryRef, None] = field(default_factory=dict)

    def has_room(self, target: Node, loaded: Sequence[MemoryRef]) -> bool:
        operands = len(self.loaded) + len(self.assignments)
        # Sharing a large load, as a weight and its moments share the gradient, is worth the most.
        if any(ref.base.size >= target.size and ref in self.loaded for ref in loaded):
            return operands < 2 * MOST_OPERANDS
        return target.size <= LAUNCH_BOUND_SIZE and operands < MOST_OPERANDS


def assignment_steps(
    assignments: Sequence[Assignment], materialized: Materialized, flag: Node
) -> list[Step]:
    """Every value is computed from the variables as they were before any of these steps."""
    nodes = {*materialized.nodes, *(target for target, _ in assignments)}
    steps: list[Step] = []
    for group in _group(assignments, nodes, flag):
        steps.append(
            kernel_step(group.nest, nodes, flag, (), group.assignments, group.loaded, True)
        )
    return _back_up_old_values(steps, nodes, flag) + steps


def _group(
    assignments: Sequence[Assignment], nodes: set[Node], flag: Node
) -> list[_AssignmentGroup]:
    groups: list[_AssignmentGroup] = []
    latest: dict[object, _AssignmentGroup] = {}
    for target, value in assignments:
        if not target.size:
            continue
        nest = LoopNest(target.shape, [target.descriptor])
        key, loaded = (target.shape, target.descriptor.order), loads(nest, value, nodes, flag, True)
        if key not in latest or not latest[key].has_room(target, loaded):
            latest[key] = _AssignmentGroup(nest)
            groups.append(latest[key])
        latest[key].assignments.append((target, value))
        latest[key].loaded.update(dict.fromkeys(loaded))
    return groups


def _back_up_old_values(steps: list[Step], nodes: set[Node], flag: Node) -> list[Step]:
    """Points each read that could see a variable's new value at a copy. Returns the copying steps.

    A load at the very index that the kernel writes is safe, and is not among a step's `reads`.
    """
    written: set[Node] = set()
    backups: dict[Node, Node] = {}
    for step in steps:
        written.update(ref.base for ref in step.writes)
        for slot, ref in enumerate(step.reads):
            if ref.base in written:
                if ref.base not in backups:
                    (backups[ref.base],) = assign_layouts(
                        [copy(ref.base, ref.base.descriptor.order)]
                    )
                step.reads[slot] = ref._replace(base=backups[ref.base])
    copies: list[Step] = []
    for old, backup in backups.items():
        nest = LoopNest(old.shape, [old.descriptor])
        copies.append(kernel_step(nest, nodes, flag, (), [(backup, old)], [MemoryRef.of(old)]))
    return copies
