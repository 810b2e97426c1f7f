"""The routines that replace one part of the tiled product, and the sum after a split depth."""

from cudnnwrap.cpu.llvm import panels, tiles, words
from cudnnwrap.cpu.llvm.arithmetic import convert
from cudnnwrap.cpu.llvm.axes import Arguments, generic_routine
from cudnnwrap.cpu.llvm.builder import IRValue, LocalVariable, Pointer
from cudnnwrap.cpu.llvm.gemm_routines import TiledProduct
from cudnnwrap.cpu.llvm.thread_pool import Routine
from cudnnwrap.cpu.llvm.words import Types

_COLUMNS_AT_ONCE = 4
"""A dot product reads so many columns side by side, so that additions need not wait."""
_GROUPED_TOTALS, _MOST_GROUPED_ROWS = 12, 4
"""A grouped product loads a for each total, so larger tiles would only run out of registers."""


class _GroupedProduct(TiledProduct):
    """A product in which a has the columns too: they are the groups of a depthwise convolution."""

    _TABLES = "acb", "abc"

    def __init__(self, types: Types, gathers: bool) -> None:
        self._gathers = gathers
        """Whether the columns are not contiguous in a."""
        super().__init__(types)

    def _strip_of_a(self) -> tuple[Pointer, Pointer]:
        # No strip is packed, so its place holds the zeros that stand for the padding.
        self._strip.store(self.constant(0, self._types.word, self._lanes * tiles.max_vectors()))
        return self._a, self._rows_in_a + self._first

    def _all_tiles(self, vectors: int) -> None:
        height = min(_GROUPED_TOTALS // vectors, _MOST_GROUPED_ROWS)
        with self.loop(0, self._height, height) as top:
            self._tile(top, height, vectors)

    def _add_products(
        self, top: IRValue, height: int, vectors: int, totals: list[LocalVariable]
    ) -> None:
        (sources, offset), lanes = self._rows_of_a(top, height, vectors), self._lanes

        sizes, (rows,), (depths,) = self._blocking, self._codes_of_rows, self._codes_of_depth
        codes = [(rows + self._first + top + n).load() + sizes.border_origin for n in range(height)]

        def add(last_mask: IRValue | None) -> None:
            def load(row: int, d: IRValue, start: Pointer) -> list[IRValue]:
                if self._gathers:
                    columns = [self.vector("i64", range(lanes)) + n * lanes for n in range(vectors)]
                    starts = [start + x * sizes.column_step_in_a for x in columns]
                else:
                    code = (depths + d).load() + codes[row]
                    start = start.where((code & sizes.border_mask).equals(0), self._strip)
                    starts = [start + n * lanes for n in range(vectors)]
                masks = [*[None] * (vectors - 1), last_mask]
                return [convert(x.load(lanes, m), self._types.word) for x, m in zip(starts, masks)]

            tiles.multiply(sources, self._panel, totals, self._depth, offset, load)

        self._with_last_mask(self._in_last(vectors), add)


class _DotProducts(TiledProduct):
    """For few rows, if both factors are contiguous along the depth.

    Vectors run along the depth, so b is read where it is, in the order of its memory.
    """

    def _pack_panel(self) -> None:
        pass

    def _tabulate_steps(self) -> None:
        pass

    def _strip_of_a(self) -> tuple[Pointer, Pointer]:
        return self._a, self._rows_in_a + self._first

    def _multiply_strip(self) -> None:
        lanes, step = self._lanes, self._blocking.column_step
        b = self._line_of_b(0)
        with self.loop(0, self._columns, lanes) as left, self.loop(0, self._height) as row:
            a = self._a + (self._rows_in_a + self._first + row).load() + self._depth_in_a.load()
            columns = [b + (left + n).at_most(self._columns - 1) * step for n in range(lanes)]
            totals = []
            for n in range(0, lanes, _COLUMNS_AT_ONCE):
                totals += self._dots(a, columns[n : n + _COLUMNS_AT_ONCE])
            self._store(row, [LocalVariable(tiles.sums_of_lanes(totals))], 1, left)

    def _dots(self, a: Pointer, columns: list[Pointer]) -> list[IRValue]:
        """For each column, a vector whose lanes add up to its product with a."""
        word = self._types.word
        totals = tiles.zeros(self, word, len(columns))
        later = self._blocking.column_step * self._lanes

        def vector(d: IRValue, rest: IRValue | None) -> None:
            x = panels.from_run(a + d, word, rest)
            for column, total in zip(columns, totals):
                (column + d + later).prefetch(level=2)
                y = panels.from_run(column + d, word, rest)
                total.set(words.multiply_add(x, y, total.get()))

        panels.in_vectors(self._depth, panels.run_length(word), vector)
        return [total.get() for total in totals]


class _AllPanels(TiledProduct):
    """Only packs b, and into c, for a product that `is_packed`."""

    def _block(self) -> None:
        with self._each_panel():
            self._panel = self.operand(2, self._types.word) + self._in_packed
            self._pack_panel()


grouped_product, dot_products = generic_routine(_GroupedProduct), generic_routine(_DotProducts)
all_panels = generic_routine(_AllPanels)


@generic_routine
def sum_of_partials(element_type: str) -> Routine:
    """A routine of (partials, c), which adds up dense arrays of (lines, columns) into c's layout.

    It takes how many arrays, lines and columns there are, the stride of the columns in c, and
    the axes of the lines.
    """
    code, total_type = Routine(1), words.total_type(element_type)
    lanes = tiles.lanes_of(total_type)
    arguments = Arguments(code)
    (splits, lines, columns, step), axes = arguments.numbers(4), arguments.axes()
    partials, c = code.operand(0, total_type), code.operand(1, element_type)
    with code.loop(*code.item_range(lines)) as line:
        row = c + axes.offsets(line, "c")[0]
        with code.loop(0, columns, lanes) as column:
            mask = tiles.first_lanes(code, (columns - column).at_most(lanes), lanes)
            total = LocalVariable(code.constant(0, "double", lanes))  # there may be thousands
            with code.loop(0, splits) as split:
                term = (partials + ((split * lines + line) * columns + column)).load(lanes, mask)
                total.set(total.get() + convert(term, "double"))
            result = convert(convert(total.get(), total_type), element_type)
            with code.when(step.equals(1)):
                (row + column).store(result, mask)
            with code.when(step.differs(1)):
                (row + column * step + code.vector("i64", range(lanes)) * step).store(result, mask)
    return code
