"""Tells when an object is really gone, which `__del__` and weak references to it do not.

The garbage collector runs all finalizers of a dead cycle first, in any order, and one of them may
still use another object of the cycle, or revive it.
"""

import sys
import weakref
from collections.abc import Callable

import numpy as np

sentinel: Callable[[], object] = np.empty(0).view
"""Makes an object for an owner to hold, whose weak references fire only once that owner is gone.

It is an array because the collector does not track those, so it never counts as part of a cycle.
"""

_Actions = dict[int, tuple[weakref.ref[object], Callable[[], object]]]
_actions: _Actions = {}
"""By the id of a sentinel's weak reference, since an array has no hash."""


class Finalizer:
    """Runs `action` once: when this is called, or else when it is dropped.

    Unlike `weakref.finalize`, it still works in `atexit` functions. It does nothing after those.
    """

    __slots__ = ("_reference", "_sentinel")

    def __init__(self, action: Callable[[], object]) -> None:
        self._sentinel = sentinel()
        self._reference = weakref.ref(self._sentinel, _run)
        _actions[id(self._reference)] = self._reference, action

    def __call__(self) -> None:
        _run(self._reference)


def _run(
    reference: object,
    # Bound here, since Python clears the module's names as it exits.
    actions: _Actions = _actions,
    is_finalizing: Callable[[], bool] = sys.is_finalizing,
) -> None:
    if not is_finalizing() and (entry := actions.pop(id(reference), None)):
        entry[1]()
