"""Worker: a thread that is bound to a device."""

import os
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Any, ParamSpec, TypeVar

from cudnnwrap.base.errors import ArgumentError, ArgumentTypeError, StateError
from cudnnwrap.base.executor import ThreadExecutor, run_here

P = ParamSpec("P")
Result = TypeVar("Result")
_STOPPED = "this worker has stopped, since its handlers are closed"


class Worker:
    """A thread that is bound to a device and runs jobs in order. Get one from `Handler.worker`.

    It lasts until the last handler that uses it is closed.

    Args:
        device: "cpu" or "cuda:N", which is also an attribute.
        job_context: the handler's hook. Called on the submitting thread, it returns the context
            manager in which the job runs.

    Example:
        >>> worker = cw.current_handler().worker
        >>> worker.submit(lambda: cw.ones(3).sum().item()).result()
        3.0
    """

    def __init__(
        self, device: str, job_context: Callable[["Worker"], AbstractContextManager[Any]]
    ) -> None:
        self.device, self._job_context = device, job_context
        self._handlers: list[Any] = []
        self._stopped = False
        self._by_process: dict[int, ThreadExecutor] = {}

    @property
    def _thread(self) -> ThreadExecutor:
        """This process's thread. A forked child needs a new one, since it inherits no threads."""
        if (process := os.getpid()) not in self._by_process:
            self._by_process.setdefault(process, ThreadExecutor(1, f"cudnnwrap {self.device}"))
        return self._by_process[process]

    @property
    def is_current(self) -> bool:
        """Whether the calling thread is the worker."""
        return self._thread.is_current

    def submit(
        self, function: Callable[P, Result], /, *args: P.args, **kwargs: P.kwargs
    ) -> "Future[Result]":
        """Schedule `function(*args, **kwargs)`, and return a future of its result or exception.

        The job runs with the submitter's handler as the current one, if that uses this worker, or
        else with one that does. A job that the worker itself submits runs at once.

        Args:
            function: the job.
            *args: its positional arguments.
            **kwargs: its keyword arguments.
        """
        if not callable(function):
            raise ArgumentTypeError(f"submit takes a function; got {function!r}")
        if self._stopped:
            raise StateError(_STOPPED)
        job_context = self._job_context(self)

        def run() -> Result:
            with job_context:
                return function(*args, **kwargs)

        return run_here(run) if self.is_current else self._thread.submit(run)

    def _attach(self, handler: Any) -> "Worker":
        """Register a handler of the same device as a user of this worker."""
        if handler.device != self.device:
            raise ArgumentError(f"this worker is bound to {self.device}, not {handler.device}")
        if self._stopped:
            raise StateError(_STOPPED)
        self._handlers.append(handler)
        return self

    def _detach(self, handler: Any) -> None:
        """Finish the submitted jobs and unregister `handler`. The last one stops the thread."""
        if not (self.is_current or self._stopped):
            self._thread.submit(lambda: None).result()  # jobs run in order
        if handler in self._handlers:
            self._handlers.remove(handler)
        if not self._handlers:
            self._stopped = True
            self._thread.shutdown()
