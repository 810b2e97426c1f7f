"""The processes of a job, and the rendezvous that keeps them in step."""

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
DEFAULT_TIMEOUT = 30 * 60.0  # seconds
_MESSAGE = struct.Struct("qq240s")
"""What each rank sends at a rendezvous: two integers, and the label of the call that it makes."""


class ReduceMode(Option):
    """How `h.communicator.all_reduce` combines the ranks' values, element by element.

    Attributes:
        SUM: adds them.
        MAX: takes the largest.
        MIN: takes the smallest.
    """

    SUM = "sum"
    MAX = "max"
    MIN = "min"


class OutOfStepError(StateError):
    """The ranks did not all make the same call. None of them has done it."""


class RankTimeoutError(StateError, TimeoutError):
    """A rank has not answered in time. The job cannot go on."""


class Ranks:
    """Collectives on flat host arrays, for a job of one process. `MpiRanks` is that of several."""

    rank = local_rank = 0
    size = local_size = 1
    timeout = DEFAULT_TIMEOUT
    _label = ""
    """The label of the latest rendezvous, which a timeout of the next collective reports."""

    def timeout_error(self, label: str) -> RankTimeoutError:
        return RankTimeoutError(
            f"rank {self.rank} timed out after {self.timeout:g} s at {label}, since another rank "
            "does not answer; if that one is only slow, raise cw.distributed.init(timeout=)"
        )

    def rendezvous(self, label: str, first: int = 0, second: int = 0) -> list[tuple[int, int]]:
        """Wait for all ranks, check that they give the same `label`, and gather their integers.

        Every collective begins with this, so ranks that make different calls raise instead of
        hanging.
        """
        self._label = label
        own = np.frombuffer(_MESSAGE.pack(first, second, label.encode()), np.uint8)
        everyone = np.empty(self.size * own.size, np.uint8)
        self.all_gather(own, everyone, may_sleep=True)
        messages = list(_MESSAGE.iter_unpack(everyone.data))
        for rank, (*_, other) in enumerate(messages):
            if other != messages[self.rank][2]:
                theirs = other.rstrip(b"\0").decode(errors="replace")
                raise OutOfStepError(
                    f"rank {self.rank} is at {label}, and rank {rank} at {theirs}; "
                    "all ranks must make the same calls, with the same shapes, in the same order"
                )
        return [(first, second) for first, second, _ in messages]

    def gather(self, value: T, label: str) -> list[T]:
        """Return each rank's Python value, in the order of the ranks."""
        own = pickle.dumps(value)
        width = max(length for length, _ in self.rendezvous(label, len(own)))
        everyone = np.empty((self.size, width), np.uint8)
        self.all_gather(np.frombuffer(own.ljust(width), np.uint8), everyone.ravel())
        return [pickle.loads(row.data) for row in everyone]

    def all_reduce(self, source: Array, target: Array, mode: ReduceMode) -> None:
        target[:] = source

    def broadcast(self, array: Array, root: int) -> None:
        """Overwrite `array` with that of `root`."""

    def all_gather(self, source: Array, target: Array, may_sleep: bool = False) -> None:
        """Concatenate the ranks' arrays. `may_sleep` frees the core during a long wait."""
        target[:] = source

    def abort(self, status: int) -> None:
        """End all ranks at once, if there are others."""


class CollectiveTask(ABC):
    """A task that all ranks enqueue together, so they must also launch a graph of it together."""

    @staticmethod
    def first_of(tasks: Sequence[object]) -> "CollectiveTask | None":
        return next((task for task in tasks if isinstance(task, CollectiveTask)), None)

    @abstractmethod
    def launcher(self, tasks: Sequence[Task], build_graph: Callable[[], Task]) -> Task:
        """Return the task that replays `tasks`. Each call of `build_graph` captures them anew."""


_current = Ranks()


def current_ranks() -> Ranks:
    """Return the job's ranks: this process alone, until `cw.distributed.init` finds others."""
    return _current


def set_ranks(ranks: Ranks) -> None:
    global _current
    _current = ranks
