"""Collectives, and the turn that holds them in order.

No pass may drop, merge, fold or move a collective, since the other ranks' graphs may differ. So
each takes a turn, which is a variable's value or a view of the collective before it, and the last
turn is assigned to that variable.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

from cudnnwrap.core.handles.communicator import TURN, Collective
from cudnnwrap.core.operation import Operation
from cudnnwrap.graph.node import LibraryCall, Node, View
from cudnnwrap.graph.ops.layout import packed
from cudnnwrap.handler import Handler


@dataclass(frozen=True)
class Exchange(LibraryCall):
    call: Collective
    ordered: ClassVar[bool] = True

    @property
    def name(self) -> str:
        return self.call.name

    def prepare(self, node: Node, handler: Handler) -> Operation:
        return handler.communicator.prepare(self.call, takes_turn=len(node.inputs) > 1)


@dataclass(frozen=True)
class Turn(View):
    """The first byte of a collective's result."""


def exchange(x: Node, *turn: Node, name: str, **settings: Any) -> tuple[Node, Node]:
    """The result, and the next turn. A collective that runs at once needs none."""
    x = packed(x)  # the ranks may lay out the same value differently
    call = Collective(name, x.descriptor, **settings)
    result = Node(Exchange(call), (x, *turn), call.output)
    return result, Node(Turn(), (result,), TURN)
