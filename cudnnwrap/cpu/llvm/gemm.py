"""c[batch, row, column] = the sum over depth of a[batch, row, depth] * b[batch, depth, column].

Each of those is any number of strided axes, except the columns. So this is every matrix product,
and every direction of a convolution on a padded input. This file divides the work; the routines
that do it take every extent and stride at run time.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from cudnnwrap.base.enums import DataType
from cudnnwrap.cpu import threads
from cudnnwrap.cpu.llvm import tiles
from cudnnwrap.cpu.llvm.arithmetic import LLVM_TYPES
from cudnnwrap.cpu.llvm.axes import Axis, merged, positions
from cudnnwrap.cpu.llvm.gemm_routines import (
    MAX_BLOCK_DEPTH,
    MAX_ROWS_PER_ITEM,
    Blocking,
    grouped_product,
    sum_of_partials,
    tiled_product,
)
from cudnnwrap.cpu.llvm.thread_pool import NativeJob, count_parts
from cudnnwrap.cpu.operation import Workspace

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
    """Its stride in a is 0, unless `prepare` has put the groups here."""
    swapped: bool = False
    """Whether b is given before a."""

    def prepare(self, workspace: Workspace) -> Bind:
        """Chooses the routines, and reserves their scratch."""
        batch, rows, depth = merged(self.batch), merged(self.rows), merged(self.depth)
        columns = self.columns
        height, length, width = positions(rows), positions(depth), columns.extent
        # A long sum with few results, as in a filter gradient, is split along the depth (split-K).
        affordable = (height + width) * length // (_OPERANDS_PER_PARTIAL * height * width)
        splits = max(min(length // _MIN_SPLIT_DEPTH, affordable), 1)
        if batch:
            # In a depthwise convolution only the groups can fill a vector, so they are the columns.
            is_depthwise = batch[-1].c == 1 and width == 1
            if is_depthwise or (batch[-1].a == 1 and height * width <= _FEW_RESULTS < length):
                batch, columns = [*batch[:-1], columns], batch[-1]
        product = Contraction(self.dtype, batch, rows, depth, columns)
        if splits == 1 and (columns.c == 1 or columns.extent == 1):
            job = product._tiled(1, workspace)
        else:
            job = product._through_partials(splits, workspace)
        return (lambda b, a, c, scratch: job(a, b, c, scratch)) if self.swapped else job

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
        lanes, (columns, step_in_a, column_step, _) = tiles.lanes_of(element_type), self.columns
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
            *(splits, batch, row_blocks, panels, rows, depth, columns, column_step, step_in_a),
            transposes=column_step != 1 and _is_contiguous_in_b(self.depth),
            width=width,
            height=height,
            block_depth=block_depth,
            # If a is contiguous along its rows, the next tiles read the same cache lines.
            ahead=2 * lanes if self.rows and self.rows[-1].a == 1 else height,
        )
        parts = count_parts(others * row_blocks, work, _MIN_MULTIPLICATIONS_PER_PART)
        arguments = parts, sizes, [self.batch, self.rows, self.depth], element_type
        routine = (
            grouped_product(*arguments, step_in_a != 1) if step_in_a else tiled_product(*arguments)
        )
        return lambda a, b, c, scratch: routine(a, b, c, scratch + packed)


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
