"""Device, managed and pinned memory: host pages that start poisoned and know their bounds."""

import bisect
import mmap
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tests.fake_gpu.ledger import Ledger, Refused, Result, require

POISON = 0xFF
"""Repeated, this is a NaN in every float type."""
DEVICE, MANAGED, PINNED = "device memory", "managed memory", "pinned memory"

_MARGIN = 4096 + 256  # on both sides; the 256 leaves only the alignment that CUDA promises
_HOST_LIMIT = 8 << 30


@dataclass
class Allocation:
    kind: str
    pages: mmap.mmap
    address: int
    nbytes: int
    live: bool = True


class Memory:
    def __init__(self, ledger: Ledger, capacity: int) -> None:
        self.capacity, self.used = capacity, 0
        self._ledger = ledger
        self._allocations: list[Allocation] = []  # by address, freed ones too
        self._ranges = None

    def allocate(self, kind: str, nbytes: int) -> int:
        require(nbytes, Result.INVALID_VALUE, "an allocation of no bytes")
        if nbytes > (self.capacity - self.used if kind == DEVICE else _HOST_LIMIT):
            raise Refused(Result.OUT_OF_MEMORY)
        pages = mmap.mmap(-1, nbytes + 2 * _MARGIN, flags=mmap.MAP_PRIVATE)
        content = np.frombuffer(pages, np.uint8)
        content.fill(POISON)
        allocation = Allocation(kind, pages, content.ctypes.data + _MARGIN, nbytes)
        bisect.insort(self._allocations, allocation, key=lambda a: a.address)
        if kind != PINNED:
            self.used += nbytes
        self._ranges = None
        return self._ledger.add(kind, allocation, allocation.address)

    def free(self, address: int, *kinds: str) -> None:
        found = self.find(address)
        kind = found.kind if found and found.kind in kinds else kinds[0]
        self._retire(self._ledger.remove(kind, address, Result.INVALID_VALUE))

    def lose_all(self) -> None:
        for allocation in self._allocations:
            if allocation.live:
                self._retire(allocation)

    def _retire(self, allocation: Allocation) -> None:
        """The addresses stay reserved, so that a use after free cannot hit newer memory."""
        allocation.live = False
        allocation.pages.madvise(mmap.MADV_DONTNEED)
        if allocation.kind != PINNED:
            self.used -= allocation.nbytes
        self._ranges = None

    def find(self, address: int) -> Allocation | None:
        """The allocation, live or not, at or just around an address."""
        index = bisect.bisect(self._allocations, address + _MARGIN, key=lambda a: a.address)
        if index:
            allocation = self._allocations[index - 1]
            if address < allocation.address + allocation.nbytes + _MARGIN:
                return allocation
        return None

    def on_device(self, address: int) -> bool:
        """Whether the host would crash on reading it."""
        found = self.find(address)
        return found is not None and found.kind == DEVICE

    def ranges(self) -> np.ndarray:
        """The start and end of each live allocation, in order."""
        if self._ranges is None:
            live = [(a.address, a.address + a.nbytes) for a in self._allocations if a.live]
            self._ranges = np.array(live, np.uint64)
        return self._ranges

    def describe(self, address: int, nbytes: int) -> str:
        found = self.find(address)
        if found is None:
            return f"{nbytes} bytes at {address:#x}, outside every allocation"
        place = f"{nbytes} bytes at offset {address - found.address}"
        return f"{place} of {found.nbytes} bytes of {'' if found.live else 'freed '}{found.kind}"

    def bytes(self, address: int | None, nbytes: int, what: str) -> np.ndarray:
        """A view of a range that must be within one live allocation."""
        address = address or 0
        found = self.find(address)
        if not (found and found.live and 0 <= address - found.address <= found.nbytes - nbytes):
            where = self.describe(address, nbytes)
            raise Refused(Result.INVALID_VALUE, f"{what} is out of bounds: {where}")
        return np.frombuffer(found.pages, np.uint8, nbytes, _MARGIN + address - found.address)

    def array(
        self, address: int, dtype: np.dtype, shape: Sequence[int], strides: Sequence[int], what: str
    ) -> np.ndarray:
        """A view with strides in elements."""
        count = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))
        content = self.bytes(address, count * dtype.itemsize, what)
        return np.ndarray(shape, dtype, content, strides=[s * dtype.itemsize for s in strides])
