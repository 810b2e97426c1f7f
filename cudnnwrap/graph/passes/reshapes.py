"""Moves a reshape before the elementwise ops that it follows, so that those fuse with its users.

A kernel has one shape. So a value that is computed in one shape and read in another is stored.
"""

from collections.abc import Collection, Sequence

from cudnnwrap.base.descriptors import Shape, squeezed
from cudnnwrap.graph.node import Node, ancestry
from cudnnwrap.graph.op_kinds import FusibleOp
from cudnnwrap.graph.ops.constants import Constant
from cudnnwrap.graph.ops.elementwise import Cast, Elementwise
from cudnnwrap.graph.ops.layout import Copy, ReshapeOp, reshape, reshaped_layout
from cudnnwrap.graph.ops.reduction import Broadcast, broadcast_to
from cudnnwrap.graph.passes.fusion import LAUNCH_BOUND_SIZE
from cudnnwrap.graph.passes.layout import assign_layouts
from cudnnwrap.graph.passes.materialize import needed_in_memory
from cudnnwrap.graph.passes.rewriting import Rewritten, rewrite, users_of
from cudnnwrap.graph.passes.simplify import simplify


def move_reshapes(roots: Sequence[Node]) -> list[Node]:
    """The same values in the same layouts."""
    nodes = ancestry(roots)
    reshapes = [x for x in nodes if isinstance(x.op, ReshapeOp) and _is_elementwise(x.inputs[0])]
    reshapes = [x for x in reshapes if squeezed(x.shape) != squeezed(x.inputs[0].shape)]
    reshapes = [x for x in reshapes if x.size > LAUNCH_BOUND_SIZE]
    if not reshapes:
        return list(roots)
    others = set(nodes).difference(reshapes)
    stored = needed_in_memory([x for x in nodes if x in others]) | {x.base for x in roots}
    users, expressions = users_of(roots), {}
    for node in reshapes:
        found = expression(node.inputs[0], node.shape, stored)
        # An op with another user would be computed in both shapes.
        if found and {user for x in found for user in users[x]} <= {node, *found}:
            expressions[node] = found
    if not expressions:
        return list(roots)

    def moved(node: Node, new: Rewritten) -> Node | None:
        return in_shape(expressions[node], node.shape, new) if node in expressions else None

    return simplify(rewrite(roots, moved))


def _is_elementwise(node: Node) -> bool:
    return isinstance(node.op, (Cast, Copy, Elementwise))


def expression(node: Node, shape: Shape, stored: Collection[Node]) -> list[Node]:
    """The elementwise ops that give `node` from values in memory, oldest first.

    It is empty unless they can all be done in `shape`, with no further value stored.
    """

    def is_inside(x: Node) -> bool:
        return _is_elementwise(x) and x not in stored

    def is_readable(x: Node) -> bool:
        is_in_memory = x.base in stored or not isinstance(x.base.op, FusibleOp)
        return is_in_memory or isinstance(x.op, (Broadcast, Constant))

    nodes = ancestry([node], lambda x: x.inputs if is_inside(x) else ())
    fits = all(reshaped_layout(x.descriptor, shape) for x in nodes)
    if not (fits and all(is_inside(x) or is_readable(x) for x in nodes)):
        return []
    return list(filter(is_inside, nodes))


def in_shape(nodes: Sequence[Node], shape: Shape, new: Rewritten) -> Node:
    """The last node of an `expression`, computed in `shape`."""
    made: dict[Node, Node] = {}
    for node in nodes:
        for x in node.inputs:
            if x not in made:
                made[x] = _operand(new(x), shape)
        layout = reshaped_layout(node.descriptor, shape)
        assert layout is not None
        op = Copy(layout.order) if isinstance(node.op, Copy) else node.op
        made[node] = op(*[made[x] for x in node.inputs])
        made[node].scope = node.scope
        made[node].set_layout(layout)
    return made[nodes[-1]]


def _operand(x: Node, shape: Shape) -> Node:
    """x in `shape`. What it broadcasts is reshaped first, so that it need not be in memory."""
    if isinstance(x.op, Constant):
        x = x.constant(x.op.value, x.dtype)
    elif isinstance(x.op, Broadcast) and x.inputs[0].descriptor.is_dense:
        layout = reshaped_layout(x.descriptor, shape)
        assert layout is not None
        x = reshape(x.inputs[0], tuple(n if step else 1 for n, step in zip(shape, layout.strides)))
    else:
        x = reshape(x, shape)
    return assign_layouts([broadcast_to(x, shape)])[0]
