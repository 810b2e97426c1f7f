"""How a kernel's loop is mapped to the threads of a GPU."""

import math
from dataclasses import dataclass

from cudnnwrap.base.sizes import Size
from cudnnwrap.cuda.codegen.hardware import (
    THREADS,
)
from cudnnwrap.cuda.codegen.numbers import is_at_most
from cudnnwrap.cuda.codegen.ragged import RaggedRows
from cudnnwrap.cuda.codegen.reduction_threads import threads_and_chunks
from cudnnwrap.cuda.codegen.traits import function_calls, is_exact, reduces_rows
from cudnnwrap.cuda.codegen.unrolling import overlapping_windows, unrolled_and_repeats
from cudnnwrap.cuda.codegen.vectors import Vectors
from cudnnwrap.ir.expr.scalar import walk
from cudnnwrap.ir.kernel import Kernel

_MOST_HELD = 48
"""With no more values than this to keep through a loop, half of the registers are enough."""


@dataclass(frozen=True)
class Geometry:
    """A launch's shape. A point is a position on the kept axes, which are those not reduced.

    For a generic kernel any number here may be a `Size`. It is then the very number that the
    exact kernel has, so both add in the same order, and one source serves all sizes.
    """

    kept: tuple[tuple[int, int], ...]
    reduced: tuple[tuple[int, int], ...]
    """Both are (axis, number of steps), outermost first. Axes that are left out stay at 0."""
    width: int
    """How many neighbours on the innermost axis each thread handles at once."""
    widths: tuple[int, ...]
    """All that the width can be, the largest first. Each needs code of its own, and so do odd
    rows, which have the first."""
    threads_per_reduction: int
    """How many threads of a block work on one point."""
    chunks: int
    """How many blocks share a reduction. If several, a second kernel joins their results."""
    along_rows: bool
    """Whether the innermost axis is reduced, so that a reduction's threads are neighbours."""
    ragged: RaggedRows | None = None
    """If set, the steps along the innermost axis are its vectors."""
    overlap: int = 0
    """For a reduction down odd columns, how many the last two vectors share."""
    unrolled: tuple[tuple[int, int], ...] = ()
    """Outer axes, and how many neighbours along each a thread handles. Those share the loads of
    what is broadcast, and the arithmetic on indices."""
    repeats: int = 1
    """How many points each thread handles, `THREADS` apart. Only an exact kernel without
    reductions has several, since that does not change its bits."""
    occupancy: int = 1
    """How many blocks must fit on a multiprocessor, which limits their registers. With 1, the
    assembler does not spill to fit in more."""

    @classmethod
    def of(
        cls, kernel: Kernel, multiprocessors: int, *, vectorize: bool = True, unroll: bool = True
    ) -> "Geometry":
        """Without `unroll`, each thread of a kernel that has no reduction takes one vector."""
        vectors = Vectors.of(kernel) if vectorize else Vectors()
        steps, inner = dict(kernel.merged), len(kernel.shape) - 1
        if steps:
            steps[inner] = vectors.count(steps[inner])

        unrolled, repeats = dict[int, int](), 1
        if kernel.reduced and not vectors.ragged:
            unrolled = overlapping_windows(kernel)
        elif unroll and steps and not vectors.ragged and is_exact(kernel):
            unrolled, repeats = unrolled_and_repeats(kernel, steps, vectors, multiprocessors)
        steps |= {axis: -(-steps[axis] // count) for axis, count in unrolled.items()}

        kept = tuple(item for item in steps.items() if not kernel.reduced >> item[0] & 1)
        reduced = tuple(item for item in steps.items() if kernel.reduced >> item[0] & 1)
        points, iterations = (math.prod(n for _, n in axes) for axes in (kept, reduced))
        threads, chunks = threads_and_chunks(
            kernel, points, iterations, vectors.nbytes, multiprocessors
        )
        has_much_arithmetic = kernel.reduced and (unrolled or function_calls(kernel))
        return cls(
            kept,
            reduced,
            vectors.width,
            vectors.widths,
            threads,
            chunks,
            reduces_rows(kernel),
            vectors.ragged,
            vectors.overlap,
            tuple(unrolled.items()),
            repeats,
            _occupancy(kernel, vectors.width) if has_much_arithmetic else 1,
        )

    @property
    def points(self) -> int:
        return math.prod(steps for _, steps in self.kept)

    @property
    def iterations(self) -> int:
        """The steps of one reduction, over all its threads."""
        return math.prod(steps for _, steps in self.reduced)

    @property
    def points_per_block(self) -> int:
        return THREADS * self.repeats // self.threads_per_reduction

    @property
    def grid(self) -> tuple[int, int, int]:
        return -(-self.points // self.points_per_block), self.chunks, 1


def _occupancy(kernel: Kernel, width: int | Size) -> int:
    """For a loop with much arithmetic, in which other warps must work while one waits for memory.

    A thread's registers hold its totals, and the loads that are the same in every iteration.
    """
    if not is_exact(kernel) or any(
        x.dtype.itemsize > 4 and x.dtype.is_inexact for x in kernel.expressions
    ):
        return 1
    inner = len(kernel.shape) - 1
    in_loops = [x.args[0] for x in kernel.reductions]
    in_loops += [store.value for store in kernel.stores if not store.reduced]
    held = sum(
        width if x.axes >> inner else 1
        for x in dict.fromkeys([*kernel.reductions, *walk(in_loops)])
        if x.op in ("load", "reduce") and not x.axes & kernel.reduced
    )
    is_online = reduces_rows(kernel) and any(x.detail[0] == "exp_rest" for x in kernel.reductions)
    if is_online and is_at_most(held, _MOST_HELD // 3):
        return 4
    return 2 if is_at_most(held, _MOST_HELD) else 1
