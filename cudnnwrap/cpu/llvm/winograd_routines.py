"""The routines that `winograd_schedules.py` chooses from.

Each is compiled for a type, a tile's side and the widths of its panels, and serves any shape.
"""

from typing import Any, NamedTuple

from cudnnwrap.cpu.llvm import tiles
from cudnnwrap.cpu.llvm.arithmetic import convert
from cudnnwrap.cpu.llvm.axes import generic_routine
from cudnnwrap.cpu.llvm.builder import SIZES, IRValue, LocalVariable, Pointer, unravel
from cudnnwrap.cpu.llvm.winograd_transforms import TileAddresses, WinogradRoutine

PAD = 16
"""Elements between arrays that are read together, so that they map to different cache sets."""


class ForwardLayout(NamedTuple):
    """Where transformed values lie. The steps are those between components.

    Inputs are (component, tile, channel), and filters are (panel, component, channel, filter).
    """

    block: Any
    """The tiles that are multiplied together."""
    depth: Any
    """The channels that are multiplied together."""
    input_step: Any
    filter_step: Any
    result_step: Any


class _Forward(WinogradRoutine):
    """A routine of a forward convolution or a data gradient, for panels of `width` filters.

    A thread's scratch starts with the results of a block, and `after_results` is the rest.
    """

    def __init__(self, element_type: str, side: int, width: int) -> None:
        super().__init__(element_type, side)
        self.layout = ForwardLayout(*self.arguments.numbers(len(ForwardLayout._fields)))
        self._width = width
        self.after_results = self.private + self.components * self.layout.result_step

    def panel_at(self, panel: IRValue) -> Pointer:
        """Where a panel is, when all filters are transformed up front."""
        offset: IRValue = panel * self.components * self.layout.filter_step
        return self.shared + offset

    def inputs(self, tile: IRValue, n: IRValue, target: Pointer) -> None:
        """Transforms a tile of x into place `n` of the block at `target`."""
        channels = self.tiling.channels
        place = self.tile_at(target + n * channels, self.layout.input_step)
        self.from_x(self.a, tile, place, channels)

    def filters(self, panel: IRValue, first: IRValue, target: Pointer, flipped: bool) -> None:
        """Transforms a panel's filters, for one vector's worth of channels from `first` on."""
        tiling, lanes, width = self.tiling, self.lanes, self._width
        taps = self.local("float", lanes, 9 * width)
        with self.loop(0, width, lanes) as column, self.loop(0, 9) as tap:
            k = panel * width + column
            if flipped:
                start, step = (first * 9 + 8 - tap) * tiling.filters + k, 9 * tiling.filters
            else:
                start, step = (k * 9 + tap) * tiling.channels + first, 9 * tiling.channels
            line, vectors = self.b + start, []
            for _ in range(lanes):  # too far apart for the processor's own prefetcher
                vectors.append(convert(line.load(lanes), "float"))
                (line + (width if flipped else 2 * lanes)).prefetch()
                line += step
            for n, vector in enumerate(vectors if flipped else tiles.transposed(vectors)):
                (taps + (tap * lanes + n) * width + column).store(vector)
        size = lanes * width
        self.transform(
            self.matrices.filter,
            lambda i, j: taps + (i * 3 + j) * size,
            self.tile_at(target, self.layout.filter_step),
            size,
        )

    def multiply(self, inputs: Pointer, filters: Pointer, count: IRValue, adds: bool) -> None:
        """The results of `count` tiles. With `adds`, they are added to those that are there."""
        layout = self.layout
        with self.loop(0, self.components) as component:
            a, b = inputs + component * layout.input_step, filters + component * layout.filter_step
            c = self.private + component * layout.result_step
            self.product(
                a, (self.tiling.channels, 1), b, c, (count, layout.depth, self._width), adds
            )

    def results(self, first: IRValue, count: IRValue, panel: IRValue) -> None:
        """Transforms a block's products back, into a panel of y's channels."""
        with self.loop(0, count) as n:
            source = self.tile_at(self.private + n * self._width, self.layout.result_step)
            self.to_y(self.c + panel * self._width, first + n, source, self._width)
            self.apply_epilogue(first + n, panel * self._width, self._width)


@generic_routine
def all_inputs(element_type: str, side: int) -> WinogradRoutine:
    code = _Forward(element_type, side, 0)
    with code.loop(*code.item_range(code.tiling.count)) as n:
        code.inputs(n, n, code.shared)
    return code


@generic_routine
def by_panels(element_type: str, side: int, width: int, flipped: bool) -> WinogradRoutine:
    code = _Forward(element_type, side, width)
    tiling, layout, filters = code.tiling, code.layout, code.after_results
    with code.loop(*code.item_range(tiling.filters // width)) as panel:
        code.private.clear(SIZES["float"] * code.components * layout.result_step)
        with code.loop(0, tiling.channels, layout.depth) as start:
            with code.loop(0, layout.depth, code.lanes) as channel:
                code.filters(panel, start + channel, filters + channel * width, flipped)
            code.multiply(code.shared + start, filters, tiling.count, adds=True)
        code.results(code.constant(0, "i64"), tiling.count, panel)
    return code


@generic_routine
def all_filters(element_type: str, side: int, width: int, flipped: bool) -> WinogradRoutine:
    code = _Forward(element_type, side, width)
    counts = [code.tiling.filters // width, code.tiling.channels // code.lanes]
    with code.loop(*code.item_range(counts[0] * counts[1])) as item:
        panel, number = unravel(item, counts)
        first = number * code.lanes
        code.filters(panel, first, code.panel_at(panel) + first * width, flipped)
    return code


@generic_routine
def by_blocks(element_type: str, side: int, width: int) -> WinogradRoutine:
    code = _Forward(element_type, side, width)
    with code.each_block(code.layout.block) as (first, count):
        with code.loop(0, count) as n:
            code.inputs(first + n, n, code.after_results)
        with code.loop(0, code.tiling.filters // width) as panel:
            code.multiply(code.after_results, code.panel_at(panel), count, adds=False)
            code.results(first, count, panel)
    return code


class GradientLayout(NamedTuple):
    """Transformed x and dy are (component, panel, tile, channel), with x's panels first."""

    block: Any
    """The tiles that are transformed together."""
    step: Any
    """Between their components."""
    copies: Any
    """How many partial sums of dw there are."""


class _Gradient(WinogradRoutine):
    """A routine of a filter gradient, for patches of `columns` channels by `rows` filters."""

    def __init__(self, element_type: str, side: int, columns: int, rows: int) -> None:
        super().__init__(element_type, side)
        self.layout = GradientLayout(*self.arguments.numbers(len(GradientLayout._fields)))
        self._widths = columns, rows
        self._panels = self.tiling.channels // columns, self.tiling.filters // rows
        self.patches, self.patch_step = self._panels[0] * self._panels[1], columns * rows + PAD
        self.patch_size = self.components * self.patch_step

    def inputs(self, tile: IRValue, n: IRValue, target: Pointer) -> None:
        """Transforms a tile of x and of dy into place `n` of the block at `target`."""
        block, step, _ = self.layout
        sides = zip((self.from_x, self.from_y), (self.a, self.b), self._widths, self._panels)
        for transform, image, width, panels in sides:
            with self.loop(0, panels) as panel:
                destination = self.tile_at(target + (panel * block + n) * width, step)
                transform(image + panel * width, tile, destination, width)
            target += block * width * panels

    def multiply(
        self, inputs: Pointer, count: IRValue, patch: IRValue, sums: Pointer, adds: bool
    ) -> None:
        """One component of a patch, summed over `count` tiles. `adds` keeps what `sums` holds."""
        (columns, rows), (left, top) = self._widths, unravel(patch, self._panels)
        a = inputs + (top * rows + self.tiling.channels) * self.layout.block
        b = inputs + left * columns * self.layout.block
        self.product(a, (1, rows), b, sums, (self.constant(rows, "i64"), count, columns), adds)

    def to_w(self, patch: IRValue, row: IRValue, source: TileAddresses) -> None:
        """Transforms one filter of a patch back, into dw."""
        (columns, rows), (left, top) = self._widths, unravel(patch, self._panels)
        channels = self.tiling.channels
        start = self.c + (top * rows + row) * (9 * channels) + left * columns
        self.transform(
            self.matrices.filter.T, source, lambda i, j: start + (i * 3 + j) * channels, columns
        )


@generic_routine
def all_tiles(element_type: str, side: int, columns: int, rows: int) -> WinogradRoutine:
    code = _Gradient(element_type, side, columns, rows)
    with code.loop(*code.item_range(code.tiling.count)) as n:
        code.inputs(n, n, code.shared)
    return code


@generic_routine
def by_patches(element_type: str, side: int, columns: int, rows: int) -> WinogradRoutine:
    code = _Gradient(element_type, side, columns, rows)
    with code.loop(*code.item_range(code.patches)) as patch:
        with code.loop(0, code.components) as component:
            inputs = code.shared + component * code.layout.step
            sums = code.private + component * code.patch_step
            code.multiply(inputs, code.tiling.count, patch, sums, adds=False)
        with code.loop(0, rows) as row:
            code.to_w(patch, row, code.tile_at(code.private + row * columns, code.patch_step))
    return code


@generic_routine
def into_copies(element_type: str, side: int, columns: int, rows: int) -> WinogradRoutine:
    """Each part adds up its blocks in its own copy of all patches."""
    code = _Gradient(element_type, side, columns, rows)
    size = code.patches * code.patch_size
    copy = code.shared + code.part * size
    copy.clear(SIZES["float"] * size)
    with code.each_block(code.layout.block) as (first, count):
        with code.loop(0, count) as n:
            code.inputs(first + n, n, code.private)
        with code.loop(0, code.components) as component, code.loop(0, code.patches) as patch:
            inputs = code.private + component * code.layout.step
            sums = copy + patch * code.patch_size + component * code.patch_step
            code.multiply(inputs, count, patch, sums, adds=True)
    return code


@generic_routine
def join_copies(element_type: str, side: int, columns: int, rows: int) -> WinogradRoutine:
    """Adds up the parts' copies, and transforms the sums into dw."""
    code = _Gradient(element_type, side, columns, rows)
    totals = code.local("float", code.lanes, code.components * columns // code.lanes)
    with code.loop(*code.item_range(code.patches * rows)) as item:
        patch, row = item // rows, item % rows
        with code.loop(0, code.components) as component:
            total = LocalVariable(code.constant(0, "float", columns))
            with code.loop(0, code.layout.copies) as copy:
                sums = code.shared + (copy * code.patches + patch) * code.patch_size
                term = (sums + component * code.patch_step + row * columns).load(columns)
                total.set(total.get() + term)
            (totals + component * columns).store(total.get())
        code.to_w(patch, row, code.tile_at(totals, columns))
    return code
