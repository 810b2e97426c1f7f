"""Finds the maximum of a long row and the sum of its exponentials in one pass, not two.

Softmax, log-softmax, log-sum-exp and cross-entropy all have such a sum. It then reads the row once
less, but its exponentials cannot be kept, so this is only for devices that compute those cheaply.
"""

import math
from collections.abc import Sequence

from cudnnwrap.graph.node import Node, ancestry
from cudnnwrap.graph.ops.elementwise import Cast
from cudnnwrap.graph.ops.layout import copy
from cudnnwrap.graph.ops.reduction import Reduce
from cudnnwrap.graph.passes.fusion import LONGEST_ROW, MANY_ROWS
from cudnnwrap.graph.passes.layout import assign_layouts
from cudnnwrap.graph.passes.rewriting import Rewritten, rewrite
from cudnnwrap.graph.passes.simplify import simplify
from cudnnwrap.ir.expr.operand import apply, where
from cudnnwrap.ir.formulas import softmax as formulas
from cudnnwrap.library.backend import Info

_CACHED_ROW_BYTES = 1 << 17
"""A kernel finds a row of this size in the L2 cache again. Two plain passes then cost less."""


def sum_online(roots: Sequence[Node], info: Info) -> list[Node]:
    """The same values, but for rounding, in the same layouts."""
    nodes = ancestry(roots) if info.cheap_functions else []
    if not any(x.op.name == "exp" for x in nodes):
        return list(roots)
    maxima = list(filter(_is_long_maximum, nodes))
    if not maxima:
        return list(roots)

    # Each sum is built again. If the graph has it, `simplify` makes the two one node.
    sums = [(largest, *each) for largest in maxima for each in enumerate(_two_pass_sums(largest))]
    merged = simplify(assign_layouts([*roots, *(x for each in sums for x in each[::2])]))
    roots, pairs = merged[: len(roots)], merged[len(roots) :]
    found = {x: (largest, n) for largest, x, (_, n, _) in zip(pairs[::2], pairs[1::2], sums)}

    def replace(node: Node, new: Rewritten) -> Node | None:
        if node not in found:
            return None
        largest, number = found[node]
        return copy(_online_sums(new(largest))[number], node.descriptor.order)

    return simplify(rewrite(roots, replace))


def _is_long_maximum(node: Node) -> bool:
    if not (isinstance(node.op, Reduce) and node.op.kind == "max" and node.dtype.is_float):
        return False
    (x,) = node.inputs
    length = math.prod(x.shape[axis] for axis in node.op.axes)
    itemsize = (x.inputs[0] if isinstance(x.op, Cast) else x).dtype.itemsize
    return length > LONGEST_ROW and (node.size < MANY_ROWS or length * itemsize > _CACHED_ROW_BYTES)


def _two_pass_sums(largest: Node) -> list[Node]:
    assert isinstance(largest.op, Reduce)
    (x,), axes = largest.inputs, largest.op.axes
    shifted, powers, total = formulas.shifted_exponentials(x, largest, axes)
    _, _, of_logsumexp = formulas.shifted_exponentials(x, formulas.finite_or_0(largest), axes)
    return [total, formulas.sum_of_others(shifted, powers, total, axes), of_logsumexp]


def _online_sums(largest: Node) -> list[Node]:
    """The values of `_two_pass_sums`, also where the maximum is infinite or NaN."""
    assert isinstance(largest.op, Reduce)
    others = Reduce("exp_rest", largest.op.axes)(*largest.inputs)
    is_finite = abs(largest) < math.inf
    return [
        where(is_finite, others + 1, math.nan),
        where(is_finite, others, math.nan),
        where(is_finite, others + 1, apply("exp", largest)),
    ]
