"""The one way to a device: work is submitted here, and ordered by the memory that it uses."""

import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from cudnnwrap.base.cache import Cache
from cudnnwrap.base.enums import MathType, MemoryKind, StreamPriority
from cudnnwrap.base.errors import ArgumentError, ArgumentTypeError, StateError
from cudnnwrap.base.forking import refuse_if_held_at_fork
from cudnnwrap.runtime.pool import Block, Lease, Memory, Pool
from cudnnwrap.runtime.ranks import JointTask
from cudnnwrap.runtime.stream import BranchPlacement, Event, Stream, Streams, Task

_PINNED = MemoryKind.PINNED  # an enum is slow to look its members up


@dataclass(frozen=True)
class Options:
    """What a Handler was asked for."""

    math: MathType
    deterministic: bool
    track_streams: bool
    memory_limit: int | None


class Work:
    """A task with the memory that it reads and writes. Calling it enqueues the task."""

    __slots__ = ("not_capturable", "reads", "runtime", "seen_outside", "task", "writes")

    def __init__(
        self, runtime: "Runtime", task: Task, reads: Sequence[Lease], writes: Sequence[Lease]
    ) -> None:
        self.runtime, self.task, self.reads, self.writes = runtime, task, reads, writes
        self.not_capturable: str | None = None
        # The host and other libraries wait on events, even while we have only one stream.
        self.seen_outside = runtime.asynchronous and any(
            lease.block.host is not None or lease.block.borrowed for lease in (*reads, *writes)
        )
        for lease in writes:
            lease.block.check_writable()

    @property
    def borrows(self) -> bool:
        return any(lease.block.borrowed for lease in (*self.reads, *self.writes))

    def __call__(self) -> None:
        self.runtime.submit(self)


class Graph:
    """Captured work. It keeps the memory of the buffers that it uses."""

    def __init__(self) -> None:
        self.captured: list[Work] = []
        self.placements: Sequence[BranchPlacement] = ()
        self._whole: Work | None = None

    def finish(self, runtime: "Runtime") -> None:
        writes = {lease for work in self.captured for lease in work.writes}
        reads = {lease for work in self.captured for lease in work.reads} - writes
        with runtime.lock:
            runtime.check_open()
            tasks = [work.task for work in self.captured]
            chain = partial(runtime.stream.chain, tasks, self.placements)
            joint = JointTask.first_of(tasks)
            task = joint.launcher(tasks, chain) if joint else chain()
        self._whole = Work(runtime, task, tuple(reads), tuple(writes))

    def replay(self) -> None:
        """Enqueue all of it on the current stream, as one launch."""
        if self._whole is None:
            raise StateError("this graph cannot be replayed: its capture is unfinished or closed")
        self._whole()

    def close(self) -> None:
        """Let go of the work and its buffers."""
        self.captured, self._whole = [], None


class _PerThread(threading.local):
    stream: Stream | None = None
    graph: Graph | None = None


class Runtime:
    """What the handles of one Handler share: pools, streams, and the order of work."""

    def __init__(
        self,
        memory: Memory,
        streams: Streams,
        options: Options,
        asynchronous: bool,
    ) -> None:
        self.memory, self.options, self.asynchronous = memory, options, asynchronous
        self.tasks = Cache[Task](limit=1024)
        """By operation and addresses, which the pool hands out again and again until a trim."""
        self.pool = Pool(memory, self.tasks.clear, options.memory_limit)
        self.pinned_pool = Pool(memory, self.tasks.clear)
        self.default_kind = MemoryKind.DEVICE
        self.lock = threading.RLock()  # a native handle serves one thread at a time
        refuse_if_held_at_fork(self, "lock")
        self.closed = False
        self.streams = streams
        self._first = streams.create(StreamPriority.NORMAL)
        self._streams = weakref.WeakSet([self._first])
        self._workspaces = weakref.WeakKeyDictionary[Stream, Lease]()
        self._thread = _PerThread()
        # While there is one stream nothing is tracked. This event ends that time.
        self._untracked_work: Event | None = None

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
        return self._thread.stream or self._first

    @stream.setter
    def stream(self, stream: Stream) -> None:
        self._thread.stream = self.own(stream)

    def own(self, stream: Stream) -> Stream:
        if not isinstance(stream, Stream):
            raise ArgumentTypeError(f"expected a Stream from create_stream(); got {stream!r}")
        if stream not in self._streams:
            raise ArgumentError("this stream belongs to another handler")
        return stream

    def adopt(self, stream: Stream) -> Stream:
        with self.lock:
            self.check_open()
            self._streams.add(stream)
            if self.asynchronous and self.options.track_streams:
                self._untracked_work = self._untracked_work or self._first.record()
                stream.wait(self._untracked_work)
            return stream

    def take(self, nbytes: int, kind: MemoryKind | None = None) -> Lease:
        if self.closed:
            self.check_open()
        pool = self.pinned_pool if kind is _PINNED else self.pool
        return pool.take(nbytes, kind or self.default_kind)

    def trim(self) -> None:
        with self.lock:
            self._workspaces.clear()
        self.pool.trim()
        self.pinned_pool.trim()

    def last_uses(self, block: Block) -> list[Event]:
        """The events that end all work so far on a block."""
        if self.closed or not self.asynchronous:
            return []
        if self._untracked_work:
            return [self._untracked_work, *block.uses()]
        return [self.stream.mark(), *block.uses()]

    def workspace(self, nbytes: int) -> Lease:
        """Scratch memory for work on the current stream."""
        lease = self._workspaces.get(self.stream)
        if lease is None or lease.block.nbytes < nbytes:
            lease = self._workspaces[self.stream] = self.take(nbytes, MemoryKind.DEVICE)
        return lease

    def free_stream(self) -> Stream | None:
        """The current stream, if a task on our own memory can go to it with no more ado."""
        thread = self._thread
        stream = thread.stream or self._first
        busy = self.closed or stream.closed or thread.graph or self._untracked_work
        return None if busy else stream

    def submit(self, work: Work, stream: Stream | None = None) -> None:
        with self.lock:
            self.check_open()
            if (graph := self._thread.graph) is not None:
                if work.not_capturable:
                    self.check_not_capturing(work.not_capturable)
                graph.captured.append(work)
                return
            stream = stream or self.stream
            stream.check_open()
            for lease in work.writes:
                lease.block.writes += 1
            if self._untracked_work or work.seen_outside:
                _run_in_order(work, stream)
            else:
                stream.run(work.task)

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
        graph.finish(self)

    def close(self) -> None:
        with self.lock:
            self.closed = True
            try:
                self.memory.drain()
            finally:
                self._workspaces.clear()
                self.pool.close()
                self.pinned_pool.close()
                self.memory.close()
                self._untracked_work = None
                for stream in list(self._streams):
                    stream.abandon()


def _run_in_order(work: Work, stream: Stream) -> None:
    """Work waits for the last writer of its memory, and a write waits for the readers too."""
    for lease in (*work.reads, *work.writes):
        if lease.block.writer:
            stream.wait(lease.block.writer)
    for lease in work.writes:
        for reader in lease.block.readers.values():
            stream.wait(reader)
    stream.run(work.task)
    done = stream.mark()
    for lease in work.reads:
        lease.block.readers[stream.serial] = done
    for lease in work.writes:
        lease.block.writer, lease.block.readers = done, {}
