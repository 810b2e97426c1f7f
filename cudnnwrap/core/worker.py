"""Worker: a thread that is bound to a device."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from typing import Any, TypeVar

from cudnnwrap.core.errors import ArgumentError, ArgumentTypeError, StateError

Result = TypeVar("Result")
_STOPPED = "this worker has stopped, since its handlers are closed"


class Worker:
    """Runs functions one after the other. It lasts until the last of its handlers is closed.

    `setting` is asked, on the submitting thread, for the context in which a function runs.
    """

    def __init__(
        self, device: str, setting: Callable[["Worker"], AbstractContextManager[Any]]
    ) -> None:
        self.device, self._setting = device, setting
        self.handlers: list[Any] = []
        self._inside, self._stopped = threading.local(), False
        self._by_process: dict[int, ThreadPoolExecutor] = {}

    @property
    def _thread(self) -> ThreadPoolExecutor:
        """A forked child has none of its parent's threads, and would wait for them for ever."""
        if (process := os.getpid()) not in self._by_process:
            name, inside = f"cudnnwrap {self.device}", (self._inside, "here", True)
            self._by_process.setdefault(process, ThreadPoolExecutor(1, name, setattr, inside))
        return self._by_process[process]

    @property
    def is_current(self) -> bool:
        """Whether the calling thread is the worker."""
        return hasattr(self._inside, "here")

    def submit(
        self, function: Callable[..., Result], /, *args: Any, **kwargs: Any
    ) -> "Future[Result]":
        """A future of the result or the exception. From the worker itself, it runs at once."""
        if not callable(function):
            raise ArgumentTypeError(f"submit takes a function; got {function!r}")
        if self._stopped:
            raise StateError(_STOPPED)
        setting = self._setting(self)

        def run() -> Result:
            with setting:
                return function(*args, **kwargs)

        if not self.is_current:
            return self._thread.submit(run)
        future: Future[Result] = Future()
        try:
            future.set_result(run())
        except Exception as error:
            future.set_exception(error)
        return future

    def serve(self, handler: Any) -> "Worker":
        """For a new handler that uses this worker. One of another device is refused."""
        if handler.device != self.device:
            raise ArgumentError(f"this worker is bound to {self.device}, not {handler.device}")
        if self._stopped:
            raise StateError(_STOPPED)
        self.handlers.append(handler)
        return self

    def leave(self, handler: Any) -> None:
        """Finishes what has been submitted, before `handler` closes."""
        if not self.is_current:
            with suppress(RuntimeError):  # the interpreter is exiting, and has joined the thread
                self._thread.submit(int).result()
        if handler in self.handlers:
            self.handlers.remove(handler)
        if not self.handlers:
            self._stopped = True
            self._thread.shutdown(wait=not self.is_current)
