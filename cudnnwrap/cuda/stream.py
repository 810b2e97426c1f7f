"""CUDA streams, events and graphs."""

from collections.abc import Sequence
from contextlib import suppress

from cudnnwrap.core.collector import collector_paused
from cudnnwrap.core.errors import LibraryError
from cudnnwrap.core.stream import Event, Stream, Task
from cudnnwrap.cuda.bindings.driver import NOT_READY
from cudnnwrap.cuda.context import CAPTURING, Context, Owned


class CudaEvent(Event):
    def __init__(self, stream: "CudaStream", timed: bool) -> None:
        super().__init__(stream)
        self._context = context = stream.context
        cu = context.driver
        context.bind()
        flags = 0 if timed else cu.module.CUevent_flags.CU_EVENT_DISABLE_TIMING.value
        self.native = Owned(cu.cuEventCreate(flags), context.at_once(cu.cuEventDestroy))
        cu.cuEventRecord(self.native.value, stream.handle)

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
    def __init__(self, context: Context) -> None:
        super().__init__()
        self.context, cu = context, context.driver
        context.bind()
        # Non-blocking, so that other libraries' use of the legacy stream never meets ours.
        flags = cu.module.CUstream_flags.CU_STREAM_NON_BLOCKING.value
        self._native = Owned(cu.cuStreamCreate(flags), context.at_once(cu.cuStreamDestroy))
        self.handle = self._native.value

    def run(self, task: Task) -> None:
        self.context.bind()
        task(self)

    def mark(self, timed: bool = False) -> Event:
        return CudaEvent(self, timed)

    def sync(self) -> None:
        if not self.closed:
            self.context.bind()
            self.context.driver.cuStreamSynchronize(self.handle)

    def chain(self, tasks: Sequence[Task]) -> Task:
        if not tasks:
            return lambda stream: None
        self.check_open()
        cu, context = self.context.driver, self.context
        context.bind()
        with CAPTURING, collector_paused():  # freeing memory would wait for the device
            # Relaxed, since a library may load a kernel or allocate on its first use.
            mode = cu.module.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            cu.cuStreamBeginCapture(self.handle, mode)
            try:
                for task in tasks:
                    task(self)
            except BaseException:
                with suppress(LibraryError):
                    cu.cuGraphDestroy(cu.cuStreamEndCapture(self.handle))
                raise
            graph = cu.cuStreamEndCapture(self.handle)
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
