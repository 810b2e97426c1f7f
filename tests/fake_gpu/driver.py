"""The driver's functions. Every argument arrives as an integer."""

import ctypes

import numpy as np

from tests.fake_gpu import card, cubins
from tests.fake_gpu.capture import GLOBAL, RELAXED, THREAD_LOCAL
from tests.fake_gpu.copies import Copies
from tests.fake_gpu.driver_context import INIT, PRIMARY_CONTEXT, ContextCalls, api
from tests.fake_gpu.kernels import Module
from tests.fake_gpu.ledger import Ledger, Refused, Result, require
from tests.fake_gpu.memory import DEVICE, MANAGED, PINNED, Memory
from tests.fake_gpu.streams import Event, Scheduler, Stream

_STREAM_NON_BLOCKING, _EVENT_DISABLE_TIMING = 1, 2
_MEMORY_TYPE, _IS_MANAGED, _DEVICE_ORDINAL = 2, 8, 9  # CUpointer_attribute
_ON_HOST, _ON_DEVICE = 1, 2  # CUmemorytype


class Driver(ContextCalls):
    def __init__(self, ledger: Ledger, memory: Memory, scheduler: Scheduler) -> None:
        super().__init__(ledger, memory, scheduler)
        self.sources: list[str] = []
        self._copies = Copies(memory, scheduler)
        self._stream = scheduler.stream
        self._functions = {}

    def call(self, name: str, arguments: list[int]) -> tuple[int, object]:
        """Count and run one call, and return its status and results."""
        failure = Result.OUT_OF_MEMORY if "Alloc" in name else Result.UNKNOWN
        status, value = self._ledger.call(name, lambda: self._run(name, arguments), failure)
        if name == "cuStreamEndCapture" and status == failure:  # the capture still ends
            self._scheduler.drop_capture(self._stream(arguments[0]).capture)
        return status, value

    @property
    def ledger(self) -> Ledger:
        return self._ledger

    # Memory

    @api(results=2)
    def cuMemGetInfo(self):
        return max(self._memory.capacity - self._memory.used, 0), self._memory.capacity

    @api(results=1)
    def cuMemAlloc(self, nbytes):
        self._scheduler.unsafe_call()
        return self._memory.allocate(DEVICE, nbytes)

    @api(results=1)
    def cuMemAllocManaged(self, nbytes, flags):
        require(flags in (1, 2), Result.INVALID_VALUE, "the flags must be ATTACH_GLOBAL or _HOST")
        self._scheduler.unsafe_call()
        return self._memory.allocate(MANAGED, nbytes)

    @api(results=1)
    def cuMemHostAlloc(self, nbytes, flags):
        require(flags < 8, Result.INVALID_VALUE, "unknown flags")
        self._scheduler.unsafe_call()
        return self._memory.allocate(PINNED, nbytes)

    @api()
    def cuMemFree(self, address):
        self._scheduler.releasing_call()
        self._memory.free(address, DEVICE, MANAGED)

    @api()
    def cuMemFreeHost(self, address):
        self._scheduler.releasing_call()
        self._memory.free(address, PINNED)

    @api(needs=INIT)
    def cuPointerGetAttribute(self, target, attribute, address):
        found = self._memory.find(address)
        if not (found and found.live and 0 <= address - found.address < found.nbytes):
            raise Refused(Result.INVALID_VALUE)  # no violation: callers probe pointers this way
        kind = ctypes.c_bool if attribute == _IS_MANAGED else ctypes.c_int
        kind.from_address(target).value = {
            _MEMORY_TYPE: _ON_HOST if found.kind == PINNED else _ON_DEVICE,
            _IS_MANAGED: found.kind == MANAGED,
            _DEVICE_ORDINAL: 0,
        }[attribute]

    @api()
    def cuMemcpyHtoDAsync(self, target, source, nbytes, stream):
        self._copies.copy(target, source, nbytes, self._stream(stream), "HtoD")

    @api()
    def cuMemcpyDtoHAsync(self, target, source, nbytes, stream):
        self._copies.copy(target, source, nbytes, self._stream(stream), "DtoH")

    @api()
    def cuMemcpyDtoDAsync(self, target, source, nbytes, stream):
        self._copies.copy(target, source, nbytes, self._stream(stream), "DtoD")

    @api()
    def cuMemcpyAsync(self, target, source, nbytes, stream):
        self._copies.copy(target, source, nbytes, self._stream(stream), "HtoH")

    @api()
    def cuMemcpyDtoH(self, target, source, nbytes):
        """On the legacy stream, so it does not wait for non-blocking streams."""
        self._scheduler.unsafe_call()
        self._copies.copy(target, source, nbytes, self._stream(0), "DtoH")
        self._scheduler.finish(self._stream(0))

    @api()
    def cuMemsetD8Async(self, target, value, count, stream):
        self._copies.fill(target, value, count, self._stream(stream), np.uint8)

    @api()
    def cuMemsetD16Async(self, target, value, count, stream):
        self._copies.fill(target, value, count, self._stream(stream), np.uint16)

    @api()
    def cuMemsetD32Async(self, target, value, count, stream):
        self._copies.fill(target, value, count, self._stream(stream), np.uint32)

    # Streams and events. Destroying one leaves its pending work to run.

    @api(results=1)
    def cuStreamCreate(self, flags):
        require(flags <= _STREAM_NON_BLOCKING, Result.INVALID_VALUE, "unknown flags")
        return self._ledger.add("stream", Stream(blocking=not flags))

    @api(results=1)
    def cuStreamCreateWithPriority(self, flags, priority):
        handle, (least, greatest) = self.cuStreamCreate(flags), card.PRIORITIES
        self._stream(handle).priority = max(greatest, min(priority, least))
        return handle

    @api(results=1)
    def cuStreamGetPriority(self, stream):
        return self._stream(stream).priority

    @api(results=1)
    def cuStreamGetCtx(self, stream):
        self._stream(stream)
        return PRIMARY_CONTEXT

    @api()
    def cuStreamDestroy(self, handle):
        stream = self._ledger.remove("stream", handle)
        if stream.capture and stream.capture.origin is stream:
            self._scheduler.drop_capture(stream.capture)

    @api()
    def cuStreamSynchronize(self, stream):
        self._scheduler.unsafe_call()
        self._scheduler.finish(self._stream(stream))

    @api()
    def cuStreamQuery(self, stream):
        self._scheduler.unsafe_call()
        self._scheduler.finish(self._stream(stream), poll=True)

    @api()
    def cuStreamWaitEvent(self, stream, event, flags):
        require(flags == 0, Result.INVALID_VALUE, "the fake GPU has no external events")
        self._scheduler.wait(self._stream(stream), self._ledger.get("event", event))

    @api(results=1)
    def cuEventCreate(self, flags):
        require(flags < 8, Result.INVALID_VALUE, "unknown flags")
        return self._ledger.add("event", Event(timed=not flags & _EVENT_DISABLE_TIMING))

    @api()
    def cuEventDestroy(self, event):
        self._ledger.remove("event", event)

    @api()
    def cuEventRecord(self, event, stream):
        self._scheduler.record(self._ledger.get("event", event), self._stream(stream))

    @api()
    def cuEventSynchronize(self, event, *, poll=False):
        mark = self._scheduler.mark(self._ledger.get("event", event))
        self._scheduler.unsafe_call()
        if mark:
            self._scheduler.finish(mark.stream, mark.position, poll)

    @api()
    def cuEventQuery(self, event):
        self.cuEventSynchronize(event, poll=True)

    @api(results=1)
    def cuEventElapsedTime(self, first, last):
        events = [self._ledger.get("event", handle) for handle in (first, last)]
        start, end = marks = [self._scheduler.mark(event) for event in events]
        require(all(marks), Result.INVALID_HANDLE, "an event was never recorded")
        require(all(e.timed for e in events), Result.INVALID_HANDLE, "an event has no timing")
        if any(mark.stream.done < mark.position for mark in marks):
            raise Refused(Result.NOT_READY)
        return 1000 * (end.seconds - start.seconds)

    # Graphs

    @api()
    def cuStreamBeginCapture(self, stream, mode):
        self._scheduler.begin_capture(self._stream(stream), mode)

    @api(results=1)
    def cuStreamEndCapture(self, stream):
        return self._ledger.add("graph", self._scheduler.end_capture(self._stream(stream)))

    @api(results=1)
    def cuStreamIsCapturing(self, stream):
        return self._scheduler.capture_status(self._stream(stream))

    @api(needs=INIT)
    def cuThreadExchangeStreamCaptureMode(self, address):
        cell = ctypes.c_int.from_address(address)
        mode = cell.value
        require(mode in (GLOBAL, THREAD_LOCAL, RELAXED), Result.INVALID_VALUE, "an unknown mode")
        cell.value = self._scheduler.exchange_capture_mode(mode)

    @api(results=1)
    def cuGraphInstantiate(self, graph, flags):
        return self._ledger.add(
            "graph exec", self._ledger.get("graph", graph, Result.INVALID_VALUE)
        )

    @api()
    def cuGraphLaunch(self, executable, stream):
        nodes = self._ledger.get("graph exec", executable, Result.INVALID_VALUE)
        if capture := self._stream(stream).capture:
            capture.refuse(Result.STREAM_CAPTURE_UNSUPPORTED, "a graph launch cannot be captured")
        self._scheduler.enqueue(self._stream(stream), "graph", lambda: [run() for run in nodes])

    @api()
    def cuGraphDestroy(self, graph):
        self._ledger.remove("graph", graph, Result.INVALID_VALUE)

    @api()
    def cuGraphExecDestroy(self, executable):
        self._scheduler.unsafe_call()
        self._ledger.remove("graph exec", executable, Result.INVALID_VALUE)

    # Kernels

    @api(results=1)
    def cuModuleLoadData(self, image):
        self.sources.append(cubins.source_of(image, self._ledger.card.architecture))
        return self._ledger.add("module", Module(cubins.ptx_of(image), self._ledger, self._memory))

    @api(results=1)
    def cuModuleGetFunction(self, module, name):
        function = self._ledger.get("module", module).function(ctypes.string_at(name).decode())
        self._functions[id(function)] = module, function
        return id(function)

    @api()
    def cuModuleUnload(self, module):
        self._scheduler.unsafe_call()
        self._ledger.remove("module", module).loaded = False

    @api()
    def cuLaunchKernel(self, handle, gx, gy, gz, bx, by, bz, shared, stream, parameters, extra):
        require(handle in self._functions, Result.INVALID_HANDLE, "an unknown function")
        require(not extra, Result.INVALID_VALUE, "the fake GPU takes no `extra`")
        module, function = self._functions[handle]
        self._ledger.get("module", module)
        work = function.prepare((gx, gy, gz), (bx, by, bz), shared, parameters)
        self._scheduler.enqueue(self._stream(stream), "kernel", work)
