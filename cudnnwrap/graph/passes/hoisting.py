"""Takes work out of a plan that need not be done at every call, as a compiler does for a loop.

A hoisted value becomes a further input. The plan's owner computes it again when a source changes.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from cudnnwrap.graph.node import Assignment, ChangeRate, Input, Node, ancestry, placeholder
from cudnnwrap.graph.op_kinds import LibraryCall, Output
from cudnnwrap.graph.ops.elementwise import Cast, Elementwise
from cudnnwrap.graph.ops.fused_product import Pack
from cudnnwrap.graph.ops.layout import copy
from cudnnwrap.graph.ops.reduction import Reduce
from cudnnwrap.graph.ops.slicing import Concatenate
from cudnnwrap.graph.passes.layout import assign_layouts
from cudnnwrap.graph.passes.rewriting import rewrite
from cudnnwrap.graph.passes.simplify import simplify

_MOST_PADDING = 8
"""Filters grow up to this many times when their channels are padded, and are still hoisted."""


class Hoisted(NamedTuple):
    results: list[Node]
    assignments: list[Assignment]
    values: dict[Node, Node]
    """For each new input, the value that it must hold when a call starts."""


def invariant_source_sizes(
    nodes: Sequence[Node],
    written: Collection[Node],
    kinds: Collection[ChangeRate] = (ChangeRate.SELDOM, ChangeRate.NEVER),
) -> dict[Node, int]:
    """The nodes that need only unwritten inputs of these kinds, with the size of the largest."""
    largest: dict[Node, int] = {}
    for node in nodes:
        if isinstance(node.op, Input):
            if node.op.changes in kinds and node not in written:
                largest[node] = node.size
        elif node.op.has_side_effects or node.op.can_fault(node):
            continue
        elif all(x in largest for x in node.inputs):
            largest[node] = max((largest[x] for x in node.inputs), default=0)
    return largest


def hoist(results: Sequence[Node], assignments: Sequence[Assignment]) -> Hoisted:
    """Hoists three kinds of value.

    1. What comes from constants, unless it is larger than they are, and so cheaper to compute.
    2. What comes from weights that the plan does not write, if it would be stored anyway.
    3. A written weight's copy in another type. The kernel that updates the weight writes it too.
    """
    written = dict(assignments)
    # The caller reads the results after the variables are written, so none may be a view of one.
    results = [_copied(x) if isinstance(x.base.op, Input) else x for x in results]
    roots = [*results, *written.values()]
    nodes = ancestry(roots)
    constant = invariant_source_sizes(nodes, written, [ChangeRate.NEVER])
    invariant = invariant_source_sizes(nodes, written)
    for_library = {
        x.base for node in nodes if isinstance(node.op, LibraryCall) for x in node.inputs
    }
    broadcast = {x.base for node in nodes for x in node.inputs if x.size > x.base.size}

    def is_weight_copy(node: Node) -> bool:
        return isinstance(node.op, Cast) and node in for_library and node.inputs[0] in written

    def is_worth_hoisting(node: Node) -> bool:
        if not node.inputs or node.op.is_view or not node.size:
            return False
        if node.size <= constant.get(node, 0) or is_weight_copy(node) or isinstance(node.op, Pack):
            return True
        if node in for_library:
            return node.size <= _MOST_PADDING * invariant.get(node, 0)
        is_stored = node in broadcast or isinstance(node.op, (LibraryCall, Output, Concatenate))
        return is_stored and node.size <= invariant.get(node, 0)

    new_inputs = {node: placeholder(node.descriptor) for node in nodes if is_worth_hoisting(node)}
    if not new_inputs:
        return Hoisted(results, list(assignments), {})
    new_inputs |= {x: placeholder(x.descriptor) for x in _rounded_twice(roots, new_inputs)}
    roots = rewrite(roots, lambda node, _: new_inputs.get(node))
    still_used = set(ancestry(roots))
    values = {new: old for old, new in new_inputs.items() if new in still_used}
    weight_of = {new: old.inputs[0] for new, old in values.items() if is_weight_copy(old)}

    results, new_values = roots[: len(results)], roots[len(results) :]
    results = [_copied(x) if x.base in weight_of else x for x in results]
    targets, assigned = [], []
    for target, value in zip(written, new_values):
        copies = [x for x, weight in weight_of.items() if weight is target]
        targets += [target, *copies]
        assigned += [value, *(value.astype(x.dtype) for x in copies)]
    roots = simplify(assign_layouts([*results, *assigned]))
    return Hoisted(roots[: len(results)], list(zip(targets, roots[len(results) :])), values)


def _rounded_twice(roots: Sequence[Node], hoisted: Collection[Node]) -> list[Node]:
    """The sums and functions of libm that both the plan and its hoisted values would compute.

    Two kernels may round those differently. The gradient of a maximum would then find no element
    that equals it.
    """
    in_plan = ancestry(roots, lambda node: () if node in hoisted else node.inputs)
    outside = set(ancestry(node for node in in_plan if node in hoisted)).difference(hoisted)
    return [
        x
        for x in in_plan
        if x in outside
        and x.size
        and (
            isinstance(x.op, Reduce) or (isinstance(x.op, Elementwise) and x.op.row.calls_function)
        )
    ]


def _copied(x: Node) -> Node:
    return assign_layouts([copy(x)])[0]
