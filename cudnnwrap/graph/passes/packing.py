"""Packs the weights of a plan's products beforehand, in the form in which the device reads them.

Hoisting then takes that work out, so it is done again only when the weights change. The result has
the same bits either way, so a plan for symbolic sizes can do without.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from cudnnwrap.base.sizes import example_of
from cudnnwrap.base.templates import map_leaves
from cudnnwrap.graph.choice import NO_CHOICE
from cudnnwrap.graph.node import Input, Node, ancestry
from cudnnwrap.graph.op_kinds import Product
from cudnnwrap.graph.ops.fused_product import Fused, Pack
from cudnnwrap.graph.passes.hoisting import invariant_source_sizes
from cudnnwrap.graph.passes.rewriting import Rewritten, rewrite, users_of
from cudnnwrap.graph.passes.simplify import simplify
from cudnnwrap.handler import Handler

_MOST_EXTRA_BYTES = 64 << 20
"""How much memory a plan may add for packed weights. Those that take the place of another copy,
such as folded filters or bfloat16 weights, add none. Under a `memory_limit` nothing is packed."""


def pack_weights(roots: Sequence[Node], written: Collection[Node], handler: Handler) -> list[Node]:
    """`written` are the inputs that the program assigns to."""
    fuser = handler.cudnn.fused_products
    if not fuser or handler._runtime.options.memory_limit is not None:
        return list(roots)
    nodes, users = ancestry(roots), users_of(roots)
    invariant, packed, extra = invariant_source_sizes(nodes, written), {}, 0
    for node in nodes:
        op = node.op
        if isinstance(op, Product) and op.choice is NO_CHOICE:
            op = Fused(op, node.shape)
        if not isinstance(op, Fused) or node in invariant or not invariant.get(node.inputs[1]):
            continue
        a, b = node.inputs[:2]
        layouts = a.descriptor, b.descriptor, node.descriptor
        if map_leaves(layouts, example_of) is not layouts:
            continue
        if packing := fuser.packing(op.product.call(layouts), op.epilogue is not None):
            is_replaced = (
                not isinstance(b.base.op, Input) and len({*users[b], *users[b.base]} - {b}) == 1
            )
            added = packing.nbytes - is_replaced * b.descriptor.nbytes
            if extra + added <= _MOST_EXTRA_BYTES:
                packed[node], extra = (replace(op, packing=packing), Pack(packing)), extra + added

    def on_packed_weights(node: Node, new: Rewritten) -> Node | None:
        if node not in packed:
            return None
        (fused, pack), (a, b, *operands) = packed[node], map(new, node.inputs)
        return fused(a, pack(b), *operands)

    return simplify(rewrite(roots, on_packed_weights)) if packed else list(roots)
