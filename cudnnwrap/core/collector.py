"""Pauses the garbage collector.

It would run other code in the middle of a recording or a capture, and make the time to build a
graph grow faster than its size.
"""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_lock = threading.RLock()
_pauses, _was_running = 0, False


@contextmanager
def collector_paused() -> Iterator[None]:
    """All threads share the collector, so the last pause to end lets it run again."""
    global _pauses, _was_running
    with _lock:
        if not _pauses:
            _was_running = gc.isenabled()
            gc.disable()
        _pauses += 1
    try:
        yield
    finally:
        with _lock:
            _pauses -= 1
            if not _pauses and _was_running:
                gc.enable()
