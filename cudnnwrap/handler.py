"""The Handler: picks a backend, and owns its handles, streams and memory."""

import importlib
import re
import secrets
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Self

from cudnnwrap.base.arguments import integer
from cudnnwrap.base.descriptors import TensorDescriptor, require_descriptor
from cudnnwrap.base.enums import MathType, MemoryKind, StreamPriority
from cudnnwrap.base.errors import (
    ArgumentError,
    ArgumentTypeError,
    MissingLibraryError,
    NoDeviceError,
)
from cudnnwrap.base.forking import process_lock
from cudnnwrap.library.backend import Backend, Info
from cudnnwrap.library.handles.communicator import Communicator
from cudnnwrap.library.handles.cublas import Cublas
from cudnnwrap.library.handles.cudnn import Cudnn
from cudnnwrap.library.handles.curand import Curand
from cudnnwrap.library.handles.kernels import Kernels
from cudnnwrap.library.operation import Operation
from cudnnwrap.runtime.buffer import BorrowedBuffer, Buffer, allocate
from cudnnwrap.runtime.exchange import UsersAllocator, borrow, stream_handle
from cudnnwrap.runtime.pool import MemoryStats
from cudnnwrap.runtime.runtime import Graph, Options, Runtime
from cudnnwrap.runtime.stream import Stream
from cudnnwrap.runtime.worker import Worker


def _backend(name: str) -> Any:
    """Imported on first use, since `import cudnnwrap` should be quick."""
    return importlib.import_module(f"cudnnwrap.{name}.backend")


def _open(device: str, options: Options) -> Any:
    if device == "cpu":
        return _backend("cpu").open_cpu(options)
    if isinstance(device, str) and (match := re.fullmatch(r"cuda(?::([0-9]+))?", device)):
        return _backend("cuda").open_cuda(int(match[1]) if match[1] else None, options)
    if device != "auto":
        raise ArgumentError(f'device must be "auto", "cpu", "cuda" or "cuda:N"; got {device!r}')
    try:
        return _backend("cuda").open_cuda(None, options)
    except MissingLibraryError as error:
        warnings.warn(
            f"running on the CPU, though there is an NVIDIA driver: {error}", stacklevel=3
        )
    except NoDeviceError:
        pass
    return _backend("cpu").open_cpu(options)


class Handler:
    """A device with its library handles, streams and memory.

    Entering a handler makes it the current one of this thread; leaving closes it.

    Args:
        device: "auto", "cpu", "cuda" or "cuda:N". Only "auto" falls back to the CPU.
        seed: of all random values; by default a fresh one.
        math: `MathType.TF32` lets float32 products round their inputs.
        deterministic: use only algorithms that give the same bits on every run.
        track_streams: order streams by the buffers that they use. Without it, use events.
        memory: `MemoryKind.UNIFIED` makes managed memory the default kind.
        memory_limit: the most bytes that the pool may hold, pinned memory aside.
        allocator: a function from a size to an array of that many bytes on this device, such as
            another library's `empty`, from which the pool then takes its device memory.
        worker: another handler's, to share its thread.
    """

    def __init__(
        self,
        device: str = "auto",
        *,
        seed: int | None = None,
        math: MathType = MathType.DEFAULT,
        deterministic: bool = False,
        track_streams: bool = True,
        memory: MemoryKind = MemoryKind.DEVICE,
        memory_limit: int | None = None,
        allocator: Callable[[int], Any] | None = None,
        worker: Worker | None = None,
    ) -> None:
        self.seed = secrets.randbits(63) if seed is None else integer(seed, "seed", 0, 1 << 63)
        if MemoryKind.require(memory, "memory") is MemoryKind.PINNED:
            raise ArgumentError("a handler's memory is DEVICE or UNIFIED; pin single buffers")
        if not isinstance(worker, Worker | None):
            raise ArgumentTypeError(f"worker must be another handler's worker; got {worker!r}")
        limit = None if memory_limit is None else integer(memory_limit, "memory_limit", least=0)
        options = Options(MathType.require(math, "math"), deterministic, track_streams, limit)
        self._backend: Backend = _open(device, options)
        self._runtime: Runtime = self._backend.runtime
        self.tensor_state: Any = None
        """What the tensor floor keeps for this handler; it has a `close` method."""
        self._runtime.default_kind = memory
        if allocator is not None:
            self._runtime.pool.allocator = UsersAllocator(self._runtime, allocator)
        self.curand.seed(self.seed)
        self.cudnn.seed(self.seed)
        self._worker = worker and worker.serve(self)

    @property
    def device(self) -> str:
        """Either "cpu" or "cuda:N"."""
        return self._backend.info.device

    @property
    def info(self) -> Info:
        """The device's name and capabilities, and the versions and paths of its libraries."""
        return self._backend.info

    @property
    def cudnn(self) -> Cudnn:
        """Prepares convolutions, pooling, normalisation, softmax, activations and dropout."""
        return self._backend.cudnn

    @property
    def cublas(self) -> Cublas:
        """Prepares matrix products and calls on vectors."""
        return self._backend.cublas

    @property
    def curand(self) -> Curand:
        """Fills buffers with random numbers, which differ between the CPU and a GPU."""
        return self._backend.curand

    @property
    def kernels(self) -> Kernels:
        """Prepares kernels made at run time: from formulas or, on a GPU, from CUDA C."""
        return self._backend.kernels

    @property
    def communicator(self) -> Communicator:
        """Prepares collectives among ranks. `cw.distributed` is the usual way to them."""
        return self._backend.communicator

    @property
    def stream(self) -> Stream:
        """The stream on which this thread's work is enqueued."""
        return self._runtime.stream

    @property
    def worker(self) -> Worker:
        """A thread bound to the device, on which this handler is current."""
        with self._runtime.lock:
            if self._worker is None:
                self._runtime.check_open()
                self._worker = Worker(self.device, _serving).serve(self)
            return self._worker

    def set_device(self) -> None:
        """Bind the calling thread to the device, for other libraries. Our own calls need not."""
        self._runtime.check_open()
        self._runtime.memory.bind()

    def create_stream(self, priority: StreamPriority = StreamPriority.NORMAL) -> Stream:
        """A new stream, which is not made current: pass it to `use_stream` or `set_stream`."""
        self._runtime.check_open()
        stream = self._runtime.streams.create(StreamPriority.require(priority, "priority"))
        return self._runtime.adopt(stream)

    def borrow_stream(self, stream: Any) -> Stream:
        """Another library's or handler's stream, or a native handle, to use like one of ours."""
        self._runtime.check_open()
        return self._runtime.adopt(self._runtime.streams.borrow(stream_handle(stream), stream))

    def set_stream(self, stream: Stream) -> None:
        """Move this thread's work, on all four handles, to `stream`."""
        self._runtime.stream = stream

    @contextmanager
    def use_stream(self, stream: Stream) -> Iterator[Stream]:
        """`set_stream` for the length of a block."""
        previous = self.stream
        self.set_stream(stream)
        try:
            yield stream
        finally:
            self.set_stream(previous)

    def sync(self) -> None:
        """Wait for the current stream."""
        self._runtime.check_not_capturing("waiting for a stream")
        self.stream.sync()

    def sync_device(self) -> None:
        """Wait for all work on the device."""
        self._runtime.check_not_capturing("waiting for the device")
        self._runtime.memory.drain()

    sync_context = sync_device  # a device has one primary context, which all libraries share

    def fastest(self, operation: Operation) -> Operation:
        """The same call in the form that is fastest to repeat.

        A card times its algorithms, unless the handler is deterministic, and keeps the choice on
        disk. The CPU compiles the call, if it can.
        """
        self._runtime.check_open()
        tuner = self._backend.tuner
        return tuner.fastest(operation) if tuner and not self._runtime.capturing else operation

    def capture(self) -> AbstractContextManager[Graph]:
        """Collect the operations and copies of a block, which do not run, into a graph."""
        return self._runtime.capture()

    @property
    def unified(self) -> bool:
        """Whether new buffers and tensors are in managed memory."""
        return self._runtime.default_kind is MemoryKind.UNIFIED

    def make_not_unified(self) -> None:
        """Make new buffers and tensors in plain device memory from now on."""
        self._runtime.default_kind = MemoryKind.DEVICE

    def allocate(self, nbytes: int, memory: MemoryKind | None = None) -> Buffer:
        """A buffer with undefined contents, by default in the handler's kind of memory."""
        kind = None if memory is None else MemoryKind.require(memory, "memory")
        return allocate(self._runtime, integer(nbytes, "nbytes", least=0), kind)

    def borrow(self, array: Any) -> BorrowedBuffer:
        """Another library's array on this device as a buffer, with no copy. It stays alive."""
        return BorrowedBuffer(self._runtime, *borrow(self._runtime, array))

    def buffer(self, array: Any, descriptor: TensorDescriptor) -> Buffer:
        """A new buffer that holds a copy of `array`, laid out as described."""
        buffer = self.allocate(require_descriptor(descriptor, "descriptor").nbytes)
        buffer.write(array, descriptor)
        return buffer

    def memory_stats(self) -> MemoryStats:
        """Of device and unified memory, in bytes."""
        return self._runtime.pool.stats()

    def trim(self) -> None:
        """Give back the memory that the pool only caches, and the streams' workspaces."""
        self._runtime.trim()

    @property
    def closed(self) -> bool:
        """Whether new work is refused. Live tensors can still be read."""
        return self._runtime.closed

    def close(self) -> None:
        """Finish all work and free what is not in use. Buffers and tensors can still be read."""
        if not self.closed:
            if self._worker is not None:
                self._worker.leave(self)
            try:
                self._backend.close()
            finally:
                state, self.tensor_state = self.tensor_state, None
                if state is not None:
                    state.close()

    def __enter__(self) -> Self:
        self._runtime.check_open()
        _entered.handlers.append(self)
        return self

    def __exit__(self, *error: object) -> None:
        _entered.handlers.remove(self)
        self.close()

    def __repr__(self) -> str:
        return f"<Handler on {self.device} ({self.info.name}){', closed' if self.closed else ''}>"


class _Entered(threading.local):
    def __init__(self) -> None:
        self.handlers: list[Handler] = []


_entered = _Entered()
_default: Handler | None = None
_making_default = process_lock()


def current_handler() -> Handler:
    """The handler that this thread has entered, or else the default, made on first use."""
    global _default
    if _entered.handlers:
        return _entered.handlers[-1]
    with _making_default:
        if _default is None:
            _default = Handler()
        return _default


def _serving(worker: Worker) -> AbstractContextManager[None]:
    """Submitted work runs under the submitter's handler, if the worker is that one's."""
    candidates = [*reversed(_entered.handlers), _default, *worker.handlers]
    return _current(next(handler for handler in candidates if handler in worker.handlers))


@contextmanager
def _current(handler: Any) -> Iterator[None]:
    handler.set_device()
    _entered.handlers.append(handler)
    try:
        yield
    finally:
        _entered.handlers.pop()


def set_default_handler(handler: Handler | None) -> None:
    """Replace the handler that serves outside `with` blocks. None makes a new one when needed."""
    global _default
    if not isinstance(handler, Handler | None):
        raise ArgumentTypeError(f"set_default_handler takes a Handler; got {handler!r}")
    _default = handler
