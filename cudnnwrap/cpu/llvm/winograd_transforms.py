"""The transforms of Winograd's method, between the tiles of an image and their components."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from cudnnwrap.base.descriptors import Array
from cudnnwrap.cpu.llvm import tiles, words
from cudnnwrap.cpu.llvm.arithmetic import convert
from cudnnwrap.cpu.llvm.axes import Arguments
from cudnnwrap.cpu.llvm.builder import SIZES, IRValue, LocalVariable, Pointer, unravel
from cudnnwrap.cpu.llvm.epilogue import EpilogueNumbers
from cudnnwrap.cpu.llvm.thread_pool import CompiledRoutine, Routine
from cudnnwrap.library.calls.convolution import Convolution, Direction

POINTS: dict[int, list[float]] = {2: [0, 1, -1], 4: [0, 0.625, -0.625, 1.5, -1.5]}
"""The interpolation points, by the output tile's side. They round less than the usual integers."""
_OPERANDS = 5
TileAddresses = Callable[[Any, Any], Pointer]
"""From a row and a column of a tile to the address of its channels."""


class Tiling(NamedTuple):
    """How tiles cover a convolution. A data gradient counts as a convolution from y to x."""

    channels: Any
    filters: Any
    count: Any
    """The number of tiles in all samples."""
    down: Any
    across: Any
    x_height: Any
    x_width: Any
    y_height: Any
    y_width: Any
    top_padding: Any
    left_padding: Any

    @classmethod
    def of(cls, call: Convolution, side: int) -> "Tiling":
        (samples, channels, *x), (_, filters, *y) = call.x.shape, call.y.shape
        (top, _), (left, _) = call.settings.padding
        if call.direction is Direction.BACKWARD_DATA:
            channels, filters, x, y, top, left = filters, channels, y, x, 2 - top, 2 - left
        down, across = -(-y[0] // side), -(-y[1] // side)
        count = samples * down * across
        return cls(channels, filters, count, down, across, x[0], x[1], y[0], y[1], top, left)

    @property
    def zeros(self) -> Any:
        """How many zeros start each thread's scratch. They stand for a pixel of the padding."""
        return self.channels + self.filters


class Matrices(NamedTuple):
    """The matrices of the transforms. In the paper's letters, they are B.T, G and A."""

    input: Array
    filter: Array
    output: Array


def _matrices(side: int) -> Matrices:
    """The Toom-Cook construction. The last row of each matrix stands for the point at infinity."""
    points = POINTS[side]
    others = [np.poly([q for q in points if q != p]) for p in points]
    taps = [p ** np.arange(3) / np.polyval(x, p) for p, x in zip(points, others)]
    results = [*(p ** np.arange(side) for p in points), np.arange(side) == side - 1]
    return Matrices(
        np.array([*(np.append(x[::-1], 0) for x in others), np.poly(points)[::-1]]),
        np.array([*taps, [0, 0, 1]]),
        np.array(results, float),
    )


class WinogradRoutine(Routine):
    """Its operands are a convolution's three, the shared and the per-thread scratch, and then
    the epilogue's. The scratch holds floats, whatever the convolution's `element_type` is.

    Its first numbers are the size of a thread's scratch, a `Tiling`, and the epilogue's.
    """

    def __init__(self, element_type: str, side: int) -> None:
        super().__init__(1)
        self._side, self.components, self.matrices = side, (side + 2) ** 2, _matrices(side)
        self.arguments, self.lanes = Arguments(self), tiles.lanes_of("float")
        private_size, *tiling = self.arguments.numbers(1 + len(Tiling._fields))
        self.tiling = Tiling(*tiling)
        self._epilogue = EpilogueNumbers(*self.arguments.numbers(len(EpilogueNumbers._fields)))
        self.a, self.b, self.c = (self.operand(n, element_type) for n in range(3))
        self.shared, private = (self.operand(n, "float") for n in range(3, _OPERANDS))
        self._zeros = private + self.thread * private_size
        self._zeros.clear(SIZES["float"] * self.tiling.zeros)
        self.private = self._zeros + self.tiling.zeros
        self._discarded = self.local("float", self.lanes, tiles.max_vectors())
        self._nan_probe = LocalVariable(self.constant(0, "float", self.lanes))

    def finish(self, result: IRValue | int = 0) -> CompiledRoutine:
        """Compiles the routine, which gives up if a result is not finite."""
        return super().finish(self._nan_probe.get().differs(0).any().to("zext", "i64") | result)

    @contextmanager
    def each_block(self, block: IRValue) -> Iterator[tuple[IRValue, IRValue]]:
        """A loop over this part's blocks of tiles. Yields the first tile, and how many follow."""
        count = self.tiling.count
        with self.loop(*self.item_range((count + block - 1) // block)) as number:
            yield number * block, (count - number * block).at_most(block)

    def tile_at(self, start: Pointer, step: IRValue | int) -> TileAddresses:
        """A transformed tile whose components are `step` elements apart."""
        return lambda i, j: start + (i * (self._side + 2) + j) * step

    def from_x(self, x: Pointer, tile: IRValue, target: TileAddresses, channels: Any) -> None:
        source = self._in_image(x, True, tile, self._zeros)
        self.transform(
            self.matrices.input, source, target, channels, self._side * self.tiling.channels
        )

    def from_y(self, y: Pointer, tile: IRValue, target: TileAddresses, channels: Any) -> None:
        source = self._in_image(y, False, tile, self._zeros)
        self.transform(
            self.matrices.output, source, target, channels, self._side * self.tiling.filters
        )

    def to_y(self, y: Pointer, tile: IRValue, source: TileAddresses, width: int) -> None:
        target = self._in_image(y, False, tile, self._discarded)
        self.transform(
            self.matrices.output.T, source, target, width, self._side * self.tiling.filters
        )

    def apply_epilogue(self, tile: IRValue, left: IRValue, width: int) -> None:
        """To the pixels of a tile of y, on `width` channels from `left` on."""
        tiling, side = self.tiling, self._side
        with self.when(self._epilogue.function.differs(0)):
            sample, top, first = self._corner(tile)
            rows, count = self.local("i64", 0, side * side), LocalVariable(tile * 0)
            with (
                self.loop(top, (top + side).at_most(tiling.y_height)) as row,
                self.loop(first, (first + side).at_most(tiling.y_width)) as column,
            ):
                pixel = (sample * tiling.y_height + row) * tiling.y_width + column
                (rows + count.get()).store(pixel * tiling.filters)
                count.set(count.get() + 1)
            self._epilogue.call(_OPERANDS, self.c, rows, count.get(), left, width)

    def _corner(self, tile: IRValue) -> tuple[IRValue, IRValue, IRValue]:
        """A tile's sample, and its first row and column in y."""
        tiling = self.tiling
        sample, down, across = unravel(tile, [tiling.count, tiling.down, tiling.across])
        return sample, down * self._side, across * self._side

    def _in_image(
        self, start: Pointer, is_x: bool, tile: IRValue, outside: Pointer
    ) -> TileAddresses:
        """A tile of x or of y. Its elements beyond the image have the address `outside`."""
        tiling, (sample, top, left) = self.tiling, self._corner(tile)
        channels, height, width = tiling.filters, tiling.y_height, tiling.y_width
        if is_x:
            channels, height, width = tiling.channels, tiling.x_height, tiling.x_width
            top, left = top - tiling.top_padding, left - tiling.left_padding
        start += ((sample * height + top) * width + left) * channels

        def element(i: Any, j: Any) -> Pointer:
            row, column = top + i, left + j
            inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
            pointer: Pointer = start + i * (width * channels) + j * channels
            return pointer.where(inside, outside)

        return element

    def transform(
        self,
        matrix: Array,
        source: TileAddresses,
        target: TileAddresses,
        channels: Any,
        ahead: IRValue | None = None,
    ) -> None:
        """target = matrix @ source @ matrix.T, with the larger of them as scratch.

        If the other is in an image, the next tile is prefetched, which is `ahead` elements on.
        """
        rows, columns = matrix.shape
        between = target if rows >= columns else source
        with self.loop(0, columns) as j:
            sources = [source(i, j) for i in range(columns)]
            later = [x + ahead for x in sources] if ahead and rows >= columns else []
            self._combine(
                matrix, sources, [between(i, j) for i in range(rows)], later, channels, False
            )
        with self.loop(0, rows) as i:
            sources = [between(i, j) for j in range(columns)]
            targets = [target(i, j) for j in range(rows)]
            later = [x + ahead for x in targets] if ahead and rows < columns else []
            self._combine(matrix, sources, targets, later, channels, rows < columns)

    def _combine(
        self,
        matrix: Array,
        sources: list[Pointer],
        targets: list[Pointer],
        prefetched: list[Pointer],
        channels: Any,
        checked: bool,
    ) -> None:
        """targets = matrix @ sources, for all channels. `checked` watches for NaN and infinity."""
        with self.loop(0, channels, self.lanes) as channel:
            for pointer in prefetched:
                (pointer + channel).prefetch()
            values = [convert((x + channel).load(self.lanes), "float") for x in sources]
            totals = []
            for factors, target in zip(matrix.tolist(), targets):
                terms = [(factor, value) for factor, value in zip(factors, values) if factor]
                terms.sort(key=lambda term: term[0] != 1)  # a first factor of 1 costs nothing
                total = terms[0][1] * terms[0][0]
                for factor, value in terms[1:]:
                    total = self.multiply_add(value, factor, total)
                (target + channel).store(words.rounded(total, target.element_type))
                totals.append(total)
            if checked:  # 0 times anything but a finite number is NaN
                total = sum(totals[1:], totals[0])
                self._nan_probe.set(self.multiply_add(total, 0, self._nan_probe.get()))

    def product(
        self,
        a: Pointer,
        steps: tuple[Any, Any],
        b: Pointer,
        c: Pointer,
        shape: tuple[IRValue, IRValue, int],
        accumulates: bool,
    ) -> None:
        """c = a @ b, of `shape` (rows, depth, columns). `steps` are a's; the others are dense."""
        (count, depth, width), lanes = shape, self.lanes

        def tile(top: IRValue, height: int) -> None:
            rows = [(top + n).at_most(count - 1) for n in range(height)]
            sources = [a + row * steps[0] for row in rows]
            pointers = [c + row * width + n for row in rows for n in range(0, width, lanes)]
            sums = tiles.zeros(self, "float", len(pointers))
            tiles.multiply(sources, b, sums, depth, lambda d: d * steps[1])
            totals = [total.get() for total in sums]
            if accumulates:
                totals = [pointer.load(lanes) + total for pointer, total in zip(pointers, totals)]
            for pointer, total in zip(pointers, totals):
                pointer.store(total)

        tiles.for_each_tile(count, width // lanes, tile)
