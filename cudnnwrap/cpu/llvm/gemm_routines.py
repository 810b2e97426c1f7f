"""The machine code of `gemm.py`. Each routine is compiled once for its types, for any shape."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from cudnnwrap.cpu.llvm import panels, tiles, words
from cudnnwrap.cpu.llvm.axes import REPEATS, Arguments, generic_routine
from cudnnwrap.cpu.llvm.builder import IRValue, LocalVariable, Pointer, unravel
from cudnnwrap.cpu.llvm.epilogue import EpilogueNumbers
from cudnnwrap.cpu.llvm.thread_pool import Routine
from cudnnwrap.cpu.llvm.words import PAIR, Types

MAX_ROWS_PER_ITEM = 480
"""An item packs each panel of b once for all its rows, so more rows make packing cheaper."""
MAX_BLOCK_DEPTH = 1152
"""The most rows of a packed panel."""
ROWS_PER_STRIP = 48
"""So many rows of a are packed together, and so many of c go to the epilogue together. It is a
multiple of the lanes, and of the height of every tall tile."""
IN_PLACE, BY_DEPTH, BY_ROWS = range(3)
"""How a is read: where it is, or packed from runs along the depth, or from runs along the rows."""
_OPERANDS = 4
_STEPS_IN_A_TABLE = MAX_BLOCK_DEPTH + REPEATS


class Blocking(NamedTuple):
    """The numbers of a `tiled_product`. The epilogue's follow, and then the three lists of axes."""

    splits: Any
    batch: Any
    row_blocks: Any
    column_blocks: Any
    """An item of work is one of each of those four."""
    panels: Any
    panels_per_item: Any
    """More than one share the packing of a."""
    rows: Any
    depth: Any
    columns: Any
    column_step: Any
    """The stride of the columns in b."""
    column_step_in_a: Any
    """0, except in a `grouped_product`."""
    transposes: Any
    """1 if b is contiguous along the depth, and not along the columns."""
    width: Any
    """The columns of a panel, a multiple of the lanes."""
    height: Any
    """A block of rows starts at a multiple of this."""
    block_depth: Any
    ahead: Any
    """How many rows ahead a is prefetched."""
    row_step: Any
    """The stride in a of the innermost axis of the rows."""
    border_origin: Any
    border_mask: Any
    """Those two are `Contraction.borders`."""
    reads_a: Any
    """IN_PLACE, BY_DEPTH or BY_ROWS."""
    is_contiguous: Any
    """1 if the innermost axis of those runs has a stride of 1."""
    strip_pitch: Any
    """The elements between the rows of a strip that is packed BY_DEPTH."""
    panel_size: Any
    """The words between whole panels, if all of b is packed beforehand."""
    private_bytes: Any
    """Of each thread's scratch. It starts with an item's panels."""
    strip_offset: Any
    sums_offset: Any
    sums_size: Any
    """The elements of one panel's sums."""


class TiledProduct(Routine):
    """A blocked product, as in BLIS: packs a panel of b's columns, and multiplies tiles by it.

    Its operands are a, b, c, scratch for each thread, and those of the epilogue. An item of work is
    a block of rows, times a few panels, over one of `splits` ranges of the depth. Each range has
    a c of its own. If `is_packed`, b holds all panels already.
    """

    _TABLES = "ac", "ab"
    """The strides of which it needs tables, along the rows and along the depth."""

    def __init__(self, types: Types, is_packed: bool = False) -> None:
        super().__init__(1)
        self._types, self._is_packed = types, is_packed
        self._lanes, self._per_word = tiles.lanes_of(types.word), words.depth_of(types.word)
        arguments = Arguments(self)
        self._blocking = sizes = Blocking(*arguments.numbers(len(Blocking._fields)))
        self._epilogue = EpilogueNumbers(*arguments.numbers(len(EpilogueNumbers._fields)))
        self._batch_axes, self._row_axes, self._depth_axes = (arguments.axes() for _ in range(3))
        scratch = self.operand(3, "i8") + self.thread * sizes.private_bytes
        self._own_panels = scratch.retyped(types.word)
        self._strip = (scratch + sizes.strip_offset).retyped(types.multiplied)
        self._own_sums = (scratch + sizes.sums_offset).retyped(types.total)
        """Where the sums wait for the next block of the depth, if c has a half type."""
        self._steps_in_a = self.local("i64", 0, 2 * _STEPS_IN_A_TABLE)
        items = sizes.splits * sizes.batch * sizes.row_blocks * sizes.column_blocks
        with self.loop(*self.item_range(items)) as item:
            self._item(*unravel(item, sizes[:4]))

    def _item(self, split: IRValue, sample: IRValue, block: IRValue, across: IRValue) -> None:
        sizes, types, per_word = self._blocking, self._types, self._per_word
        self._sample, self._first_panel = sample, across * sizes.panels_per_item
        in_a, self._in_b, self._in_c = self._batch_axes.offsets(sample, "abc")
        self._in_c += split * sizes.batch * sizes.rows * sizes.columns
        in_a += self._first_panel * sizes.width * sizes.column_step_in_a
        self._a = self.operand(0, types.factors) + in_a
        all_tiles = (sizes.rows + sizes.height - 1) // sizes.height
        self._top, bottom = (
            (block + n) * all_tiles // sizes.row_blocks * sizes.height for n in (0, 1)
        )
        self._rows = bottom.at_most(sizes.rows) - self._top
        tables = self._row_axes.tables(self._top, self._rows, MAX_ROWS_PER_ITEM, self._TABLES[0])
        self._rows_in_a, self._rows_in_c, *self._codes_of_rows = tables
        steps = words.count(sizes.depth, types.word)
        begin, end = ((split + n) * steps // sizes.splits * per_word for n in (0, 1))
        end = end.at_most(sizes.depth)
        with self.loop(begin, end, sizes.block_depth) as self._start:
            self._depth = (end - self._start).at_most(sizes.block_depth)
            self._steps = words.count(self._depth, types.word)
            most = MAX_BLOCK_DEPTH * per_word
            tables = self._depth_axes.tables(self._start, self._depth, most, self._TABLES[1])
            self._depth_in_a, self._depth_in_b, *self._codes_of_depth = tables
            self._accumulates = self._start > begin
            self._finishes = (self._start + self._depth).equals(end)
            self._block()

    @contextmanager
    def _each_panel(self) -> Iterator[None]:
        """A loop over the item's panels, for the current block of the depth."""
        sizes, types, lanes = self._blocking, self._types, self._lanes
        with self.loop(0, (sizes.panels - self._first_panel).at_most(sizes.panels_per_item)) as n:
            panel = self._first_panel + n
            column = panel * sizes.width
            self._columns = (sizes.columns - column).at_most(sizes.width)
            self._vectors = (self._columns + (lanes - 1)) // lanes
            self._b = self.operand(1, types.factors) + self._in_b + column * sizes.column_step
            self._left = self._in_c + column
            self._c = self.operand(2, types.result) + self._left
            self._sums = self._own_sums + n * sizes.sums_size
            self._in_packed = (self._sample * sizes.panels + panel) * sizes.panel_size
            self._in_packed += self._start // self._per_word * self._vectors * lanes
            self._panel = self._own_panels + n * (sizes.block_depth // self._per_word * sizes.width)
            if self._is_packed:
                self._panel = self.operand(1, types.word) + self._in_packed
            yield

    def _block(self) -> None:
        """The item's work on one block of the depth."""
        if not self._is_packed:
            with self._each_panel():
                self._pack_panel()
        self._tabulate_steps()
        with self.loop(0, self._rows, ROWS_PER_STRIP) as self._first:
            self._height = (self._rows - self._first).at_most(ROWS_PER_STRIP)
            self._factor = self._strip_of_a()
            with self._each_panel():
                self._multiply_strip()
                with self.when(self._finishes):
                    c, rows = self.operand(2, "i8"), self._rows_in_c + self._first
                    self._epilogue.call(_OPERANDS, c, rows, self._height, self._left, self._columns)

    def _each_width(self, emit: Callable[[int], None]) -> None:
        """Emits code for each number of vectors that a panel can have."""
        for vectors in range(1, tiles.max_vectors() + 1):
            with self.when(self._vectors.equals(vectors)):
                emit(vectors)

    def _multiply_strip(self) -> None:
        self._each_width(self._all_tiles)

    def _all_tiles(self, vectors: int) -> None:
        tiles.for_each_tile(
            self._height, vectors, lambda top, height: self._tile(top, height, vectors)
        )

    def _with_last_mask(self, columns: Any, emit: Callable[[IRValue | None], None]) -> None:
        """Emits code for a vector of so many columns. Masks can be slow, so a full one has none."""
        with self.when(columns >= self._lanes):
            emit(None)
        with self.when(columns < self._lanes):
            emit(tiles.first_lanes(self, columns, self._lanes))

    def _in_last(self, vectors: int) -> IRValue:
        """The columns in the panel's last vector."""
        columns: IRValue = self._columns - (vectors - 1) * self._lanes
        return columns

    def _tile(self, top: IRValue, height: int, vectors: int) -> None:
        for n in range(height):
            row = self._c + (self._rows_in_c + self._first + top + n).load()
            for vector in range(vectors):
                (row + vector * self._lanes).prefetch()
        totals = tiles.zeros(self, self._types.word, height * vectors)
        self._add_products(top, height, vectors, totals)
        self._store(top, totals, vectors)

    def _store(
        self, top: IRValue, totals: list[LocalVariable], vectors: int, left: Any = 0
    ) -> None:
        """Writes a tile. After the first block of the depth, it adds to the sums so far."""
        lanes, in_last, result = self._lanes, self._in_last(vectors) - left, self._types.result
        rows = [self._first + top + n for n in range(len(totals) // vectors)]

        def places(starts: list[Pointer]) -> list[Pointer]:
            return [start + left + n * lanes for start in starts for n in range(vectors)]

        def masks(last: IRValue | None) -> list[IRValue | None]:
            return [*[None] * (vectors - 1), last] * len(rows)

        def to_c(last_mask: IRValue | None) -> None:
            for target, total, mask in zip(targets, totals, masks(last_mask)):
                target.store(words.rounded(total.get(), result), mask)

        targets = sums = places([self._c + (self._rows_in_c + row).load() for row in rows])
        if result != self._types.total:
            sums = places([self._sums + row * self._blocking.width for row in rows])
        # All loads come before the stores, since the last row may be repeated.
        with self.when(self._accumulates):
            last_mask = tiles.first_lanes(self, in_last, lanes)
            for source, total, mask in zip(sums, totals, masks(last_mask)):
                total.set(total.get() + source.load(lanes, mask))
        if sums is targets:
            return self._with_last_mask(in_last, to_c)
        with self.when(self._finishes):
            self._with_last_mask(in_last, to_c)
        with self.when(self._finishes ^ 1):
            for target, total in zip(sums, totals):
                target.store(total.get())

    def _add_products(
        self, top: IRValue, height: int, vectors: int, totals: list[LocalVariable]
    ) -> None:
        sources, offset = self._rows_of_a(top, height, 1)
        later = None
        if self._is_packed:  # each tile fetches another vector from every row of the next panel
            turn = (self._first + top) // height % vectors
            later = self._panel + (self._steps * vectors + turn) * self._lanes
        tiles.multiply(sources, self._panel, totals, self._steps, offset, prefetched=later)

    def _tabulate_steps(self) -> None:
        """For each step, notes its offset in a row of a, and that of what the step prefetches.

        That is in a later tile, and in one of its rows in turn. A table takes no registers.
        """
        sizes, per_word = self._blocking, self._per_word
        counting = self.vector("i64", range(REPEATS))
        is_packed, by_rows = sizes.reads_a.differs(IN_PLACE), sizes.reads_a.equals(BY_ROWS)
        later = is_packed.select(0, (counting + sizes.ahead) * sizes.row_step)
        with self.loop(0, self._steps, REPEATS) as step:
            in_place = (self._depth_in_a + step * per_word).load(REPEATS * per_word)
            in_strip = (counting + step) * by_rows.select(ROWS_PER_STRIP * per_word, per_word)
            at = is_packed.select(in_strip, in_place.shuffled(range(0, in_place.lanes, per_word)))
            (self._steps_in_a + step).store(at)
            (self._steps_in_a + _STEPS_IN_A_TABLE + step).store(at + later)

    def _rows_of_a(
        self, top: IRValue, height: int, vectors: int
    ) -> tuple[list[Pointer], Callable[[IRValue], IRValue]]:
        """A tile's rows, and the function from a step to its offset in them.

        Each step also prefetches `vectors` for a later tile.
        """
        a, rows = self._factor
        sources = [a + (rows + top + n).load() for n in range(height)]

        def offset(step: IRValue) -> IRValue:
            if self._types.factors == a.element_type:  # otherwise packing has prefetched it
                line = sources[0] + (self._steps_in_a + _STEPS_IN_A_TABLE + step).load()
                for n in range(vectors):
                    (line + n * self._lanes).prefetch()
            return (self._steps_in_a + step).load()

        return sources, offset

    def _strip_of_a(self) -> tuple[Pointer, Pointer]:
        """Where tiles read a, and the offsets there of the strip's rows."""
        sizes, types, in_place = self._blocking, self._types, self._rows_in_a + self._first
        if types.factors == types.word:
            return self._a, in_place
        by_rows, is_packed = sizes.reads_a.equals(BY_ROWS), sizes.reads_a.differs(IN_PLACE)
        rows = self.local("i64", 0, ROWS_PER_STRIP + REPEATS)
        with self.when(is_packed):
            with self.loop(0, ROWS_PER_STRIP + REPEATS, REPEATS) as n:
                row = (self.vector("i64", range(REPEATS)) + n).at_most(self._height - 1)
                (rows + n).store(row * by_rows.select(self._per_word, sizes.strip_pitch))
            with self.when(by_rows):
                self._pack_by_rows()
            with self.when(by_rows ^ 1):
                self._pack_by_depth()
        if types.factors != types.multiplied:
            return self._strip, rows
        return self._strip.where(is_packed, self._a), rows.where(is_packed, in_place)

    def _pack_by_depth(self) -> None:
        """Copies each row of the strip, a run at a time. A run's last vector is stored whole."""
        word, sizes = self._types.word, self._blocking
        with self.loop(0, self._height) as row:
            source, later = (
                self._a + (self._rows_in_a + self._first + row + n).load() for n in (0, 2)
            )
            target = self._strip + row * sizes.strip_pitch

            def copy(at: IRValue, length: IRValue) -> None:
                offset = (self._depth_in_a + at).load()

                def vector(first: IRValue, rest: IRValue | None) -> None:
                    (later + offset + first).prefetch()
                    value = panels.from_run(source + offset + first, word, rest)
                    (target + at + first).retyped(word).store(value)

                panels.in_vectors(length, panels.run_length(word), vector)

            self._depth_axes.each_run(self._start, self._depth, copy, sizes.is_contiguous)
            if word == PAIR:
                (target + self._depth).store(self.constant(0, "bfloat"))

    def _pack_by_rows(self) -> None:
        """Packs the strip as a panel, whose columns are the rows of a."""
        word, lanes = self._types.word, self._lanes

        def copy(at: IRValue, length: IRValue) -> None:
            start = self._a + (self._rows_in_a + self._first + at).load()

            def vector(first: IRValue, rest: IRValue | None) -> None:
                mask, target = panels.mask_of(rest, lanes), self._strip.retyped(word) + at + first

                def line(d: IRValue) -> IRValue:
                    source: Pointer = start + first + (self._depth_in_a + d).load()
                    (source + ROWS_PER_STRIP).prefetch()
                    return source.load(lanes, mask)

                with self.loop(0, self._steps) as step:
                    value = panels.from_lines(line, step, self._depth, word)
                    (target + step * ROWS_PER_STRIP).store(value, mask)

            panels.in_vectors(length, lanes, vector)

        self._row_axes.each_run(self._top + self._first, self._height, copy)

    def _line_of_b(self, d: Any) -> Pointer:
        line: Pointer = self._b + (self._depth_in_b + d).load()
        return line

    def _pack_panel(self) -> None:
        sizes, lanes, width = self._blocking, self._lanes, self._vectors * self._lanes
        with self.when(sizes.transposes.differs(0)), self.loop(0, width, lanes) as first:
            b = self._line_of_b(0)
            panels.pack_columns(
                lambda n: b + (first + n).at_most(self._columns - 1) * sizes.column_step,
                self._depth,
                self._panel + first,
                width,
            )
        with self.when(sizes.transposes.equals(0) & sizes.column_step.differs(1)):
            self._pack_gathered(width)
        with self.when(sizes.column_step.equals(1)):
            self._each_width(
                lambda n: self._with_last_mask(self._in_last(n), lambda mask: self._pack(n, mask))
            )

    def _pack(self, vectors: int, last_mask: IRValue | None) -> None:
        """Copies rows of b that are contiguous into the dense panel."""
        lanes = self._lanes

        def line(d: IRValue, n: int) -> IRValue:
            now, later = (self._line_of_b(d + k) for k in (0, REPEATS))
            (later + n * lanes).prefetch()
            return (now + n * lanes).load(lanes, last_mask if n == vectors - 1 else None)

        with self.loop(0, self._steps) as step:
            values = [
                panels.from_lines(partial(line, n=n), step, self._depth, self._types.word)
                for n in range(vectors)
            ]
            for n, value in enumerate(values):
                (self._panel + step * (vectors * lanes) + n * lanes).store(value)

    def _pack_gathered(self, width: IRValue) -> None:
        """`_pack` for a b that is contiguous in neither direction."""
        lanes = self._lanes
        with self.loop(0, width, lanes) as first:
            columns = (self.vector("i64", range(lanes)) + first).at_most(self._columns - 1)
            offsets: IRValue = columns * self._blocking.column_step

            def line(d: IRValue) -> IRValue:
                return (self._line_of_b(d) + offsets).load()

            with self.loop(0, self._steps) as step:
                value = panels.from_lines(line, step, self._depth, self._types.word)
                (self._panel + step * width + first).store(value)


tiled_product = generic_routine(TiledProduct)
