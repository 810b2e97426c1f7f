"""Memory of the NumPy backend: arrays of bytes."""

import ctypes

import numpy as np

from cudnnwrap.base.descriptors import Array
from cudnnwrap.base.enums import MemoryKind
from cudnnwrap.runtime.dlpack import CPU
from cudnnwrap.runtime.pool import GRAIN, Block, Memory
from cudnnwrap.runtime.stream import Stream


class CpuMemory(Memory):
    device = CPU, 0

    def allocate(self, nbytes: int, kind: MemoryKind) -> Block:
        try:
            raw = np.empty(nbytes + GRAIN, np.uint8)
        except ValueError as error:
            raise MemoryError from error
        skip = -raw.ctypes.data % GRAIN
        return Block(raw.ctypes.data + skip, nbytes, kind, raw[skip : skip + nbytes])

    def copy(self, target: int, source: int, nbytes: int, stream: Stream) -> None:
        ctypes.memmove(target, source, nbytes)

    def upload(self, target: int, source: Array, stream: Stream) -> None:
        ctypes.memmove(target, source.ctypes.data, source.nbytes)

    def download(self, target: Array, source: int, stream: Stream | None) -> None:
        ctypes.memmove(target.ctypes.data, source, target.nbytes)

    def fill(self, target: int, pattern: bytes, count: int, stream: Stream) -> None:
        memory, word = (
            (ctypes.c_char * (count * len(pattern))).from_address(target),
            f"u{len(pattern)}".replace("u16", "c16"),
        )
        np.frombuffer(memoryview(memory), word).fill(np.frombuffer(pattern, word)[0])

    def holds(self, address: int) -> bool:
        return False

    def keep_until_idle(self, owner: object) -> object:
        return owner

    def keep_until_done(self, block: Block) -> object:
        return block

    def lend_to_host(self, array: Array) -> None:
        """All memory is the host's."""

    def bind(self) -> None:
        """Every thread has the CPU."""

    def drain(self) -> None:
        """Work is done as it is enqueued."""

    def close(self) -> None:
        """Nothing is held but the blocks."""
