"""The machine code of `gemm.py`. Each routine is compiled once for a type, and takes any shape."""

from collections.abc import Callable
from typing import Any, NamedTuple

from cudnnwrap.cpu.llvm import tiles
from cudnnwrap.cpu.llvm.arithmetic import convert
from cudnnwrap.cpu.llvm.axes import REPEATS, Arguments, shared
from cudnnwrap.cpu.llvm.builder import IRValue, LocalVariable, Pointer, unravel
from cudnnwrap.cpu.llvm.thread_pool import Routine

MAX_ROWS_PER_ITEM = 480
"""An item packs each panel of b once for all its rows, so more rows make packing cheaper."""
MAX_BLOCK_DEPTH = 1152
"""The most rows of a packed panel."""


class Blocking(NamedTuple):
    """The numbers of a `tiled_product`. The axes of the batch, the rows and the depth follow."""

    splits: Any
    batch: Any
    row_blocks: Any
    panels: Any
    """An item of work is one of each of those four."""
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


class _TiledProduct(Routine):
    """A blocked product, as in BLIS: packs a panel of b's columns, and multiplies tiles by it.

    Its operands are a, b, c, and scratch for a panel on each thread. An item of work is a block of
    rows, times one panel, over one of `splits` ranges of the depth. Each range has a c of its own.
    """

    def __init__(self, element_type: str) -> None:
        super().__init__(1)
        arguments, self._lanes = Arguments(self), tiles.lanes_of(element_type)
        self._blocking = sizes = Blocking(*arguments.numbers(len(Blocking._fields)))
        batch, rows, depth = (arguments.axes() for _ in range(3))
        a, b, c, scratch = (self.operand(number, element_type) for number in range(4))
        self._panel = scratch + self.thread * sizes.block_depth * sizes.width
        items = sizes.splits * sizes.batch * sizes.row_blocks * sizes.panels
        all_tiles = (sizes.rows + sizes.height - 1) // sizes.height
        with self.loop(*self.item_range(items)) as item:
            split, sample, block, panel = unravel(item, sizes[:4])
            column = panel * sizes.width
            self._columns = (sizes.columns - column).at_most(sizes.width)
            a, b, c = (x + at for x, at in zip((a, b, c), batch.offsets(sample, "abc")))
            self._a, self._b = a + column * sizes.column_step_in_a, b + column * sizes.column_step
            self._c = c + column + split * sizes.batch * sizes.rows * sizes.columns
            top, bottom = (
                (block + n) * all_tiles // sizes.row_blocks * sizes.height for n in (0, 1)
            )
            self._rows = bottom.at_most(sizes.rows) - top
            self._rows_in_a, self._rows_in_c = rows.tables(top, self._rows, MAX_ROWS_PER_ITEM, "ac")
            begin, end = ((split + n) * sizes.depth // sizes.splits for n in (0, 1))
            with self.loop(begin, end, sizes.block_depth) as start:
                self._depth = (end - start).at_most(sizes.block_depth)
                tables = depth.tables(start, self._depth, MAX_BLOCK_DEPTH, "ab")
                self._depth_in_a, self._depth_in_b = tables
                self._accumulates = start > begin
                self._multiply_by_panel()

    def _multiply_by_panel(self) -> None:
        """Packs a panel, and multiplies by it in the code for its number of vectors."""
        sizes, lanes = self._blocking, self._lanes
        needed = (self._columns + (lanes - 1)) // lanes
        with self.when(sizes.transposes.differs(0)):
            self._pack_transposed(needed * lanes)
        with self.when(sizes.transposes.equals(0) & sizes.column_step.differs(1)):
            self._pack_gathered(needed * lanes)
        for vectors in range(1, tiles.max_vectors() + 1):
            with self.when(needed.equals(vectors)):
                self._multiply_rows(vectors)

    def _multiply_rows(self, vectors: int) -> None:
        with self.when(self._blocking.column_step.equals(1)):
            self._with_last_mask(vectors, lambda mask: self._pack(vectors, mask))
        tiles.for_each_tile(
            self._rows, vectors, lambda top, height: self._tile(top, height, vectors)
        )

    def _last_mask(self, vectors: int) -> IRValue:
        """The lanes of a panel's last vector that are columns of the product."""
        return tiles.first_lanes(self, self._columns - (vectors - 1) * self._lanes, self._lanes)

    def _with_last_mask(self, vectors: int, emit: Callable[[IRValue | None], None]) -> None:
        """Emits code with that mask and without, since masks are slow on some processors."""
        is_full = self._columns.equals(vectors * self._lanes)
        with self.when(is_full):
            emit(None)
        with self.when(is_full ^ 1):
            emit(self._last_mask(vectors))

    def _tile(self, top: IRValue, height: int, vectors: int) -> None:
        """Writes a tile to c. After the first block of the depth, it adds to what is there."""
        lanes = self._lanes
        rows = [self._c + (self._rows_in_c + top + n).load() for n in range(height)]
        targets = [row + n * lanes for row in rows for n in range(vectors)]
        for target in targets:
            target.prefetch()
        totals = tiles.zeros(self, self._panel.element_type, len(targets))
        self._add_products(top, height, vectors, totals)

        def masks(last: IRValue | None) -> list[IRValue | None]:
            return [*[None] * (vectors - 1), last] * height

        def store(last_mask: IRValue | None) -> None:
            for target, total, mask in zip(targets, totals, masks(last_mask)):
                target.store(total.get(), mask)

        # All loads come before the stores, since the last row may be repeated.
        with self.when(self._accumulates):
            for target, total, mask in zip(targets, totals, masks(self._last_mask(vectors))):
                total.set(total.get() + target.load(lanes, mask))
        self._with_last_mask(vectors, store)

    def _add_products(
        self, top: IRValue, height: int, vectors: int, totals: list[LocalVariable]
    ) -> None:
        sources, offset = self._rows_of_a(top, height, 1)
        tiles.multiply(sources, self._panel, totals, self._depth, offset)

    def _rows_of_a(
        self, top: IRValue, height: int, vectors: int
    ) -> tuple[list[Pointer], Callable[[IRValue], IRValue]]:
        """A tile's rows, and the function from a step of the depth to its offset in them.

        Each step also prefetches `vectors` for a later tile, from one of its rows in turn.
        """
        later = self._rows_in_a + (top + self._blocking.ahead).at_most(self._rows - 1)

        def offset(d: IRValue) -> IRValue:
            at = (self._depth_in_a + d).load()
            line = self._a + (later + d % REPEATS).load() + at
            for n in range(vectors):
                (line + n * self._lanes).prefetch()
            return at

        return [self._a + (self._rows_in_a + top + n).load() for n in range(height)], offset

    def _pack(self, vectors: int, last_mask: IRValue | None) -> None:
        """Copies rows of b that are contiguous into the dense panel."""
        lanes = self._lanes
        with self.loop(0, self._depth) as d:
            line, later = (self._b + (self._depth_in_b + d + n).load() for n in (0, REPEATS))
            for n in range(vectors):
                (later + n * lanes).prefetch()
                value = (line + n * lanes).load(lanes, last_mask if n == vectors - 1 else None)
                (self._panel + d * (vectors * lanes) + n * lanes).store(value)

    def _pack_gathered(self, width: IRValue) -> None:
        """`_pack` for a b that is contiguous in neither direction."""
        lanes, step = self._lanes, self._blocking.column_step
        with self.loop(0, width, lanes) as first:
            mask = tiles.first_lanes(self, self._columns - first, lanes)
            columns = (self.vector("i64", range(lanes)) + first) * step
            with self.loop(0, self._depth) as d:
                value = (self._b + (self._depth_in_b + d).load() + columns).load(lanes, mask)
                (self._panel + d * width + first).store(value)

    def _pack_transposed(self, width: IRValue) -> None:
        """`_pack` for a b that is contiguous along the depth. Transposes avoid slow gathers."""
        lanes, b = self._lanes, self._b + self._depth_in_b.load()
        with self.loop(0, width, lanes) as first, self.loop(0, self._depth, lanes) as d:
            mask = tiles.first_lanes(self, self._depth - d, lanes)
            columns = [(first + n).at_most(self._columns - 1) for n in range(lanes)]
            square = [(b + d + n * self._blocking.column_step).load(lanes, mask) for n in columns]
            for n, line in enumerate(tiles.transposed(square)):
                (self._panel + (d + n) * width + first).store(line)


class _GroupedProduct(_TiledProduct):
    """A product in which a has the columns too: they are the groups of a depthwise convolution."""

    def __init__(self, element_type: str, gathers: bool) -> None:
        self._gathers = gathers
        """Whether the columns are not contiguous in a."""
        super().__init__(element_type)

    def _add_products(
        self, top: IRValue, height: int, vectors: int, totals: list[LocalVariable]
    ) -> None:
        (sources, offset), lanes = self._rows_of_a(top, height, vectors), self._lanes

        def add(last_mask: IRValue | None) -> None:
            def load(start: Pointer, n: int) -> IRValue:
                mask = last_mask if n == vectors - 1 else None
                if not self._gathers:
                    return (start + n * lanes).load(lanes, mask)
                columns = self.vector("i64", range(n * lanes, (n + 1) * lanes))
                offsets: IRValue = columns * self._blocking.column_step_in_a
                return (start + offsets).load(lanes, mask)

            tiles.multiply(sources, self._panel, totals, self._depth, offset, load)

        self._with_last_mask(vectors, add)


tiled_product, grouped_product = shared(_TiledProduct), shared(_GroupedProduct)


@shared
def sum_of_partials(element_type: str) -> Routine:
    """A routine of (partials, c), which adds up dense arrays of (lines, columns) into c's layout.

    It takes how many arrays, lines and columns there are, the stride of the columns in c, and
    the axes of the lines.
    """
    code, lanes = Routine(1), tiles.lanes_of(element_type)
    arguments = Arguments(code)
    (splits, lines, columns, step), axes = arguments.numbers(4), arguments.axes()
    partials, c = (code.operand(number, element_type) for number in range(2))
    with code.loop(*code.item_range(lines)) as line:
        row = c + axes.offsets(line, "c")[0]
        with code.loop(0, columns, lanes) as column:
            mask = tiles.first_lanes(code, (columns - column).at_most(lanes), lanes)
            total = LocalVariable(code.constant(0, "double", lanes))  # there may be thousands
            with code.loop(0, splits) as split:
                term = (partials + ((split * lines + line) * columns + column)).load(lanes, mask)
                total.set(total.get() + convert(term, "double"))
            result = convert(total.get(), element_type)
            with code.when(step.equals(1)):
                (row + column).store(result, mask)
            with code.when(step.differs(1)):
                (row + column * step + code.vector("i64", range(lanes)) * step).store(result, mask)
    return code
