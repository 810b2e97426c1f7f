"""Worker: a thread that is bound to a device."""

import os
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from cudnnwrap.base.errors import ArgumentError, ArgumentTypeError, StateError
from cudnnwrap.base.executor import ThreadExecutor, run_here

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
        self._stopped = False
        self._by_process: dict[int, ThreadExecutor] = {}

    @property
    def _thread(self) -> ThreadExecutor:
        """A forked child has none of its parent's threads, and would wait for them for ever."""
        if (process := os.getpid()) not in self._by_process:
            self._by_process.setdefault(process, ThreadExecutor(1, f"cudnnwrap {self.device}"))
        return self._by_process[process]

    @property
    def is_current(self) -> bool:
        """Whether the calling thread is the worker."""
        return self._thread.is_current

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

        return run_here(run) if self.is_current else self._thread.submit(run)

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
        if not (self.is_current or self._stopped):
            self._thread.submit(int).result()
        if handler in self.handlers:
            self.handlers.remove(handler)
        if not self.handlers:
            self._stopped = True
            self._thread.shutdown()
