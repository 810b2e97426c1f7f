"""The transforms of Winograd's method, between squares of an image and their cells."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from cudnnwrap.base.descriptors import Array
from cudnnwrap.cpu.llvm import tiles
from cudnnwrap.cpu.llvm.builder import Cell, IRValue, Pointer, positions
from cudnnwrap.cpu.llvm.thread_pool import NativeJob, Routine
from cudnnwrap.library.calls.convolution import Convolution, Direction

POINTS: dict[int, list[float]] = {2: [0, 1, -1], 4: [0, 0.625, -0.625, 1.5, -1.5]}
"""For each side of a square of results. These round less than the usual whole numbers."""
Cells = Callable[[Any, Any], Pointer]
"""From a row and a column of a square to its channels."""


class Squares:
    """How they cover a convolution. Its data gradient is one by turned filters, from y to x."""

    def __init__(self, problem: Convolution, side: int) -> None:
        self.turned = problem.direction is Direction.BACKWARD_DATA
        self.x, self.y = (problem.y, problem.x) if self.turned else (problem.x, problem.y)
        self.padding = [2 - n if self.turned else n for n, _ in problem.settings.padding]
        self.channels, self.filters = self.x.shape[1], self.y.shape[1]
        self.side, self.cells = side, (side + 2) ** 2
        self.grid = [self.y.shape[0], *(-(-n // side) for n in self.y.shape[2:])]
        self.count = math.prod(self.grid)

        # By Toom and Cook. The last row of each matrix stands for the point at infinity.
        points = POINTS[side]
        others = [np.poly([q for q in points if q != p]) for p in points]
        taps = [p ** np.arange(3) / np.polyval(x, p) for p, x in zip(points, others)]
        results = [*(p ** np.arange(side) for p in points), np.arange(side) == side - 1]
        self.of_x = np.array([*(np.append(x[::-1], 0) for x in others), np.poly(points)[::-1]])
        self.of_w, self.of_y = np.array([*taps, [0, 0, 1]]), np.array(results, float)


def panel_width(columns: int) -> int:
    """The widest tile that divides them."""
    lanes = tiles.lanes_of("float")
    return max(n * lanes for n in range(1, tiles.widest() + 1) if not columns % (n * lanes))


class SquareRoutine(Routine):
    """Its operands are a convolution's three, what all threads share, and what each has."""

    def __init__(self, squares: Squares, parts: int, own_size: int) -> None:
        super().__init__(parts)
        self._squares, self.lanes = squares, tiles.lanes_of("float")
        self.a, self.b, self.c, self.shared, own = (self.operand(n, "float") for n in range(5))
        self.own = own + self.thread * own_size
        self._suspect = Cell(self.constant(0, "float", self.lanes))
        most = max(squares.channels, squares.filters)
        self._zeros, self._nowhere = (self.local("float", 0, most) for _ in range(2))
        self._zeros.clear(4 * most)

    def end(self) -> Callable[..., NativeJob]:
        """The routine gives up if a result is not finite."""
        return self.finish(self._suspect.get().differs(0).any().to("zext", "i64"))

    def cells(self, start: Pointer, step: int) -> Cells:
        return lambda i, j: start + (i * (self._squares.side + 2) + j) * step

    def from_x(self, x: Pointer, square: IRValue, target: Cells, channels: int) -> None:
        source = self._in_image(x, True, square, self._zeros)
        self.transform(self._squares.of_x, source, target, channels)

    def from_y(self, y: Pointer, square: IRValue, target: Cells, channels: int) -> None:
        source = self._in_image(y, False, square, self._zeros)
        self.transform(self._squares.of_y, source, target, channels)

    def to_y(self, y: Pointer, square: IRValue, source: Cells, channels: int) -> None:
        target = self._in_image(y, False, square, self._nowhere)
        self.transform(self._squares.of_y.T, source, target, channels)

    def _in_image(self, start: Pointer, is_x: bool, square: IRValue, outside: Pointer) -> Cells:
        s = self._squares
        _, channels, height, width = (s.x if is_x else s.y).shape
        sample, *corner = positions(square, s.grid)
        top, left = (at * s.side - pad * is_x for at, pad in zip(corner, s.padding))

        def cell(i: Any, j: Any) -> Pointer:
            row, column = top + i, left + j
            inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
            place = start + ((sample * height + row) * width + column) * channels
            address = (inside & (square < s.count)).select(place.address, outside.address)
            return Pointer(address, "float")

        return cell

    def transform(self, matrix: Array, source: Cells, target: Cells, channels: int) -> None:
        """target = matrix @ source @ matrix.T, by way of the larger of the two."""
        rows, columns = matrix.shape
        between = target if rows >= columns else source
        with self.loop(0, columns) as j:
            sources = [source(i, j) for i in range(columns)]
            self._combine(matrix, sources, [between(i, j) for i in range(rows)], channels, False)
        with self.loop(0, rows) as i:
            sources = [between(i, j) for j in range(columns)]
            targets = [target(i, j) for j in range(rows)]
            self._combine(matrix, sources, targets, channels, rows < columns)

    def _combine(
        self,
        matrix: Array,
        sources: list[Pointer],
        targets: list[Pointer],
        channels: int,
        checked: bool,
    ) -> None:
        with self.loop(0, channels, self.lanes) as channel:
            values, totals = [(source + channel).load(self.lanes) for source in sources], []
            for factors, target in zip(matrix.tolist(), targets):
                terms = sorted((t for t in zip(factors, values) if t[0]), key=lambda t: t[0] != 1)
                total = terms[0][1] * terms[0][0]
                for factor, value in terms[1:]:
                    total = self.multiply_add(value, factor, total)
                (target + channel).store(total)
                totals.append(total)
            if checked:  # 0 times anything but a finite number is NaN
                total = sum(totals[1:], totals[0])
                self._suspect.set(self.multiply_add(total, 0, self._suspect.get()))

    def product(
        self,
        a: Pointer,
        steps: tuple[int, int],
        b: Pointer,
        c: Pointer,
        shape: tuple[int, int, int],
        adds: bool,
    ) -> None:
        """c = a @ b, of `shape` (rows, depth, columns). `steps` are a's; the others are dense."""
        (count, depth, width), lanes = shape, self.lanes
        height = tiles.tile_rows(count, width // lanes)
        with self.loop(0, count, height) as top:
            rows = tiles.rows_from(top, height, count)
            sources = [a + row * steps[0] for row in rows]
            lines = tiles.multiply(sources, b, width // lanes, depth, lambda d: d * steps[1])
            places = [c + row * width + n for row in rows for n in range(0, width, lanes)]
            totals = [total for line in lines for total in line]
            if adds:
                totals = [place.load(lanes) + total for place, total in zip(places, totals)]
            for place, total in zip(places, totals):
                place.store(total)
