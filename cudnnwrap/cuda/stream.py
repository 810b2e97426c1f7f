"""CUDA streams, events and graphs."""

from collections.abc import Sequence
from contextlib import suppress

from cudnnwrap.base.enums import StreamPriority
from cudnnwrap.base.errors import ArgumentError, LibraryError
from cudnnwrap.cuda.bindings.driver import NOT_READY
from cudnnwrap.cuda.context import Context
from cudnnwrap.cuda.ownership import NativeObject, capture_lock, destroy_nothing
from cudnnwrap.runtime.stream import BranchPlacement, Event, Stream, StreamFactory, Task

HOST_ARRAYS: set[int] = set()
"""The ids of arrays over managed memory that the host may not touch while any kernel runs."""


class CudaEvent(Event):
    def __init__(self, stream: "CudaStream", timed: bool) -> None:
        super().__init__(stream)
        self._context = context = stream._context
        context.bind()
        if timed:  # a user's, whose handle another library may have
            self._native = context.pending.record(stream.handle, timed)
        else:
            self._native, self._lease = context.events.record(stream.handle)
        self.handle = self._native.value

    @property
    def done(self) -> bool:
        self._context.bind()
        try:
            self._context.driver.cuEventQuery(self._native.value)
        except LibraryError as error:
            if error.status != NOT_READY:
                raise
            return False
        return True

    def sync(self) -> None:
        self._context.bind()
        self._context.driver.cuEventSynchronize(self._native.value)

    def _seconds_until(self, other: "CudaEvent") -> float:
        cu = self._context.driver
        return float(cu.cuEventElapsedTime(self._native.value, other._native.value)) / 1000


class CudaStream(Stream):
    def __init__(self, context: Context, native: NativeObject, priority: StreamPriority) -> None:
        super().__init__(priority)
        self._context, self._native, self.handle = context, native, native.value

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle

    def _run(self, task: Task) -> None:
        self._context.bind()
        task(self)
        if HOST_ARRAYS and not self._context.pending.is_capturing(self.handle):
            self.sync()

    def _mark(self, timed: bool = False) -> Event:
        return CudaEvent(self, timed)

    def sync(self) -> None:
        if not self.closed:
            self._context.bind()
            self._context.driver.cuStreamSynchronize(self.handle)

    def _build_graph(self, tasks: Sequence[Task], placements: Sequence[BranchPlacement]) -> Task:
        if not tasks:
            return lambda stream: None
        cu, context = self._context.driver, self._context
        placements = placements or [BranchPlacement(False, None)] * len(tasks)
        # Capture on new streams, since this one may be borrowed and not allow it.
        main = side = CudaStreams(context).create(self.priority)
        if any(placement.on_side_branch for placement in placements):
            side = CudaStreams(context).create(self.priority)
        with capture_lock():
            # Relaxed, since a library may load a kernel or allocate on its first use.
            mode = cu.module.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            cu.cuStreamBeginCapture(main.handle, mode)
            try:
                _enqueue(tasks, placements, main, side)
            except BaseException:
                with suppress(LibraryError):
                    cu.cuGraphDestroy(cu.cuStreamEndCapture(main.handle))
                raise
            graph = cu.cuStreamEndCapture(main.handle)
        try:
            # The tasks own the kernels and plans that the graph launches.
            executable = cu.cuGraphInstantiate(graph, 0)
            owned = NativeObject(
                executable, context.immediate_destructor(cu.cuGraphExecDestroy), tasks
            )
        finally:
            cu.cuGraphDestroy(graph)
        return lambda stream: cu.cuGraphLaunch(owned.value, stream.handle)

    def _wait(self, event: Event) -> None:
        if isinstance(event, CudaEvent):  # an event of the CPU is always done
            self._context.bind()
            self._context.driver.cuStreamWaitEvent(self.handle, event._native.value, 0)

    def _release(self) -> None:
        self._native.close()


class _BorrowedStream(CudaStream):
    """Another library's stream.

    That library may capture or destroy it at any time, so an event marks where our work ends.
    """

    _end: NativeObject | None = None

    def _run(self, task: Task) -> None:
        super()._run(task)
        pending = self._context.pending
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
    """Enqueue the tasks on two streams that are being captured, where events become edges.

    The side stream forks from the main one and must join it again, even after an error.
    """
    awaited = {placement.after for placement in placements}
    events: dict[int, Event] = {}
    if side is not main:
        side.wait(main._mark())
    try:
        for number, (task, (on_side_branch, after)) in enumerate(
            zip(tasks, placements, strict=True)
        ):
            stream = side if on_side_branch else main
            if after is not None:
                stream.wait(events[after])
            task(stream)
            if number in awaited:
                events[number] = stream._mark()
    finally:
        if side is not main:
            main.wait(side._mark())


class CudaStreams(StreamFactory):
    def __init__(self, context: Context) -> None:
        self._context = context

    def create(self, priority: StreamPriority) -> Stream:
        context, cu = self._context, self._context.driver
        context.bind()
        # Non-blocking, so that other libraries' use of the legacy stream never meets ours.
        flags = cu.module.CUstream_flags.CU_STREAM_NON_BLOCKING.value
        level = cu.cuCtxGetStreamPriorityRange()[1] if priority is StreamPriority.HIGH else 0
        native = context.pending.own_stream(cu.cuStreamCreateWithPriority(flags, level))
        return CudaStream(context, native, priority)

    def borrow(self, handle: int, owner: object) -> Stream:
        context, cu = self._context, self._context.driver
        context.bind()
        if int(cu.cuStreamGetCtx(handle)) != int(context.native):
            raise ArgumentError("this stream belongs to another device or context")
        priority = (
            StreamPriority.HIGH if cu.cuStreamGetPriority(handle) < 0 else StreamPriority.NORMAL
        )
        return _BorrowedStream(context, NativeObject(handle, destroy_nothing, owner), priority)
