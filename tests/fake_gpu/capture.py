"""A stream capture: work and its dependencies, recorded instead of run."""

import heapq
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import NoReturn

from tests.fake_gpu.ledger import Refused, Result, require

GLOBAL, THREAD_LOCAL, RELAXED = range(3)  # CUstreamCaptureMode

Work = Callable[[], None]


class Capture:
    def __init__(self, origin: object, mode: int) -> None:
        self.origin, self.mode, self.thread = origin, mode, threading.current_thread()
        self.invalidated = self.ended = False
        self.tails: dict[object, frozenset[int]] = {origin: frozenset()}
        """For each stream that takes part, the nodes which its next work depends on."""
        self._nodes: list[tuple[Work, frozenset[int]]] = []

    def refuse(self, status: Result, violation: str) -> NoReturn:
        self.invalidated = True
        raise Refused(status, violation)

    def check_valid(self) -> None:
        if self.invalidated:
            raise Refused(Result.STREAM_CAPTURE_INVALIDATED)

    def forbids_unsafe_calls(self, thread_mode: int) -> bool:
        """Whether it forbids them to the calling thread, which has a capture mode of its own."""
        if self.thread is threading.current_thread():
            return RELAXED not in (self.mode, thread_mode)
        return self.mode == thread_mode == GLOBAL

    def add(self, stream: object, work: Work) -> None:
        self.check_valid()
        self._nodes.append((work, self.tails[stream]))
        self.tails[stream] = frozenset([len(self._nodes) - 1])

    def finish(self) -> list[Work]:
        """The work, newest first as far as dependencies allow, so that a missing one shows."""
        self.check_valid()
        followers, waiting = defaultdict(list), []
        for node, (_, dependencies) in enumerate(self._nodes):
            waiting.append(len(dependencies))
            for dependency in dependencies:
                followers[dependency].append(node)
        leaves = {node for node in range(len(waiting)) if node not in followers}
        joined = leaves <= self.tails[self.origin]
        require(joined, Result.STREAM_CAPTURE_UNJOINED, "a forked stream was not joined")

        ready = sorted(-node for node, count in enumerate(waiting) if not count)
        order = []
        while ready:
            node = -heapq.heappop(ready)
            order.append(self._nodes[node][0])
            for follower in followers[node]:
                waiting[follower] -= 1
                if not waiting[follower]:
                    heapq.heappush(ready, -follower)
        return order
