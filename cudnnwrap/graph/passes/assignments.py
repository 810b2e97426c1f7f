"""The last steps of a program, which write to variables in place, unless a fault was seen."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from cudnnwrap.graph.node import Node
from cudnnwrap.graph.ops.layout import copy
from cudnnwrap.graph.passes.anchors import Anchors
from cudnnwrap.graph.passes.fusion import MOST_OPERANDS, SMALL, Step, describe
from cudnnwrap.graph.passes.lowering import Lowering, Place, build_kernel
from cudnnwrap.ir.kernel import Kernel, Nest

Assignment = tuple[Node, Node]
"""A variable's input node, and its new value."""


@dataclass
class _Batch:
    nest: Nest
    assignments: list[Assignment] = field(default_factory=list)
    loaded: dict[Place, None] = field(default_factory=dict)


def assign(assignments: Sequence[Assignment], anchors: Anchors, flag: Node) -> list[Step]:
    known = {*anchors.nodes, *(target for target, _ in assignments)}
    steps = []
    for batch in _batches(assignments, known, flag):
        kernel, places = build_kernel(
            batch.nest, known, flag, (), batch.assignments, batch.loaded, guarded=True
        )
        steps.append(Step(kernel, places, describe(kernel) + ", in place"))
    return _back_up_old_values(steps, known, flag) + steps


def _loads(nest: Nest, value: Node, known: set[Node], flag: Node) -> dict[Place, int]:
    loaded: dict[Place, int] = {}
    index = nest.index(value.shape)
    assert index is not None
    Lowering(nest, known, flag, lambda p: loaded.setdefault(p, len(loaded)), True).read(
        value, index
    )
    return loaded


def _batches(assignments: Sequence[Assignment], known: set[Node], flag: Node) -> list[_Batch]:
    """Variables that lie alike share a kernel if they are small, or read the same data."""
    batches: list[_Batch] = []
    latest: dict[object, _Batch] = {}
    for target, value in assignments:
        if not target.size:
            continue
        nest = Nest(target.shape, [target.descriptor])
        key, loaded = (target.shape, target.descriptor.order), _loads(nest, value, known, flag)
        batch = latest.get(key)
        if batch is not None:
            related = any(p.base.size >= target.size and p in batch.loaded for p in loaded)
            operands = len(batch.loaded) + len(batch.assignments)
            room = 2 * MOST_OPERANDS if related else MOST_OPERANDS if target.size <= SMALL else 0
            batch = batch if operands < room else None
        if batch is None:
            batches.append(batch := _Batch(nest))
            latest[key] = batch
        batch.assignments.append((target, value))
        batch.loaded.update(dict.fromkeys(loaded))
    return batches


def _back_up_old_values(steps: list[Step], known: set[Node], flag: Node) -> list[Step]:
    """Points any read that could see a variable's new value at a copy of its old one."""
    written: set[Node] = set()
    backups: dict[Node, Node] = {}
    for step in steps:
        assert isinstance(step.what, Kernel)
        inputs = len(step.places) - step.what.outputs
        written.update(place.base for place in step.places[inputs:])
        for slot, place in enumerate(step.places[:inputs]):
            if place.base in written:
                if place.base not in backups:
                    backups[place.base] = copy(place.base, place.base.descriptor.order)
                step.places[slot] = place._replace(base=backups[place.base])
    copies = []
    for variable, backup in backups.items():
        nest = Nest(variable.shape, [variable.descriptor])
        kernel, places = build_kernel(
            nest, known, flag, (), [(backup, variable)], [Place.of(variable)]
        )
        copies.append(Step(kernel, places, describe(kernel)))
    return copies
