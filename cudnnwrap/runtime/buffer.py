"""Buffers: untyped memory of a device."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from cudnnwrap.base.arguments import converted, integer
from cudnnwrap.base.descriptors import Array, TensorDescriptor, require_descriptor
from cudnnwrap.base.enums import DataType, MemoryKind
from cudnnwrap.base.errors import ArgumentError, ArgumentTypeError, ShapeError, StateError
from cudnnwrap.runtime.exchange import ExportedArray
from cudnnwrap.runtime.pool import Lease
from cudnnwrap.runtime.runtime import Runtime, Work
from cudnnwrap.runtime.stream import Stream


class Buffer:
    """Bytes on a device, from `Handler.allocate`. A descriptor gives them a meaning."""

    __slots__ = ("_lease", "address", "nbytes", "runtime")

    def __init__(self, runtime: Runtime, lease: Lease, address: int, nbytes: int) -> None:
        self.runtime, self.address, self.nbytes = runtime, address, nbytes
        self._lease: Lease | None = lease

    @property
    def lease(self) -> Lease:
        """For the backends: the claim on the pool's block. It raises once this is closed."""
        if self._lease is None:
            raise StateError("this buffer is closed")
        return self._lease

    @property
    def memory(self) -> MemoryKind:
        """Where the bytes lie: on the device, pinned on the host, or unified."""
        return self.lease.block.kind

    @property
    def host(self) -> Array:
        """The bytes themselves, for a backend or a kind of memory that the host can address."""
        block = self.lease.block
        assert block.host is not None
        start = self.address - block.address
        return block.host[start : start + self.nbytes]

    def slice(self, offset: int, nbytes: int | None = None) -> "Buffer":
        """A part of this buffer, in bytes. It shares the memory and keeps it alive."""
        offset = integer(offset, "offset", least=0)
        nbytes = max(self.nbytes - offset, 0) if nbytes is None else integer(nbytes, "nbytes", 0)
        if offset + nbytes > self.nbytes:
            raise ArgumentError(
                f"a slice of {nbytes} bytes at {offset} exceeds this buffer of {self.nbytes}"
            )
        return Buffer(self.runtime, self.lease, self.address + offset, nbytes)

    def read(self, descriptor: TensorDescriptor) -> Array:
        """The described tensor as a new NumPy array. Waits for the buffer's last writer."""
        runtime, nbytes = self.runtime, require_descriptor(descriptor, "descriptor").nbytes
        block = require_buffer(self, runtime, nbytes, "read: the buffer").block
        runtime.check_not_capturing("reading a buffer")
        if block.host is not None:
            if block.writer:
                block.writer.sync()
            return descriptor.view(self.host).copy()
        raw = np.empty(nbytes, np.uint8)
        download = partial(runtime.memory.download, raw, self.address)
        with runtime.lock:
            if nbytes and runtime.closed:
                download(None)
            elif nbytes:
                runtime.submit(Work(runtime, download, (self.lease,), ()))
        return np.require(descriptor.view(raw), requirements="C")

    def write(self, array: Any, descriptor: TensorDescriptor) -> None:
        """Copy an array in, laid out as described. The array may be changed at once."""
        runtime, nbytes = self.runtime, require_descriptor(descriptor, "descriptor").nbytes
        block = require_buffer(self, runtime, nbytes, "write: the buffer").block
        runtime.check_open()
        runtime.check_not_capturing("writing an array to a buffer")
        values = converted(array, descriptor.dtype)
        if values.shape != descriptor.shape:
            raise ShapeError(f"write: an array of shape {values.shape} does not fit {descriptor}")
        if not descriptor.is_dense:
            raise ArgumentError(f"write needs a layout with no gaps or overlaps; got {descriptor}")
        if block.host is not None:
            block.check_writable()
            for event in block.uses():
                event.sync()
            descriptor.view(self.host)[...] = values
            with runtime.lock:  # or a running plan could count this write without having seen it
                block.writes += 1
        elif nbytes:
            raw = values.transpose(descriptor.order).ravel().view(np.uint8)
            upload = partial(runtime.memory.upload, self.address, raw)
            runtime.submit(Work(runtime, upload, (), (self.lease,)))

    def copy_from(self, source: "Buffer", stream: Stream | None = None) -> None:
        """Enqueue a copy of all of `source` to the start of this buffer."""
        runtime = self.runtime
        read, nbytes = require_buffer(source, runtime, 0, "copy_from: the source"), source.nbytes
        written = require_buffer(self, runtime, nbytes, "copy_from: the target")
        if abs(self.address - source.address) < nbytes:
            raise ArgumentError("copy_from: the source and the target overlap")
        if stream is None and not runtime.asynchronous and (stream := runtime.free_stream()):
            written.block.check_writable()
            with runtime.lock:  # there is nothing to order, and every jitted call comes this way
                runtime.memory.copy(self.address, source.address, nbytes, stream)
                written.block.writes += 1
        elif nbytes:
            copy = partial(runtime.memory.copy, self.address, source.address, nbytes)
            runtime.submit(Work(runtime, copy, (read,), (written,)), stream and runtime.own(stream))

    def fill(self, value: float = 0, dtype: DataType = DataType.UINT8) -> None:
        """Enqueue setting the whole buffer, as elements of `dtype`, to one value."""
        pattern = converted(value, DataType.require(dtype, "dtype"))
        if pattern.shape:
            raise ShapeError(
                f"fill takes one value; got shape {pattern.shape}; write() takes arrays"
            )
        if self.nbytes % dtype.itemsize or self.address % dtype.itemsize:
            raise ArgumentError(f"fill: {self} does not hold whole, aligned {dtype} values")
        count = self.nbytes // dtype.itemsize
        fill = partial(self.runtime.memory.fill, self.address, pattern.tobytes(), count)
        Work(self.runtime, fill if count else lambda stream: None, (), (self.lease,))()

    def view(self, descriptor: TensorDescriptor) -> ExportedArray:
        """The described tensor for another library, with no copy. It keeps the memory alive."""
        nbytes = require_descriptor(descriptor, "descriptor").nbytes
        lease = require_buffer(self, self.runtime, nbytes, "view: the buffer")
        if self.address % descriptor.dtype.itemsize:
            raise ArgumentError(f"view: this slice does not start at a whole {descriptor.dtype}")
        return ExportedArray(self.runtime, lease, self.address, descriptor)

    def close(self) -> None:
        """Give the memory back, as soon as no slice or graph needs it."""
        self._lease = None

    def __repr__(self) -> str:
        state = self.memory.name.lower() if self._lease else "closed"
        return f"<Buffer of {self.nbytes:,} bytes, {state}>"


class BorrowedBuffer(Buffer):
    """Another library's array, from `Handler.borrow`, with the `descriptor` that it has there."""

    __slots__ = ("descriptor",)

    def __init__(self, runtime: Runtime, lease: Lease, descriptor: TensorDescriptor) -> None:
        super().__init__(runtime, lease, lease.block.address, descriptor.nbytes)
        self.descriptor = descriptor


def addresses(buffers: Iterable[Buffer]) -> list[int | None]:
    """As part of a key, which a closed buffer never matches."""
    return [buffer._lease and buffer.address for buffer in buffers]  # type: ignore[misc]


def allocate(runtime: Runtime, nbytes: int, kind: MemoryKind | None = None) -> Buffer:
    lease = runtime.take(nbytes, kind)
    return Buffer(runtime, lease, lease.block.address, nbytes)


def require_buffer(buffer: Buffer, runtime: Runtime, nbytes: int, role: str) -> Lease:
    """Refuse anything but an open buffer of this handler with room for `nbytes`."""
    if not isinstance(buffer, Buffer):
        raise ArgumentTypeError(
            f"{role} must be a Buffer, from allocate() or buffer(); got {type(buffer).__name__}"
        )
    if buffer._lease is None:
        raise StateError(f"{role} is closed")
    if buffer.runtime is not runtime:
        raise ArgumentError(f"{role} belongs to another handler")
    if buffer.nbytes < nbytes:
        raise ArgumentError(f"{role} is too small: it has {buffer.nbytes} bytes of {nbytes}")
    return buffer._lease
