"""What the passes that replace nodes share."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from cudnnwrap.graph.node import Node, ancestry

Users = defaultdict[Node, list[Node | None]]
"""The nodes that read each node, and None if it is a root."""


def users_of(roots: Sequence[Node]) -> Users:
    users: Users = defaultdict(list)
    for node in ancestry(roots):
        for x in dict.fromkeys(node.inputs):
            users[x].append(node)
    for root in roots:
        users[root].append(None)
    return users


def sole_readers(node: Node, users: Users) -> Iterator[Node]:
    """The only reader of a node, then the only reader of that, and so on."""
    while len(users[node]) == 1 and (user := users[node][0]) is not None:
        yield (node := user)


def rewrite(
    roots: Sequence[Node], rule: Callable[[Node, Callable[[Node], Node]], Node | None]
) -> list[Node]:
    """The roots anew. `rule` may replace a node by one of the same layout.

    It is given the old node, and a function from its ancestors to what they have become.
    """
    new: dict[Node, Node] = {}
    for node in ancestry(roots):
        if (replacement := rule(node, new.__getitem__)) is not None:
            assert replacement.descriptor == node.descriptor
            new[node] = replacement
        else:  # always a new node, since the order of making is the order of running
            inputs = [new[x] for x in node.inputs]
            new[node] = Node(node.op, inputs, node.descriptor) if inputs else node
    return [new[root] for root in roots]
