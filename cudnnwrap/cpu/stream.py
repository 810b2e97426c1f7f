"""Streams of the CPU backend, which do their work as it is enqueued."""

import contextvars
import time
from collections.abc import Sequence
from functools import partial

import numpy as np

from cudnnwrap.base.enums import StreamPriority
from cudnnwrap.base.errors import ArgumentError
from cudnnwrap.cpu.steps import Steps
from cudnnwrap.cpu.threads import Job
from cudnnwrap.runtime.stream import BranchPlacement, Event, Stream, StreamFactory, Task

_NO_FLOAT_WARNINGS = contextvars.Context()
"""NaN and infinity give no warning, as on a GPU. It is quicker to enter than `np.errstate`."""
_NO_FLOAT_WARNINGS.run(np.seterr, all="ignore")


class CpuEvent(Event):
    def __init__(self, stream: Stream) -> None:
        super().__init__(stream)
        self._time = time.perf_counter()

    @property
    def done(self) -> bool:
        return True

    def sync(self) -> None:
        pass

    def _seconds_until(self, other: "CpuEvent") -> float:
        return other._time - self._time


class CpuStream(Stream):
    def _run(self, task: Task) -> None:
        _NO_FLOAT_WARNINGS.copy().run(task, self)

    def _mark(self, timed: bool = False) -> Event:
        return CpuEvent(self)

    def _build_graph(self, tasks: Sequence[Task], placements: Sequence[BranchPlacement]) -> Task:
        jobs: list[Job] = []
        owners: list[object] = []
        for task in tasks:
            if isinstance(task, Steps):
                jobs += task.jobs
                owners += task.owners
            else:
                jobs.append(partial(task, self))
        return Steps(jobs, *owners)

    def sync(self) -> None:
        pass

    def _wait(self, event: Event) -> None:
        event.sync()

    def _release(self) -> None:
        pass


class CpuStreams(StreamFactory):
    def create(self, priority: StreamPriority) -> Stream:
        return CpuStream(priority)

    def borrow(self, handle: int, owner: object) -> Stream:
        raise ArgumentError("a handler on the CPU cannot work on a CUDA stream")
