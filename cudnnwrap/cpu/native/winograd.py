"""3 x 3 convolutions at stride 1, with up to four times fewer multiplications (Lavin and Gray).

Squares of the input and the filters are transformed, multiplied cell by cell, which is a matrix
product over the channels, and transformed back. That would smear a NaN or an infinity over its
square, so a routine that meets one gives up, and the direct way takes over.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from cudnnwrap.core.calls.convolution import Convolution, Direction
from cudnnwrap.core.descriptors import Array, channels_last, dense
from cudnnwrap.core.enums import ConvolutionMode, DataType, NumericalNote
from cudnnwrap.core.runtime import Runtime
from cudnnwrap.cpu import threads
from cudnnwrap.cpu.convolution import CpuConvolution
from cudnnwrap.cpu.native import tiles
from cudnnwrap.cpu.native.code import Cell, Pointer, Value, positions
from cudnnwrap.cpu.native.products import addresses
from cudnnwrap.cpu.native.team import Calls, Routine, count_parts
from cudnnwrap.cpu.operation import BlasOperation
from cudnnwrap.cpu.threads import Job

_POINTS: dict[int, list[float]] = {2: [0, 1, -1], 4: [0, 0.625, -0.625, 1.5, -1.5]}
"""For each side of a square of results. These round less than the usual whole numbers."""
_PAD = 16
"""Elements between arrays that are walked together, so that they do not meet in the cache."""
Cells = Callable[[Any, Any], Pointer]
"""From a row and a column of a square to its channels."""


class _Matrices(NamedTuple):
    inputs: Array
    filters: Array
    results: Array

    @classmethod
    def of(cls, side: int) -> "_Matrices":
        """By Toom and Cook. The last row of each stands for the point at infinity."""
        points = _POINTS[side]
        others = [np.poly([q for q in points if q != p]) for p in points]
        inputs = [*(np.append(x[::-1], 0) for x in others), np.poly(points)[::-1]]
        filters = [p ** np.arange(3) / np.polyval(x, p) for p, x in zip(points, others)]
        results = [*(p ** np.arange(side) for p in points), np.arange(side) == side - 1]
        return cls(np.array(inputs), np.array([*filters, [0, 0, 1]]), np.array(results, float))


def best_side(problem: Convolution) -> int | None:
    """The side of the squares with which it should be fastest, if any beats the direct way."""
    settings, (filters, channels, *taps) = problem.settings, problem.w.shape
    plain = (*settings.stride, *settings.dilation, settings.groups) == (1,) * 5
    fits = (
        taps == [3, 3]
        and problem.x.dtype.widened is DataType.FLOAT32
        and max(map(max, settings.padding)) <= 2
    )
    lanes = tiles.lanes_of("float")
    if (
        not (plain and fits and settings.mode is ConvolutionMode.CROSS_CORRELATION)
        or (filters | channels) % lanes
    ):
        return None
    samples, _, height, width = problem.y.shape
    sums = problem.direction is Direction.BACKWARD_FILTER

    def cost(side: int) -> float:  # in multiplications
        squares = samples * -(-height // side) * -(-width // side)
        each_weight = squares * 1.15 + (20 * threads.count() if sums else 16)
        return (side + 2) ** 2 * (
            each_weight * filters * channels + 14 * squares * (filters + channels)
        )

    side = min(_POINTS, key=cost)
    return side if cost(side) < 0.9 * 9 * samples * height * width * filters * channels else None


class Winograd(BlasOperation):
    method, notes = "compiled Winograd", frozenset([NumericalNote.WINOGRAD])

    def __init__(self, runtime: Runtime, problem: Convolution, side: int) -> None:
        order = channels_last(4)
        super().__init__(runtime, problem.direction.call, problem.operands, order)
        used = {name: dense(x.shape, self.dtype, order) for name, x in problem.operands.items()}
        self._direct = functools.partial(CpuConvolution, runtime, replace(problem, **used), True)  # type: ignore[arg-type]
        self._turned = problem.direction is Direction.BACKWARD_DATA
        self._sums = problem.direction is Direction.BACKWARD_FILTER
        self._x, self._y = (problem.y, problem.x) if self._turned else (problem.x, problem.y)
        self._padding = [2 - n if self._turned else n for n, _ in problem.settings.padding]
        self._side, self._matrices, self._cells = side, _Matrices.of(side), (side + 2) ** 2
        self._grid = [self._y.shape[0], *(-(-n // side) for n in self._y.shape[2:])]
        self._channels, self._filters = channels, filters = self._x.shape[1], self._y.shape[1]
        self._lanes, self._squares = tiles.lanes_of("float"), math.prod(self._grid)
        columns = channels if self._sums else filters
        self._vectors = max(
            n for n in range(1, tiles.widest() + 1) if not columns // self._lanes % n
        )
        self._width = self._vectors * self._lanes

        wanted = 48 if self._sums or channels * filters > 64 * 64 else 12
        blocks = -(-self._squares // (wanted * threads.count())) * threads.count()
        self._block = -(-self._squares // blocks)
        self._height = tiles.tile_rows(filters if self._sums else self._block, self._vectors)
        self._block += 0 if self._sums else -self._block % self._height
        self._blocks = -(-self._squares // self._block)
        # Each thread has a block's inputs and results, one cell's after the other, and a spare row.
        self._row = filters + _PAD if self._sums else self._width
        self._steps_of = [self._block * n + _PAD for n in (channels, self._row)]
        self._own = self._cells * sum(self._steps_of) + max(channels, filters)
        self._scratch = self.workspace.reserve((threads.count(), self._own), self.dtype)
        self._copies = min(threads.count(), self._blocks) if self._sums else 1
        self._plane = channels * filters + _PAD * self._sums
        self._weights = self.workspace.reserve((self._copies, self._cells, self._plane), self.dtype)

    @functools.cached_property
    def _routines(self) -> list[Callable[..., Calls]]:
        return (
            [self._sum(), self._finish_sum()]
            if self._sums
            else [self._transform_filters(), self._convolve()]
        )

    def _steps(self, arrays: list[Array], workspace: Array) -> list[Job]:
        *operands, start = addresses(*arrays, workspace)
        operands += [start + self._weights.offset, start + self._scratch.offset]

        def directly() -> None:
            direct = self._direct()
            threads.run(direct._steps(arrays, np.empty(direct.workspace.nbytes, np.uint8)))

        return [routine(*operands, fallback=directly) for routine in self._routines]

    def _begin(self, parts: int) -> list[Pointer]:
        """The three operands, and the transformed filters or their gradients."""
        self._code = code = Routine(parts)
        self._suspect = Cell(code.constant(0, "float", self._lanes))
        self._inputs = code.operand(4, "float") + code.thread * self._own
        self._results = self._inputs + self._cells * self._steps_of[0]
        self._spare = self._results + self._cells * self._steps_of[1]
        return [code.operand(number, "float") for number in range(4)]

    def _end(self) -> Callable[..., Calls]:
        return self._code.finish(self._suspect.get().differs(0).any().to("zext", "i64"))

    def _square(self, start: Pointer, step: int) -> Cells:
        return lambda i, j: start + (i * (self._side + 2) + j) * step

    def _in_image(self, start: Pointer, is_x: bool, square: Value, outside: Pointer) -> Cells:
        _, channels, height, width = (self._x if is_x else self._y).shape
        sample, *corner = positions(square, self._grid)
        top, left = (at * self._side - pad * is_x for at, pad in zip(corner, self._padding))

        def cell(i: Any, j: Any) -> Pointer:
            row, column = top + i, left + j
            inside = (
                (row >= 0)
                & (row < height)
                & (column >= 0)
                & (column < width)
                & (square < self._squares)
            )
            place = start + ((sample * height + row) * width + column) * channels
            return Pointer(inside.select(place.address, outside.address), "float")

        return cell

    def _zeros(self) -> Pointer:
        count = max(self._channels, self._filters)
        zeros = self._code.local("float", 0, count)
        zeros.clear(4 * count)
        return zeros

    def _transform(self, matrix: Array, source: Cells, target: Cells, channels: int) -> None:
        """target = matrix @ source @ matrix.T, by way of the larger of the two."""
        code, (rows, columns) = self._code, matrix.shape
        between = target if rows >= columns else source
        with code.loop(0, columns) as j:
            self._combine(
                matrix,
                [source(i, j) for i in range(columns)],
                [between(i, j) for i in range(rows)],
                channels,
            )
        with code.loop(0, rows) as i:
            sources, targets = (
                [between(i, j) for j in range(columns)],
                [target(i, j) for j in range(rows)],
            )
            self._combine(matrix, sources, targets, channels, checked=rows < columns)

    def _combine(
        self,
        matrix: Array,
        sources: list[Pointer],
        targets: list[Pointer],
        channels: int,
        checked: bool = False,
    ) -> None:
        code = self._code
        with code.loop(0, channels, self._lanes) as channel:
            values = [(source + channel).load(self._lanes) for source in sources]
            totals = []
            for factors, target in zip(matrix.tolist(), targets):
                (factor, total), *terms = sorted(
                    ((f, x) for f, x in zip(factors, values) if f), key=lambda t: t[0] != 1
                )
                total = total * factor
                for factor, value in terms:
                    total = code.multiply_add(value, factor, total)
                (target + channel).store(total)
                totals.append(total)
            if checked:  # 0 times anything but a finite number is NaN
                self._suspect.set(
                    code.multiply_add(sum(totals[1:], totals[0]), 0, self._suspect.get())
                )

    def _transform_filters(self) -> Callable[..., Calls]:
        """To panels: by panel, cell, channel and filter."""
        lanes, width, channels, filters = self._lanes, self._width, self._channels, self._filters
        counts = [filters // width, channels // lanes]
        _, w, _, panels = self._begin(
            count_parts(math.prod(counts), 9 * channels * filters, 1 << 14)
        )
        code, taps = self._code, self._code.local("float", lanes, 9 * lanes * self._vectors)
        with code.loop(*code.share(math.prod(counts))) as item:
            panel, first = (at * step for at, step in zip(positions(item, counts), (width, lanes)))
            with code.loop(0, width, lanes) as column, code.loop(0, 9) as tap:
                if self._turned:
                    lines = [
                        w + ((first + n) * 9 + 8 - tap) * filters + panel + column
                        for n in range(lanes)
                    ]
                else:
                    lines = [
                        w + ((panel + column + n) * 9 + tap) * channels + first
                        for n in range(lanes)
                    ]
                square = [line.load(lanes) for line in lines]
                for n, line in enumerate(square if self._turned else tiles.transposed(square)):
                    (taps + (tap * lanes + n) * width + column).store(line)
            target = self._square(
                panels + panel * (self._cells * channels) + first * width, channels * width
            )
            self._transform(
                self._matrices.filters,
                lambda i, j: taps + (i * 3 + j) * (lanes * width),
                target,
                lanes * width,
            )
        return self._end()

    def _convolve(self) -> Callable[..., Calls]:
        x, _, y, panels = self._begin(count_parts(self._blocks, self._blocks, 1))
        code, zeros, channels, width = self._code, self._zeros(), self._channels, self._width
        with code.loop(*code.share(self._blocks)) as block:
            with code.loop(0, self._block) as n:
                source = self._in_image(x, True, block * self._block + n, zeros)
                target = self._square(self._inputs + n * channels, self._steps_of[0])
                self._transform(self._matrices.inputs, source, target, channels)
            with code.loop(0, self._filters, width) as first:
                with (
                    code.loop(0, self._cells) as cell,
                    code.loop(0, self._block, self._height) as n,
                ):
                    a = self._inputs + cell * self._steps_of[0] + n * channels
                    b = panels + (first * self._cells + cell * width) * channels
                    rows = [a + row * channels for row in range(self._height)]
                    c = self._results + cell * self._steps_of[1] + n * width
                    totals = tiles.multiply(rows, b, self._vectors, channels, lambda d: d)
                    for number, total in enumerate(total for line in totals for total in line):
                        (c + number * self._lanes).store(total)
                with code.loop(0, self._block) as n:
                    source = self._square(self._results + n * width, self._steps_of[1])
                    target = self._in_image(y + first, False, block * self._block + n, self._spare)
                    self._transform(self._matrices.results.T, source, target, width)
        return self._end()

    def _sum(self) -> Callable[..., Calls]:
        """Each part adds its blocks up in a copy of the transformed gradient."""
        x, dy, _, sums = self._begin(self._copies)
        code, zeros, channels, width = self._code, self._zeros(), self._channels, self._width
        sums += code.part * (self._cells * self._plane)
        sums.clear(4 * self._cells * self._plane)
        with code.loop(*code.share(self._blocks)) as block:
            with code.loop(0, self._block) as n:
                square = block * self._block + n
                with code.loop(0, channels, width) as first:
                    target = self._square(
                        self._inputs + first * self._block + n * width, self._steps_of[0]
                    )
                    self._transform(
                        self._matrices.inputs,
                        self._in_image(x + first, True, square, zeros),
                        target,
                        width,
                    )
                target = self._square(self._results + n * self._row, self._steps_of[1])
                self._transform(
                    self._matrices.results,
                    self._in_image(dy, False, square, zeros),
                    target,
                    self._filters,
                )
            with (
                code.loop(0, self._cells) as cell,
                code.loop(0, channels, width) as first,
                code.loop(0, self._filters, self._height) as top,
            ):
                rows = [(top + n).at_most(self._filters - 1) for n in range(self._height)]
                a = [self._results + cell * self._steps_of[1] + row for row in rows]
                b = self._inputs + cell * self._steps_of[0] + first * self._block
                totals = tiles.multiply(a, b, self._vectors, self._block, lambda d: d * self._row)
                c = sums + cell * self._plane + first * self._filters
                places = [
                    c + row * width + n * self._lanes for row in rows for n in range(self._vectors)
                ]
                news = [
                    place.load(self._lanes) + t
                    for place, t in zip(places, (t for line in totals for t in line))
                ]
                for place, new in zip(places, news):
                    place.store(new)
        return self._end()

    def _finish_sum(self) -> Callable[..., Calls]:
        counts, width = [self._channels // self._width, self._filters], self._width
        _, _, dw, sums = self._begin(
            count_parts(math.prod(counts), self._cells * self._plane, 1 << 15)
        )
        code, lanes = self._code, self._lanes
        square = code.local("float", lanes, self._cells * self._vectors)
        with code.loop(*code.share(math.prod(counts))) as item:
            panel, row = positions(item, counts)
            with code.loop(0, self._cells) as cell:
                total = Cell(code.constant(0, "float", width))
                with code.loop(0, self._copies) as copy:
                    part = sums + (copy * self._cells + cell) * self._plane + item * width
                    total.set(total.get() + part.load(width))
                (square + cell * width).store(total.get())
            start = dw + row * (9 * self._channels) + panel * width
            self._transform(
                self._matrices.filters.T,
                self._square(square, width),
                lambda i, j: start + (i * 3 + j) * self._channels,
                width,
            )
        return self._end()
