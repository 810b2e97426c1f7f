"""How a kernel's loop is spread over the threads of a GPU."""

import math
from dataclasses import dataclass

from cudnnwrap.ir.kernel import Kernel

THREADS = 256
_SERIAL_REDUCTION = 32
"""One thread does a reduction that is no longer than this."""
_FEWEST_TURNS = 8
"""A reduction is cut between blocks only while each thread keeps this many elements."""
_MOST_WIDE_ACCESSES = 32
"""More would fill the registers, as where one kernel updates many small weights."""
_BLOCKS_PER_MULTIPROCESSOR = 4
"""So that enough loads are under way to fill the bus."""


@dataclass(frozen=True)
class Geometry:
    """Each thread handles `width` neighbours on the innermost axis at once.

    A block is `across` kept points, each reduced by a team of `team` threads. Where that gives
    too few blocks, each reduction is cut into `pieces`, which a second kernel joins.
    """

    kept: tuple[tuple[int, int], ...]
    reduced: tuple[tuple[int, int], ...]
    """Both are (axis, number of steps), outermost first. Axes that are left out stay at 0."""
    width: int
    team: int
    pieces: int
    along_rows: bool
    """Whether the innermost axis is reduced, so that a team's threads are neighbours."""

    @classmethod
    def of(cls, kernel: Kernel, multiprocessors: int) -> "Geometry":
        extents = dict(kernel.merged)
        inner = len(kernel.shape) - 1
        width = _width(kernel, extents[inner]) if extents else 1
        if extents:
            extents[inner] //= width
        kept = tuple(item for item in extents.items() if not kernel.reduced >> item[0] & 1)
        reduced = tuple(item for item in extents.items() if kernel.reduced >> item[0] & 1)
        points, turns = (math.prod(steps for _, steps in axes) for axes in (kept, reduced))
        along_rows = bool(extents) and bool(kernel.reduced >> inner & 1)
        team = 1
        if turns > _SERIAL_REDUCTION:
            room = THREADS if along_rows else THREADS // min(_power_of_two(points), 32)
            team = min(_power_of_two(-(-turns // 4)), room)
        blocks = -(-points // (THREADS // team))
        pieces = min(
            _BLOCKS_PER_MULTIPROCESSOR * multiprocessors // blocks, turns // (team * _FEWEST_TURNS)
        )
        whole = kernel.staged or turns <= _SERIAL_REDUCTION
        return cls(kept, reduced, width, team, 1 if whole else max(pieces, 1), along_rows)

    @property
    def points(self) -> int:
        return math.prod(steps for _, steps in self.kept)

    @property
    def turns(self) -> int:
        return math.prod(steps for _, steps in self.reduced)

    @property
    def across(self) -> int:
        return THREADS // self.team

    @property
    def grid(self) -> tuple[int, int, int]:
        return -(-self.points // self.across), self.pieces, 1


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _width(kernel: Kernel, extent: int) -> int:
    """Enough neighbours for 16-byte accesses to the largest contiguous operand."""
    contiguous = [kernel.operands[a.slot] for a in kernel.accesses if a.strides[-1] == 1]
    if not contiguous or len(contiguous) > _MOST_WIDE_ACCESSES:
        return 1
    largest = max(contiguous, key=lambda operand: (operand.nbytes, -operand.dtype.itemsize))
    return math.gcd(min(16 // largest.dtype.itemsize, 8), extent)
