"""Streams and events. Work runs as late as CUDA allows, so a missing wait gives a wrong answer."""

import threading
import time
from collections import deque
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from tests.fake_gpu.capture import GLOBAL, RELAXED, Capture, Work
from tests.fake_gpu.ledger import Ledger, Refused, Result, require

_LEGACY_HANDLES, _PER_THREAD_HANDLE = (None, 0, 1), 2
_POLLS = 3  # work is reported done at this query, so that a polling loop ends


@dataclass(eq=False)
class Stream:
    blocking: bool
    priority: int = 0
    pending: deque[Work] = field(default_factory=deque)
    enqueued: int = 0
    done: int = 0
    polls: int = 0
    capture: Capture | None = None


@dataclass
class Mark:
    """What recording an event leaves in a stream."""

    stream: Stream
    position: int
    seconds: float = 0.0


@dataclass
class CapturedMark:
    capture: Capture
    nodes: frozenset[int]


@dataclass
class Event:
    timed: bool
    mark: Mark | CapturedMark | None = None


class Scheduler:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._legacy = Stream(blocking=True)
        self._busy: dict[Stream, None] = {}  # by when they last got work; destroyed ones too
        self._captures: list[Capture] = []

    def stream(self, handle: int | None) -> Stream:
        if handle in _LEGACY_HANDLES:
            return self._legacy
        if handle == _PER_THREAD_HANDLE:
            return vars(self._ledger.thread).setdefault("stream", Stream(blocking=True))
        return self._ledger.get("stream", handle)

    # Enqueueing

    def enqueue(self, stream: Stream, kind: str, work: Work) -> None:
        task = partial(self._execute, kind, work)
        if stream.capture:
            stream.capture.add(stream, task)
        else:
            self._join_legacy(stream)
            self._push(stream, task)

    def record(self, event: Event, stream: Stream) -> None:
        if capture := stream.capture:
            capture.check_valid()
            event.mark = CapturedMark(capture, capture.tails[stream])
            return
        self._join_legacy(stream)
        event.mark = mark = Mark(stream, stream.enqueued + 1)
        self._push(stream, lambda: setattr(mark, "seconds", time.perf_counter()))
        if len(stream.pending) == 1:
            self._advance(stream, mark.position)

    def wait(self, stream: Stream, event: Event) -> None:
        mark = event.mark
        if isinstance(mark, CapturedMark):
            self._wait_in_capture(stream, mark)
        elif mark and stream.capture:
            stream.capture.refuse(
                Result.STREAM_CAPTURE_ISOLATION, "a capture waits for an event from outside it"
            )
        elif mark:
            self._follow(stream, mark.stream, mark.position)

    def _push(self, stream: Stream, work: Work) -> None:
        stream.pending.append(work)
        stream.enqueued += 1
        self._busy.pop(stream, None)
        self._busy[stream] = None

    def _follow(self, stream: Stream, other: Stream, position: int) -> None:
        if other.done < position and other is not stream:
            self._push(stream, partial(self._advance, other, position))

    def _join_legacy(self, stream: Stream) -> None:
        """The legacy stream and the blocking streams wait for each other."""
        if stream is self._legacy:
            for capture in self._captures:
                if any(member.blocking for member in capture.tails):
                    capture.refuse(
                        Result.STREAM_CAPTURE_IMPLICIT, "the legacy stream is used during a capture"
                    )
            for other in list(self._busy):
                if other.blocking:
                    self._follow(stream, other, other.enqueued)
        elif stream.blocking:
            self._follow(stream, self._legacy, self._legacy.enqueued)

    # Running

    def _advance(self, stream: Stream, position: int) -> None:
        while stream.done < position:
            try:
                stream.pending.popleft()()
            finally:
                stream.done += 1
        if not stream.pending:
            self._busy.pop(stream, None)

    def _execute(self, kind: str, work: Work) -> None:
        if self._ledger.fault:
            return
        self._ledger.executed[kind] += 1
        try:
            with np.errstate(all="ignore"):
                work()
        except Refused as fault:
            self._ledger.violations.append(f"{kind}: {fault.violation}")
            # What a call would have refused as a bad pointer is a bad address once it runs.
            bad_pointer = fault.status == Result.INVALID_VALUE
            self._ledger.fault = Result.ILLEGAL_ADDRESS if bad_pointer else fault.status

    def finish(self, stream: Stream, position: int | None = None, poll: bool = False) -> None:
        """Run a stream up to a position, or to its end. A `poll` may find it not ready."""
        if position is None:
            if stream.capture:
                stream.capture.refuse(
                    Result.STREAM_CAPTURE_UNSUPPORTED, "the stream is being captured"
                )
            self._join_legacy(stream)
            position = stream.enqueued
        if poll and stream.done < position:
            stream.polls += 1
            if stream.polls % _POLLS:
                raise Refused(Result.NOT_READY)
        self._advance(stream, position)
        self._ledger.check_fault()

    def mark(self, event: Event) -> Mark | None:
        """Where an event was last recorded, for the host to query or wait for."""
        if isinstance(event.mark, CapturedMark):
            event.mark.capture.refuse(Result.CAPTURED_EVENT, "the event was recorded in a capture")
        return event.mark

    def busy(self) -> bool:
        return any(stream.pending for stream in self._busy)

    def drain(self) -> None:
        """Run everything, the newest stream first: the order least likely to hide a fault."""
        for stream in reversed(list(self._busy)):
            self._advance(stream, stream.enqueued)

    def synchronize(self) -> None:
        for capture in self._captures:  # in every mode, since this waits for its streams too
            capture.refuse(Result.STREAM_CAPTURE_UNSUPPORTED, "a stream is being captured")
        self.drain()
        self._ledger.check_fault()

    # Capturing

    def unsafe_call(self) -> None:
        """Refuse a call that a capture would miss, such as an allocation, if its mode says so."""
        for capture in self._captures:
            if capture.forbids_unsafe_calls(getattr(self._ledger.thread, "capture_mode", GLOBAL)):
                capture.refuse(Result.STREAM_CAPTURE_UNSUPPORTED, "not allowed during a capture")

    def exchange_capture_mode(self, mode: int) -> int:
        previous = getattr(self._ledger.thread, "capture_mode", GLOBAL)
        self._ledger.thread.capture_mode = mode
        return previous

    def capture_status(self, stream: Stream) -> int:
        """A CUstreamCaptureStatus: none, active or invalidated."""
        members = (member for capture in self._captures for member in capture.tails)
        if stream is self._legacy and any(member.blocking for member in members):
            raise Refused(Result.STREAM_CAPTURE_IMPLICIT)  # which leaves the capture valid
        return 1 + stream.capture.invalidated if stream.capture else 0

    def releasing_call(self) -> None:
        """Wait for the whole device, as a call that frees device memory does."""
        self.unsafe_call()
        self.drain()
        self._ledger.check_fault()

    def begin_capture(self, stream: Stream, mode: int) -> None:
        legacy = stream is self._legacy
        require(not legacy, Result.STREAM_CAPTURE_UNSUPPORTED, "the legacy stream is captured")
        require(not stream.capture, Result.ILLEGAL_STATE, "the stream is being captured already")
        stream.capture = Capture(stream, mode)
        self._captures.append(stream.capture)

    def end_capture(self, stream: Stream) -> list[Work]:
        capture = stream.capture
        require(capture, Result.ILLEGAL_STATE, "the stream is not being captured")
        if stream is not capture.origin:
            capture.refuse(Result.STREAM_CAPTURE_UNMATCHED, "the capture began on another stream")
        if capture.mode != RELAXED and capture.thread is not threading.current_thread():
            capture.refuse(Result.STREAM_CAPTURE_WRONG_THREAD, "another thread began the capture")
        self.drop_capture(capture)
        return capture.finish()

    def drop_capture(self, capture: Capture) -> None:
        self._captures.remove(capture)
        capture.ended = True
        for member in capture.tails:
            member.capture = None

    def _wait_in_capture(self, stream: Stream, mark: CapturedMark) -> None:
        capture = mark.capture
        require(not capture.ended, Result.INVALID_VALUE, "the event's capture has ended")
        capture.check_valid()
        if stream is self._legacy:
            capture.refuse(Result.STREAM_CAPTURE_IMPLICIT, "the legacy stream joins a capture")
        if stream.capture not in (None, capture):
            stream.capture.refuse(Result.STREAM_CAPTURE_MERGE, "two captures would be merged")
        stream.capture = capture
        capture.tails[stream] = capture.tails.get(stream, frozenset()) | mark.nodes
