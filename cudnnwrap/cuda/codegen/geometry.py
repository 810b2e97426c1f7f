"""How a kernel's loop is mapped to the threads of a GPU."""

import math
from dataclasses import dataclass

from cudnnwrap.ir.kernel import Kernel

THREADS = 256
"""In each block."""
_WARP = 32
_MAX_SERIAL_ITERATIONS = 32
"""One thread does a reduction that is no longer than this."""
_ITERATIONS_PER_THREAD = 4
"""A longer reduction gets a thread for each this many iterations, as far as a block has them."""
_MIN_ITERATIONS_PER_CHUNK = 8
"""A reduction is split between blocks only while each thread keeps this many iterations."""
_MAX_VECTOR_ACCESSES = 32
"""More would fill the registers, as where one kernel updates many small weights."""
_BLOCKS_PER_MULTIPROCESSOR = 4
"""So that enough loads are under way to use the memory's whole bandwidth."""


@dataclass(frozen=True)
class Geometry:
    """A launch's shape. A point is a position on the kept axes, which are those not reduced."""

    kept: tuple[tuple[int, int], ...]
    reduced: tuple[tuple[int, int], ...]
    """Both are (axis, number of steps), outermost first. Axes that are left out stay at 0."""
    width: int
    """How many neighbours on the innermost axis each thread handles at once."""
    threads_per_reduction: int
    """How many threads of a block work on one point."""
    chunks: int
    """How many blocks share a reduction. If several, a second kernel joins their results."""
    along_rows: bool
    """Whether the innermost axis is reduced, so that a reduction's threads are neighbours."""

    @classmethod
    def of(cls, kernel: Kernel, multiprocessors: int) -> "Geometry":
        extents = dict(kernel.merged)
        inner = len(kernel.shape) - 1
        width = 1
        if extents:
            width = _width(kernel, extents[inner])
            extents[inner] //= width
        kept = tuple(item for item in extents.items() if not kernel.reduced >> item[0] & 1)
        reduced = tuple(item for item in extents.items() if kernel.reduced >> item[0] & 1)
        points, iterations = (math.prod(steps for _, steps in axes) for axes in (kept, reduced))
        along_rows = bool(extents) and bool(kernel.reduced >> inner & 1)
        if iterations <= _MAX_SERIAL_ITERATIONS:
            return cls(kept, reduced, width, 1, 1, along_rows)

        # Down columns, a warp takes neighbouring points, so that its loads coalesce.
        available = THREADS if along_rows else THREADS // min(_power_of_two(points), _WARP)
        threads = min(_power_of_two(-(-iterations // _ITERATIONS_PER_THREAD)), available)
        blocks = -(-points // (THREADS // threads))
        chunks = min(
            _BLOCKS_PER_MULTIPROCESSOR * multiprocessors // blocks,
            iterations // (threads * _MIN_ITERATIONS_PER_CHUNK),
        )
        chunks = 1 if kernel.staged else max(chunks, 1)
        return cls(kept, reduced, width, threads, chunks, along_rows)

    @property
    def points(self) -> int:
        return math.prod(steps for _, steps in self.kept)

    @property
    def iterations(self) -> int:
        """The steps of one reduction, over all its threads."""
        return math.prod(steps for _, steps in self.reduced)

    @property
    def points_per_block(self) -> int:
        return THREADS // self.threads_per_reduction

    @property
    def grid(self) -> tuple[int, int, int]:
        return -(-self.points // self.points_per_block), self.chunks, 1


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _width(kernel: Kernel, extent: int) -> int:
    """Enough neighbours for 16-byte accesses to the largest contiguous operand."""
    contiguous = [kernel.operands[a.slot] for a in kernel.accesses if a.strides[-1] == 1]
    if not contiguous or len(contiguous) > _MAX_VECTOR_ACCESSES:
        return 1
    largest = max(contiguous, key=lambda operand: (operand.nbytes, -operand.dtype.itemsize))
    return math.gcd(min(16 // largest.dtype.itemsize, 8), extent)
