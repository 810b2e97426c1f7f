"""The task that every operation on the CPU makes: jobs that run one after the other."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Self

from cudnnwrap.cpu.threads import Job
from cudnnwrap.runtime.stream import Stream


class Joinable(ABC):
    """A compiled job. Several in a row can be joined into one, which costs less to call."""

    @classmethod
    @abstractmethod
    def joined(cls, jobs: Sequence[Self]) -> Self: ...

    @abstractmethod
    def __call__(self) -> None: ...


class Steps:
    """Runs jobs in order. Compiled ones in a row are joined, also across a graph's operations."""

    def __init__(self, jobs: Sequence[Job], *owners: object) -> None:
        self.jobs: list[Job] = []
        self._owners = owners  # keeps alive the memory that compiled jobs know only by address
        if len(jobs) == 1:
            self.jobs += jobs
            return
        for compiled, group in itertools.groupby(jobs, lambda job: isinstance(job, Joinable)):
            run: list[Any] = list(group)
            self.jobs += [run[0].joined(run)] if compiled else run

    def __call__(self, stream: Stream) -> None:
        for job in self.jobs:
            job()
