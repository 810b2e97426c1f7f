"""c[batch, row, column] = the sum over depth of a[batch, row, depth] * b[batch, depth, column].

Each of those is any number of strided axes, except the columns. So this is every matrix product,
and every direction of a convolution on a padded input.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from cudnnwrap.base.descriptors import dense, strided
from cudnnwrap.base.enums import DataType
from cudnnwrap.cpu import threads
from cudnnwrap.cpu.llvm import tiles
from cudnnwrap.cpu.llvm.arithmetic import LLVM_TYPES
from cudnnwrap.cpu.llvm.builder import IRValue, Pointer, unravel
from cudnnwrap.cpu.llvm.kernel import LlvmKernel
from cudnnwrap.cpu.llvm.thread_pool import NativeJob, Routine, count_parts
from cudnnwrap.cpu.operation import Workspace
from cudnnwrap.ir.expr.scalar import Access, make
from cudnnwrap.ir.kernel import Kernel, Store

_MAX_ROWS_PER_ITEM = 480
"""An item packs each panel of b once for all its rows, so more rows make packing cheaper."""
_MIN_MULTIPLICATIONS_PER_PART = 1 << 19
_MAX_BLOCK_DEPTH, _MAX_STRIDED_BLOCK_DEPTH = 1152, 256
"""The depth of a packed panel. It is less where each step reads a new cache line of a."""
_MIN_SPLIT_DEPTH = 1024
_OPERANDS_PER_PARTIAL = 8
"""A sum is split only while a and b have this many elements for each partial result."""
_FEW_RESULTS = 64
"""With no more results in each group, vectors run along the groups rather than the columns."""


class Axis(NamedTuple):
    """An extent, and its strides in the three operands."""

    extent: int
    a: int = 0
    b: int = 0
    c: int = 0


def _merged(axes: Sequence[Axis]) -> list[Axis]:
    """The axes, with neighbours merged where all three operands allow it."""
    merged: list[Axis] = []
    for axis in (axis for axis in axes if axis.extent > 1):
        if merged and merged[-1][1:] == tuple(axis.extent * step for step in axis[1:]):
            axis = axis._replace(extent=axis.extent * merged.pop().extent)
        merged.append(axis)
    return merged


def _size(axes: Sequence[Axis]) -> int:
    return math.prod(axis.extent for axis in axes)


def _offset(flat: IRValue, axes: Sequence[Axis], operand: str) -> IRValue:
    """The offset in operand "a", "b" or "c" of a row-major position along the axes."""
    along = unravel(flat, [axis.extent for axis in axes])
    return sum((at * getattr(axis, operand) for at, axis in zip(along, axes)), flat * 0)


def _dense_in_c(axes: Sequence[Axis]) -> list[Axis]:
    """The axes, with c's strides replaced by row-major ones."""
    strides = dense(tuple(axis.extent for axis in axes), DataType.FLOAT32).strides
    return [axis._replace(c=stride) for axis, stride in zip(axes, strides)]


@dataclass(frozen=True)
class Contraction:
    """One such product, by the axes of each role."""

    dtype: DataType
    batch: Sequence[Axis]
    rows: Sequence[Axis]
    depth: Sequence[Axis]
    columns: Axis
    swapped: bool = False
    """Whether b is given before a."""

    def prepare(self, workspace: Workspace) -> Callable[[int, int, int, int], NativeJob]:
        """A function from the addresses of a, b, c and the workspace to the job."""
        if self.swapped:
            job = replace(self, swapped=False).prepare(workspace)
            return lambda b, a, c, scratch: job(a, b, c, scratch)
        self = replace(
            self, batch=_merged(self.batch), rows=_merged(self.rows), depth=_merged(self.depth)
        )
        rows, depth, columns = _size(self.rows), _size(self.depth), self.columns.extent
        by_group = bool(self.batch) and self.batch[-1].c == 1 and columns == 1
        few_results = rows * columns <= _FEW_RESULTS < depth
        if by_group or (few_results and self.batch and self.batch[-1].a == 1):
            return self._along_groups(workspace)
        # A long sum with few results, as in a filter gradient, is split along the depth (split-K).
        affordable = (rows + columns) * depth // (_OPERANDS_PER_PARTIAL * rows * columns)
        splits = max(min(depth // _MIN_SPLIT_DEPTH, affordable), 1)
        if splits == 1 and (self.columns.c == 1 or columns == 1):
            return _TiledProduct(self, 1, workspace).job
        # The product writes dense partial results, which a kernel then adds up into c's layout.
        results = [Axis(splits), *self.batch, *self.rows, self.columns]
        packed = _dense_in_c(results)
        staged = packed[1:]
        partials = workspace.reserve((_size(results),), self.dtype)
        first_row = len(self.batch)
        into_partials = replace(
            self, batch=staged[:first_row], rows=staged[first_row:-1], columns=staged[-1]
        )
        product = _TiledProduct(into_partials, splits, workspace)
        axes = [Axis(x.extent, a=y.c, c=x.c) for x, y in zip(results, packed)]
        total = _sum_kernel(self.dtype, [*axes[1:-1], axes[0], axes[-1]], 1, workspace)
        return lambda a, b, c, scratch: NativeJob.joined(
            [
                product.job(a, b, scratch + partials.offset, scratch),
                total.job([scratch + partials.offset, c], scratch),
            ]
        )

    def _along_groups(self, workspace: Workspace) -> Callable[[int, int, int, int], NativeJob]:
        """`prepare` for a depthwise convolution, where only the groups can fill a vector."""
        axes = [*self.batch[:-1], *self.rows, self.columns, *self.depth, self.batch[-1]]
        if axes[-1].b == 1:
            loops = _sum_kernel(self.dtype, axes, 2, workspace)
            return lambda a, b, c, scratch: loops.job([a, b, c], scratch)
        # The filters are first copied, so that the groups are contiguous in them too.
        packed = _dense_in_c([Axis(x.extent if x.b else 1, a=x.b) for x in axes])
        filters = workspace.reserve((_size(packed),), self.dtype)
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


class _TiledProduct:
    """A blocked product, as in BLIS: packs a panel of b's columns, and multiplies tiles by it.

    An item of work is a block of rows, times one panel, over one of `splits` ranges of the depth.
    """

    def __init__(self, problem: Contraction, splits: int, workspace: Workspace) -> None:
        self._problem, self._splits, self._element_type = problem, splits, LLVM_TYPES[problem.dtype]
        self._lanes = lanes = tiles.lanes_of(self._element_type)
        self._rows, self._depth = _size(problem.rows), _size(problem.depth)
        needed = -(-problem.columns.extent // lanes)
        self._panels = -(-needed // tiles.max_vectors())
        self._vectors = -(-needed // self._panels)
        self._width = self._vectors * lanes
        self._height = tiles.tile_rows(self._rows, self._vectors)
        contiguous = problem.depth and abs(problem.depth[-1].a) == 1
        most = _MAX_BLOCK_DEPTH if contiguous else _MAX_STRIDED_BLOCK_DEPTH
        split_depth = -(-self._depth // splits)
        self._block = -(-split_depth // (lanes * -(-split_depth // most))) * lanes
        # Each thread has a panel, and an i64 offset into a for each of the panel's rows.
        self._scratch = workspace.reserve(
            (threads.count(), self._block * (self._width + 8 // problem.dtype.itemsize)),
            problem.dtype,
        )
        self._routine: Callable[..., NativeJob] | None = None

    def job(self, a: int, b: int, c: int, workspace: int) -> NativeJob:
        self._routine = self._routine or self._compile()
        return self._routine(a, b, c, workspace + self._scratch.offset)

    def _row_blocks(self, others: int, work: int) -> int:
        """The fewest blocks of rows that, times `others` items each, keep all threads busy."""
        count, blocks = threads.count(), -(-self._rows // _MAX_ROWS_PER_ITEM)
        while (
            work >= 2 * _MIN_MULTIPLICATIONS_PER_PART
            and self._rows // (blocks + 1) >= 4 * self._height
        ):
            if not others * blocks % count or others * blocks >= 12 * count:
                break
            blocks += 1
        return blocks

    def _compile(self) -> Callable[..., NativeJob]:
        p, height, batch = self._problem, self._height, _size(self._problem.batch)
        work = batch * self._rows * self._depth * self._panels * self._width
        blocks = self._row_blocks(self._splits * batch * self._panels, work)
        counts, all_tiles = [self._splits, batch, blocks, self._panels], -(-self._rows // height)
        self._code = code = Routine(
            count_parts(math.prod(counts), work, _MIN_MULTIPLICATIONS_PER_PART)
        )
        a, b, c, scratch = (code.operand(number, self._element_type) for number in range(4))
        panel = scratch + code.thread * self._scratch.descriptor.shape[1]
        # If a is contiguous along its rows, later tiles read the next cache lines.
        ahead = 2 * self._lanes if p.rows and p.rows[-1].a == 1 else 0
        offsets = Pointer((panel + self._block * self._width).address, "i64")
        with code.loop(*code.item_range(math.prod(counts))) as item:
            split, sample, block, column = unravel(item, counts)
            column *= self._width
            columns_left = p.columns.extent - column
            a, b, c = (x + _offset(sample, p.batch, name) for x, name in zip((a, b, c), "abc"))
            b += column * p.columns.b
            c += column + split * (batch * self._rows * p.columns.extent)
            begin, end = ((split + n) * self._depth // self._splits for n in (0, 1))
            with code.loop(begin, end, self._block) as start:
                length = (end - start).at_most(self._block)
                self._pack(b, panel, start, length, columns_left)
                if len(p.depth) > 1:
                    with code.loop(0, length) as d:
                        (offsets + d).store(_offset(start + d, p.depth, "a"))

                def offset(d: IRValue) -> IRValue:
                    if len(p.depth) > 1:
                        return (offsets + d).load()
                    return _offset(start + d, p.depth, "a")

                first_tile, end_tile = (
                    block * all_tiles // blocks,
                    (block + 1) * all_tiles // blocks,
                )
                with code.loop(first_tile, end_tile) as tile:
                    rows = tiles.rows_from(tile * height, height, self._rows)
                    sources = [a + _offset(row, p.rows, "a") for row in rows]
                    targets = [c + _offset(row, p.rows, "c") for row in rows]
                    for target, n in itertools.product(targets, range(0, self._width, self._lanes)):
                        (target + n).prefetch()
                    totals = tiles.multiply(sources, panel, self._vectors, length, offset, ahead)
                    self._store(totals, targets, columns_left, start > begin)
        return code.finish()

    def _masks(self, columns_left: IRValue) -> list[IRValue | None]:
        """For each vector in a panel's row, the lanes that are columns of the product."""
        if not self._problem.columns.extent % self._width:
            return [None] * self._vectors
        return [
            tiles.first_lanes(self._code, columns_left - n * self._lanes, self._lanes)
            for n in range(self._vectors)
        ]

    def _store(
        self,
        totals: list[list[IRValue]],
        rows: list[Pointer],
        columns_left: IRValue,
        accumulates: IRValue,
    ) -> None:
        """Writes a tile to c. After the first block of the depth, it adds to what is there."""
        masks, lanes = self._masks(columns_left), self._lanes
        outputs = [
            (row + n * lanes, total, masks[n])
            for row, line in zip(rows, totals)
            for n, total in enumerate(line)
        ]
        if self._block < -(-self._depth // self._splits):
            with self._code.when(accumulates):
                sums = [total + pointer.load(lanes, mask) for pointer, total, mask in outputs]
                for (pointer, _, mask), total in zip(outputs, sums):
                    pointer.store(total, mask)
        with self._code.when(accumulates ^ 1):
            for pointer, total, mask in outputs:
                pointer.store(total, mask)

    def _pack(
        self, b: Pointer, panel: Pointer, start: IRValue, length: IRValue, columns_left: IRValue
    ) -> None:
        """Copies `length` rows of b, from `start` on, into the dense panel."""
        code, p, lanes = self._code, self._problem, self._lanes
        if p.columns.b != 1 and [x.b for x in _merged([x._replace(a=0) for x in p.depth])] == [1]:
            return self._pack_transposed(b + start, panel, length, columns_left)
        masks = self._masks(columns_left)
        lane_offsets = code.vector("i64", [n * p.columns.b for n in range(lanes)])
        with code.loop(0, length) as d:
            line = b + _offset(start + d, p.depth, "b")
            for n, mask in enumerate(masks):
                source = line + n * lanes * p.columns.b
                value = (source if p.columns.b == 1 else source + lane_offsets).load(lanes, mask)
                (panel + d * self._width + n * lanes).store(value)

    def _pack_transposed(
        self, b: Pointer, panel: Pointer, length: IRValue, columns_left: IRValue
    ) -> None:
        """`_pack` for a b that is contiguous along the depth. Transposes avoid slow gathers."""
        code, lanes, step = self._code, self._lanes, self._problem.columns.b
        with code.loop(0, self._width, lanes) as first, code.loop(0, length, lanes) as d:
            mask = tiles.first_lanes(code, length - d, lanes)
            square = [
                (b + (first + n).at_most(columns_left - 1) * step + d).load(lanes, mask)
                for n in range(lanes)
            ]
            for n, line in enumerate(tiles.transposed(square)):
                (panel + (d + n) * self._width + first).store(line)
