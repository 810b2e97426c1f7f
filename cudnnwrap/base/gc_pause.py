"""Pauses the garbage collector.

It would run finalizers in the middle of a trace or a capture, and its repeated scans make the time
to build a graph grow faster than the graph.
"""

import gc
import threading
from collections.abc import Callable, Generator
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

from cudnnwrap.base.forking import in_forked_child, process_lock

P = ParamSpec("P")
R = TypeVar("R")

_lock = process_lock()
_pauses: dict[object, int] = {}
"""The active pauses, each with the thread that began it."""
_must_restart = False
"""Whether the collector was enabled before the pauses."""


def _pause() -> Generator[None, None, None]:
    """Disable the collector around the `yield`; the last pause of all threads enables it again."""
    global _must_restart
    pause = object()
    try:  # it covers the set-up too, since Ctrl-C may come anywhere
        with _lock:
            _pauses[pause] = threading.get_ident()
            _must_restart = _must_restart or gc.isenabled()
            gc.disable()
        yield
    finally:
        try:
            _end(pause)
        except BaseException:  # Ctrl-C has cut it short
            _end(pause)
            raise


collector_paused = contextmanager(_pause)
"""A context manager. After Ctrl-C, this pause may last as long as the traceback does."""


def without_collector(function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
    """Call the function with the collector paused. Even after Ctrl-C, the pause ends with it."""
    pause = _pause()
    try:
        next(pause)
        return function(*args, **kwargs)
    finally:
        pause.close()


def _end(pause: object) -> None:
    with _lock:
        _pauses.pop(pause, None)
        _restart_unless_paused()


def _restart_unless_paused() -> None:
    global _must_restart
    if _must_restart and not _pauses:
        gc.enable()
        _must_restart = False


def _end_other_threads_pauses() -> None:
    for pause, thread in list(_pauses.items()):
        if thread != threading.get_ident():
            del _pauses[pause]
    _restart_unless_paused()


in_forked_child(_end_other_threads_pauses)
