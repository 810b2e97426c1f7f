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
from cudnnwrap.cpu.llvm.arithmetic import KINDS
from cudnnwrap.cpu.llvm.builder import IRValue, Pointer, positions
from cudnnwrap.cpu.llvm.kernel import LlvmKernel
from cudnnwrap.cpu.llvm.thread_pool import NativeJob, Routine, count_parts
from cudnnwrap.cpu.operation import Workspace
from cudnnwrap.ir.expr.scalar import Access, make
from cudnnwrap.ir.kernel import Kernel, Store

_MOST_ROWS = 480
"""Of one item, which packs each panel of b once for all its rows."""
_WORTH_A_PART = 1 << 19
"""In multiplications."""


class Axis(NamedTuple):
    """An extent, and its strides in the three operands."""

    extent: int
    a: int = 0
    b: int = 0
    c: int = 0


def _merged(axes: Sequence[Axis]) -> list[Axis]:
    merged: list[Axis] = []
    for axis in (axis for axis in axes if axis.extent > 1):
        if merged and merged[-1][1:] == tuple(axis.extent * step for step in axis[1:]):
            axis = axis._replace(extent=axis.extent * merged.pop().extent)
        merged.append(axis)
    return merged


def _size(axes: Sequence[Axis]) -> int:
    return math.prod(axis.extent for axis in axes)


def _offset(flat: IRValue, axes: Sequence[Axis], operand: str) -> IRValue:
    along = positions(flat, [axis.extent for axis in axes])
    return sum((at * getattr(axis, operand) for at, axis in zip(along, axes)), flat * 0)


def _dense_in_c(axes: Sequence[Axis]) -> list[Axis]:
    strides = dense(tuple(axis.extent for axis in axes), DataType.FLOAT32).strides
    return [axis._replace(c=stride) for axis, stride in zip(axes, strides)]


@dataclass(frozen=True)
class Contraction:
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
        if by_group or (self.batch and self.batch[-1].a == 1 and rows * columns <= 64 < depth):
            return self._along_groups(workspace)
        # Few results of a long sum, as in a filter gradient: each part takes a stretch of it.
        splits = max(min(depth // 1024, (rows + columns) * depth // (8 * rows * columns)), 1)
        if splits == 1 and (self.columns.c == 1 or columns == 1):
            return _Product(self, 1, workspace).job
        results = [Axis(splits), *self.batch, *self.rows, self.columns]
        _, *staged = laid = _dense_in_c(results)
        partials = workspace.reserve((_size(results),), self.dtype)
        split = len(self.batch)
        product = _Product(
            replace(self, batch=staged[:split], rows=staged[split:-1], columns=staged[-1]),
            splits,
            workspace,
        )
        axes = [Axis(x.extent, a=y.c, c=x.c) for x, y in zip(results, laid)]
        total = _summed(self.dtype, [*axes[1:-1], axes[0], axes[-1]], 1, workspace)
        return lambda a, b, c, scratch: NativeJob.joined(
            [
                product.job(a, b, scratch + partials.offset, scratch),
                total.job([scratch + partials.offset, c], scratch),
            ]
        )

    def _along_groups(self, workspace: Workspace) -> Callable[[int, int, int, int], NativeJob]:
        """Depthwise, where only the groups are enough to fill a vector."""
        axes = [*self.batch[:-1], *self.rows, self.columns, *self.depth, self.batch[-1]]
        if axes[-1].b == 1:
            loops = _summed(self.dtype, axes, 2, workspace)
            return lambda a, b, c, scratch: loops.job([a, b, c], scratch)
        # The filters are first copied, so that they lie group by group too.
        laid = _dense_in_c([Axis(x.extent if x.b else 1, a=x.b) for x in axes])
        filters, copy = (
            workspace.reserve((_size(laid),), self.dtype),
            _summed(self.dtype, laid, 1, workspace),
        )
        loops = _summed(
            self.dtype, [x._replace(b=x.b and y.c) for x, y in zip(axes, laid)], 2, workspace
        )
        return lambda a, b, c, scratch: NativeJob.joined(
            [
                copy.job([b, scratch + filters.offset], scratch),
                loops.job([a, scratch + filters.offset, c], scratch),
            ]
        )


def _summed(
    dtype: DataType, axes: Sequence[Axis], factors: int, workspace: Workspace
) -> LlvmKernel:
    """As a kernel: a, or a times b, summed along the axes that c does not have."""
    axes = [axis for axis in axes if axis.extent > 1]
    accesses = [
        Access(slot, tuple(getattr(x, name) for x in axes))
        for slot, name in enumerate([*"ab"[:factors], "c"])
    ]
    first, *others = (make("load", dtype, (), access) for access in accesses[:-1])
    summed = tuple(number for number, axis in enumerate(axes) if not axis.c)
    store = Store(accesses[-1], math.prod(others, start=first).reduce("sum", summed), bool(summed))
    anywhere = strided((), dtype, ())
    return LlvmKernel(
        Kernel(tuple(x.extent for x in axes), (anywhere,) * len(accesses), 1, (store,)), workspace
    )


class _Product:
    """An item is some rows, by one panel of columns, over one of `splits` stretches of depth."""

    def __init__(self, problem: Contraction, splits: int, workspace: Workspace) -> None:
        self._problem, self._splits, self._kind = problem, splits, KINDS[problem.dtype]
        self._lanes = lanes = tiles.lanes_of(self._kind)
        self._rows, self._depth = _size(problem.rows), _size(problem.depth)
        needed = -(-problem.columns.extent // lanes)
        self._panels = -(-needed // tiles.widest())
        self._vectors = -(-needed // self._panels)
        self._width = self._vectors * lanes
        self._height = tiles.tile_rows(self._rows, self._vectors)
        # Where a's rows are its fast axis, each step along the depth meets another cache line.
        most = 1152 if problem.depth and abs(problem.depth[-1].a) == 1 else 256
        stretch = -(-self._depth // splits)
        self._block = -(-stretch // (lanes * -(-stretch // most))) * lanes
        self._scratch = workspace.reserve(
            (threads.count(), self._block * (self._width + 8 // problem.dtype.itemsize)),
            problem.dtype,
        )
        self._routine: Callable[..., NativeJob] | None = None

    def job(self, a: int, b: int, c: int, workspace: int) -> NativeJob:
        self._routine = self._routine or self._write()
        return self._routine(a, b, c, workspace + self._scratch.offset)

    def _row_blocks(self, others: int, work: int) -> int:
        """The fewest that share the work out evenly."""
        count, blocks = threads.count(), -(-self._rows // _MOST_ROWS)
        while work >= 2 * _WORTH_A_PART and self._rows // (blocks + 1) >= 4 * self._height:
            if not others * blocks % count or others * blocks >= 12 * count:
                break
            blocks += 1
        return blocks

    def _write(self) -> Callable[..., NativeJob]:
        p, height, batch = self._problem, self._height, _size(self._problem.batch)
        work = batch * self._rows * self._depth * self._panels * self._width
        blocks = self._row_blocks(self._splits * batch * self._panels, work)
        counts, all_tiles = [self._splits, batch, blocks, self._panels], -(-self._rows // height)
        self._code = code = Routine(count_parts(math.prod(counts), work, _WORTH_A_PART))
        a, b, c, scratch = (code.operand(number, self._kind) for number in range(4))
        panel = scratch + code.thread * self._scratch.descriptor.shape[1]
        offsets = Pointer((panel + self._block * self._width).address, "i64")
        with code.loop(*code.share(math.prod(counts))) as item:
            split, sample, block, column = positions(item, counts)
            column *= self._width
            left = p.columns.extent - column
            a, b, c = (x + _offset(sample, p.batch, name) for x, name in zip((a, b, c), "abc"))
            b += column * p.columns.b
            c += column + split * (batch * self._rows * p.columns.extent)
            begin, end = ((split + n) * self._depth // self._splits for n in (0, 1))
            with code.loop(begin, end, self._block) as start:
                length = (end - start).at_most(self._block)
                self._pack(b, panel, start, length, left)
                if len(p.depth) > 1:
                    with code.loop(0, length) as d:
                        (offsets + d).store(_offset(start + d, p.depth, "a"))

                def offset(d: IRValue) -> IRValue:
                    return (
                        (offsets + d).load()
                        if len(p.depth) > 1
                        else _offset(start + d, p.depth, "a")
                    )

                with code.loop(
                    block * all_tiles // blocks, (block + 1) * all_tiles // blocks
                ) as tile:
                    rows = tiles.rows_from(tile * height, height, self._rows)
                    sources = [a + _offset(row, p.rows, "a") for row in rows]
                    targets = [c + _offset(row, p.rows, "c") for row in rows]
                    for target, n in itertools.product(targets, range(0, self._width, self._lanes)):
                        (target + n).prefetch()
                    ahead = 2 * self._lanes * (bool(p.rows) and p.rows[-1].a == 1)
                    totals = tiles.multiply(sources, panel, self._vectors, length, offset, ahead)
                    self._store(totals, targets, left, start > begin)
        return code.finish()

    def _masks(self, left: IRValue) -> list[IRValue | None]:
        if not self._problem.columns.extent % self._width:
            return [None] * self._vectors
        return [
            tiles.below(self._code, left - n * self._lanes, self._lanes)
            for n in range(self._vectors)
        ]

    def _store(
        self, totals: list[list[IRValue]], rows: list[Pointer], left: IRValue, adds: IRValue
    ) -> None:
        masks, lanes = self._masks(left), self._lanes
        cells = [
            (row + n * lanes, total, masks[n])
            for row, line in zip(rows, totals)
            for n, total in enumerate(line)
        ]
        if self._block < -(-self._depth // self._splits):
            with self._code.when(adds):
                sums = [total + place.load(lanes, mask) for place, total, mask in cells]
                for (place, _, mask), total in zip(cells, sums):
                    place.store(total, mask)
        with self._code.when(adds ^ 1):
            for place, total, mask in cells:
                place.store(total, mask)

    def _pack(
        self, b: Pointer, panel: Pointer, start: IRValue, length: IRValue, left: IRValue
    ) -> None:
        code, p, lanes = self._code, self._problem, self._lanes
        if p.columns.b != 1 and [x.b for x in _merged([x._replace(a=0) for x in p.depth])] == [1]:
            return self._pack_transposed(b + start, panel, length, left)
        masks, apart = (
            self._masks(left),
            code.vector("i64", [n * p.columns.b for n in range(lanes)]),
        )
        with code.loop(0, length) as d:
            line = b + _offset(start + d, p.depth, "b")
            for n, mask in enumerate(masks):
                source = line + n * lanes * p.columns.b
                value = (source if p.columns.b == 1 else source + apart).load(lanes, mask)
                (panel + d * self._width + n * lanes).store(value)

    def _pack_transposed(self, b: Pointer, panel: Pointer, length: IRValue, left: IRValue) -> None:
        code, lanes, step = self._code, self._lanes, self._problem.columns.b
        with code.loop(0, self._width, lanes) as first, code.loop(0, length, lanes) as d:
            mask = tiles.below(code, length - d, lanes)
            square = [
                (b + (first + n).at_most(left - 1) * step + d).load(lanes, mask)
                for n in range(lanes)
            ]
            for n, line in enumerate(tiles.transposed(square)):
                (panel + (d + n) * self._width + first).store(line)
