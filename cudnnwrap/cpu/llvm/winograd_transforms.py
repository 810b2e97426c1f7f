"""The transforms of Winograd's method, between the tiles of an image and their components."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from cudnnwrap.base.descriptors import Array
from cudnnwrap.cpu.llvm import tiles
from cudnnwrap.cpu.llvm.builder import IRValue, LocalVariable, Pointer, unravel
from cudnnwrap.cpu.llvm.thread_pool import NativeJob, Routine
from cudnnwrap.library.calls.convolution import Convolution, Direction

POINTS: dict[int, list[float]] = {2: [0, 1, -1], 4: [0, 0.625, -0.625, 1.5, -1.5]}
"""The interpolation points, by the output tile's side. They round less than the usual integers."""
TileAddresses = Callable[[Any, Any], Pointer]
"""From a row and a column of a tile to the address of its channels."""


class Tiling:
    """How tiles cover a convolution, and the matrices that transform them.

    In the paper's letters, `input_transform` is B.T, `filter_transform` is G and `output_transform`
    is A. A data gradient is treated as a convolution from y to x by flipped filters.
    """

    def __init__(self, problem: Convolution, side: int) -> None:
        self.flipped = problem.direction is Direction.BACKWARD_DATA
        self.x, self.y = (problem.y, problem.x) if self.flipped else (problem.x, problem.y)
        self.padding = [2 - n if self.flipped else n for n, _ in problem.settings.padding]
        self.channels, self.filters = self.x.shape[1], self.y.shape[1]
        self.side, self.components = side, (side + 2) ** 2
        self.grid = [self.y.shape[0], *(-(-n // side) for n in self.y.shape[2:])]
        self.count = math.prod(self.grid)

        # The Toom-Cook construction. The last row of each matrix stands for the point at infinity.
        points = POINTS[side]
        others = [np.poly([q for q in points if q != p]) for p in points]
        taps = [p ** np.arange(3) / np.polyval(x, p) for p, x in zip(points, others)]
        results = [*(p ** np.arange(side) for p in points), np.arange(side) == side - 1]
        self.input_transform = np.array(
            [*(np.append(x[::-1], 0) for x in others), np.poly(points)[::-1]]
        )
        self.filter_transform = np.array([*taps, [0, 0, 1]])
        self.output_transform = np.array(results, float)


def panel_width(columns: int) -> int:
    """The widest panel that fits the registers and divides `columns`."""
    lanes = tiles.lanes_of("float")
    return max(n * lanes for n in range(1, tiles.max_vectors() + 1) if not columns % (n * lanes))


class WinogradRoutine(Routine):
    """Its operands are a convolution's three, then the shared scratch and the per-thread one."""

    def __init__(self, tiling: Tiling, parts: int, private_size: int) -> None:
        super().__init__(parts)
        self._tiling, self.lanes = tiling, tiles.lanes_of("float")
        self.a, self.b, self.c, self.shared, private = (self.operand(n, "float") for n in range(5))
        self.private = private + self.thread * private_size
        self._nan_probe = LocalVariable(self.constant(0, "float", self.lanes))
        most = max(tiling.channels, tiling.filters)
        self._zeros, self._discarded = (self.local("float", 0, most) for _ in range(2))
        self._zeros.clear(4 * most)

    def end(self) -> Callable[..., NativeJob]:
        """Compiles the routine, which gives up if a result is not finite."""
        return self.finish(self._nan_probe.get().differs(0).any().to("zext", "i64"))

    def tile_at(self, start: Pointer, step: int) -> TileAddresses:
        """A transformed tile whose components are `step` elements apart."""
        return lambda i, j: start + (i * (self._tiling.side + 2) + j) * step

    def from_x(self, x: Pointer, tile: IRValue, target: TileAddresses, channels: int) -> None:
        source = self._in_image(x, True, tile, self._zeros)
        self.transform(self._tiling.input_transform, source, target, channels)

    def from_y(self, y: Pointer, tile: IRValue, target: TileAddresses, channels: int) -> None:
        source = self._in_image(y, False, tile, self._zeros)
        self.transform(self._tiling.output_transform, source, target, channels)

    def to_y(self, y: Pointer, tile: IRValue, source: TileAddresses, channels: int) -> None:
        target = self._in_image(y, False, tile, self._discarded)
        self.transform(self._tiling.output_transform.T, source, target, channels)

    def _in_image(
        self, start: Pointer, is_x: bool, tile: IRValue, outside: Pointer
    ) -> TileAddresses:
        """A tile of x or of y. Its elements beyond the image have the address `outside`."""
        tiling = self._tiling
        _, channels, height, width = (tiling.x if is_x else tiling.y).shape
        sample, *corner = unravel(tile, tiling.grid)
        padding = tiling.padding if is_x else [0, 0]
        top, left = (at * tiling.side - pad for at, pad in zip(corner, padding))

        def element(i: Any, j: Any) -> Pointer:
            row, column = top + i, left + j
            inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
            pointer = start + ((sample * height + row) * width + column) * channels
            address = (inside & (tile < tiling.count)).select(pointer.address, outside.address)
            return Pointer(address, "float")

        return element

    def transform(
        self, matrix: Array, source: TileAddresses, target: TileAddresses, channels: int
    ) -> None:
        """target = matrix @ source @ matrix.T, with the larger of them as scratch."""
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
        """targets = matrix @ sources, for all channels. `checked` watches for NaN and infinity."""
        with self.loop(0, channels, self.lanes) as channel:
            values, totals = [(source + channel).load(self.lanes) for source in sources], []
            for factors, target in zip(matrix.tolist(), targets):
                terms = [(factor, value) for factor, value in zip(factors, values) if factor]
                terms.sort(key=lambda term: term[0] != 1)  # a first factor of 1 costs nothing
                total = terms[0][1] * terms[0][0]
                for factor, value in terms[1:]:
                    total = self.multiply_add(value, factor, total)
                (target + channel).store(total)
                totals.append(total)
            if checked:  # 0 times anything but a finite number is NaN
                total = sum(totals[1:], totals[0])
                self._nan_probe.set(self.multiply_add(total, 0, self._nan_probe.get()))

    def product(
        self,
        a: Pointer,
        steps: tuple[int, int],
        b: Pointer,
        c: Pointer,
        shape: tuple[int, int, int],
        accumulates: bool,
    ) -> None:
        """c = a @ b, of `shape` (rows, depth, columns). `steps` are a's; the others are dense."""
        (count, depth, width), lanes = shape, self.lanes
        height = tiles.tile_rows(count, width // lanes)
        with self.loop(0, count, height) as top:
            rows = tiles.rows_from(top, height, count)
            sources = [a + row * steps[0] for row in rows]
            lines = tiles.multiply(sources, b, width // lanes, depth, lambda d: d * steps[1])
            pointers = [c + row * width + n for row in rows for n in range(0, width, lanes)]
            totals = [total for line in lines for total in line]
            if accumulates:
                totals = [pointer.load(lanes) + total for pointer, total in zip(pointers, totals)]
            for pointer, total in zip(pointers, totals):
                pointer.store(total)
