"""The one way to a device: work is submitted here, and ordered by the memory that it uses."""

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from cudnnwrap.core.enums import MathType, MemoryKind
from cudnnwrap.core.errors import ArgumentError, ArgumentTypeError, StateError
from cudnnwrap.core.pool import Lease, Memory, Pool
from cudnnwrap.core.stream import Event, Stream, Task


@dataclass(frozen=True)
class Options:
    """What a Handler was asked for."""

    math: MathType
    deterministic: bool
    track_streams: bool


class Work:
    """A task with the memory that it reads and writes. Calling it enqueues the task."""

    __slots__ = ("host_sees", "reads", "runtime", "task", "writes")

    def __init__(
        self, runtime: "Runtime", task: Task, reads: Sequence[Lease], writes: Sequence[Lease]
    ) -> None:
        self.runtime, self.task, self.reads, self.writes = runtime, task, reads, writes
        self.host_sees = runtime.asynchronous and any(
            lease.block.host is not None for lease in (*reads, *writes)
        )

    def __call__(self) -> None:
        self.runtime.submit(self)


class Graph:
    """Captured work. It keeps the memory of the buffers that it uses."""

    def __init__(self) -> None:
        self.captured: list[Work] = []
        self._whole: Work | None = None

    def finish(self, runtime: "Runtime") -> None:
        writes = {lease for work in self.captured for lease in work.writes}
        reads = {lease for work in self.captured for lease in work.reads} - writes
        with runtime.lock:
            runtime.check_open()
            task = runtime.stream.chain([work.task for work in self.captured])
        self._whole = Work(runtime, task, tuple(reads), tuple(writes))

    def replay(self) -> None:
        """Enqueue all of it on the current stream, as one launch."""
        if self._whole is None:
            raise StateError("this graph cannot be replayed: its capture is unfinished or closed")
        self._whole()

    def close(self) -> None:
        self.captured, self._whole = [], None


class _PerThread(threading.local):
    stream: Stream | None = None
    graph: Graph | None = None


class Runtime:
    """What the handles of one Handler share: pools, streams, and the order of work."""

    def __init__(
        self,
        memory: Memory,
        new_stream: Callable[[], Stream],
        options: Options,
        asynchronous: bool,
    ) -> None:
        self.memory, self.options, self.asynchronous = memory, options, asynchronous
        self.pools = {kind: Pool(memory, kind) for kind in MemoryKind}
        self.lock = threading.RLock()  # a native handle serves one thread at a time
        self.closed = False
        self._new_stream = new_stream
        self._first = new_stream()
        self._streams = weakref.WeakSet([self._first])
        self._workspaces = weakref.WeakKeyDictionary[Stream, Lease]()
        self._thread = _PerThread()
        # While there is one stream nothing is tracked. This event ends that time.
        self._untracked_work: Event | None = None

    def check_open(self) -> None:
        if self.closed:
            raise StateError("this handler is closed: its tensors can be read, but no more")

    def check_not_capturing(self, action: str) -> None:
        if self._thread.graph is not None:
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

    def create_stream(self) -> Stream:
        with self.lock:
            self.check_open()
            stream = self._new_stream()
            self._streams.add(stream)
            if self.asynchronous and self.options.track_streams:
                self._untracked_work = self._untracked_work or self._first.record()
                stream.wait(self._untracked_work)
            return stream

    def workspace(self, nbytes: int) -> Lease:
        """Scratch memory for work on the current stream."""
        lease = self._workspaces.get(self.stream)
        if lease is None or lease.block.nbytes < nbytes:
            lease = self._workspaces[self.stream] = self.pools[MemoryKind.DEVICE].take(nbytes)
        return lease

    def submit(self, work: Work, stream: Stream | None = None) -> None:
        with self.lock:
            self.check_open()
            if (graph := self._thread.graph) is not None:
                graph.captured.append(work)
                return
            stream = stream or self.stream
            stream.check_open()
            if self._untracked_work or work.host_sees:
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
                for pool in self.pools.values():
                    pool.close()
                self.memory.close()
                self._untracked_work = None
                for stream in list(self._streams):
                    stream.close()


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
