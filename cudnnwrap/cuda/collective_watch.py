"""The timeout of NCCL's calls, and of the collectives that they leave running on the GPU."""

import threading
from collections import deque
from contextlib import suppress

from cudnnwrap.base.errors import LibraryError
from cudnnwrap.cuda.context import Context
from cudnnwrap.runtime.ranks import Ranks
from cudnnwrap.runtime.stream import Event, Stream, Task
from cudnnwrap.runtime.watchdog import Watchdog

_SECONDS_BETWEEN_QUERIES = 0.1


class CollectiveWatch(Watchdog):
    """A watchdog that also times the latest collective on the GPU.

    One whose partner has stopped spins for ever, and so does any wait for the GPU.
    """

    def __init__(self, ranks: Ranks, context: Context) -> None:
        super().__init__(ranks)
        self._context = context
        self._latest = deque[tuple[Event, str]](maxlen=1)
        # A thread of its own, since even a query may block in the driver.
        self._thread = threading.Thread(target=self._query, name="cudnnwrap-nccl", daemon=True)
        self._thread.start()

    def launch(self, task: Task, stream: Stream, label: str) -> None:
        """Enqueue `task`, and end the process if the GPU does not finish it in time."""
        with self.waiting(label):  # NCCL connects to the other ranks on first use
            task(stream)
        if not self._context.pending.is_capturing(stream.handle):
            self._latest.append((stream._mark(), f"{label} on the GPU"))

    def close(self) -> None:
        super().close()
        self._thread.join()
        self._latest.clear()

    def _query(self) -> None:
        cu = self._context.driver
        with suppress(LibraryError):  # the program's own next call reports a failed GPU
            # In any other mode, a query would break another library's capture.
            cu.cuThreadExchangeStreamCaptureMode(
                cu.module.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            )
        while not self._closed.wait(_SECONDS_BETWEEN_QUERIES):
            if self._latest:
                self._await(*self._latest.pop())

    def _await(self, event: Event, label: str) -> None:
        with self.waiting(label), suppress(LibraryError):
            while not (event.done or self._closed.wait(_SECONDS_BETWEEN_QUERIES)):
                pass
