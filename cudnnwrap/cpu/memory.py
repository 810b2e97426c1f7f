"""Memory of the CPU backend: arrays of bytes."""

import ctypes

import numpy as np

from cudnnwrap.base.descriptors import Array
from cudnnwrap.base.enums import MemoryKind
from cudnnwrap.runtime.dlpack import CPU
from cudnnwrap.runtime.memory import Memory, MemoryBlock
from cudnnwrap.runtime.pool import BLOCK_ALIGNMENT
from cudnnwrap.runtime.stream import Stream


class CpuMemory(Memory):
    device = CPU, 0

    def allocate(self, nbytes: int, kind: MemoryKind) -> MemoryBlock:
        try:
            raw = np.empty(nbytes + BLOCK_ALIGNMENT, np.uint8)
        except ValueError as error:  # NumPy's answer to a size beyond the address space
            raise MemoryError from error
        skip = -raw.ctypes.data % BLOCK_ALIGNMENT
        return MemoryBlock(raw.ctypes.data + skip, nbytes, kind, raw[skip : skip + nbytes])

    def copy(self, target: int, source: int, nbytes: int, stream: Stream) -> None:
        ctypes.memmove(target, source, nbytes)

    def upload(self, target: int, source: Array, stream: Stream) -> None:
        ctypes.memmove(target, source.ctypes.data, source.nbytes)

    def download(self, target: Array, source: int, stream: Stream | None) -> None:
        ctypes.memmove(target.ctypes.data, source, target.nbytes)

    def fill(self, target: int, pattern: bytes, count: int, stream: Stream) -> None:
        memory = (ctypes.c_char * (count * len(pattern))).from_address(target)
        word = "c16" if len(pattern) == 16 else f"u{len(pattern)}"  # NumPy has no 16-byte integer
        np.frombuffer(memoryview(memory), word).fill(np.frombuffer(pattern, word)[0])

    def holds(self, address: int) -> bool:
        return False

    def keep_until_idle(self, owner: object) -> object:
        return owner

    def keep_until_done(self, block: MemoryBlock) -> object:
        return block

    def lend_to_host(self, array: Array) -> None:
        """All memory is the host's."""

    def bind(self) -> None:
        """A thread needs no binding to the CPU."""

    def drain(self) -> None:
        """Work is done as it is enqueued."""

    def close(self) -> None:
        """Nothing is held but the blocks."""
