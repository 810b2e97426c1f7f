"""Sends large batches to a GPU while the step before them runs."""

import ctypes
import math
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import cudnnwrap as cw
from layers.data import trees
from layers.data.stored import StoredRows, native
from layers.state import Array

LEAST_BYTES_TO_OVERLAP = 1 << 20
"""A smaller batch takes less time to send than a second stream takes to keep in order."""
_SLOTS_IN_FLIGHT = 2
"""The host waits for a transfer only once this many later ones have been enqueued."""
_ALIGNMENT = 256
_ONE_BYTE = np.zeros(1, np.uint8), cw.TensorDescriptor((1,), cw.DataType.UINT8)


def _bytes_of(batch: trees.Tree) -> int:
    """What the batch's arrays take in one buffer."""
    return sum(_padded_bytes(x) for _, x in trees.named_leaves(batch, ""))


def _padded_bytes(x: Any) -> int:
    nbytes: int = math.prod(x.shape) * x.dtype.itemsize
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


class _Place:
    """Where one array of a batch is in a `_Slot`."""

    def __init__(self, offset: int, layout: cw.TensorDescriptor) -> None:
        self.offset, self.layout = offset, layout


class _Slot:
    """Pinned memory for one batch."""

    def __init__(self, handler: cw.Handler, nbytes: int) -> None:
        self.pinned = handler.allocate(nbytes, memory=cw.MemoryKind.PINNED)
        # The pool would never reuse memory that `view` has exported.
        memory = (ctypes.c_char * nbytes).from_address(self.pinned.address)
        self._bytes = np.frombuffer(memoryview(memory), np.uint8)

    def wait(self) -> None:
        """Block until the device has read what it held before, as any write does."""
        self.pinned.write(*_ONE_BYTE)

    def pack(self, batch: trees.Tree) -> "_Packed":
        """Copy the batch in. Any thread may, since this does not call the driver."""
        end = 0

        def pack(x: Any) -> _Place | Array:
            nonlocal end
            if 0 in x.shape:  # a rank's share may be empty
                return np.asarray(x)
            place, end = _Place(end, _layout(x)), end + _padded_bytes(x)
            target = np.ndarray(x.shape, place.layout.dtype.dtype, self._bytes, place.offset)
            if isinstance(x, StoredRows):
                x.copy_to(target)
            else:
                target[...] = x
            return place

        return _Packed(self, trees.mapped(pack, batch), end)


class _Packed(NamedTuple):
    slot: _Slot
    places: trees.Tree
    nbytes: int


class Uploader:
    """Sends a large batch to a staging buffer in one transfer, and copies its arrays from there.

    Those copies are enqueued before the step, so the next transfer can overlap with the step.

    Args:
        handler: of a GPU.
        sends_all: whether small batches become tensors too, rather than stay arrays.
    """

    def __init__(self, handler: cw.Handler, sends_all: bool) -> None:
        self._handler, self.sends_all = handler, sends_all
        self._copy_stream: cw.Stream | None = None
        self._staging: cw.Buffer | None = None
        self._sent: deque[_Slot] = deque()
        """Slots that are free once their transfers are done, the oldest first."""

    @property
    def knows_size(self) -> bool:
        """Whether it has sent a large batch, and so can tell how much memory to pin."""
        return self._staging is not None

    def packing(self, make: Callable[[], Any]) -> Callable[[], Any]:
        """A job for any thread, which makes a batch for `send`, in pinned memory if it can."""
        if self._staging is None:
            return make
        slot = self._free_slot(self._staging.nbytes)

        def job() -> Any:
            batch = make()
            fits = batch is not None and _bytes_of(batch) <= slot.pinned.nbytes
            return slot.pack(batch) if fits else batch

        return job

    def _free_slot(self, nbytes: int) -> _Slot:
        slot = self._sent.popleft() if len(self._sent) > _SLOTS_IN_FLIGHT else None
        if slot is None or slot.pinned.nbytes < nbytes:
            slot = _Slot(self._handler, nbytes)
        slot.wait()
        return slot

    def send(self, batch: trees.Tree) -> trees.Tree:
        """The batch as tensors, each with memory of its own; or a small one as it is."""
        if not isinstance(batch, _Packed):
            if (nbytes := _bytes_of(batch)) < LEAST_BYTES_TO_OVERLAP:
                return trees.mapped(self._send_small if self.sends_all else np.asarray, batch)
            batch = self._free_slot(nbytes).pack(batch)
        handler, stream = self._handler, self._handler.stream
        copy_stream = self._copy_stream = self._copy_stream or handler.create_stream()
        # The waits are for a handler that does not track its streams.
        if self._staging is None or self._staging.nbytes < batch.nbytes:
            self._staging = handler.allocate(batch.nbytes)
            copy_stream.wait(stream)
        staging = self._staging
        staging.copy_from(batch.slot.pinned.slice(0, batch.nbytes), stream=copy_stream)
        self._sent.append(batch.slot)
        stream.wait(copy_stream)

        def unpack(place: _Place | Array) -> cw.Tensor | Array:
            if not isinstance(place, _Place):
                return place
            own = handler.allocate(place.layout.nbytes)
            own.copy_from(staging.slice(place.offset, own.nbytes))
            return self._tensor(own, place.layout)

        tensors = trees.mapped(unpack, batch.places)
        copy_stream.wait(stream)
        return tensors

    def _send_small(self, rows: Any) -> cw.Tensor | Array:
        if not (array := np.asarray(rows)).size:
            return array
        layout = _layout(array)
        return self._tensor(self._handler.buffer(array, layout), layout)

    def _tensor(self, buffer: cw.Buffer, layout: cw.TensorDescriptor) -> cw.Tensor:
        """`from_dlpack` uses the current handler, so for another it runs on that one's worker."""
        if self._handler is cw.current_handler():
            return cw.from_dlpack(buffer.view(layout))
        return self._handler.worker.submit(cw.from_dlpack, buffer.view(layout)).result()

    def close(self) -> None:
        if self._copy_stream is not None:
            self._copy_stream.close()
        self._copy_stream = self._staging = None
        self._sent.clear()


def _layout(array: Any) -> cw.TensorDescriptor:
    return cw.TensorDescriptor(array.shape, cw.DataType.of(native(array.dtype)))
