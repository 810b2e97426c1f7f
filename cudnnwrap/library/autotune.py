"""Finds the fastest algorithm of a call by timing it on the device, once for all processes."""

import itertools
import math
import time
import weakref

from cudnnwrap.base.disk_cache import DiskCache
from cudnnwrap.library.operation import Operation

_MOST_TIMED = 8
_SECONDS = 0.3
"""For one call. Some engines compile at run time, and a network has dozens of calls."""
_RULES = 2
"""Raised when other candidates are timed, so that the choices on disk are made again."""


class Tuner:
    def __init__(self, *setting: object) -> None:
        self._disk = DiskCache("choices", _RULES, *setting)
        self._chosen = weakref.WeakKeyDictionary[Operation, Operation | None]()

    def fastest(self, operation: Operation) -> Operation:
        if operation.alternatives is None or operation.named:
            return operation
        with operation.runtime.lock:
            if operation not in self._chosen:
                chosen = self._choose(operation)
                self._chosen[operation] = None if chosen is operation else chosen
            return self._chosen[operation] or operation

    def _choose(self, usual: Operation) -> Operation:
        assert usual.alternatives
        known = {usual.method: usual}
        try:
            name = self._disk.get(usual.problem, lambda: _time(usual, known).encode()).decode()
        except MemoryError:  # with no room for scratch buffers, the library's guess stands
            return usual
        return known.get(name) or next(iter(usual.alternatives(name)), usual)

    def close(self) -> None:
        self._chosen.clear()


def _time(usual: Operation, known: dict[str, Operation]) -> str:
    """The name of the fastest among the library's favourites, which are added to `known`."""
    assert usual.alternatives
    buffers = usual.scratch_buffers()
    limit = max(usual.modest_workspace, usual.workspace_size)
    seconds: dict[str, float] = {}
    deadline = math.inf
    for each in itertools.chain([usual], usual.alternatives(None)):
        if each.method in seconds or each.workspace_size > limit:
            continue
        if (taken := each.seconds_unless_refused(buffers)) is not None:
            known[each.method], seconds[each.method] = each, taken
            deadline = min(deadline, time.monotonic() + _SECONDS)
        if len(seconds) == _MOST_TIMED or (len(seconds) > 1 and time.monotonic() > deadline):
            break
    return min(seconds, key=seconds.__getitem__, default=usual.method)
