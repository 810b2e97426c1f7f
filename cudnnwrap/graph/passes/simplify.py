"""Removes dead and repeated work, and the marks that only derivatives need."""

from collections.abc import Sequence

from cudnnwrap.core.enums import DataType
from cudnnwrap.graph.derivatives import Derivative
from cudnnwrap.graph.node import Input, Node, ancestry
from cudnnwrap.graph.ops.elementwise import Cast


def simplify(roots: Sequence[Node]) -> list[Node]:
    """The same values, from a graph in which no two nodes do the same. Inputs are kept."""
    new: dict[Node, Node] = {}
    known: dict[object, Node] = {}
    for node in ancestry(roots):
        inputs = tuple(new[x] for x in node.inputs)
        if isinstance(node.op, Input):
            new[node] = node
        elif isinstance(node.op, Derivative):
            new[node] = inputs[0]
        elif _undoes_widening(node, inputs):
            new[node] = inputs[0].inputs[0]
        else:
            key = (node.op, inputs, node.descriptor)
            if key not in known:
                known[key] = Node(node.op, inputs, node.descriptor)
            new[node] = known[key]
    return [new[root] for root in roots]


def _undoes_widening(node: Node, inputs: Sequence[Node]) -> bool:
    if not (isinstance(node.op, Cast) and isinstance(inputs[0].op, Cast)):
        return False
    exact = node.dtype.is_half and inputs[0].dtype is DataType.FLOAT32
    return exact and inputs[0].inputs[0].descriptor == node.descriptor
