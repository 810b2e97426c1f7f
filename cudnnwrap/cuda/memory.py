"""Device and pinned memory, and copies."""

import ctypes
import weakref
from collections import deque
from typing import Any

import numpy as np

from cudnnwrap.base.descriptors import Array
from cudnnwrap.base.enums import MemoryKind
from cudnnwrap.base.errors import LibraryError, OutOfMemoryError
from cudnnwrap.cuda.bindings.driver import OUT_OF_MEMORY
from cudnnwrap.cuda.context import Context
from cudnnwrap.cuda.ownership import NativeObject, destroy_nothing
from cudnnwrap.cuda.stream import HOST_ARRAYS
from cudnnwrap.runtime.dlpack import CUDA
from cudnnwrap.runtime.memory import Memory, MemoryBlock

_STAGE_BYTES, _STAGES = 1 << 20, 8
"""Uploads go through this many pinned staging blocks, so the host can be 8 MiB ahead."""
_MOST_SHARING_BYTES, _SHARING_ALIGNMENT = _STAGE_BYTES // 4, 256
"""Uploads of up to this size share a block, and so need no event of their own."""


class CudaMemory(Memory):
    def __init__(self, context: Context) -> None:
        self._context, self._cu = context, context.driver
        self.device = CUDA, context.index
        self._managed = weakref.WeakKeyDictionary[NativeObject, int]()
        self._stages: deque[MemoryBlock] = deque()
        """Each is free once its `writer` is done. The oldest is first."""
        self._shared: MemoryBlock | None = None
        self._shared_bytes = 0
        self._sharing_stream: int | None = None
        """The serial number of the one stream that uses it, which is the first to upload."""

    def allocate(self, nbytes: int, kind: MemoryKind) -> MemoryBlock:
        cu, context = self._cu, self._context
        context.bind()
        try:
            if kind is MemoryKind.DEVICE:
                owner = NativeObject(
                    cu.cuMemAlloc(nbytes), context.waiting_destructor(cu.cuMemFree)
                )
                return MemoryBlock(owner.value, nbytes, kind, None, owner)
            if kind is MemoryKind.UNIFIED:
                return self._allocate_managed(nbytes)
            owner = NativeObject(
                cu.cuMemHostAlloc(nbytes, 0), context.waiting_destructor(cu.cuMemFreeHost)
            )
        except LibraryError as error:
            if error.status == OUT_OF_MEMORY:
                text = f"out of {kind.name.lower()} memory for {nbytes:,} bytes: {error}"
                raise OutOfMemoryError(text) from error
            raise
        host = np.frombuffer(
            memoryview((ctypes.c_char * nbytes).from_address(owner.value)), np.uint8
        )
        return MemoryBlock(owner.value, nbytes, kind, host, owner)

    def _allocate_managed(self, nbytes: int) -> MemoryBlock:
        """Allocate no more than the GPU has free. The driver would, and using that can hang it."""
        cu = self._cu
        free, total = cu.cuMemGetInfo()
        # Managed pages count against `free` only once they are touched.
        if nbytes > min(free, total - sum(self._managed.values())):
            raise MemoryError
        address = cu.cuMemAllocManaged(
            nbytes, cu.module.CUmemAttach_flags.CU_MEM_ATTACH_GLOBAL.value
        )
        owner = NativeObject(address, self._context.waiting_destructor(cu.cuMemFree))
        self._managed[owner] = nbytes
        return MemoryBlock(owner.value, nbytes, MemoryKind.UNIFIED, None, owner)

    def free_bytes(self) -> int:
        self.bind()
        return int(self._cu.cuMemGetInfo()[0])

    def fill(self, target: int, pattern: bytes, count: int, stream: Any) -> None:
        size = len(pattern)
        if size > 4 and pattern == pattern[:4] * (size // 4):
            pattern, count, size = pattern[:4], count * size // 4, 4
        if size <= 4:
            memset = getattr(self._cu, f"cuMemsetD{8 * size}Async")
            memset(target, int.from_bytes(pattern, "little"), count, stream.handle)
            return
        # The driver has no wider fill: write one value, then double what is there.
        for start in range(0, size, 4):
            self.fill(target + start, pattern[start : start + 4], 1, stream)
        done, total = size, size * count
        while done < total:
            self.copy(target + done, target, min(done, total - done), stream)
            done *= 2

    def holds(self, address: int) -> bool:
        self.bind()
        ordinal = self._cu.module.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        try:
            return (
                not address
                or int(self._cu.cuPointerGetAttribute(ordinal, address)) == self.device[1]
            )
        except LibraryError:
            return False

    def keep_until_idle(self, owner: object) -> object:
        return NativeObject(0, self._context.waiting_destructor(destroy_nothing), owner)

    def keep_until_done(self, block: MemoryBlock) -> object:
        def wait(_: int) -> None:
            for event in block.uses():
                event.sync()

        return NativeObject(0, self._context.immediate_destructor(wait))

    def lend_to_host(self, array: Array) -> None:
        if not self._context.concurrent_managed_access:
            HOST_ARRAYS.add(id(array))
            weakref.finalize(array, HOST_ARRAYS.discard, id(array)).atexit = False
            self._context.sync()

    def bind(self) -> None:
        self._context.bind()

    def copy(self, target: int, source: int, nbytes: int, stream: Any) -> None:
        self._cu.cuMemcpyAsync(target, source, nbytes, stream.handle)

    def upload(self, target: int, source: Array, stream: Any) -> None:
        """Copy through a ring of pinned blocks, so that the host need not wait for the device."""
        if self._sharing_stream is None:
            self._sharing_stream = stream._serial
        if source.nbytes <= _MOST_SHARING_BYTES and stream._serial == self._sharing_stream:
            self._send(target, source, *self._shared_place(source.nbytes, stream), stream)
            return
        for start in range(0, source.nbytes, _STAGE_BYTES):
            stage = self._free_stage()
            self._send(target + start, source[start : start + _STAGE_BYTES], stage, 0, stream)
            self._retire(stage, stream)

    def _shared_place(self, nbytes: int, stream: Any) -> tuple[MemoryBlock, int]:
        """A block, and the offset of `nbytes` in it that no pending copy reads."""
        if self._shared is not None and self._shared_bytes + nbytes > _STAGE_BYTES:
            full, self._shared = self._shared, None
            self._retire(full, stream)
        if self._shared is None:
            self._shared_bytes, self._shared = 0, self._free_stage()
        offset = self._shared_bytes
        self._shared_bytes += nbytes + -nbytes % _SHARING_ALIGNMENT
        return self._shared, offset

    def _free_stage(self) -> MemoryBlock:
        if len(self._stages) < _STAGES:
            return self.allocate(_STAGE_BYTES, MemoryKind.PINNED)
        stage = self._stages.popleft()
        assert stage.writer
        stage.writer.sync()
        return stage

    def _send(self, target: int, part: Array, stage: MemoryBlock, offset: int, stream: Any) -> None:
        assert stage.host is not None
        stage.host[offset : offset + part.nbytes] = part
        self._cu.cuMemcpyHtoDAsync(target, stage.address + offset, part.nbytes, stream.handle)

    def _retire(self, stage: MemoryBlock, stream: Any) -> None:
        stage.writer = stream._mark()
        self._stages.append(stage)

    def download(self, target: Array, source: int, stream: Any) -> None:
        self._context.bind()
        if stream is None:
            self._cu.cuMemcpyDtoH(target.ctypes.data, source, target.nbytes)
        else:
            self._cu.cuMemcpyDtoHAsync(target.ctypes.data, source, target.nbytes, stream.handle)
            stream.sync()

    def drain(self) -> None:
        self._context.sync()

    def close(self) -> None:
        self._stages.clear()
        self._shared = None
        self._context.events.close()
