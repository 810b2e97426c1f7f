"""How many threads the CPU backend uses, and the pool that runs NumPy calls on them."""

import functools
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import threadpoolctl

from cudnnwrap.base.executor import ThreadExecutor
from cudnnwrap.base.forking import in_forked_child

Job = Callable[[], object]


class _Threads:
    """The pool. Within `with`, BLAS is held to one thread."""

    count = 16
    """It never grows, not even in a forked child, since operations size their scratch by it."""

    def __init__(self) -> None:
        self.blas = threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
        # BLAS has read OMP_NUM_THREADS and the like, so its count is what the user asked for.
        limits = [library.num_threads for library in self.blas]
        _Threads.count = min([len(cores) if cores else os.cpu_count() or 1, *limits, self.count])
        self.pool = ThreadExecutor(
            max(self.count - 1, 1), "cudnnwrap", initializer=lambda: np.seterr(all="ignore")
        )
        self._lock, self._holders = threading.Lock(), 0
        self._restore: list[int] = []

    def __enter__(self) -> None:
        """BLAS's own threads would spin beside ours long after each product."""
        with self._lock:
            self._holders += 1
            if self._holders == 1:
                self._restore = [library.num_threads for library in self.blas]
                for library in self.blas:
                    library.set_num_threads(1)

    def __exit__(self, *error: Any) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                for library, count in zip(self.blas, self._restore):
                    library.set_num_threads(count)


_threads = functools.cache(_Threads)
in_forked_child(_threads.cache_clear)


def count() -> int:
    return _threads().count


def limit(most: int) -> None:
    """Uses at most this many threads from now on, so that ranks can share a machine's cores."""
    _Threads.count = min(count(), most)
    threadpoolctl.threadpool_limits(count(), "blas")


def shares(total: int, parts: int) -> list[slice]:
    """`range(total)` in at most `parts` runs of nearly equal length."""
    parts = max(min(parts, total), 1)
    return [slice(total * part // parts, total * (part + 1) // parts) for part in range(parts)]


def run(steps: Sequence[Job]) -> None:
    for step in steps:
        step()


def run_in_parallel(per_thread: Sequence[Sequence[Job]]) -> None:
    """Runs each sequence of jobs on a thread of its own, and waits for all."""
    threads = _threads()
    with threads:
        others = [threads.pool.submit(run, steps) for steps in per_thread[1:]]
        try:
            run(per_thread[0])
        finally:
            for other in others:  # even after Ctrl-C, since they still write to our buffers
                other.result()
