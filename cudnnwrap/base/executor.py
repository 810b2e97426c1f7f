"""A pool of threads that still works once the main thread has ended."""

import _thread
import concurrent.futures
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import suppress
from typing import Any, ParamSpec, TypeVar

from cudnnwrap.base.errors import StateError

P = ParamSpec("P")
Result = TypeVar("Result")


class ThreadExecutor(Executor):
    """A `concurrent.futures` thread pool that still takes jobs while Python exits.

    `ThreadPoolExecutor` refuses them in a thread that outlives the main one, and in an `atexit`
    function. There, this runs them on the caller's thread instead.

    Args:
        count: the most threads that it starts.
        name: the prefix of their names.
        initializer: called on each of them, before its first job.

    Example:
        >>> with cw.ThreadExecutor(2, "loader") as pool:
        ...     list(pool.map(abs, [-1, -2]))
        [1, 2]
    """

    def __init__(
        self, count: int, name: str, initializer: Callable[[], object] | None = None
    ) -> None:
        self._pool: Executor | None = None
        self._closed, self._inside = False, threading.local()
        inside = self._inside

        def start() -> None:
            inside.here = True
            if initializer:
                initializer()

        with suppress(RuntimeError):  # once Python is exiting, importing the class raises
            self._pool = concurrent.futures.ThreadPoolExecutor(count, name, start)

    @property
    def is_current(self) -> bool:
        """Whether the calling thread is one of its own."""
        return hasattr(self._inside, "here")

    def submit(
        self, function: Callable[P, Result], /, *args: P.args, **kwargs: P.kwargs
    ) -> Future[Result]:
        """Schedule `function(*args, **kwargs)`, and return a future of its result or exception.

        Args:
            function: the job.
            *args: its positional arguments.
            **kwargs: its keyword arguments.
        """
        if self._closed:
            raise StateError("these threads have been shut down")
        if self._pool is not None:
            try:
                return self._pool.submit(function, *args, **kwargs)
            except RuntimeError as error:
                if "shutdown" not in str(error):
                    raise
            self._pool.shutdown(wait=not self.is_current)  # so that earlier jobs come first
        return run_here(function, *args, **kwargs)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more jobs.

        Args:
            wait: block until the jobs that were submitted are done.
            cancel_futures: drop those that have not started.
        """
        self._closed = True
        if self._pool is not None:
            self._pool.shutdown(wait and not self.is_current, cancel_futures=cancel_futures)


def run_here(function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Future[Result]:
    """Call the function on this thread, and return its result or exception as a future."""
    future: Future[Result] = Future()
    try:
        future.set_result(function(*args, **kwargs))
    except Exception as error:
        future.set_exception(error)
    return future


def uninterrupted(function: Callable[..., Result], /, *args: Any) -> Result:
    """Return `function(*args)`, holding back any Ctrl-C until the call has finished.

    Signal handlers run only on the main thread, so from there the call goes to a new thread. A pool
    would not do, since its own bookkeeping is Python that a Ctrl-C can leave locked.
    """
    if threading.current_thread() is not threading.main_thread():
        return function(*args)
    outcome: list[Future[Result]] = []
    finished = threading.Lock()
    finished.acquire()

    def run() -> None:
        try:
            outcome.append(run_here(function, *args))
        finally:
            finished.release()

    try:
        _thread.start_new_thread(run, ())
    except RuntimeError:  # Python is exiting, or the process may have no more threads
        return function(*args)
    try:
        finished.acquire()
    finally:
        if not outcome:
            finished.acquire()
    return outcome[0].result()
