"""The memory pool: blocks from a backend, kept for reuse."""

import bisect
import functools
import heapq
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Set
from dataclasses import dataclass

from cudnnwrap.base.enums import MemoryKind
from cudnnwrap.base.errors import ArgumentError, OutOfMemoryError
from cudnnwrap.base.forking import refuse_if_held_at_fork
from cudnnwrap.base.lifetime import sentinel
from cudnnwrap.runtime.memory import Memory, MemoryBlock

BLOCK_ALIGNMENT = 256
"""The alignment of a block's address and size, in bytes. cuBLASLt needs it of workspaces."""
_MIN_CACHE_BYTES = 64 << 20
"""The pool may always cache this much, however little has been in use."""
_MIN_OVERSIZED_REQUEST, _MAX_OVERSIZE_FACTOR, _MAX_SLACK_BYTES = 32 << 10, 8, 256 << 20
"""A request of at least 32 KiB may get a cached block of up to 8 times its size, while the unused
ends of such blocks add up to at most 256 MiB. Sizes that keep changing then reuse memory too. Under
a limit it never does."""
_SMALL_SLACK_BYTES = 2 << 20
"""A block leaves at most this much unused, or else half. A small tensor that lives long would
otherwise take a large block, and the next large tensor a new one."""
_MAX_POOL_BYTES = 1 << 62
"""Larger requests fail here, before they can overflow a native size."""


def padded(nbytes: int) -> int:
    """Round a size up to the alignment of blocks."""
    return -(-nbytes // BLOCK_ALIGNMENT) * BLOCK_ALIGNMENT


@functools.lru_cache(maxsize=4096)
def size_class(nbytes: int) -> int:
    """Round a size up to one of 16 steps between powers of two, so that blocks get reused."""
    step = 1 << max(nbytes.bit_length() - 5, 0)  # wastes at most a sixteenth
    return padded(-(-nbytes // step) * step or 1)


@dataclass(frozen=True)
class MemoryStats:
    """A handler's device and unified memory, in bytes, from `Handler.memory_stats`.

    Each request is rounded up, by at most a sixteenth and to a multiple of 256.

    Attributes:
        in_use: what buffers and tensors hold now.
        peak: the highest that `in_use` has been, since the last `Handler.reset_peak_memory`.
        reserved: all that the pool holds: what is in use, and what is cached for reuse.
    """

    in_use: int
    peak: int
    reserved: int


class Pool:
    """A caching allocator. It reuses blocks by size class, and caches about as much as its peak.

    Each stream's lane has its own cache, since taking another's block means waiting for its work.
    """

    def __init__(
        self, memory: Memory, on_trim: Callable[[], None], limit: int | None = None
    ) -> None:
        self._memory, self._on_trim, self._limit = memory, on_trim, limit
        self.allocator: Callable[[int], MemoryBlock] | None = None
        """The user's source of device memory, in place of the backend."""
        self._cached: defaultdict[object, list[tuple[int, MemoryBlock]]] = defaultdict(list)
        """Free blocks by kind, size and lane, in heaps by address. Reusing the lowest gives a
        repeated step the same addresses, and so its cached tasks."""
        self._sizes: defaultdict[tuple[MemoryKind, int], list[int]] = defaultdict(list)
        """In order, the sizes from `_MIN_OVERSIZED_REQUEST` on that may have a cached block."""
        self._live: dict[int, tuple[weakref.ref[object], MemoryBlock, int]] = {}
        """For each allocation: a weak reference to its sentinel, its block and its size class.
        The key is that reference's id."""
        self._released: list[object] = []
        """The references that have died. Their callback is this list's `append`, since a Ctrl-C
        inside a callback written in Python would be lost."""
        self._in_use = self._peak = self._reserved = self._slack = 0
        self._earlier_peak = 0
        """The highest before the last reset. It still bounds the cache."""
        self._lanes = {0}
        self._closed = False
        self._frees_after_close: list[object] = []
        self._lock = threading.RLock()  # a user's finalizer may allocate at any moment
        refuse_if_held_at_fork(self, "_lock")

    def allocate(self, nbytes: int, kind: MemoryKind, lane: int = 0) -> "Allocation":
        """Return at least `nbytes`, from the cache if it has a block that fits."""
        size = size_class(nbytes)
        with self._lock:
            if self._released:
                self._reclaim()
            if self._limit is not None and self._in_use + size > self._limit:
                size = padded(nbytes or 1)  # the exact size may still fit
            if cached := self._cached[kind, size, lane]:
                block = heapq.heappop(cached)[1]
            else:
                block = self._oversized(size, kind, lane) or self._grow(size, kind, lane)
            self._in_use += size
            if self._in_use > self._peak:
                self._peak = self._in_use
            allocation = Allocation(block, sentinel())
            reference = weakref.ref(allocation.sentinel, self._released.append)
            self._live[id(reference)] = reference, block, size
        return allocation

    def _oversized(self, size: int, kind: MemoryKind, lane: int) -> MemoryBlock | None:
        """Take the smallest cached block of a larger size, if it wastes little enough."""
        if size < _MIN_OVERSIZED_REQUEST or self._limit is not None:
            return None
        slack = min(max(size, _SMALL_SLACK_BYTES), _MAX_SLACK_BYTES - self._slack)
        most = min(size * _MAX_OVERSIZE_FACTOR, size + slack)
        sizes = self._sizes[kind, lane]
        at = bisect.bisect(sizes, size)
        while at < len(sizes) and (larger := sizes[at]) <= most:
            if cached := self._cached[kind, larger, lane]:
                self._slack += larger - size
                return heapq.heappop(cached)[1]
            del sizes[at]
        return None

    def _grow(self, size: int, kind: MemoryKind, lane: int) -> MemoryBlock:
        """Return a new block. First free the cache's excess, or all of it if memory has run out."""
        cached_bytes = self._reserved - self._in_use - self._slack
        self._lanes.add(lane)
        allowed = max(self._peak, self._earlier_peak, _MIN_CACHE_BYTES) * len(self._lanes)
        if (excess := cached_bytes - allowed) > 0:
            self.trim(excess)
        block = self._try_new_block(size, kind)
        if block is None:
            for other in self._lanes:  # waiting for one stream is cheaper than freeing memory
                if cached := self._cached[kind, size, other]:
                    return heapq.heappop(cached)[1]
            self.trim()
            block = self._try_new_block(size, kind)
        if block is None:
            limit = "" if self._limit is None else f" and a memory_limit of {self._limit:,}"
            raise OutOfMemoryError(
                f"out of {kind.name.lower()} memory: {size:,} bytes were asked for, with "
                f"{self._in_use:,} in use{limit}; free some buffers or use a smaller batch"
            )
        self._reserved += size
        block.cache_key = kind, size, lane
        return block

    def _try_new_block(self, size: int, kind: MemoryKind) -> MemoryBlock | None:
        if self._reserved + size > (_MAX_POOL_BYTES if self._limit is None else self._limit):
            return None
        try:
            if self.allocator and kind is MemoryKind.DEVICE:
                return self.allocator(size)
            return self._memory.allocate(size, kind)
        except MemoryError:
            return None

    def _reclaim(self) -> None:
        """Move the blocks of dropped allocations to the cache, or free them once closed."""
        while self._released:
            if (entry := self._live.pop(id(self._released.pop()), None)) is None:
                continue
            _, block, size = entry
            self._in_use -= size
            self._slack -= block.nbytes - size
            block.shared, block.watchers = False, ()
            if self._closed:
                self._reserved -= block.nbytes
            else:  # another library may still use an exported block, so it is never reused
                cached = self._cached[None if block.exported else block.cache_key]
                heapq.heappush(cached, (block.address, block))
                if block.nbytes >= _MIN_OVERSIZED_REQUEST:
                    kind, _, lane = block.cache_key
                    sizes = self._sizes[kind, lane]
                    at = bisect.bisect(sizes, block.nbytes)
                    if not at or sizes[at - 1] != block.nbytes:
                        sizes.insert(at, block.nbytes)

    def trim(self, nbytes: int = _MAX_POOL_BYTES) -> None:
        """Free the cached blocks, or about `nbytes` of them, from the oldest size class on."""
        with self._lock:
            self._on_trim()
            self._reclaim()
            # The driver waits for the device before it frees a block; a user's allocator does not.
            if self.allocator and self._cached[None]:
                self._memory.drain()
            target = self._reserved - nbytes
            for key in [None, *filter(None, self._cached)]:
                blocks = self._cached[key]
                while blocks and (key is None or self._reserved > target):
                    self._reserved -= blocks.pop()[1].nbytes
                if blocks:
                    break
                self._cached.pop(key, None)

    def close(self) -> None:
        """From now on, a block is freed as soon as its allocation is dropped."""
        with self._lock:
            self._closed, self.allocator = True, None
            for reference, _, _ in list(self._live.values()):
                if (alive := reference()) is not None:
                    self._frees_after_close.append(
                        weakref.ref(alive, functools.partial(self._free_now, reference))
                    )
            self.trim()

    def _free_now(self, reference: object, _: object) -> None:
        with self._lock:
            self._released.append(reference)  # its own callback may come only after this one
            self._reclaim()

    def stats(self) -> MemoryStats:
        with self._lock:
            self._reclaim()
            return MemoryStats(self._in_use, self._peak, self._reserved)

    def reset_peak(self) -> None:
        with self._lock:
            self._reclaim()
            self._earlier_peak, self._peak = max(self._earlier_peak, self._peak), self._in_use

    def bytes_of(self, blocks: Set[MemoryBlock]) -> int:
        """What these blocks add to `in_use`. One that is not the pool's adds nothing."""
        with self._lock:
            return sum(size for _, block, size in list(self._live.values()) if block in blocks)


class Allocation:
    """A block in use. It returns to the pool when no buffer, slice or graph holds this object."""

    __slots__ = ("__weakref__", "block", "sentinel")
    read_only = False

    def __init__(self, block: MemoryBlock, sentinel: object) -> None:
        """The block is given back when `sentinel`, which nothing else may hold, is dropped."""
        self.block, self.sentinel = block, sentinel


class ReadOnlyAllocation(Allocation):
    """A block that may only be read by way of this object."""

    __slots__ = ()
    read_only = True


def read_only_error() -> ArgumentError:
    return ArgumentError(
        "this memory is read-only, as a tensor's is, and the call would write to it; "
        "copy it to another buffer, or use a Variable"
    )
