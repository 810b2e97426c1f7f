"""The processes of a job, and the meetings that keep them in step."""

import pickle
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from cudnnwrap.base.descriptors import Array
from cudnnwrap.base.enums import Option
from cudnnwrap.base.errors import StateError
from cudnnwrap.runtime.stream import Task

T = TypeVar("T")
DEFAULT_TIMEOUT = 30 * 60.0
_NOTE = struct.Struct("qq240s")
"""What a rank brings to a meeting: two numbers and its purpose."""


class ReduceMode(Option):
    """How a collective combines the ranks' values, element by element."""

    SUM = "sum"
    MAX = "max"
    MIN = "min"


class OutOfStepError(StateError):
    """The ranks did not all make the same call. None of them has done it."""


class RankTimeoutError(StateError, TimeoutError):
    """A rank has not answered in time. The job cannot go on."""


class Ranks:
    """A job of one process. A subclass carries the arrays, which are flat, between several."""

    rank = local_rank = 0
    size = local_size = 1
    timeout = DEFAULT_TIMEOUT
    _purpose = ""
    """Of the latest meeting, and so of the exchange that follows it."""

    def timed_out(self, purpose: str) -> RankTimeoutError:
        return RankTimeoutError(
            f"rank {self.rank} timed out after {self.timeout:g} s at {purpose}, since another rank "
            "does not answer; if that one is only slow, raise cw.distributed.init(timeout=)"
        )

    def meet(self, purpose: str, first: int = 0, second: int = 0) -> list[tuple[int, int]]:
        """Wait for all ranks, and return each one's two numbers.

        Every exchange begins with this, so ranks that differ raise instead of hanging.
        """
        self._purpose = purpose
        own = np.frombuffer(_NOTE.pack(first, second, purpose.encode()), np.uint8)
        self.all_gather(own, everyone := np.empty(self.size * own.size, np.uint8), patient=True)
        notes = list(_NOTE.iter_unpack(everyone.data))
        for rank, (*_, other) in enumerate(notes):
            if other != notes[self.rank][2]:
                theirs = other.rstrip(b"\0").decode(errors="replace")
                raise OutOfStepError(
                    f"rank {self.rank} is at {purpose}, and rank {rank} at {theirs}; "
                    "all ranks must make the same calls, with the same shapes, in the same order"
                )
        return [(first, second) for first, second, _ in notes]

    def gather(self, value: T, purpose: str) -> list[T]:
        """Each rank's Python value."""
        own = pickle.dumps(value)
        width = max(length for length, _ in self.meet(purpose, len(own)))
        everyone = np.empty((self.size, width), np.uint8)
        self.all_gather(np.frombuffer(own.ljust(width), np.uint8), everyone.ravel())
        return [pickle.loads(row.data) for row in everyone]

    def all_reduce(self, source: Array, target: Array, mode: ReduceMode) -> None:
        target[:] = source

    def broadcast(self, array: Array, root: int) -> None:
        """In place."""

    def all_gather(self, source: Array, target: Array, patient: bool = False) -> None:
        """A `patient` rank may be long ahead of the others, and sleeps while it waits."""
        target[:] = source

    def abort(self, status: int) -> None:
        """End all ranks at once, if there are others."""


class JointTask(ABC):
    """A task that all ranks enqueue together, so that a graph that holds it is theirs too."""

    @staticmethod
    def first_of(tasks: Sequence[object]) -> "JointTask | None":
        return next((task for task in tasks if isinstance(task, JointTask)), None)

    @abstractmethod
    def launcher(self, tasks: Sequence[Task], chain: Callable[[], Task]) -> Task:
        """What replays the graph of `tasks`. Each call of `chain` captures them."""


_current = Ranks()


def current_ranks() -> Ranks:
    """This process alone, until `cw.distributed.init` finds others."""
    return _current


def set_ranks(ranks: Ranks) -> None:
    global _current
    _current = ranks
