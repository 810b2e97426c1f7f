"""Strided matrices inside a routine: their copies, transposes and products, a vector at a time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from cudnnwrap.cpu.llvm import panels, tiles, words
from cudnnwrap.cpu.llvm.arithmetic import convert
from cudnnwrap.cpu.llvm.builder import SIZES, IRValue, Pointer
from cudnnwrap.cpu.llvm.words import PAIR

Store = Callable[[Any, Any, IRValue, IRValue | None], None]
"""Takes a row, a first column, a vector, and the mask of its lanes if not all count."""


@dataclass(frozen=True)
class Matrix:
    """Its strides are in elements. Values of a half type are loaded as floats.

    A *tile* is a matrix in scratch memory, with contiguous rows of whole vectors.
    """

    start: Pointer
    down: Any
    across: Any = None
    """None if the rows are contiguous."""

    @property
    def _computed_as(self) -> str:
        return "double" if self.start.element_type == "double" else "float"

    @property
    def lanes(self) -> int:
        return tiles.lanes_of(self._computed_as)

    def at(self, row: Any, column: Any) -> Pointer:
        along = column if self.across is None else column * self.across
        offset: IRValue | int = row * self.down + along
        return self.start + offset

    def from_row(self, row: IRValue) -> "Matrix":
        return replace(self, start=self.at(row, 0))

    def from_column(self, column: IRValue) -> "Matrix":
        return replace(self, start=self.at(0, column))

    def transposed(self) -> "Matrix":
        return Matrix(self.start, 1 if self.across is None else self.across, self.down)

    def _vector(self, row: Any, column: Any) -> Pointer:
        if self.across is not None:
            column = self.start.address.code.vector("i64", range(self.lanes)) + column
        return self.at(row, column)

    def load(self, row: Any, column: Any, mask: IRValue | None = None) -> IRValue:
        return convert(self._vector(row, column).load(self.lanes, mask), self._computed_as)

    def store(self, row: Any, column: Any, value: IRValue, mask: IRValue | None = None) -> None:
        self._vector(row, column).store(convert(value, self.start.element_type), mask)

    def clear(self, rows: IRValue, columns: int) -> None:
        """Its rows must be contiguous."""
        with rows.code.loop(0, rows) as row:
            self.at(row, 0).clear(columns * SIZES[self.start.element_type])

    def _mask(self, column: Any, columns: Any) -> IRValue | None:
        """The lanes of the vector from `column` on that exist, or None if all surely do."""
        if isinstance(columns, int) and not columns % self.lanes:
            return None
        return tiles.first_lanes(self.start.address.code, columns - column, self.lanes)

    def copy_into(self, tile: "Matrix", rows: IRValue, columns: int, scale: float = 1.0) -> None:
        with rows.code.loop(0, rows) as row, rows.code.loop(0, columns, self.lanes) as column:
            tile.store(row, column, self.load(row, column, self._mask(column, columns)) * scale)

    def transpose_into(
        self, tile: "Matrix", rows: IRValue, columns: Any, scale: float = 1.0
    ) -> None:
        """The last row is repeated to fill a vector, and the last square is stored whole."""
        code, lanes = rows.code, self.lanes
        with code.loop(0, rows, lanes) as top, code.loop(0, columns, lanes) as left:
            mask = self._mask(left, columns)
            square = [self.load((top + n).at_most(rows - 1), left, mask) for n in range(lanes)]
            for n, line in enumerate(tiles.transposed(square)):
                tile.store(left + n, top, line * scale)

    def paired_rows(self, room: Pointer, rows: IRValue, columns: Any) -> "Matrix":
        """A tile's copy, in which each two rows are one row of pairs."""
        code, copy = rows.code, Matrix(room, self.down)
        with code.loop(0, words.count(rows, PAIR)) as n, code.loop(0, columns, self.lanes) as left:
            line = partial(self.load, column=left)
            copy.at(n, left).store(panels.from_lines(line, n, rows, PAIR))
        return copy

    def paired_along_rows(self, room: Pointer, rows: Any, columns: IRValue) -> "Matrix":
        """A tile's copy, in which each two columns are one column of pairs."""
        copy = Matrix(room, self.down)
        with columns.code.loop(0, rows) as row:
            panels.round_run(self.at(row, 0), copy.at(row, 0), columns)
        return copy

    def fill_from_transpose(
        self, tile: "Matrix", rows: IRValue, columns: Any, store: Store, scale: float = 1.0
    ) -> None:
        """The inverse of `transpose_into`. `store` writes to this matrix, row after row."""
        code, lanes = rows.code, self.lanes
        lines = Matrix(code.local(self._computed_as, lanes, lanes), lanes)
        with code.loop(0, rows, lanes) as top, code.loop(0, columns, lanes) as left:
            square = [tile.load(left + n, top) for n in range(lanes)]
            for n, line in enumerate(tiles.transposed(square)):
                lines.store(n, 0, line)
            with code.loop(0, (rows - top).at_most(lanes)) as row:
                store(top + row, left, lines.load(row, 0) * scale, self._mask(left, columns))


def add_to(total: Matrix) -> Store:
    def add(row: Any, column: Any, value: IRValue, mask: IRValue | None) -> None:
        total.store(row, column, total.load(row, column, mask) + value, mask)

    return add


def scaled(store: Store, scale: float) -> Store:
    return lambda row, column, value, mask: store(row, column, value * scale, mask)


def in_pairs(
    a: Matrix, b: Matrix, rows: Any, depth: Any, columns: Any, *room: Pointer
) -> tuple[Matrix, Matrix, IRValue]:
    """Rounds the factors of a `product` to pairs of bfloat16, and gives those with their depth.

    Each is a tile or the transpose of one, and has `room` of that tile's size.
    """
    code = a.start.address.code
    (depth,) = code.broadcast(depth)
    left, right = (start.retyped(PAIR) for start in room)
    if a.across is None:
        a = a.paired_along_rows(left, rows, depth)
    else:
        a = Matrix(a.start, a.across).paired_rows(left, depth, rows).transposed()
    return a, b.paired_rows(right, depth, columns), words.count(depth, PAIR)


def product(a: Matrix, b: Matrix, rows: Any, depth: Any, columns: Any, store: Store) -> None:
    """Store `a @ b`, for a tile b. It reads up to a few rows beyond the last of a.

    If `columns` is known only at run time, whole vectors are stored.
    """
    code, lanes, most = a.start.address.code, b.lanes, tiles.max_vectors()
    rows, depth = code.broadcast(rows, depth)
    step = 1 if a.across is None else a.across

    def panel(left: Any, vectors: int, last_mask: IRValue | None = None) -> None:
        def tile(top: IRValue, height: int) -> None:
            totals = tiles.zeros(code, b.start.element_type, height * vectors)
            sources = [a.at(top + n, 0) for n in range(height)]
            tiles.multiply(sources, b.at(0, left), totals, depth, lambda d: d * step, pitch=b.down)
            for row in range(height):
                with code.when(top + row < rows):
                    for n, total in enumerate(totals[row * vectors :][:vectors]):
                        mask = last_mask if n == vectors - 1 else None
                        store(top + row, left + n * lanes, total.get(), mask)

        tiles.for_each_tile(rows, vectors, tile)

    is_known = isinstance(columns, int)
    covered = columns if is_known else (columns + (lanes - 1)) & -lanes
    in_wide_panels = covered // (most * lanes) * (most * lanes)
    if not is_known or in_wide_panels:
        with code.loop(0, in_wide_panels, most * lanes) as left:
            panel(left, most)
    if not is_known:
        with code.loop(in_wide_panels, columns, lanes) as left:
            panel(left, 1)
    elif rest := columns - in_wide_panels:
        mask = tiles.first_lanes(code, rest % lanes, lanes) if rest % lanes else None
        panel(in_wide_panels, -(-rest // lanes), mask)
