"""The memory pool: blocks from a backend, kept for reuse."""

import threading
from abc import ABC, abstractmethod
from collections import defaultdict
from dataclasses import dataclass, field

from cudnnwrap.core.descriptors import Array
from cudnnwrap.core.enums import MemoryKind
from cudnnwrap.core.errors import OutOfMemoryError
from cudnnwrap.core.stream import Event, Stream

GRAIN = 256
"""Blocks start at, and are sized in, multiples of this, which cuBLASLt asks of workspaces."""
_ALWAYS_CACHED = 64 << 20


@dataclass(eq=False, slots=True)
class Block:
    """One allocation. It remembers its last users even in the pool, which orders its reuse."""

    address: int
    nbytes: int
    kind: MemoryKind
    host: Array | None
    """The bytes, where the host can address them."""
    owner: object = None
    """Frees the memory when it is dropped."""
    writer: Event | None = None
    readers: dict[int, Event] = field(default_factory=dict)


class Memory(ABC):
    """What a backend can do with memory."""

    @abstractmethod
    def allocate(self, nbytes: int, kind: MemoryKind) -> Block:
        """Raises MemoryError where there is no room."""

    @abstractmethod
    def copy(self, target: int, source: int, nbytes: int, stream: Stream) -> None:
        """Enqueue a copy between two blocks of any kind."""

    @abstractmethod
    def upload(self, target: int, source: Array, stream: Stream) -> None:
        """Enqueue a copy of an array of bytes, which the caller may change at once."""

    @abstractmethod
    def download(self, target: Array, source: int, stream: Stream | None) -> None:
        """Copy into an array of bytes, and wait. There is no stream after closing."""

    @abstractmethod
    def drain(self) -> None:
        """Wait for all work on the device."""

    @abstractmethod
    def close(self) -> None: ...


@dataclass(frozen=True)
class MemoryStats:
    """Bytes that buffers hold now, the most they have held, and all that the pool holds."""

    in_use: int
    peak: int
    reserved: int


class Pool:
    """Hands out blocks by size class, and caches no more than was once in use."""

    def __init__(self, memory: Memory, kind: MemoryKind) -> None:
        self._memory, self._kind = memory, kind
        self._cached: defaultdict[int, list[Block]] = defaultdict(list)
        self._in_use = self._peak = self._reserved = 0
        self._closed = False
        self._lock = threading.RLock()  # the garbage collector gives blocks back at any moment

    def take(self, nbytes: int) -> "Lease":
        step = max(GRAIN, 1 << max(nbytes.bit_length() - 5, 0))  # wastes at most a sixteenth
        size = max(-(-nbytes // step) * step, GRAIN)
        with self._lock:
            cached = self._cached[size]
            block = cached.pop() if cached else self._grow(size)
            self._in_use += size
            self._peak = max(self._peak, self._in_use)
        return Lease(self, block)

    def _grow(self, size: int) -> Block:
        if self._reserved - self._in_use > max(self._peak, _ALWAYS_CACHED):
            self.trim()
        for _ in range(2):
            try:
                block = self._memory.allocate(size, self._kind)
            except MemoryError:
                self.trim()
            else:
                self._reserved += size
                return block
        raise OutOfMemoryError(
            f"out of {self._kind.name.lower()} memory: {size:,} bytes were asked for, with "
            f"{self._in_use:,} in use; free some buffers or use a smaller batch"
        )

    def give_back(self, block: Block) -> None:
        with self._lock:
            self._in_use -= block.nbytes
            if self._closed:
                self._reserved -= block.nbytes
            else:
                self._cached[block.nbytes].append(block)

    def trim(self) -> None:
        """Free the cached blocks."""
        with self._lock:
            cached, self._cached = self._cached, defaultdict(list)
            self._reserved -= sum(size * len(blocks) for size, blocks in cached.items())

    def close(self) -> None:
        self._closed = True
        self.trim()

    def stats(self) -> MemoryStats:
        return MemoryStats(self._in_use, self._peak, self._reserved)


class Lease:
    """Keeps a block out of the pool for as long as a buffer, a slice or a graph refers to it."""

    __slots__ = ("block", "pool")

    def __init__(self, pool: Pool, block: Block) -> None:
        self.pool, self.block = pool, block

    def __del__(self) -> None:
        self.pool.give_back(self.block)
