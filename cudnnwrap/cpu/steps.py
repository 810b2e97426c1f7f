"""The task that every operation on the CPU makes: jobs that run one after the other."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Self

from cudnnwrap.cpu.threads import Job
from cudnnwrap.runtime.stream import Stream


class Joinable(ABC):
    """A job that costs less as one with its neighbours of the same kind."""

    @classmethod
    @abstractmethod
    def joined(cls, jobs: Sequence[Self]) -> Self: ...

    @abstractmethod
    def __call__(self) -> None: ...


class Steps:
    """Compiled jobs that follow each other become one, also across a graph."""

    def __init__(self, jobs: Sequence[Job], *owners: object) -> None:
        self.jobs: list[Job] = []
        self._owners = owners  # of the memory that compiled jobs know only by its address
        for compiled, group in itertools.groupby(jobs, lambda job: isinstance(job, Joinable)):
            run: list[Any] = list(group)
            self.jobs += [run[0].joined(run)] if compiled else run

    def __call__(self, stream: Stream) -> None:
        for job in self.jobs:
            job()
