"""The order of Winograd's transforms and products, and how the threads divide them."""

import math
from collections.abc import Callable

from cudnnwrap.cpu import threads
from cudnnwrap.cpu.llvm import tiles
from cudnnwrap.cpu.llvm.builder import IRValue, LocalVariable, Pointer, unravel
from cudnnwrap.cpu.llvm.thread_pool import NativeJob, count_parts
from cudnnwrap.cpu.llvm.winograd_transforms import (
    TileAddresses,
    Tiling,
    WinogradRoutine,
    panel_width,
)

_PAD = 16
"""Elements between arrays that are read together, so that they map to different cache sets."""
_MIN_ELEMENTS_PER_PART = 1 << 14
_TILES_PER_BLOCK, _TILES_PER_BLOCK_OF_SMALL_FILTERS = 48, 12
"""Enough to reuse each load of the filters. Small filters stay in the cache anyway."""
_SMALL_FILTERS = 64 * 64
"""In input channels times output channels."""

Bind = Callable[..., NativeJob]


def _block_of(count: int, wanted: int) -> int:
    """A block size near `wanted` tiles, with which all threads get the same number of blocks."""
    blocks_per_thread = -(-count // (wanted * threads.count()))
    return -(-count // (blocks_per_thread * threads.count()))


class ForwardSchedule:
    """The schedule of a forward convolution or a data gradient.

    With few tiles, all inputs are transformed first and each thread takes panels of filters.
    Otherwise all filters are, and each thread takes blocks of tiles.

    Transformed inputs are laid out as (component, tile, channel), and filters as (panel, component,
    channel, filter). `shared` and `private` are the elements of scratch for all threads and each.
    """

    def __init__(self, tiling: Tiling) -> None:
        self.tiling, self._width = tiling, panel_width(tiling.filters)
        self._few_tiles = tiling.count <= min(32, tiling.filters // 8)
        self._block = tiling.count
        if not self._few_tiles:
            is_small = tiling.channels * tiling.filters <= _SMALL_FILTERS
            wanted = _TILES_PER_BLOCK_OF_SMALL_FILTERS if is_small else _TILES_PER_BLOCK
            self._block = _block_of(tiling.count, wanted)
            rows = tiles.tile_rows(self._block, self._width // tiles.lanes_of("float"))
            self._block += -self._block % rows
        # With few tiles, a panel is transformed a few channels at a time, to stay in the cache.
        self._depth = math.gcd(tiling.channels, 64) if self._few_tiles else tiling.channels
        self._input_step, self._result_step = (
            self._block * n + _PAD for n in (tiling.channels, self._width)
        )
        self._filter_step = self._depth * self._width + _PAD
        inputs, panel = tiling.components * self._input_step, tiling.components * self._filter_step
        results = tiling.components * self._result_step
        if self._few_tiles:
            self.shared, self.private = inputs, results + panel
        else:
            self.shared, self.private = panel * tiling.filters // self._width, results + inputs

    def routines(self) -> list[Bind]:
        if self._few_tiles:
            return [self._all_inputs(), self._by_panels()]
        return [self._all_filters(), self._by_blocks()]

    def _all_inputs(self) -> Bind:
        tiling = self.tiling
        code = _routine(self, tiling.count, tiling.count * tiling.channels)
        with code.loop(*code.item_range(tiling.count)) as n:
            target = code.tile_at(code.shared + n * tiling.channels, self._input_step)
            code.from_x(code.a, n, target, tiling.channels)
        return code.end()

    def _by_panels(self) -> Bind:
        tiling, panels = self.tiling, self.tiling.filters // self._width
        code = _routine(self, panels, tiling.channels * tiling.filters)
        filters = code.private + tiling.components * self._result_step
        with code.loop(*code.item_range(panels)) as panel:
            code.private.clear(4 * tiling.components * self._result_step)
            with code.loop(0, tiling.channels, self._depth) as start:
                with code.loop(0, self._depth, code.lanes) as channel:
                    self._filters(code, panel, start + channel, filters + channel * self._width)
                self._multiply(code, code.shared + start, filters)
            self._results(code, code.constant(0, "i64"), panel)
        return code.end()

    def _all_filters(self) -> Bind:
        tiling, lanes = self.tiling, tiles.lanes_of("float")
        counts = [tiling.filters // self._width, tiling.channels // lanes]
        code = _routine(self, math.prod(counts), tiling.channels * tiling.filters)
        with code.loop(*code.item_range(math.prod(counts))) as item:
            panel, number = unravel(item, counts)
            target = code.shared + panel * (tiling.components * self._filter_step)
            self._filters(code, panel, number * lanes, target + number * (lanes * self._width))
        return code.end()

    def _by_blocks(self) -> Bind:
        tiling, blocks = self.tiling, -(-self.tiling.count // self._block)
        code = _routine(self, blocks, tiling.count * (tiling.channels + tiling.filters))
        inputs = code.private + tiling.components * self._result_step
        with code.loop(*code.item_range(blocks)) as block:
            first = block * self._block
            with code.loop(0, self._block) as n:
                tile = first + n
                target = code.tile_at(inputs + n * tiling.channels, self._input_step)
                code.from_x(code.a, tile, target, tiling.channels)
            with code.loop(0, tiling.filters // self._width) as panel:
                self._multiply(
                    code, inputs, code.shared + panel * (tiling.components * self._filter_step)
                )
                self._results(code, first, panel)
        return code.end()

    def _filters(
        self, code: WinogradRoutine, panel: IRValue, first: IRValue, target: Pointer
    ) -> None:
        """Transforms a panel's filters, for one vector's worth of channels from `first` on."""
        tiling, lanes, width = self.tiling, code.lanes, self._width
        taps = code.local("float", lanes, 9 * width)
        with code.loop(0, width, lanes) as column, code.loop(0, 9) as tap:
            k = panel * width + column
            if tiling.flipped:
                lines = [
                    code.b + ((first + n) * 9 + 8 - tap) * tiling.filters + k for n in range(lanes)
                ]
            else:
                lines = [
                    code.b + ((k + n) * 9 + tap) * tiling.channels + first for n in range(lanes)
                ]
            vectors = [line.load(lanes) for line in lines]
            for line in lines:  # too far apart for the processor's own prefetcher
                (line + (width if tiling.flipped else 2 * lanes)).prefetch()
            for n, vector in enumerate(vectors if tiling.flipped else tiles.transposed(vectors)):
                (taps + (tap * lanes + n) * width + column).store(vector)
        size = lanes * width
        code.transform(
            tiling.filter_transform,
            lambda i, j: taps + (i * 3 + j) * size,
            code.tile_at(target, self._filter_step),
            size,
        )

    def _multiply(self, code: WinogradRoutine, inputs: Pointer, filters: Pointer) -> None:
        shape = self._block, self._depth, self._width
        with code.loop(0, self.tiling.components) as component:
            a, b = inputs + component * self._input_step, filters + component * self._filter_step
            c = code.private + component * self._result_step
            code.product(a, (self.tiling.channels, 1), b, c, shape, accumulates=self._few_tiles)

    def _results(self, code: WinogradRoutine, first: IRValue, panel: IRValue) -> None:
        """Transforms a block's products back, into a panel of y's channels."""
        with code.loop(0, self._block) as n:
            source = code.tile_at(code.private + n * self._width, self._result_step)
            code.to_y(code.c + panel * self._width, first + n, source, self._width)


class FilterGradientSchedule:
    """The schedule of a filter gradient, which is a sum over the tiles.

    A patch of dw is a panel of x's channels by a panel of dy's. With few tiles, all of them are
    transformed first and each thread takes patches. Otherwise each thread takes blocks of tiles,
    and sums them in its own copy of all patches.

    Transformed x and dy are laid out as (component, panel, tile, channel). `shared` and `private`
    are the elements of scratch for all threads and for each.
    """

    def __init__(self, tiling: Tiling) -> None:
        self.tiling = tiling
        channels = tiling.channels, tiling.filters
        self._widths = [panel_width(n) for n in channels]
        self._panels = [n // width for n, width in zip(channels, self._widths)]
        self._patches, self._patch_step = math.prod(self._panels), math.prod(self._widths) + _PAD
        # Keep all transformed tiles, unless they are several times the threads' copies of dw.
        all_tiles = tiling.count * (tiling.channels + tiling.filters)
        all_copies = threads.count() * tiling.channels * tiling.filters
        self._few_tiles = all_tiles <= 3 * all_copies and tiling.count <= 1024
        self._block = tiling.count if self._few_tiles else _block_of(tiling.count, _TILES_PER_BLOCK)
        self._step = self._block * (tiling.channels + tiling.filters) + _PAD
        self._copies = min(threads.count(), -(-tiling.count // self._block))
        self._patch_size = tiling.components * self._patch_step
        block_size = tiling.components * self._step
        if self._few_tiles:
            self.shared, self.private = block_size, self._patch_size
        else:
            self.shared, self.private = self._copies * self._patches * self._patch_size, block_size

    def routines(self) -> list[Bind]:
        if self._few_tiles:
            return [self._all_tiles(), self._by_patches()]
        return [self._by_blocks(), self._join_copies()]

    def _all_tiles(self) -> Bind:
        code = _routine(self, self.tiling.count, self._step)
        with code.loop(*code.item_range(self.tiling.count)) as n:
            self._transform_tile(code, n, n, code.shared)
        return code.end()

    def _by_patches(self) -> Bind:
        code = _routine(self, self._patches, self._patches * self._patch_step)
        with code.loop(*code.item_range(self._patches)) as patch:
            with code.loop(0, self.tiling.components) as component:
                self._multiply(code, code.shared, patch, component, code.private)
            with code.loop(0, self._widths[1]) as row:
                source = code.tile_at(code.private + row * self._widths[0], self._patch_step)
                self._to_w(code, patch, row, source)
        return code.end()

    def _by_blocks(self) -> Bind:
        """Each part adds up its blocks in its own copy of all patches."""
        code = WinogradRoutine(self.tiling, self._copies, self.private)
        size = self._patches * self._patch_size
        sums = code.shared + code.part * size
        sums.clear(4 * size)
        with code.loop(*code.item_range(-(-self.tiling.count // self._block))) as block:
            with code.loop(0, self._block) as n:
                self._transform_tile(code, block * self._block + n, n, code.private)
            with (
                code.loop(0, self.tiling.components) as component,
                code.loop(0, self._patches) as patch,
            ):
                self._multiply(
                    code, code.private, patch, component, sums + patch * self._patch_size
                )
        return code.end()

    def _join_copies(self) -> Bind:
        """Adds up the parts' copies, and transforms the sums into dw."""
        width, counts = self._widths[0], [self._patches, self._widths[1]]
        code = _routine(self, math.prod(counts), self._patches * self._patch_step)
        totals = code.local("float", code.lanes, self.tiling.components * width // code.lanes)
        with code.loop(*code.item_range(math.prod(counts))) as item:
            patch, row = unravel(item, counts)
            with code.loop(0, self.tiling.components) as component:
                total = LocalVariable(code.constant(0, "float", width))
                with code.loop(0, self._copies) as copy:
                    part = code.shared + (copy * self._patches + patch) * self._patch_size
                    total.set(
                        total.get()
                        + (part + component * self._patch_step + row * width).load(width)
                    )
                (totals + component * width).store(total.get())
            self._to_w(code, patch, row, code.tile_at(totals, width))
        return code.end()

    def _transform_tile(
        self, code: WinogradRoutine, tile: IRValue, n: IRValue, target: Pointer
    ) -> None:
        """Transforms a tile of x and of dy into place `n` of the block at `target`."""
        sides = zip((code.from_x, code.from_y), (code.a, code.b), self._widths, self._panels)
        for transform, image, width, panels in sides:
            with code.loop(0, panels) as panel:
                destination = code.tile_at(target + (panel * self._block + n) * width, self._step)
                transform(image + panel * width, tile, destination, width)
            target += self._block * width * panels

    def _multiply(
        self,
        code: WinogradRoutine,
        transformed: Pointer,
        patch: IRValue,
        component: IRValue,
        sums: Pointer,
    ) -> None:
        (columns, rows), (left, top) = self._widths, unravel(patch, self._panels)
        transformed += component * self._step
        a = transformed + (top * rows + self.tiling.channels) * self._block
        b, c = transformed + left * (columns * self._block), sums + component * self._patch_step
        code.product(a, (1, rows), b, c, (rows, self._block, columns), not self._few_tiles)

    def _to_w(
        self, code: WinogradRoutine, patch: IRValue, row: IRValue, source: TileAddresses
    ) -> None:
        """Transforms one filter of a patch back, into dw."""
        (columns, rows), (left, top) = self._widths, unravel(patch, self._panels)
        channels = self.tiling.channels
        start = code.c + (top * rows + row) * (9 * channels) + left * columns
        code.transform(
            self.tiling.filter_transform.T,
            source,
            lambda i, j: start + (i * 3 + j) * channels,
            columns,
        )


def _routine(
    schedule: ForwardSchedule | FilterGradientSchedule, items: int, work: int
) -> WinogradRoutine:
    """Starts a routine over `items`, which transform `work` elements for each component."""
    parts = count_parts(items, work * schedule.tiling.components, _MIN_ELEMENTS_PER_PART)
    return WinogradRoutine(schedule.tiling, parts, schedule.private)
