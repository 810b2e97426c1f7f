"""Cuts a kernel's loop into chunks, which fix the order of additions, and items for the threads.

The extents may be Sizes. Only `is_chunked` and `has_long_sums` compare them, so that one routine
serves nearly all.
"""

import math
from collections.abc import Mapping

from cudnnwrap.base.sizes import computed, maximum
from cudnnwrap.cpu.llvm.machine import machine
from cudnnwrap.cpu.llvm.thread_pool import count_parts
from cudnnwrap.ir.expr.scalar import Expr
from cudnnwrap.ir.kernel import Kernel

_CHUNK_ITERATIONS = 512
"""A longer reduction is cut into chunks, for the threads, the cache and less rounding."""
_MAX_FLOAT32_ITERATIONS = 4 * _CHUNK_ITERATIONS
"""A longer sum that could not be cut into chunks would round too much in float32."""
_MIN_EXPRESSIONS_PER_PART = 1 << 17
_COST_OF_TRANSPOSING = 4
"""How many times as long a point takes in a kernel that transposes."""
_ITEMS_PER_PART = 16
"""With this many items of work in each, the parts are nearly equal."""
_VECTORS_PER_TOTAL = 4
"""A reduction keeps several totals, so that its additions need not wait for each other."""


def register_lanes() -> int:
    """As many lanes as a register has for float32. Kernels use that many for all types."""
    return machine().vector_bytes // 4


class Partition:
    """A kernel's loop as items: boxes, each within one chunk of the reduced axes.

    Args:
        kernel: the loop.
        whole: leave the reductions uncut.
    """

    def __init__(self, kernel: Kernel, whole: bool = False) -> None:
        self.extents: Mapping[int, int] = kernel.merged
        self.inner = len(kernel.shape) - 1
        self.width = register_lanes() * (_VECTORS_PER_TOTAL if kernel.reductions else 1)
        """The lanes of one step along the innermost axis."""
        self.kept = [axis for axis in self.extents if not kernel.reduced >> axis & 1]
        self.reduced = [axis for axis in self.extents if kernel.reduced >> axis & 1]
        self.transposed = _transposed_axis(kernel)
        """An outer axis along which a load is contiguous. Its loop moves a tile at a time."""
        self._steps = {axis: -(-n // self.step(axis)) for axis, n in self.extents.items()}
        """For each axis, the number of its loop's iterations."""
        self._steps_per_item = dict(self._steps)
        """Those of one item."""
        self.counts = dict.fromkeys(self.reduced + self.kept, 1)
        """The number of items along each axis. They are numbered in this order of the axes."""

        if not (whole or kernel.staged):
            budget = _CHUNK_ITERATIONS
            for axis in reversed(self.reduced):
                self._cut(axis, computed(_chunk_iterations, self._steps[axis], budget))
                budget //= self._steps_per_item[axis]
        work = kernel.count(kernel.all_axes) * len(kernel.expressions)
        work *= 1 if self.transposed is None else _COST_OF_TRANSPOSING
        wanted = computed(_items_wanted, count_parts(work, work, _MIN_EXPRESSIONS_PER_PART))
        for axis in self.kept:
            pieces = -(-wanted // self.items)
            self._cut(axis, maximum(self._steps[axis] // pieces, 1))
        self.parts = count_parts(self.items, work, _MIN_EXPRESSIONS_PER_PART)

    def _cut(self, axis: int, taken: int) -> None:
        self._steps_per_item[axis], self.counts[axis] = taken, -(-self._steps[axis] // taken)

    @property
    def items(self) -> int:
        return math.prod(self.counts.values())

    def step(self, axis: int) -> int:
        """How far one iteration of the axis's loop moves."""
        return self.width if axis in (self.inner, self.transposed) else 1

    def length(self, axis: int) -> int:
        """An item's extent along the axis, unless it is the last."""
        return self._steps_per_item[axis] * self.step(axis)

    def is_chunked(self) -> bool:
        """Whether a reduction is cut, so that a second kernel must join its partial results."""
        return math.prod(self.counts[axis] for axis in self.reduced) > 1

    def has_long_sums(self) -> bool:
        """Whether float32 totals must be kept in float64."""
        return (
            math.prod(self._steps_per_item[axis] for axis in self.reduced) > _MAX_FLOAT32_ITERATIONS
        )


def is_transposed(load: Expr, axis: int) -> bool:
    """Whether a load is contiguous along this outer axis, and has gaps along the innermost."""
    if load.op != "load" or load.args or load.dtype.itemsize > 4:
        return False
    along, innermost = load.detail.strides[axis], load.detail.strides[-1]
    return type(along) is int and along == 1 and (type(innermost) is not int or innermost > 1)


def _transposed_axis(kernel: Kernel) -> int | None:
    outer = [] if kernel.reduced else list(kernel.merged)[:-1]
    return next((n for x in kernel.expressions for n in outer if is_transposed(x, n)), None)


def _chunk_iterations(iterations: int, budget: int) -> int:
    """All of them, or about `budget` if they are far more, such that chunks are nearly equal."""
    if iterations <= 2 * budget:
        return iterations
    chunks = -(-iterations // max(budget, 1))
    return -(-iterations // chunks)


def _items_wanted(parts: int) -> int:
    return _ITEMS_PER_PART * parts if parts > 1 else 1
