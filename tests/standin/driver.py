"""The driver's functions. Every argument arrives as an integer."""

import ctypes
import importlib

import numpy as np

from tests.standin import card, cubins
from tests.standin.copies import Copies
from tests.standin.kernels import Module
from tests.standin.ledger import Ledger, Refused, Result, require
from tests.standin.memory import DEVICE, MANAGED, PINNED, Memory
from tests.standin.streams import Event, Scheduler, Stream

NOTHING, INIT, CONTEXT = range(3)
_PRIMARY_CONTEXT = 0xC00
_STREAM_NON_BLOCKING, _EVENT_DISABLE_TIMING = 1, 2


def api(*results: type | str, needs: int = CONTEXT):
    """Declares the types of a function's results, those of cuda.bindings by name."""

    def declare(function):
        function.results, function.needs = results, needs
        return function

    return declare


def _check_device(device: int) -> None:
    require(device == 0, Result.INVALID_DEVICE, f"there is no device {device}")


class Driver:
    def __init__(self, ledger: Ledger, memory: Memory, scheduler: Scheduler) -> None:
        self.sources: list[str] = []
        self._ledger, self._memory, self._scheduler = ledger, memory, scheduler
        self._copies = Copies(memory, scheduler)
        self._stream = scheduler.stream
        self._functions = {}
        self._initialized = False

    def check_ready(self, needs: int) -> None:
        require(self._initialized or needs == NOTHING, Result.NOT_INITIALIZED, "before cuInit")
        if needs == CONTEXT:
            self._ledger.need_context()

    # The device and its context

    @api(needs=NOTHING)
    def cuInit(self, flags):
        require(flags == 0, Result.INVALID_VALUE, "the flags must be 0")
        self._initialized = True

    @api(int, needs=NOTHING)
    def cuDriverGetVersion(self):
        return card.PROPERTIES["driverVer"]

    @api(int, needs=INIT)
    def cuDeviceGetCount(self):
        return 1

    @api("CUdevice", needs=INIT)
    def cuDeviceGet(self, ordinal):
        if ordinal != 0:  # a fair way to ask whether there is one
            raise Refused(Result.INVALID_DEVICE)
        return ordinal

    @api(bytes, needs=INIT)
    def cuDeviceGetName(self, length, device):
        _check_device(device)
        name = card.PROPERTIES["deviceName"].encode()[: length - 1]
        return (name + b"\0").ljust(length)  # cuda.bindings returns its whole buffer

    @api(int, needs=INIT)
    def cuDeviceGetAttribute(self, attribute, device):
        _check_device(device)
        names = importlib.import_module("cuda.bindings.driver").CUdevice_attribute
        return card.ATTRIBUTES[names(attribute).name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    @api("CUcontext", needs=INIT)
    def cuDevicePrimaryCtxRetain(self, device):
        _check_device(device)
        self._ledger.retained += 1
        return _PRIMARY_CONTEXT

    @api(needs=INIT)
    def cuDevicePrimaryCtxRelease(self, device):
        _check_device(device)
        require(self._ledger.retained, Result.INVALID_CONTEXT, "the context is not retained")
        self._ledger.retained -= 1
        if not self._ledger.retained:
            self._scheduler.drain()
            self._memory.lose_all()
            self._ledger.lose_context()

    @api(needs=INIT)
    def cuCtxSetCurrent(self, context):
        require(context in (0, _PRIMARY_CONTEXT), Result.INVALID_CONTEXT, "an unknown context")
        self._ledger.thread.context = context

    @api("CUcontext", needs=INIT)
    def cuCtxGetCurrent(self):
        return getattr(self._ledger.thread, "context", 0)

    @api()
    def cuCtxSynchronize(self):
        self._scheduler.synchronize()

    @api(int, int)
    def cuCtxGetStreamPriorityRange(self):
        return card.PRIORITIES

    # Memory

    @api(int, int)
    def cuMemGetInfo(self):
        return max(self._memory.capacity - self._memory.used, 0), self._memory.capacity

    @api("CUdeviceptr")
    def cuMemAlloc(self, nbytes):
        self._scheduler.unsafe_call()
        return self._memory.allocate(DEVICE, nbytes)

    @api("CUdeviceptr")
    def cuMemAllocManaged(self, nbytes, flags):
        require(flags in (1, 2), Result.INVALID_VALUE, "the flags must be ATTACH_GLOBAL or _HOST")
        self._scheduler.unsafe_call()
        return self._memory.allocate(MANAGED, nbytes)

    @api(int)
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

    @api("CUstream")
    def cuStreamCreate(self, flags):
        require(flags <= _STREAM_NON_BLOCKING, Result.INVALID_VALUE, "unknown flags")
        return self._ledger.add("stream", Stream(blocking=not flags))

    @api("CUstream")
    def cuStreamCreateWithPriority(self, flags, priority):
        return self.cuStreamCreate(flags)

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
        require(flags == 0, Result.INVALID_VALUE, "the stand-in has no external events")
        self._scheduler.wait(self._stream(stream), self._ledger.get("event", event))

    @api("CUevent")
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
    def cuEventSynchronize(self, event, poll=False):
        mark = self._scheduler.mark(self._ledger.get("event", event))
        self._scheduler.unsafe_call()
        if mark:
            self._scheduler.finish(mark.stream, mark.position, poll)

    @api()
    def cuEventQuery(self, event):
        self.cuEventSynchronize(event, poll=True)

    @api(float)
    def cuEventElapsedTime(self, *handles):
        events = [self._ledger.get("event", handle) for handle in handles]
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

    @api("CUgraph")
    def cuStreamEndCapture(self, stream):
        return self._ledger.add("graph", self._scheduler.end_capture(self._stream(stream)))

    @api("CUgraphExec")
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

    @api("CUmodule")
    def cuModuleLoadData(self, image):
        source = cubins.source_of(image)
        self.sources.append(source)
        return self._ledger.add("module", Module(source, self._ledger, self._memory))

    @api("CUfunction")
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
        require(not extra, Result.INVALID_VALUE, "the stand-in takes no `extra`")
        module, function = self._functions[handle]
        self._ledger.get("module", module)
        work = function.prepare((gx, gy, gz), (bx, by, bz), shared, parameters)
        self._scheduler.enqueue(self._stream(stream), "kernel", work)
