"""c[batch, row, column] = the sum over depth of a[batch, row, depth] * b[batch, depth, column].

Each of those is any number of strided axes, except the columns. So this is every matrix product,
and every direction of a convolution on a padded input. This file divides the work; the routines
that do it take every extent and stride at run time.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from cudnnwrap.base.descriptors import strided
from cudnnwrap.base.enums import DataType
from cudnnwrap.cpu import threads
from cudnnwrap.cpu.llvm import tiles
from cudnnwrap.cpu.llvm.arithmetic import LLVM_TYPES
from cudnnwrap.cpu.llvm.axes import Axis, merged, positions
from cudnnwrap.cpu.llvm.gemm_routines import (
    MAX_BLOCK_DEPTH,
    MAX_ROWS_PER_ITEM,
    Blocking,
    sum_of_partials,
    tiled_product,
)
from cudnnwrap.cpu.llvm.kernel import LlvmKernel
from cudnnwrap.cpu.llvm.thread_pool import NativeJob, count_parts
from cudnnwrap.cpu.operation import Workspace
from cudnnwrap.ir.expr.scalar import Access, make
from cudnnwrap.ir.kernel import Kernel, Store

_MIN_MULTIPLICATIONS_PER_PART = 1 << 19
_MIN_PARTIALS_PER_PART = 1 << 15
_MAX_STRIDED_BLOCK_DEPTH = 256
"""A packed panel is less deep where each step reads a new cache line of a."""
_MIN_SPLIT_DEPTH = 1024
_OPERANDS_PER_PARTIAL = 8
"""A sum is split only while a and b have this many elements for each partial result."""
_FEW_RESULTS = 64
"""With no more results in each group, vectors run along the groups rather than the columns."""

Bind = Callable[[int, int, int, int], NativeJob]
"""A function from the addresses of a, b, c and the workspace to the job."""


def _dense_in_c(axes: Sequence[Axis]) -> list[Axis]:
    """The axes, with c's strides replaced by row-major ones."""
    return [Axis(x.extent, x.a, x.b, positions(axes[n + 1 :])) for n, x in enumerate(axes)]


class Contraction(NamedTuple):
    """One such product, by the axes of each role."""

    dtype: DataType
    batch: Sequence[Axis]
    rows: Sequence[Axis]
    depth: Sequence[Axis]
    columns: Axis
    swapped: bool = False
    """Whether b is given before a."""

    def prepare(self, workspace: Workspace) -> Bind:
        """Chooses the routines, and reserves their scratch."""
        axes = merged(self.batch), merged(self.rows), merged(self.depth)
        job = Contraction(self.dtype, *axes, self.columns)._prepare_merged(workspace)
        return (lambda b, a, c, scratch: job(a, b, c, scratch)) if self.swapped else job

    def _prepare_merged(self, workspace: Workspace) -> Bind:
        rows, depth, columns = positions(self.rows), positions(self.depth), self.columns.extent
        by_group = bool(self.batch) and self.batch[-1].c == 1 and columns == 1
        few_results = rows * columns <= _FEW_RESULTS < depth
        if by_group or (few_results and self.batch and self.batch[-1].a == 1):
            return self._along_groups(workspace)
        # A long sum with few results, as in a filter gradient, is split along the depth (split-K).
        affordable = (rows + columns) * depth // (_OPERANDS_PER_PARTIAL * rows * columns)
        splits = max(min(depth // _MIN_SPLIT_DEPTH, affordable), 1)
        if splits == 1 and (self.columns.c == 1 or columns == 1):
            return self._tiled(1, workspace)
        return self._through_partials(splits, workspace)

    def _through_partials(self, splits: int, workspace: Workspace) -> Bind:
        """The product writes dense partial results, which are then added up into c's layout."""
        lines, (columns, _, _, step) = [*self.batch, *self.rows], self.columns
        count, first_row = positions(lines), len(self.batch)
        staged = _dense_in_c([*lines, self.columns])
        partials = workspace.reserve((splits * count * columns,), self.dtype).offset
        product = Contraction(
            self.dtype, staged[:first_row], staged[first_row:-1], self.depth, staged[-1]
        )._tiled(splits, workspace)
        parts = count_parts(count, splits * count * columns, _MIN_PARTIALS_PER_PART)
        total = sum_of_partials(
            parts, (splits, count, columns, step), [lines], LLVM_TYPES[self.dtype]
        )
        return lambda a, b, c, scratch: NativeJob.joined(
            [product(a, b, scratch + partials, scratch), total(scratch + partials, c)]
        )

    def _tiled(self, splits: int, workspace: Workspace) -> Bind:
        element_type = LLVM_TYPES[self.dtype]
        lanes, (columns, _, column_step, _) = tiles.lanes_of(element_type), self.columns
        batch, rows, depth = positions(self.batch), positions(self.rows), positions(self.depth)
        needed = -(-columns // lanes)
        panels = -(-needed // tiles.max_vectors())
        vectors = -(-needed // panels)
        width, height = vectors * lanes, tiles.max_rows(vectors)

        contiguous = self.depth and abs(self.depth[-1].a) == 1
        most = MAX_BLOCK_DEPTH if contiguous else _MAX_STRIDED_BLOCK_DEPTH
        split_depth = -(-depth // splits)
        block_depth = -(-split_depth // (lanes * -(-split_depth // most))) * lanes
        packed = workspace.reserve((threads.count() * block_depth * width,), self.dtype).offset

        others, work = splits * batch * panels, batch * rows * depth * panels * width
        row_blocks = _row_blocks(rows, height, others, work)
        sizes = Blocking(
            *(splits, batch, row_blocks, panels, rows, depth, columns, column_step),
            transposes=column_step != 1 and _is_contiguous_in_b(self.depth),
            width=width,
            height=height,
            block_depth=block_depth,
            # If a is contiguous along its rows, the next tiles read the same cache lines.
            ahead=2 * lanes if self.rows and self.rows[-1].a == 1 else height,
        )
        parts = count_parts(others * row_blocks, work, _MIN_MULTIPLICATIONS_PER_PART)
        routine = tiled_product(parts, sizes, [self.batch, self.rows, self.depth], element_type)
        return lambda a, b, c, scratch: routine(a, b, c, scratch + packed)

    def _along_groups(self, workspace: Workspace) -> Bind:
        """`prepare` for a depthwise convolution, where only the groups can fill a vector."""
        axes = [*self.batch[:-1], *self.rows, self.columns, *self.depth, self.batch[-1]]
        if axes[-1].b == 1:
            loops = _sum_kernel(self.dtype, axes, 2, workspace)
            return lambda a, b, c, scratch: loops.job([a, b, c], scratch)
        # The filters are first copied, so that the groups are contiguous in them too.
        packed = _dense_in_c([Axis(x.extent if x.b else 1, a=x.b) for x in axes])
        filters = workspace.reserve((positions(packed),), self.dtype)
        copy = _sum_kernel(self.dtype, packed, 1, workspace)
        from_copy = [x._replace(b=y.c if x.b else 0) for x, y in zip(axes, packed)]
        loops = _sum_kernel(self.dtype, from_copy, 2, workspace)
        return lambda a, b, c, scratch: NativeJob.joined(
            [
                copy.job([b, scratch + filters.offset], scratch),
                loops.job([a, scratch + filters.offset, c], scratch),
            ]
        )


def _sum_kernel(
    dtype: DataType, axes: Sequence[Axis], factors: int, workspace: Workspace
) -> LlvmKernel:
    """A kernel that sums a (one factor) or a * b (two) along the axes that c does not have."""
    axes = [axis for axis in axes if axis.extent > 1]
    names = ["a", "c"] if factors == 1 else ["a", "b", "c"]
    accesses = [
        Access(slot, tuple(getattr(x, name) for x in axes)) for slot, name in enumerate(names)
    ]
    first, *others = (make("load", dtype, (), access) for access in accesses[:-1])
    summed = tuple(number for number, axis in enumerate(axes) if not axis.c)
    store = Store(accesses[-1], math.prod(others, start=first).reduce("sum", summed), bool(summed))
    placeholder = strided((), dtype, ())  # the renderer needs only its type
    return LlvmKernel(
        Kernel(tuple(x.extent for x in axes), (placeholder,) * len(accesses), 1, (store,)),
        workspace,
    )


def _is_contiguous_in_b(axes: Sequence[Axis]) -> bool:
    return all(axis.b == positions(axes[n + 1 :]) for n, axis in enumerate(axes))


def _row_blocks(rows: int, height: int, others: int, work: int) -> int:
    """The fewest blocks of rows that, times `others` items each, keep all threads busy."""
    count, blocks = threads.count(), -(-rows // (MAX_ROWS_PER_ITEM // height * height))
    while work >= 2 * _MIN_MULTIPLICATIONS_PER_PART and rows // (blocks + 1) >= 4 * height:
        if not others * blocks % count or others * blocks >= 12 * count:
            break
        blocks += 1
    return blocks
