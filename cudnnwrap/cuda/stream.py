"""CUDA streams, events and graphs."""

from collections.abc import Sequence
from contextlib import suppress

from cudnnwrap.base.enums import StreamPriority
from cudnnwrap.base.errors import ArgumentError, LibraryError
from cudnnwrap.cuda.bindings.driver import NOT_READY
from cudnnwrap.cuda.context import Context
from cudnnwrap.cuda.ownership import Owned, capture_lock
from cudnnwrap.runtime.stream import BranchPlacement, Event, Stream, Streams, Task

HOST_ARRAYS: set[int] = set()
"""The ids of arrays over managed memory that the host may not touch while any kernel runs."""


class CudaEvent(Event):
    def __init__(self, stream: "CudaStream", timed: bool) -> None:
        super().__init__(stream)
        self._context = context = stream.context
        context.bind()
        self.native = context.pending.record(stream.handle, timed)

    @property
    def done(self) -> bool:
        self._context.bind()
        try:
            self._context.driver.cuEventQuery(self.native.value)
        except LibraryError as error:
            if error.status != NOT_READY:
                raise
            return False
        return True

    def sync(self) -> None:
        self._context.bind()
        self._context.driver.cuEventSynchronize(self.native.value)

    def _seconds_until(self, other: "CudaEvent") -> float:
        cu = self._context.driver
        return float(cu.cuEventElapsedTime(self.native.value, other.native.value)) / 1000


class CudaStream(Stream):
    def __init__(self, context: Context, native: Owned, priority: StreamPriority) -> None:
        super().__init__(priority)
        self.context, self._native, self.handle = context, native, native.value

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle

    def run(self, task: Task) -> None:
        self.context.bind()
        task(self)
        if HOST_ARRAYS and not self.context.pending.is_capturing(self.handle):
            self.sync()

    def mark(self, timed: bool = False) -> Event:
        return CudaEvent(self, timed)

    def sync(self) -> None:
        if not self.closed:
            self.context.bind()
            self.context.driver.cuStreamSynchronize(self.handle)

    def chain(self, tasks: Sequence[Task], placements: Sequence[BranchPlacement] = ()) -> Task:
        if not tasks:
            return lambda stream: None
        cu, context = self.context.driver, self.context
        own = CudaStreams(context).create(self.priority)  # a borrowed one may not allow capture
        side = (
            CudaStreams(context).create(self.priority)
            if any(t.on_side_branch for t in placements)
            else own
        )
        with capture_lock():
            # Relaxed, since a library may load a kernel or allocate on its first use.
            mode = cu.module.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            cu.cuStreamBeginCapture(own.handle, mode)
            try:
                _enqueue(
                    tasks, placements or [BranchPlacement(False, None)] * len(tasks), own, side
                )
            except BaseException:
                with suppress(LibraryError):
                    cu.cuGraphDestroy(cu.cuStreamEndCapture(own.handle))
                raise
            graph = cu.cuStreamEndCapture(own.handle)
        try:
            # The tasks own the kernels and plans that the graph launches.
            executable = cu.cuGraphInstantiate(graph, 0)
            owned = Owned(executable, context.at_once(cu.cuGraphExecDestroy), tasks)
        finally:
            cu.cuGraphDestroy(graph)
        return lambda stream: cu.cuGraphLaunch(owned.value, stream.handle)

    def _wait(self, event: Event) -> None:
        if isinstance(event, CudaEvent):  # any other is done
            self.context.bind()
            self.context.driver.cuStreamWaitEvent(self.handle, event.native.value, 0)

    def _release(self) -> None:
        self._native.close()


class _BorrowedStream(CudaStream):
    """Its owner may capture or destroy it at any time, so an event marks where our work ends."""

    _end: Owned | None = None

    def run(self, task: Task) -> None:
        super().run(task)
        pending = self.context.pending
        if not pending.is_capturing(self.handle):
            previous, self._end = self._end, pending.record(self.handle)
            pending.events.add(self._end)
            if previous is None:
                pending.forget_finished()  # those of streams that were borrowed before
            else:
                pending.events.discard(previous)


def _enqueue(
    tasks: Sequence[Task], placements: Sequence[BranchPlacement], main: Stream, side: Stream
) -> None:
    """In a capture, events become the graph's edges. The side stream must fork and join again."""
    awaited = {placement.after for placement in placements}
    events: dict[int, Event] = {}
    if side is not main:
        side.wait(main.mark())
    try:
        for number, (task, (on_side_branch, after)) in enumerate(
            zip(tasks, placements, strict=True)
        ):
            stream = side if on_side_branch else main
            if after is not None:
                stream.wait(events[after])
            task(stream)
            if number in awaited:
                events[number] = stream.mark()
    finally:
        if side is not main:
            main.wait(side.mark())


class CudaStreams(Streams):
    def __init__(self, context: Context) -> None:
        self._context = context

    def create(self, priority: StreamPriority) -> Stream:
        context, cu = self._context, self._context.driver
        context.bind()
        # Non-blocking, so that other libraries' use of the legacy stream never meets ours.
        flags = cu.module.CUstream_flags.CU_STREAM_NON_BLOCKING.value
        rank = cu.cuCtxGetStreamPriorityRange()[1] if priority is StreamPriority.HIGH else 0
        native = context.pending.own_stream(cu.cuStreamCreateWithPriority(flags, rank))
        return CudaStream(context, native, priority)

    def borrow(self, handle: int, owner: object) -> Stream:
        context, cu = self._context, self._context.driver
        context.bind()
        if int(cu.cuStreamGetCtx(handle)) != int(context.native):
            raise ArgumentError("this stream belongs to another device or context")
        priority = (
            StreamPriority.HIGH if cu.cuStreamGetPriority(handle) < 0 else StreamPriority.NORMAL
        )
        return _BorrowedStream(context, Owned(handle, int, owner), priority)
