"""The task that every operation on the CPU makes: jobs that run one after the other."""

from collections.abc import Sequence
from typing import Any, Self

from cudnnwrap.cpu.threads import Job
from cudnnwrap.runtime.stream import Stream


class Joinable:
    """A compiled job. Several in a row can be joined into one, which costs less to call.

    It is no ABC, since `isinstance` is slow for those.
    """

    @classmethod
    def joined(cls, jobs: Sequence[Self]) -> Self:
        raise NotImplementedError


class Steps:
    """Runs jobs in order. Compiled ones in a row are joined, also across a graph's operations."""

    def __init__(self, jobs: list[Job], *owners: object) -> None:
        self.jobs = _joined(jobs) if len(jobs) > 1 else jobs
        self.owners = owners  # keeps alive the memory that compiled jobs know only by address

    def __call__(self, stream: Stream) -> None:
        for job in self.jobs:
            job()


def _joined(jobs: Sequence[Job]) -> list[Job]:
    result: list[Job] = []
    compiled: list[Any] = []
    for job in (*jobs, None):
        if isinstance(job, Joinable):
            compiled.append(job)
            continue
        if compiled:
            result.append(compiled[0].joined(compiled))
            compiled = []
        if job is not None:
            result.append(job)
    return result
