"""Lets the tape drop a large input that its call's derivative does not read, such as a sum's.

The rare code that does read one, such as a second derivative, has it computed again.
"""

from collections.abc import Callable, Sequence
from typing import Any

from cudnnwrap.base.toposort import toposort
from cudnnwrap.runtime.buffer import Buffer
from cudnnwrap.tensor.autograd.tape import TapeEntry
from cudnnwrap.tensor.context import Storage
from cudnnwrap.tensor.impl import Stored, TensorImpl

LEAST_BYTES = 2 << 20
"""A smaller input stays, since dropping it would show in the time of a quick op."""

Repeat = Callable[[TapeEntry], Sequence[TensorImpl]]
"""Gives the results of an entry's call again."""


class DroppedStorage(Storage):
    """Stands for an entry's result, which it computes when its `buffer` is first asked for."""

    __slots__ = ("_edge", "_repeat", "_result")

    def __init__(self, edge: tuple[TapeEntry, int], repeat: Repeat) -> None:
        self._edge, self._repeat, self.borrowed, self.number = edge, repeat, False, None
        self._result: TensorImpl | None = None

    @property
    def buffer(self) -> Buffer:  # type: ignore[override]
        # The oldest comes first, or a long chain of sums would overflow the stack.
        for storage in toposort([self], DroppedStorage._needed):
            if storage._result is None:
                entry, number = storage._edge
                storage._result = storage._repeat(entry)[number]
        assert self._result is not None
        return self._result._buffer()

    def _needed(self) -> list["DroppedStorage"]:
        inputs = self._edge[0].inputs if self._result is None else ()
        return [x._content.storage for x in inputs if is_dropped(x)]


def is_dropped(x: Any) -> bool:
    return type(x._content.storage) is DroppedStorage


def can_drop(x: TensorImpl) -> bool:
    source = x._grad_edge and x._grad_edge[0]
    return type(source) is TapeEntry and source.can_repeat and x._descriptor.nbytes >= LEAST_BYTES


def dropped(x: Any, repeat: Repeat) -> Any:
    """A tensor with the same value and history, which does not keep that value in memory."""
    content = Stored(DroppedStorage(x._grad_edge, repeat))
    result = x._make(x._context, x._descriptor, content, x._versions)
    result._grad_edge = x._grad_edge
    return result
