"""The one way to a device: work is submitted here, and ordered by the memory that it uses."""

import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from cudnnwrap.base.cache import Cache
from cudnnwrap.base.enums import MathType, MemoryKind, StreamPriority
from cudnnwrap.base.errors import ArgumentError, ArgumentTypeError, StateError
from cudnnwrap.base.forking import refuse_if_held_at_fork
from cudnnwrap.runtime.handover import BoundHandover, HandoverLog
from cudnnwrap.runtime.memory import Memory, MemoryBlock
from cudnnwrap.runtime.pool import Allocation, Pool, read_only_error
from cudnnwrap.runtime.ranks import CollectiveTask
from cudnnwrap.runtime.stream import BranchPlacement, Event, Stream, StreamFactory, Task

_PINNED = MemoryKind.PINNED  # looking up an enum's member is slow, and this is a hot path


@dataclass(frozen=True)
class HandlerOptions:
    """The arguments of a `Handler` that its backend needs."""

    math: MathType
    deterministic: bool
    track_streams: bool
    memory_limit: int | None


class Work:
    """A task with the memory that it reads and writes. Calling it enqueues the task."""

    __slots__ = (
        "handovers",
        "needs_events",
        "not_capturable",
        "reads",
        "runtime",
        "task",
        "watchers",
        "writes",
    )

    def __init__(
        self,
        runtime: "Runtime",
        task: Task,
        reads: Sequence[Allocation],
        writes: Sequence[Allocation],
    ) -> None:
        self.runtime, self.task, self.reads, self.writes = runtime, task, reads, writes
        self.not_capturable: str | None = None
        """If a graph cannot hold the task, what the error calls it."""
        self.handovers: Sequence[BoundHandover] = ()
        self.needs_events = runtime.needs_events((*reads, *writes))
        self.watchers: tuple[Callable[[], None], ...] = ()
        """Called each time before it is enqueued."""
        for allocation in writes:
            if allocation.read_only:
                raise read_only_error()
            if allocation.block.watchers:
                self.watchers += allocation.block.watchers

    @property
    def borrows(self) -> bool:
        """Whether it uses another library's memory."""
        return any(allocation.block.borrowed for allocation in (*self.reads, *self.writes))

    def __call__(self) -> None:
        self.runtime.submit(self)


class _GraphLaunch(Work):
    """CUDA cannot capture the launch of a graph, so an outer graph takes its `parts` instead."""

    __slots__ = ("parts",)
    parts: Sequence[Work]


class Graph:
    """Work that was captured once and replays as one launch, from `Handler.capture`.

    On a GPU it is a CUDA graph. It keeps the memory of its buffers alive, and each replay uses the
    values that they hold then.

    Example:
        >>> h, x = cw.current_handler(), cw.TensorDescriptor((2,))
        >>> buffer = h.buffer([1, 2], x)
        >>> with h.capture() as graph:
        ...     h.cublas.scal(x)(buffer, alpha=2)
        >>> graph.replay()
        >>> graph.replay()
        >>> buffer.read(x).tolist()
        [4.0, 8.0]
    """

    def __init__(self) -> None:
        self._captured: list[Work] = []
        self._placements: Sequence[BranchPlacement] = ()
        self._launch: _GraphLaunch | None = None

    def _instantiate(self, runtime: "Runtime") -> None:
        """Turn the captured work into one task."""
        writes = {allocation for work in self._captured for allocation in work.writes}
        reads = {allocation for work in self._captured for allocation in work.reads} - writes
        with runtime.lock:
            runtime.check_open()
            tasks = [work.task for work in self._captured]
            build_graph = partial(runtime.stream._build_graph, tasks, self._placements)
            collective = CollectiveTask.first_of(tasks)
            task = collective.launcher(tasks, build_graph) if collective else build_graph()
        self._launch = _GraphLaunch(runtime, task, tuple(reads), tuple(writes))
        self._launch.parts = self._captured
        self._launch.handovers = [each for work in self._captured for each in work.handovers]

    def replay(self) -> None:
        """Enqueue all the captured work on the current stream, as one launch.

        Within another capture, the work becomes a part of that graph.
        """
        if self._launch is None:
            raise StateError("this graph cannot be replayed: its capture is unfinished or closed")
        self._launch()

    def close(self) -> None:
        """Release the work and its buffers. Dropping the graph does the same."""
        self._captured, self._launch = [], None


class _PerThread(threading.local):
    """A thread's current stream, and the graph that it is capturing."""

    stream: Stream | None = None
    graph: Graph | None = None


class Runtime:
    """What the handles of one Handler share: pools, streams, and the order of work."""

    def __init__(
        self,
        memory: Memory,
        streams: StreamFactory,
        options: HandlerOptions,
        asynchronous: bool,
    ) -> None:
        self.memory, self.options, self.asynchronous = memory, options, asynchronous
        self.tasks = Cache[Task](limit=1024)
        """Tasks bound to addresses, which recur as the pool reuses blocks. A trim clears it."""
        self.caches = weakref.WeakSet[Cache[Any]]([self.tasks])
        """What a trim clears, as happens when memory runs out."""
        self.pool = Pool(memory, partial(_clear, self.caches), options.memory_limit)
        self.pinned_pool = Pool(memory, self.tasks.clear)
        self.default_kind = MemoryKind.DEVICE
        self.lock = threading.RLock()  # a native handle serves one thread at a time
        refuse_if_held_at_fork(self, "lock")
        self.closed = False
        self.streams = streams
        self._default_stream = streams.create(StreamPriority.NORMAL)
        self._streams = weakref.WeakSet[Stream]()
        self._workspaces = weakref.WeakKeyDictionary[Stream, Allocation]()
        self.spare_arenas: list[Any] = []
        """Buffers outside the pool, from which a small program borrows one for a single run."""
        self._thread = _PerThread()
        self._tracking_start: Event | None = None
        """The end of the work from before the second stream. One stream needs no tracking."""
        self.fault_flags: dict[int, MemoryBlock] = {}
        """By lane. Each stream and event knows which writes to them come before it."""
        self.raise_fault: Callable[[Any], None] | None = None
        """Set by the tensors: raises if a buffer's values may follow from a bad index."""
        self.check_reads: Callable[[Sequence[Allocation]], None] | None = None
        """Set once a variable has given out its buffer: raises if that may not be read now."""
        self._handovers = HandoverLog()
        self._adopt(self._default_stream)

    def _adopt(self, stream: Stream) -> None:
        self._streams.add(stream)
        stream._is_capturing = partial(_is_capturing, weakref.ref(self._thread))

    def check_open(self) -> None:
        if self.closed:
            raise StateError("this handler is closed: its tensors can be read, but no more")

    @property
    def capturing(self) -> bool:
        return self._thread.graph is not None

    def check_not_capturing(self, action: str) -> None:
        if self.capturing:
            raise StateError(f"{action} cannot be captured; do it before or after capture()")

    @property
    def stream(self) -> Stream:
        return self._thread.stream or self._default_stream

    @stream.setter
    def stream(self, stream: Stream) -> None:
        self._thread.stream = self.require_own_stream(stream)

    def require_own_stream(self, stream: Stream) -> Stream:
        """Return `stream` if it is one of this handler's, or raise."""
        if not isinstance(stream, Stream):
            raise ArgumentTypeError(f"expected a Stream from create_stream(); got {stream!r}")
        if stream not in self._streams:
            raise ArgumentError("this stream belongs to another handler")
        return stream

    def add_stream(self, stream: Stream) -> Stream:
        """Make a stream one of this handler's, and from then on track the use of blocks."""
        with self.lock:
            self.check_open()
            if self.asynchronous and self.options.track_streams:
                if self._tracking_start is None:
                    first = self._default_stream
                    first._check_open()
                    first._checks = {lane: x.writes for lane, x in self.fault_flags.items()}
                    self._tracking_start = first._mark()
                taken = {each._lane for each in self._streams if not each.closed}
                stream._lane = next(lane for lane in itertools.count(1) if lane not in taken)
                stream.wait(self._tracking_start)
            self._adopt(stream)
            return stream

    def allocate(self, nbytes: int, kind: MemoryKind | None = None) -> Allocation:
        if self.closed:
            self.check_open()
        if kind is _PINNED:
            return self.pinned_pool.allocate(nbytes, kind)
        lane = 0 if self._tracking_start is None else self.stream._lane
        return self.pool.allocate(nbytes, kind or self.default_kind, lane)

    def trim(self) -> None:
        with self.lock:
            self._workspaces.clear()
        self.pool.trim()
        self.pinned_pool.trim()

    def last_uses(self, block: MemoryBlock) -> list[Event]:
        """Return the events after which all work so far on a block is done."""
        if self.closed or not self.asynchronous:
            return []
        if self._tracking_start:
            return [self._tracking_start, *block.uses()]
        return [self.stream._mark(), *block.uses()]

    def workspace(self, nbytes: int) -> Allocation:
        """Return scratch memory, which all work on the current stream shares."""
        allocation = self._workspaces.get(self.stream)
        if allocation is None or allocation.block.nbytes < nbytes:
            allocation = self._workspaces[self.stream] = self.allocate(nbytes, MemoryKind.DEVICE)
        return allocation

    def needs_events(self, allocations: Sequence[Allocation]) -> bool:
        """Whether the host or another library waits for work on these, even with one stream."""
        if self.asynchronous:
            for allocation in allocations:
                if allocation.block.host is not None or allocation.block.borrowed:
                    return True
        return False

    def fast_path_stream(self) -> Stream | None:
        """Return the current stream if a task on pooled memory may bypass `submit`, or else None.

        It may if nothing is closed, nothing is being captured and no streams need ordering.
        """
        thread = self._thread
        stream = thread.stream or self._default_stream
        must_submit = self.closed or stream.closed or thread.graph or self._tracking_start
        return None if must_submit else stream

    def submit(self, work: Work, stream: Stream | None = None) -> None:
        """Enqueue work after whatever it depends on or, during a capture, add it to the graph."""
        with self.lock:
            self.check_open()
            if self.check_reads:
                self.check_reads(work.reads)
            if work.watchers:
                for watcher in work.watchers:
                    watcher()
            if (graph := self._thread.graph) is not None:
                if work.not_capturable:
                    self.check_not_capturing(work.not_capturable)
                graph._captured += work.parts if isinstance(work, _GraphLaunch) else [work]
                return
            stream = stream or self.stream
            stream._check_open()
            if work.handovers:
                self._handovers.check(work.handovers)
            for allocation in work.writes:
                allocation.block.writes += 1
            if self._tracking_start or work.needs_events:
                _run_in_order(work, stream)
            else:
                stream._run(work.task)
            if work.handovers:
                self._handovers.record(work.handovers)

    @contextmanager
    def capture(self) -> Iterator[Graph]:
        # Work is only collected here, so no user code ever runs inside a native capture.
        self.check_open()
        self.check_not_capturing("another capture")
        graph = self._thread.graph = Graph()
        try:
            yield graph
        finally:
            self._thread.graph = None
        graph._instantiate(self)

    @contextmanager
    def outside_capture(self) -> Iterator[None]:
        """Run a block's work now, as preparation for captured work. It may use only new memory."""
        graph, self._thread.graph = self._thread.graph, None
        try:
            yield
        finally:
            self._thread.graph = graph

    def close(self) -> None:
        with self.lock:
            self.closed = True
            try:
                self.memory.drain()
            finally:
                self._workspaces.clear()
                self.fault_flags.clear()
                self.pool.close()
                self.pinned_pool.close()
                self.memory.close()
                self._tracking_start = None
                for stream in list(self._streams):
                    stream._abandon()


def _clear(caches: Iterable[Cache[Any]]) -> None:
    for cache in list(caches):
        cache.clear()


def _is_capturing(reference: Callable[[], _PerThread | None]) -> bool:
    thread = reference()
    return thread is not None and thread.graph is not None


def _run_in_order(work: Work, stream: Stream) -> None:
    """Enqueue work after the last writer of each block, and a write after the readers too."""
    for allocation in (*work.reads, *work.writes):
        if (writer := allocation.block.writer) and writer._stream_serial != stream._serial:
            stream.wait(writer)
    for allocation in work.writes:
        for reader in allocation.block.readers.values():
            if reader._stream_serial != stream._serial:
                stream.wait(reader)
    stream._run(work.task)
    done = stream._mark()
    for allocation in work.reads:
        allocation.block.readers[stream._serial] = done
    for allocation in work.writes:
        allocation.block.writer, allocation.block.readers = done, {}
    for lane, flag in work.runtime.fault_flags.items():
        if flag.writer is done:
            done._checks = stream._checks = {**stream._checks, lane: flag.writes}
