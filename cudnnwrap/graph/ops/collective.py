"""Collectives, and the turn that holds them in order.

No pass may drop, merge, fold or move a collective, since the other ranks' graphs may differ. So
each takes a turn, which is a variable's value or a view of the collective before it, and the last
turn is assigned to that variable.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

from cudnnwrap.graph.node import LibraryCall, Node, View
from cudnnwrap.graph.ops.layout import packed
from cudnnwrap.handler import Handler
from cudnnwrap.library.handles.communicator import TOKEN, Collective
from cudnnwrap.library.operation import Operation


@dataclass(frozen=True)
class Exchange(LibraryCall):
    call: Collective
    ordered: ClassVar[bool] = True

    @property
    def name(self) -> str:
        return self.call.name

    def prepare(self, node: Node, handler: Handler) -> Operation:
        return handler.communicator.prepare(self.call, takes_token=len(node.inputs) > 1)


@dataclass(frozen=True)
class Token(View):
    """The first byte of a collective's result."""


def exchange(x: Node, *token: Node, name: str, **settings: Any) -> tuple[Node, Node]:
    """The result, and the next turn. A collective that runs at once needs none."""
    x = packed(x)  # the ranks may lay out the same value differently
    call = Collective(name, x.descriptor, **settings)
    result = Node(Exchange(call), (x, *token), call.output)
    return result, Node(Token(), (result,), TOKEN)
