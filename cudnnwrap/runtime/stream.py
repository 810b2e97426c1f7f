"""Streams and events, as every backend offers them."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cudnnwrap.base.enums import StreamPriority
from cudnnwrap.base.errors import ArgumentTypeError, StateError

Task = Callable[[Any], None]
"""Enqueues one piece of work on the stream that it is given."""


class BranchPlacement(NamedTuple):
    """Where a task of a graph runs: on which of two branches, and after which of the other's."""

    on_side_branch: bool
    after: int | None


_serials = itertools.count()


class Event(ABC):
    """A point in the work of a stream."""

    def __init__(self, stream: "Stream") -> None:
        self.stream_serial, self.tick = stream.serial, next(_serials)

    @property
    @abstractmethod
    def done(self) -> bool:
        """Whether the stream has got past this point."""

    @abstractmethod
    def sync(self) -> None:
        """Block until the stream has got past this point."""

    def elapsed(self, other: "Event") -> float:
        """The seconds from this event to `other`, once both are done."""
        if type(other) is not type(self):
            raise ArgumentTypeError(f"elapsed takes an Event of the same device; got {other!r}")
        self.sync()
        other.sync()
        return self._seconds_until(other)

    @abstractmethod
    def _seconds_until(self, other: Any) -> float: ...


class Stream(ABC):
    """A queue of work that runs in order."""

    handle = 0
    """The native stream, for other libraries."""

    def __init__(self, priority: StreamPriority) -> None:
        self.priority = priority
        self.serial = next(_serials)
        self.closed = False
        self._awaited: dict[int, int] = {}

    def record(self) -> Event:
        """An event at the end of the work enqueued so far."""
        self.check_open()
        return self.mark(timed=True)

    def wait(self, other: "Event | Stream") -> None:
        """Make later work on this stream wait for an event, or for a stream's work so far."""
        self.check_open()
        event = other.record() if isinstance(other, Stream) else other
        if not isinstance(event, Event):
            raise ArgumentTypeError(f"wait takes an Event or a Stream; got {other!r}")
        origin = event.stream_serial
        if origin != self.serial and self._awaited.get(origin, -1) < event.tick:
            self._wait(event)
            self._awaited[origin] = event.tick

    def close(self) -> None:
        """Finish the work on this stream and give it up."""
        if not self.closed:
            try:
                self.sync()
            finally:
                self.abandon()

    def abandon(self) -> None:
        """For the handler, as it closes: releases the stream without waiting for its work."""
        self.closed = True
        self._release()

    def check_open(self) -> None:
        """Raises a StateError once this is closed."""
        if self.closed:
            raise StateError("this stream is closed; create another with create_stream()")

    @abstractmethod
    def sync(self) -> None:
        """Block until the work enqueued so far is done."""

    @abstractmethod
    def run(self, task: Task) -> None:
        """Enqueue a task, with no regard for what other streams do to its memory."""

    @abstractmethod
    def mark(self, timed: bool = False) -> Event:
        """Like `record`, but cheaper where the event need not tell the time."""

    @abstractmethod
    def chain(self, tasks: Sequence[Task], placements: Sequence[BranchPlacement] = ()) -> Task:
        """One task that does all of `tasks`, for any stream of this device: a graph.

        They run one after the other, unless `turns` allows more.
        """

    @abstractmethod
    def _wait(self, event: Event) -> None: ...

    @abstractmethod
    def _release(self) -> None: ...


class Streams(ABC):
    """Where a backend's streams come from."""

    @abstractmethod
    def create(self, priority: StreamPriority) -> Stream: ...

    @abstractmethod
    def borrow(self, handle: int, owner: object) -> Stream:
        """Another library's stream, which `owner` keeps alive and we never destroy."""
