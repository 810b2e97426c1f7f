"""Ends this process when it has waited too long for other ranks, in a call that cannot raise."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from cudnnwrap.runtime.ranks import Ranks

_POLL_SECONDS = 0.5


class Watchdog:
    """A thread that exits the process if a `with waiting(...)` block outlasts the timeout."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self._closed = ranks, threading.Event()
        self._waits: dict[object, tuple[float, str]] = {}
        threading.Thread(target=self._watch, name="cudnnwrap-watchdog", daemon=True).start()

    @contextmanager
    def waiting(self, label: str) -> Iterator[None]:
        key = object()
        self._waits[key] = time.monotonic(), label
        try:
            yield
        finally:
            del self._waits[key]

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        while not self._closed.wait(_POLL_SECONDS):
            for started, label in self._waits.copy().values():
                if time.monotonic() - started > self._ranks.timeout:
                    error = self._ranks.timeout_error(label)
                    with suppress(OSError, ValueError):
                        sys.stdout.flush()
                        print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
                    # Aborting only the collective would let the program go on with wrong values.
                    os._exit(1)
