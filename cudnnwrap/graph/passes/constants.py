"""Takes the work that depends only on constant inputs out of a graph, to be done once."""

from collections.abc import Sequence

from cudnnwrap.graph.node import Input, Node, View, ancestry, placeholder


def split_off_constants(
    roots: Sequence[Node], constants: set[Node]
) -> tuple[list[Node], dict[Node, Node]]:
    """The roots anew, and for each new input of theirs the value that it stands for.

    A value that is larger than all it comes from stays: computing it costs less than reading it.
    """
    nodes = ancestry(roots)
    largest_source: dict[Node, int] = {}  # of each node that is the same at every call
    for node in nodes:
        if node in constants:
            largest_source[node] = node.size
        elif not isinstance(node.op, Input) and all(x in largest_source for x in node.inputs):
            largest_source[node] = max((largest_source[x] for x in node.inputs), default=0)

    new: dict[Node, Node] = {}
    values: dict[Node, Node] = {}
    for node in nodes:
        works = node.inputs and not isinstance(node.op, View)
        if works and 0 < node.size <= largest_source.get(node, 0):
            values[stand_in := placeholder(node.descriptor)] = node
            new[node] = stand_in
        else:
            inputs = [new[x] for x in node.inputs]
            new[node] = Node(node.op, inputs, node.descriptor) if inputs else node
    roots = [new[root] for root in roots]
    return roots, {node: values[node] for node in ancestry(roots) if node in values}
