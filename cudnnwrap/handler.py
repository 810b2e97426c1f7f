"""The Handler: picks a backend, and owns its handles, streams and memory."""

import importlib
import re
import secrets
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, Self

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
from cudnnwrap.library.operation import Operation
from cudnnwrap.runtime.buffer import BorrowedBuffer, Buffer, allocate, require_buffer
from cudnnwrap.runtime.exchange import UserAllocator, borrow, stream_handle
from cudnnwrap.runtime.pool import MemoryStats
from cudnnwrap.runtime.runtime import Graph, HandlerOptions, Runtime, Work
from cudnnwrap.runtime.stream import Stream
from cudnnwrap.runtime.worker import Worker

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from cudnnwrap.library.handles.cublas import Cublas
    from cudnnwrap.library.handles.cudnn.handle import Cudnn
    from cudnnwrap.library.handles.cufft import Cufft
    from cudnnwrap.library.handles.curand import Curand
    from cudnnwrap.library.handles.kernels import Kernels


def _backend_module(name: str) -> Any:
    """Import a backend on first use, since `import cudnnwrap` should be quick."""
    return importlib.import_module(f"cudnnwrap.{name}.backend")


def _open_backend(device: str, options: HandlerOptions) -> Any:
    if device == "cpu":
        return _backend_module("cpu").open_cpu(options)
    if isinstance(device, str) and (match := re.fullmatch(r"cuda(?::([0-9]+))?", device)):
        return _backend_module("cuda").open_cuda(int(match[1]) if match[1] else None, options)
    if device != "auto":
        raise ArgumentError(f'device must be "auto", "cpu", "cuda" or "cuda:N"; got {device!r}')
    try:
        return _backend_module("cuda").open_cuda(None, options)
    except MissingLibraryError as error:
        warnings.warn(
            f"running on the CPU, though there is an NVIDIA driver: {error}", stacklevel=3
        )
    except NoDeviceError:
        pass
    return _backend_module("cpu").open_cpu(options)


class Handler:
    """A device with its library handles, streams and memory.

    Entering a handler makes it the current one of this thread, on which new tensors are made.
    Leaving closes it.

    Args:
        device: "auto", "cpu", "cuda" or "cuda:N". "auto" and "cuda" mean GPU 0, or the local rank's
            in a job of several ranks. Only "auto" falls back to the CPU.
        seed: of all random values, from 0 to 2**63 - 1; by default a fresh one. It is also an
            attribute.
        math: `MathType.TF32` lets float32 products round their inputs.
        deterministic: use only algorithms that give the same bits on every run.
        track_streams: order streams by the buffers that they use. Without it, use events.
        memory: `MemoryKind.UNIFIED` makes managed memory the default kind.
        memory_limit: the most bytes that the pool may hold, not counting pinned memory.
        allocator: a function from a size to an array of that many bytes on this device, such as
            another library's `empty`, from which the pool then takes its device memory.
        worker: another handler's `worker`, to share its thread.

    Example:
        >>> with cw.Handler("cpu", seed=0) as h:
        ...     x = cw.TensorDescriptor((3,))
        ...     buffer = h.buffer([1, 2, 3], x)
        ...     h.cublas.scal(x)(buffer, alpha=2)
        ...     buffer.read(x).tolist()
        [2.0, 4.0, 6.0]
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
        options = HandlerOptions(
            MathType.require(math, "math"), deterministic, track_streams, limit
        )
        self._backend: Backend = _open_backend(device, options)
        self._runtime: Runtime = self._backend.runtime
        self._tensor_context: Any = None
        """This handler's `TensorContext`, which the tensor package makes on first use."""
        self._runtime.default_kind = memory
        if allocator is not None:
            self._runtime.pool.allocator = UserAllocator(self._runtime, allocator)
        self.curand.seed(self.seed)
        self.cudnn.seed(self.seed)
        self._worker = None if worker is None else worker._attach(self)

    @property
    def device(self) -> str:
        """Either "cpu" or "cuda:N"."""
        return self._backend.info.device

    @property
    def info(self) -> Info:
        """The device's name and capabilities, and the versions and paths of its libraries."""
        return self._backend.info

    @property
    def cudnn(self) -> "Cudnn":
        """Prepares convolutions, pooling, normalisation, softmax, activations and dropout."""
        return self._backend.cudnn

    @property
    def cublas(self) -> "Cublas":
        """Prepares matrix products and calls on vectors."""
        return self._backend.cublas

    @property
    def cufft(self) -> "Cufft":
        """Prepares Fourier transforms. Its library is loaded for the first one."""
        return self._backend.cufft

    @property
    def curand(self) -> "Curand":
        """Fills buffers with random numbers, which differ between the CPU and a GPU."""
        return self._backend.curand

    @property
    def kernels(self) -> "Kernels":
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
                self._worker = Worker(self.device, _job_context)._attach(self)
            return self._worker

    def set_device(self) -> None:
        """Make the device this thread's current one, for other libraries. Ours do not need it."""
        self._runtime.check_open()
        self._runtime.memory.bind()

    def create_stream(self, priority: StreamPriority = StreamPriority.NORMAL) -> Stream:
        """Return a new stream. To make it current, pass it to `use_stream` or `set_stream`.

        Args:
            priority: which stream's waiting work a GPU starts first.
        """
        self._runtime.check_open()
        stream = self._runtime.streams.create(StreamPriority.require(priority, "priority"))
        return self._runtime.add_stream(stream)

    def borrow_stream(self, stream: Any) -> Stream:
        """Wrap a CUDA stream that belongs to others, to use like one from `create_stream`.

        Args:
            stream: a stream of PyTorch, CuPy, cuda.core or another handler, or a `CUstream` as an
                integer. It must be on this GPU, and is never destroyed from here.
        """
        self._runtime.check_open()
        return self._runtime.add_stream(self._runtime.streams.borrow(stream_handle(stream), stream))

    def set_stream(self, stream: Stream) -> None:
        """Send this thread's later work, on all handles, to a stream.

        Args:
            stream: one of this handler's.
        """
        self._runtime.stream = stream

    @contextmanager
    def use_stream(self, stream: Stream) -> Iterator[Stream]:
        """Make a stream the current one inside a `with` block, which receives it.

        Args:
            stream: one of this handler's.

        Example:
            >>> h = cw.current_handler()
            >>> with h.use_stream(h.create_stream()) as side:
            ...     h.stream is side
            True
        """
        previous = self.stream
        self.set_stream(stream)
        try:
            yield stream
        finally:
            self.set_stream(previous)

    def sync(self) -> None:
        """Block until the work on the current stream is done."""
        self._runtime.check_not_capturing("waiting for a stream")
        self.stream.sync()

    def sync_device(self) -> None:
        """Block until all work on the device is done, that of other libraries too."""
        self._runtime.check_not_capturing("waiting for the device")
        self._runtime.memory.drain()

    sync_context = sync_device  # a device has one primary context, which all libraries share

    def fastest(self, operation: Operation) -> Operation:
        """Return the same call in the form that is fastest to repeat.

        A GPU times its algorithms, unless the handler is deterministic, and caches the choice on
        disk. The CPU compiles the call, if it can. During a capture nothing changes.

        Args:
            operation: a call that one of this handler's handles has prepared.
        """
        self._runtime.check_open()
        tuner = self._backend.tuner
        return tuner.fastest(operation) if tuner and not self._runtime.capturing else operation

    @contextmanager
    def capture(self) -> Iterator[Graph]:
        """Collect the work of a `with` block into a `Graph`, which the block receives.

        That is its operations, copies and fills, its ops on tensors, its jitted calls and its
        replays of other graphs. They do not run until `graph.replay()`. Reading, writing an array,
        waiting, recording an event and `curand` raise `StateError` inside the block.
        """
        tensors = self._tensor_context
        if tensors is not None and not self._runtime.capturing:
            tensors.before_capture()
        with (
            self._runtime.capture() as graph,
            tensors.copying_borrowed() if tensors else nullcontext(),
        ):
            yield graph
        if self._tensor_context is not None:
            self._tensor_context.after_capture(graph)

    def enqueue(
        self,
        function: Callable[[Stream], object],
        reads: Sequence[Buffer] = (),
        writes: Sequence[Buffer] = (),
    ) -> None:
        """Make a native call of your own, ordered with other work by the buffers that it uses.

        The function is called at once. Meanwhile the device is this thread's current one, and no
        other thread uses the native handles, such as `h.cudnn.handle`. It cannot be captured.

        Args:
            function: gets the current stream, and must enqueue all its work on `stream.handle`.
            reads: the buffers that it only reads.
            writes: those that it writes.

        Example:
            >>> import ctypes
            >>> h, x = cw.current_handler(), cw.TensorDescriptor((2,), cw.DataType.UINT8)
            >>> buffer = h.allocate(2)  # on the CPU, so the host can address it
            >>> h.enqueue(lambda stream: ctypes.memset(buffer.address, 7, 2), writes=[buffer])
            >>> buffer.read(x).tolist()
            [7, 7]
        """
        if not callable(function):
            raise ArgumentTypeError(f"enqueue takes a function of a stream; got {function!r}")
        if not (isinstance(reads, Sequence) and isinstance(writes, Sequence)):
            raise ArgumentTypeError("enqueue: reads and writes must each be a list of buffers")
        self._runtime.check_not_capturing("a native call of your own")
        read, written = (
            [require_buffer(x, self._runtime, 0, f"enqueue: a buffer in {role}") for x in buffers]
            for role, buffers in (("reads", reads), ("writes", writes))
        )
        task: Any = function  # its result is ignored
        Work(self._runtime, task, read, written)()

    @property
    def unified(self) -> bool:
        """Whether new buffers and tensors are in managed memory."""
        return self._runtime.default_kind is MemoryKind.UNIFIED

    def make_not_unified(self) -> None:
        """Make new buffers and tensors in plain device memory from now on."""
        self._runtime.default_kind = MemoryKind.DEVICE

    def allocate(self, nbytes: int, memory: MemoryKind | None = None) -> Buffer:
        """Return a buffer with undefined contents, or raise `OutOfMemoryError`.

        Args:
            nbytes: its size.
            memory: its kind; by default the handler's.
        """
        kind = None if memory is None else MemoryKind.require(memory, "memory")
        return allocate(self._runtime, integer(nbytes, "nbytes", least=0), kind)

    def borrow(self, array: Any) -> BorrowedBuffer:
        """Return a buffer that shares another library's array, and keeps it alive.

        The buffer's `descriptor` has the array's shape, type and layout.

        Args:
            array: anything on this device with `__dlpack__` or `__cuda_array_interface__`.

        Example:
            >>> array = np.zeros(2, np.float32)
            >>> cw.current_handler().borrow(array).fill(7, cw.DataType.FLOAT32)
            >>> array.tolist()
            [7.0, 7.0]
        """
        return BorrowedBuffer(self._runtime, *borrow(self._runtime, array))

    def buffer(self, array: "ArrayLike", descriptor: TensorDescriptor) -> Buffer:
        """Return a new buffer that holds a copy of an array.

        Args:
            array: values of the descriptor's shape, which are converted as by `Buffer.write`.
            descriptor: their type, and a layout with no gaps or overlaps.
        """
        buffer = self.allocate(require_descriptor(descriptor, "descriptor").nbytes)
        buffer.write(array, descriptor)
        return buffer

    def memory_stats(self) -> MemoryStats:
        """Return how many bytes of device and unified memory are in use and reserved."""
        return self._runtime.pool.stats()

    def free_memory(self) -> int | None:
        """Return about how many more bytes it could allocate now.

        That is what a GPU has free and what the pool only caches, within any `memory_limit`. On the
        CPU without a limit, it is None.

        Example:
            >>> with cw.Handler("cpu", memory_limit=1024) as h:
            ...     buffer = h.allocate(256)
            ...     h.free_memory()
            768
        """
        self._runtime.check_open()
        stats, limit = self.memory_stats(), self._runtime.options.memory_limit
        bounds = [] if limit is None else [limit - stats.in_use]
        if (free := self._runtime.memory.free_bytes()) is not None:
            bounds.append(free + stats.reserved - stats.in_use)
        return min(bounds, default=None)

    def reset_peak_memory(self) -> None:
        """Set the `peak` of `memory_stats` to what is in use now, to measure what comes next.

        Example:
            >>> h = cw.current_handler()
            >>> h.allocate(1 << 20).close()
            >>> h.reset_peak_memory()
            >>> h.memory_stats().peak == h.memory_stats().in_use
            True
        """
        self._runtime.pool.reset_peak()

    def trim(self) -> None:
        """Free the memory that the pool only caches, and the streams' workspaces."""
        self._runtime.trim()

    @property
    def closed(self) -> bool:
        """Whether new work is refused. Live tensors can still be read."""
        return self._runtime.closed

    def close(self) -> None:
        """Finish all work and free what is not in use. Buffers and tensors can still be read."""
        if not self.closed:
            if self._worker is not None:
                self._worker._detach(self)
            try:
                self._backend.close()
            finally:
                state, self._tensor_context = self._tensor_context, None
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
    """The handlers whose `with` blocks a thread is in, the innermost last."""

    def __init__(self) -> None:
        self.handlers: list[Handler] = []


_entered = _Entered()
_default: Handler | None = None
_default_lock = process_lock()


def current_handler() -> Handler:
    """Return the handler of this thread's innermost `with` block, or else the default one.

    The default is a `Handler()` made on first use, unless `set_default_handler` gave another.
    """
    global _default
    if _entered.handlers:
        return _entered.handlers[-1]
    with _default_lock:
        if _default is None:
            _default = Handler()
        return _default


def _job_context(worker: Worker) -> AbstractContextManager[None]:
    """Choose a job's handler: the submitter's if it uses this worker, or else one that does."""
    candidates = [*reversed(_entered.handlers), _default, *worker._handlers]
    return as_current(next(h for h in candidates if h is not None and h in worker._handlers))


@contextmanager
def as_current(handler: Handler) -> Iterator[None]:
    """Make a handler the current one for a block, without closing it afterwards."""
    handler.set_device()
    _entered.handlers.append(handler)
    try:
        yield
    finally:
        _entered.handlers.pop()


def set_default_handler(handler: Handler | None) -> None:
    """Replace the handler that all threads use outside `with` blocks. The old one stays open.

    Args:
        handler: the new default. With None, a `Handler()` is made when one is next needed.
    """
    global _default
    if not isinstance(handler, Handler | None):
        raise ArgumentTypeError(f"set_default_handler takes a Handler; got {handler!r}")
    _default = handler
