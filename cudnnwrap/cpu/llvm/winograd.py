"""3 x 3 convolutions at stride 1, with up to four times fewer multiplications (Lavin and Gray).

Squares of the input and the filters are transformed, multiplied cell by cell, which is a matrix
product over the channels, and transformed back. Of the two, the smaller is transformed up front,
and the larger a block at a time. The method would smear a NaN or an infinity over its square, so a
routine that meets one gives up, and the direct way takes over.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from cudnnwrap.base.descriptors import Array, channels_last, dense
from cudnnwrap.base.enums import ConvolutionMode, DataType, NumericalNote
from cudnnwrap.cpu import threads
from cudnnwrap.cpu.llvm import tiles
from cudnnwrap.cpu.llvm.builder import Cell, IRValue, Pointer, positions
from cudnnwrap.cpu.llvm.products import addresses
from cudnnwrap.cpu.llvm.thread_pool import NativeJob, count_parts
from cudnnwrap.cpu.llvm.winograd_transforms import (
    POINTS,
    Cells,
    SquareRoutine,
    Squares,
    panel_width,
)
from cudnnwrap.cpu.numpy.convolution import CpuConvolution
from cudnnwrap.cpu.operation import BlasOperation
from cudnnwrap.cpu.threads import Job
from cudnnwrap.library.calls.convolution import Convolution, Direction
from cudnnwrap.runtime.runtime import Runtime

_PAD = 16
"""Elements between arrays that are walked together, so that they do not meet in the cache."""
_WORTH_A_PART = 1 << 14
"""In transformed elements."""
Bind = Callable[..., NativeJob]


def best_side(problem: Convolution) -> int | None:
    """The side of the squares with which it should be fastest, if any beats the direct way."""
    settings, (filters, channels, *taps) = problem.settings, problem.w.shape
    if (
        (*taps, *settings.stride, *settings.dilation, settings.groups) != (3, 3, 1, 1, 1, 1, 1)
        or max(map(max, settings.padding)) > 2
        or settings.mode is not ConvolutionMode.CROSS_CORRELATION
        or problem.x.dtype.widened is not DataType.FLOAT32
        or (filters | channels) % tiles.lanes_of("float")
    ):
        return None

    def cost(side: int) -> float:
        """In multiplications. The other numbers stand for the transforms, and were fitted."""
        count = Squares(problem, side).count
        return (side + 2) ** 2 * (
            (count * 1.1 + 30) * filters * channels + 14 * count * (filters + channels)
        )

    side = min(POINTS, key=cost)
    return side if cost(side) < (problem.y.size + 30 * filters) * channels * 9 else None


class Winograd(BlasOperation):
    method, notes = "compiled Winograd", frozenset([NumericalNote.WINOGRAD])

    def __init__(self, runtime: Runtime, problem: Convolution, side: int) -> None:
        order = channels_last(4)
        super().__init__(runtime, problem.direction.call, problem.operands, order)
        x, w, y = (dense(d.shape, self.dtype, order) for d in (problem.x, problem.w, problem.y))
        self._problem = replace(problem, x=x, w=w, y=y)
        sums = problem.direction is Direction.BACKWARD_FILTER
        self._schedule = (_Gradient if sums else _Forward)(Squares(problem, side))
        sizes = self._schedule.shared, threads.count() * self._schedule.own
        self._scratch = [self.workspace.reserve((size,), self.dtype) for size in sizes]
        self._routines: list[Bind] = []

    def _steps(self, arrays: list[Array], workspace: Array) -> list[Job]:
        self._routines = self._routines or self._schedule.routines()
        operands = addresses(*arrays, *(scratch.within(workspace) for scratch in self._scratch))
        runtime, problem = self.runtime, self._problem

        def directly() -> None:
            direct = CpuConvolution(runtime, problem, frugal=False)
            threads.run(direct._steps(arrays, np.empty(direct.workspace.nbytes, np.uint8)))

        return [routine(*operands, fallback=directly) for routine in self._routines]


def _block_of(squares: int, wanted: int) -> int:
    """About as many squares as are wanted, such that all threads get as many blocks."""
    return -(-squares // (-(-squares // (wanted * threads.count())) * threads.count()))


class _Forward:
    """Inputs lie by cell, square and channel; filters by panel, cell, channel and filter."""

    def __init__(self, s: Squares) -> None:
        self._s, self._width = s, panel_width(s.filters)
        self._few = s.count <= min(32, s.filters // 8)
        self._block = s.count
        if not self._few:
            self._block = _block_of(s.count, 48 if s.channels * s.filters > 64 * 64 else 12)
            self._block += -self._block % tiles.tile_rows(
                self._block, self._width // tiles.lanes_of("float")
            )
        self._depth = math.gcd(s.channels, 64) if self._few else s.channels
        self._input_step, self._result_step = (
            self._block * n + _PAD for n in (s.channels, self._width)
        )
        self._filter_step = self._depth * self._width + _PAD
        inputs, panel = s.cells * self._input_step, s.cells * self._filter_step
        self.shared = inputs if self._few else panel * s.filters // self._width
        self.own = s.cells * self._result_step + (panel if self._few else inputs)

    def routines(self) -> list[Bind]:
        if self._few:
            return [self._all_inputs(), self._by_panels()]
        return [self._all_filters(), self._by_blocks()]

    def _routine(self, items: int, work: int) -> SquareRoutine:
        return SquareRoutine(
            self._s, count_parts(items, work * self._s.cells, _WORTH_A_PART), self.own
        )

    def _all_inputs(self) -> Bind:
        s = self._s
        code = self._routine(s.count, s.count * s.channels)
        with code.loop(*code.share(s.count)) as n:
            code.from_x(
                code.a, n, code.cells(code.shared + n * s.channels, self._input_step), s.channels
            )
        return code.end()

    def _by_panels(self) -> Bind:
        s, panels = self._s, self._s.filters // self._width
        code = self._routine(panels, s.channels * s.filters)
        filters = code.own + s.cells * self._result_step
        with code.loop(*code.share(panels)) as panel:
            code.own.clear(4 * s.cells * self._result_step)
            with code.loop(0, s.channels, self._depth) as start:
                with code.loop(0, self._depth, code.lanes) as more:
                    self._filters(code, panel, start + more, filters + more * self._width)
                self._multiply(code, code.shared + start, filters)
            self._results(code, code.constant(0, "i64"), panel)
        return code.end()

    def _all_filters(self) -> Bind:
        s, lanes = self._s, tiles.lanes_of("float")
        counts = [s.filters // self._width, s.channels // lanes]
        code = self._routine(math.prod(counts), s.channels * s.filters)
        with code.loop(*code.share(math.prod(counts))) as item:
            panel, number = positions(item, counts)
            target = code.shared + panel * (s.cells * self._filter_step)
            self._filters(code, panel, number * lanes, target + number * (lanes * self._width))
        return code.end()

    def _by_blocks(self) -> Bind:
        s, blocks = self._s, -(-self._s.count // self._block)
        code = self._routine(blocks, s.count * (s.channels + s.filters))
        inputs = code.own + s.cells * self._result_step
        with code.loop(*code.share(blocks)) as block:
            first = block * self._block
            with code.loop(0, self._block) as n:
                code.from_x(
                    code.a,
                    first + n,
                    code.cells(inputs + n * s.channels, self._input_step),
                    s.channels,
                )
            with code.loop(0, s.filters // self._width) as panel:
                self._multiply(code, inputs, code.shared + panel * (s.cells * self._filter_step))
                self._results(code, first, panel)
        return code.end()

    def _filters(
        self, code: SquareRoutine, panel: IRValue, first: IRValue, target: Pointer
    ) -> None:
        """A panel's filters, for as many channels from the `first` as a vector has lanes."""
        s, lanes, width = self._s, code.lanes, self._width
        taps = code.local("float", lanes, 9 * width)
        with code.loop(0, width, lanes) as column, code.loop(0, 9) as tap:
            k = panel * width + column
            if s.turned:
                lines = [code.b + ((first + n) * 9 + 8 - tap) * s.filters + k for n in range(lanes)]
            else:
                lines = [code.b + ((k + n) * 9 + tap) * s.channels + first for n in range(lanes)]
            square = [line.load(lanes) for line in lines]
            for line in lines:  # they lie too far apart for the processor to foresee
                (line + (width if s.turned else 2 * lanes)).prefetch()
            for n, vector in enumerate(square if s.turned else tiles.transposed(square)):
                (taps + (tap * lanes + n) * width + column).store(vector)
        size = lanes * width
        code.transform(
            s.of_w,
            lambda i, j: taps + (i * 3 + j) * size,
            code.cells(target, self._filter_step),
            size,
        )

    def _multiply(self, code: SquareRoutine, inputs: Pointer, filters: Pointer) -> None:
        shape = self._block, self._depth, self._width
        with code.loop(0, self._s.cells) as cell:
            a, b = inputs + cell * self._input_step, filters + cell * self._filter_step
            code.product(
                a, (self._s.channels, 1), b, code.own + cell * self._result_step, shape, self._few
            )

    def _results(self, code: SquareRoutine, first: IRValue, panel: IRValue) -> None:
        with code.loop(0, self._block) as n:
            source = code.cells(code.own + n * self._width, self._result_step)
            code.to_y(code.c + panel * self._width, first + n, source, self._width)


class _Gradient:
    """x and dy lie by cell, panel, square and channel. A patch of dw is a panel of each."""

    def __init__(self, s: Squares) -> None:
        self._s, self._widths = s, [panel_width(n) for n in (s.channels, s.filters)]
        self._panels = [n // width for n, width in zip((s.channels, s.filters), self._widths)]
        self._patches, self._patch_step = math.prod(self._panels), math.prod(self._widths) + _PAD
        self._few = (
            s.count * (s.channels + s.filters) <= 3 * threads.count() * s.channels * s.filters
        )
        self._few &= s.count <= 1024
        self._block = s.count if self._few else _block_of(s.count, 48)
        self._step = self._block * (s.channels + s.filters) + _PAD
        self._copies = min(threads.count(), -(-s.count // self._block))
        self._patch = s.cells * self._patch_step
        self.shared = (
            s.cells * self._step if self._few else self._copies * self._patches * self._patch
        )
        self.own = self._patch if self._few else s.cells * self._step

    def routines(self) -> list[Bind]:
        if self._few:
            return [self._all_squares(), self._by_patches()]
        return [self._by_blocks(), self._join_copies()]

    def _routine(self, items: int, work: int) -> SquareRoutine:
        return SquareRoutine(
            self._s, count_parts(items, work * self._s.cells, _WORTH_A_PART), self.own
        )

    def _all_squares(self) -> Bind:
        code = self._routine(self._s.count, self._step)
        with code.loop(*code.share(self._s.count)) as n:
            self._square(code, n, n, code.shared)
        return code.end()

    def _by_patches(self) -> Bind:
        code = self._routine(self._patches, self._patches * self._patch_step)
        with code.loop(*code.share(self._patches)) as patch:
            with code.loop(0, self._s.cells) as cell:
                self._multiply(code, code.shared, patch, cell, code.own)
            with code.loop(0, self._widths[1]) as row:
                self._to_w(
                    code, patch, row, code.cells(code.own + row * self._widths[0], self._patch_step)
                )
        return code.end()

    def _by_blocks(self) -> Bind:
        """Each part adds its blocks up in its own copy of all patches."""
        code, size = SquareRoutine(self._s, self._copies, self.own), self._patches * self._patch
        (sums := code.shared + code.part * size).clear(4 * size)
        with code.loop(*code.share(-(-self._s.count // self._block))) as block:
            with code.loop(0, self._block) as n:
                self._square(code, block * self._block + n, n, code.own)
            with code.loop(0, self._s.cells) as cell, code.loop(0, self._patches) as patch:
                self._multiply(code, code.own, patch, cell, sums + patch * self._patch)
        return code.end()

    def _join_copies(self) -> Bind:
        width, counts = self._widths[0], [self._patches, self._widths[1]]
        code = self._routine(math.prod(counts), self._patches * self._patch_step)
        square = code.local("float", code.lanes, self._s.cells * width // code.lanes)
        with code.loop(*code.share(math.prod(counts))) as item:
            patch, row = positions(item, counts)
            with code.loop(0, self._s.cells) as cell:
                total = Cell(code.constant(0, "float", width))
                with code.loop(0, self._copies) as copy:
                    part = code.shared + (copy * self._patches + patch) * self._patch
                    total.set(
                        total.get() + (part + cell * self._patch_step + row * width).load(width)
                    )
                (square + cell * width).store(total.get())
            self._to_w(code, patch, row, code.cells(square, width))
        return code.end()

    def _square(self, code: SquareRoutine, square: IRValue, n: IRValue, target: Pointer) -> None:
        sides = zip((code.from_x, code.from_y), (code.a, code.b), self._widths, self._panels)
        for transform, image, width, panels in sides:
            with code.loop(0, panels) as panel:
                cells = code.cells(target + (panel * self._block + n) * width, self._step)
                transform(image + panel * width, square, cells, width)
            target += self._block * width * panels

    def _multiply(
        self, code: SquareRoutine, squares: Pointer, patch: IRValue, cell: IRValue, sums: Pointer
    ) -> None:
        (columns, rows), (left, top) = self._widths, positions(patch, self._panels)
        squares += cell * self._step
        a = squares + (top * rows + self._s.channels) * self._block
        b, c = squares + left * (columns * self._block), sums + cell * self._patch_step
        code.product(a, (1, rows), b, c, (rows, self._block, columns), not self._few)

    def _to_w(self, code: SquareRoutine, patch: IRValue, row: IRValue, source: Cells) -> None:
        (columns, rows), (left, top) = self._widths, positions(patch, self._panels)
        channels = self._s.channels
        start = code.c + (top * rows + row) * (9 * channels) + left * columns
        code.transform(self._s.of_w.T, source, lambda i, j: start + (i * 3 + j) * channels, columns)
