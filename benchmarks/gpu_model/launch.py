"""A kernel's launch as plain data, on addresses that tell which operand they belong to."""

import math
from dataclasses import dataclass
from typing import NamedTuple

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
