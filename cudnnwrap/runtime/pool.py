"""The memory pool: blocks from a backend, kept for reuse."""

import functools
import heapq
import threading
import weakref
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from cudnnwrap.base.descriptors import Array
from cudnnwrap.base.enums import MemoryKind
from cudnnwrap.base.errors import ArgumentError, OutOfMemoryError
from cudnnwrap.base.forking import refuse_if_held_at_fork
from cudnnwrap.base.lifetime import sentinel
from cudnnwrap.runtime.stream import Event, Stream

GRAIN = 256
"""Blocks start at, and are sized in, multiples of this, which cuBLASLt asks of workspaces."""
_ALWAYS_CACHED = 64 << 20
_ADDRESSABLE = 1 << 62


def padded(nbytes: int) -> int:
    return -(-nbytes // GRAIN) * GRAIN


@functools.lru_cache(maxsize=4096)
def _size_class(nbytes: int) -> int:
    step = 1 << max(nbytes.bit_length() - 5, 0)  # wastes at most a sixteenth
    return padded(-(-nbytes // step) * step or 1)


@dataclass(eq=False, slots=True)
class Block:
    """One allocation. It remembers its last users even in the pool, which orders its reuse."""

    address: int
    nbytes: int
    kind: MemoryKind
    host: Array | None
    """The bytes, where the host can address them."""
    owner: object = field(default=None, repr=False)
    """Frees the memory when it is dropped."""
    writer: Event | None = None
    readers: dict[int, Event] = field(default_factory=dict)
    borrowed: bool = False
    read_only: bool = False
    exported: bool = False
    """Another library has had it, and may have work pending on it that we know nothing of."""
    writes: int = 0
    """How often we have written to it."""
    shared: bool = False
    """Another library may write to it at any time."""

    def check_writable(self) -> None:
        if self.read_only:
            raise ArgumentError("this borrowed memory is read-only, and the call would write to it")

    def uses(self) -> list[Event]:
        return [*filter(None, [self.writer]), *self.readers.values()]


class Memory(ABC):
    """What a backend can do with memory."""

    device: tuple[int, int]
    """As DLPack names it."""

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
    def fill(self, target: int, pattern: bytes, count: int, stream: Stream) -> None:
        """Enqueue the writing of `count` times a pattern of 1, 2, 4, 8 or 16 bytes."""

    @abstractmethod
    def holds(self, address: int) -> bool:
        """Whether a GPU pointer is into this device's memory."""

    @abstractmethod
    def keep_until_idle(self, owner: object) -> object:
        """Something that, once dropped, lets go of `owner` when none of our work is pending."""

    @abstractmethod
    def keep_until_done(self, block: Block) -> object:
        """Something that, once dropped, lets go of `block` when the work on it is done."""

    @abstractmethod
    def lend_to_host(self, array: Array) -> None:
        """Make it safe for the host to use an array over unified memory while it lives."""

    @abstractmethod
    def bind(self) -> None:
        """Make the device the calling thread's."""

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

    def __init__(
        self, memory: Memory, on_trim: Callable[[], None], limit: int | None = None
    ) -> None:
        self._memory, self._on_trim, self._limit = memory, on_trim, limit
        self.allocator: Callable[[int], Block] | None = None
        """The user's source of device memory, in place of the backend."""
        self._cached: defaultdict[object, list[tuple[int, Block]]] = defaultdict(list)
        """Heaps by address. Taking the lowest makes a repeated step meet the same addresses."""
        self._leased: dict[int, tuple[weakref.ref[object], Block]] = {}
        """The weak reference that tells when a lease has ended, by its id, with the block."""
        self._ended: list[object] = []
        """Those that have fired. Their callback is no Python, where a Ctrl-C would be lost."""
        self._in_use = self._peak = self._reserved = 0
        self._closed = False
        self._after_closing: list[object] = []
        self._lock = threading.RLock()  # a user's finalizer may allocate at any moment
        refuse_if_held_at_fork(self, "_lock")

    def take(self, nbytes: int, kind: MemoryKind) -> "Lease":
        size = _size_class(nbytes)
        with self._lock:
            if self._ended:
                self._take_back()
            if self._limit is not None and self._in_use + size > self._limit:
                size = padded(nbytes or 1)
            cached = self._cached[kind, size]
            block = heapq.heappop(cached)[1] if cached else self._grow(size, kind)
            self._in_use += size
            if self._in_use > self._peak:
                self._peak = self._in_use
            lease = Lease(block, sentinel())
            end = weakref.ref(lease.keeper, self._ended.append)
            self._leased[id(end)] = end, block
        return lease

    def _grow(self, size: int, kind: MemoryKind) -> Block:
        if self._reserved - self._in_use > max(self._peak, _ALWAYS_CACHED):
            self.trim()
        block = self._allocate(size, kind)
        if block is None:
            self.trim()
            block = self._allocate(size, kind)
        if block is None:
            limit = "" if self._limit is None else f" and a memory_limit of {self._limit:,}"
            raise OutOfMemoryError(
                f"out of {kind.name.lower()} memory: {size:,} bytes were asked for, with "
                f"{self._in_use:,} in use{limit}; free some buffers or use a smaller batch"
            )
        self._reserved += size
        return block

    def _allocate(self, size: int, kind: MemoryKind) -> Block | None:
        if self._reserved + size > (_ADDRESSABLE if self._limit is None else self._limit):
            return None
        try:
            if self.allocator and kind is MemoryKind.DEVICE:
                return self.allocator(size)
            return self._memory.allocate(size, kind)
        except MemoryError:
            return None

    def _take_back(self) -> None:
        """The blocks whose leases have ended."""
        while self._ended:
            if (lease := self._leased.pop(id(self._ended.pop()), None)) is None:
                continue
            block = lease[1]
            self._in_use -= block.nbytes
            block.shared = False
            if self._closed:
                self._reserved -= block.nbytes
            else:  # an exported block waits for the next trim
                cached = self._cached[None if block.exported else (block.kind, block.nbytes)]
                heapq.heappush(cached, (block.address, block))

    def trim(self) -> None:
        """Free the cached blocks."""
        with self._lock:
            self._on_trim()
            self._take_back()
            if self.allocator and self._cached[None]:  # unlike the driver, it would not wait
                self._memory.drain()
            cached, self._cached = self._cached, defaultdict(list)
            self._reserved -= sum(block.nbytes for blocks in cached.values() for _, block in blocks)

    def close(self) -> None:
        """From now on, a block is freed as soon as its lease ends."""
        with self._lock:
            self._closed, self.allocator = True, None
            for end, _ in list(self._leased.values()):
                if (keeper := end()) is not None:
                    self._after_closing.append(
                        weakref.ref(keeper, functools.partial(self._free_now, end))
                    )
            self.trim()

    def _free_now(self, end: object, _: object) -> None:
        with self._lock:
            self._ended.append(end)  # its own callback may come only after this one
            self._take_back()

    def stats(self) -> MemoryStats:
        with self._lock:
            self._take_back()
            return MemoryStats(self._in_use, self._peak, self._reserved)


class Lease:
    """Keeps a block out of the pool for as long as a buffer, a slice or a graph refers to it."""

    __slots__ = ("block", "keeper")

    def __init__(self, block: Block, keeper: object) -> None:
        """The block is given back when `keeper`, which nothing else may hold, is dropped."""
        self.block, self.keeper = block, keeper
