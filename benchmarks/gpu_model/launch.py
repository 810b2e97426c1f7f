"""A kernel's launch as plain data, on addresses that tell which operand they belong to."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from benchmarks.gpu_model import h100
from benchmarks.gpu_model.cubin import Binary

REGION_BITS = 40


class Region(NamedTuple):
    """The memory of one operand, or of the views of one array."""

    dtype: str
    span: int
    """The bytes from its first element to its last."""
    nbytes: int
    """Of the elements that the step may touch. A slice has fewer than its span."""
    is_workspace: bool = False


def region_address(number: int) -> int:
    return (number + 1) << REGION_BITS


@dataclass(frozen=True)
class Launch:
    source: str
    name: str
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int
    """Besides those that the kernel declares."""
    arguments: tuple[int, ...]
    """The bits of each."""
    regions: tuple[Region, ...]
    """Each starts at its `region_address`."""

    @property
    def blocks(self) -> int:
        return math.prod(self.grid)

    @property
    def threads(self) -> int:
        """Of one block."""
        return math.prod(self.block)

    @property
    def warps(self) -> int:
        """Of one block."""
        return -(-self.threads // h100.WARP)

    def blocks_at_once(self, binary: Binary) -> int:
        """How many of its blocks the whole GPU holds."""
        shared_bytes = binary.shared_bytes + self.shared_bytes
        resident = h100.resident_blocks(self.warps, binary.registers, shared_bytes)
        return min(resident * h100.MULTIPROCESSORS, self.blocks)
