"""The threads that decode and change pictures, and those that make batches ahead."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from itertools import islice
from typing import Any, TypeVar

import cudnnwrap as cw

Result = TypeVar("Result")

_JOBS_PER_CORE = 2
"""A job for each item would cost more than a small picture does. Two a core even out the load."""


class _PerThread(threading.local):
    decoders: cw.ThreadExecutor | None = None
    """In a thread of `made_ahead`, the pool that all its batches share."""


_this_thread = _PerThread()


def core_count() -> int:
    """The cores on which this process may run."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_threads(function: Callable[[Any], Result], items: Iterable[Any]) -> Iterator[Result]:
    """`map`, on all cores, since Pillow decodes without the interpreter's lock."""
    if shared := _this_thread.decoders:
        yield from shared.map(function, items)
        return
    pool = cw.ThreadExecutor(core_count(), "layers-decode")
    try:
        yield from pool.map(function, items)
    finally:
        pool.shutdown(cancel_futures=True)


def for_each(function: Callable[[int], object], count: int, in_parallel: bool) -> None:
    """Call `function` for each number below `count`. Of several errors, it raises the first."""

    def run(numbers: range) -> None:
        for number in numbers:
            function(number)

    if not in_parallel or count < 2:
        return run(range(count))
    # A job stays short, so that an error or Ctrl-C need not wait long for it.
    size = min(-(-count // (_JOBS_PER_CORE * core_count())), 16)
    list(in_threads(run, (range(count)[start : start + size] for start in range(0, count, size))))


def made_ahead(
    jobs: Iterator[Callable[[], Result]], threads: int, ahead: int, may_abandon: bool
) -> Generator[Result, None, None]:
    """The jobs' results in order, each made by a thread up to `ahead` before it is asked for.

    `jobs` itself is advanced on the caller's thread. Closing the generator ends the threads,
    once the jobs that have started are done. With `may_abandon`, their decoding raises instead.
    """
    decoders = cw.ThreadExecutor(core_count(), "layers-decode")
    pool = cw.ThreadExecutor(
        threads, "layers-prefetch", lambda: setattr(_this_thread, "decoders", decoders)
    )
    try:
        pending: deque[Future[Result]] = deque(map(pool.submit, islice(jobs, ahead)))
        while pending:
            result = pending.popleft().result()
            pending.extend(map(pool.submit, islice(jobs, 1)))
            yield result
    finally:
        if may_abandon:
            decoders.shutdown(wait=False, cancel_futures=True)
        # The garbage collector may close this on a decoding thread, for which a job is waiting.
        pool.shutdown(wait=not decoders.is_current, cancel_futures=True)
        decoders.shutdown()
