"""The Handler: picks a backend, and owns its handles, streams and memory."""

import re
import secrets
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Self

from cudnnwrap.core.arguments import integer
from cudnnwrap.core.backend import Backend, Cublas, Cudnn, Curand, Info, Kernels
from cudnnwrap.core.buffer import Buffer
from cudnnwrap.core.descriptors import TensorDescriptor, require_descriptor
from cudnnwrap.core.enums import MathType, MemoryKind
from cudnnwrap.core.errors import (
    ArgumentError,
    ArgumentTypeError,
    MissingLibraryError,
    NoDeviceError,
)
from cudnnwrap.core.pool import MemoryStats
from cudnnwrap.core.runtime import Graph, Options
from cudnnwrap.core.stream import Stream
from cudnnwrap.cpu.backend import open_cpu
from cudnnwrap.cuda.backend import open_cuda


def _open(device: str, options: Options) -> Backend:
    if device == "cpu":
        return open_cpu(options)
    if isinstance(device, str) and (match := re.fullmatch(r"cuda(?::([0-9]+))?", device)):
        return open_cuda(int(match[1] or 0), options)
    if device != "auto":
        raise ArgumentError(f'device must be "auto", "cpu", "cuda" or "cuda:N"; got {device!r}')
    try:
        return open_cuda(0, options)
    except MissingLibraryError as error:
        warnings.warn(
            f"running on the CPU, though there is an NVIDIA driver: {error}", stacklevel=3
        )
    except NoDeviceError:
        pass
    return open_cpu(options)


class Handler:
    """A device with its library handles, streams and memory.

    Entering a handler makes it the current one of this thread; leaving closes it.

    Args:
        device: "auto", "cpu", "cuda" or "cuda:N". Only "auto" falls back to the CPU.
        seed: of all random values; by default a fresh one.
        math: `MathType.TF32` lets float32 products round their inputs.
        deterministic: use only algorithms that give the same bits on every run.
        track_streams: order streams by the buffers that they use. Without it, use events.
    """

    def __init__(
        self,
        device: str = "auto",
        *,
        seed: int | None = None,
        math: MathType = MathType.DEFAULT,
        deterministic: bool = False,
        track_streams: bool = True,
    ) -> None:
        self.seed = secrets.randbits(63) if seed is None else integer(seed, "seed", 0, 1 << 63)
        options = Options(MathType.require(math, "math"), deterministic, track_streams)
        self._backend = _open(device, options)
        self._runtime = self._backend.runtime
        self.tensor_state: Any = None
        """What the tensor floor keeps for this handler; it has a `close` method."""
        self.curand.seed(self.seed)

    @property
    def device(self) -> str:
        """Either "cpu" or "cuda:N"."""
        return self._backend.info.device

    @property
    def info(self) -> Info:
        return self._backend.info

    @property
    def cudnn(self) -> Cudnn:
        return self._backend.cudnn

    @property
    def cublas(self) -> Cublas:
        return self._backend.cublas

    @property
    def curand(self) -> Curand:
        return self._backend.curand

    @property
    def kernels(self) -> Kernels:
        return self._backend.kernels

    @property
    def stream(self) -> Stream:
        """The stream on which this thread's work is enqueued."""
        return self._runtime.stream

    def create_stream(self) -> Stream:
        return self._runtime.create_stream()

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
        """Wait for all streams."""
        self._runtime.check_not_capturing("waiting for the device")
        self._runtime.memory.drain()

    def capture(self) -> AbstractContextManager[Graph]:
        """Collect the operations and copies of a block, which do not run, into a graph."""
        return self._runtime.capture()

    def allocate(self, nbytes: int, memory: MemoryKind = MemoryKind.DEVICE) -> Buffer:
        """A buffer from the pool, whose contents are undefined."""
        self._runtime.check_open()
        nbytes = integer(nbytes, "nbytes", least=0, below=1 << 62)
        lease = self._runtime.pools[MemoryKind.require(memory, "memory")].take(nbytes)
        return Buffer(self._runtime, lease, lease.block.address, nbytes)

    def buffer(self, array: Any, descriptor: TensorDescriptor) -> Buffer:
        """A new buffer that holds a copy of `array`, laid out as described."""
        buffer = self.allocate(require_descriptor(descriptor, "descriptor").nbytes)
        buffer.write(array, descriptor)
        return buffer

    def memory_stats(self) -> MemoryStats:
        """Of device memory, in bytes."""
        return self._runtime.pools[MemoryKind.DEVICE].stats()

    @property
    def closed(self) -> bool:
        return self._runtime.closed

    def close(self) -> None:
        """Finish all work and free what is not in use. Buffers and tensors can still be read."""
        if not self.closed:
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
_making_default = threading.Lock()


def current_handler() -> Handler:
    """The handler that this thread has entered, or else the default, made on first use."""
    global _default
    if _entered.handlers:
        return _entered.handlers[-1]
    with _making_default:
        if _default is None:
            _default = Handler()
        return _default


def set_default_handler(handler: Handler | None) -> None:
    """Replace the handler that serves outside `with` blocks. None makes a new one when needed."""
    global _default
    if not isinstance(handler, Handler | None):
        raise ArgumentTypeError(f"set_default_handler takes a Handler; got {handler!r}")
    _default = handler
