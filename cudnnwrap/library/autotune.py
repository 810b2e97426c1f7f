"""Finds the fastest algorithm of a call by timing it on the device, once for all processes."""

import itertools
import math
import time
import weakref

from cudnnwrap.base.disk_cache import DiskCache
from cudnnwrap.library.operation import Operation, scratch_buffers, seconds_unless_refused

_MOST_TIMED = 8
"""Only this many of the library's suggestions are timed, the best first."""
_SECONDS = 0.3
"""The time allowed for tuning one call: some engines compile, and a network has dozens of calls."""
_VERSION = 2
"""Raised when other candidates are timed, so that the choices on disk are made again."""


class Autotuner:
    """Keeps its choices on disk, for each `environment`: a device, versions and options."""

    def __init__(self, *environment: object) -> None:
        self._disk = DiskCache("choices", _VERSION, *environment)
        self._chosen = weakref.WeakKeyDictionary[Operation, Operation | None]()
        """None stands for the key itself, which as a value would keep its own entry alive."""

    def fastest(self, operation: Operation) -> Operation:
        if operation.alternatives is None or operation.named:
            return operation
        with operation.runtime.lock:
            if operation not in self._chosen:
                chosen = self._choose(operation)
                self._chosen[operation] = None if chosen is operation else chosen
            return self._chosen[operation] or operation

    def _choose(self, default: Operation) -> Operation:
        assert default.alternatives
        known = {default.method: default}
        try:
            name = self._disk.get(
                default.tuning_key, lambda: _time(default, known).encode()
            ).decode()
        except MemoryError:  # with no memory for scratch buffers, the library's guess stands
            return default
        return known.get(name) or next(iter(default.alternatives(name)), default)

    def close(self) -> None:
        self._chosen.clear()


def _time(default: Operation, known: dict[str, Operation]) -> str:
    """The name of the fastest of the first candidates, which are added to `known`."""
    assert default.alternatives
    buffers = scratch_buffers(default)
    limit = max(default.modest_workspace, default.workspace_size)
    seconds: dict[str, float] = {}
    deadline = math.inf
    for each in itertools.chain([default], default.alternatives(None)):
        if each.method in seconds or each.workspace_size > limit:
            continue
        taken = seconds_unless_refused(each, buffers)
        if taken is not None:
            known[each.method], seconds[each.method] = each, taken
            deadline = min(deadline, time.monotonic() + _SECONDS)
        if len(seconds) == _MOST_TIMED or (len(seconds) > 1 and time.monotonic() > deadline):
            break
    return min(seconds, key=seconds.__getitem__, default=default.method)
