"""The order of Winograd's transforms and products, and how the threads divide them."""

import math
from typing import NamedTuple

from cudnnwrap.cpu import threads
from cudnnwrap.cpu.llvm import tiles
from cudnnwrap.cpu.llvm import winograd_routines as routines
from cudnnwrap.cpu.llvm.epilogue import NO_EPILOGUE, EpilogueNumbers
from cudnnwrap.cpu.llvm.thread_pool import CompiledRoutine, count_parts
from cudnnwrap.cpu.llvm.winograd_routines import PAD, ForwardLayout, GradientLayout
from cudnnwrap.cpu.llvm.winograd_transforms import Tiling

_MIN_ELEMENTS_PER_PART = 1 << 14
_TILES_PER_BLOCK, _TILES_PER_BLOCK_OF_SMALL_FILTERS = 48, 12
"""Enough to reuse each load of the filters. Small filters stay in the cache anyway."""
_SMALL_FILTERS = 64 * 64
"""In input channels times output channels."""


class WinogradSchedule(NamedTuple):
    """Routines that run in order, with the elements of scratch for all threads and for each."""

    routines: list[CompiledRoutine]
    shared: int
    private: int
    starts_with_filters: bool = False
    """Whether the first routine only transforms all filters, into the shared scratch."""


def forward_schedule(
    element_type: str, tiling: Tiling, side: int, flipped: bool, epilogue: EpilogueNumbers
) -> WinogradSchedule:
    """The schedule of a forward convolution, or with `flipped` filters of a data gradient.

    With few tiles, all inputs are transformed first and each thread takes panels of filters.
    Otherwise all filters are, and each thread takes blocks of tiles.
    """
    channels, filters, count = tiling.channels, tiling.filters, tiling.count
    width, lanes, components = _panel_width(filters), tiles.lanes_of("float"), (side + 2) ** 2
    few_tiles, panels = count <= min(32, filters // 8), filters // width
    if few_tiles:
        # A panel is transformed a few channels at a time, to stay in the cache.
        block, depth = count, math.gcd(channels, 64)
    else:
        is_small = channels * filters <= _SMALL_FILTERS
        wanted = _TILES_PER_BLOCK_OF_SMALL_FILTERS if is_small else _TILES_PER_BLOCK
        block = _block_of(count, wanted + -wanted % tiles.max_rows(width // lanes))
        block, depth = block + block % 2, channels
    steps = block * channels + PAD, depth * width + PAD, block * width + PAD
    inputs, panel, results = (components * step for step in steps)
    private = tiling.zeros + results + (panel if few_tiles else inputs)
    numbers = (private, *tiling, *epilogue, *ForwardLayout(block, depth, *steps))
    if few_tiles:
        first_parts = _parts(count, count * channels, side)
        second_parts = _parts(panels, channels * filters, side)
        first = routines.all_inputs(first_parts, numbers, (), element_type, side)
        second = routines.by_panels(second_parts, numbers, (), element_type, side, width, flipped)
        return WinogradSchedule([first, second], inputs, private)
    first_parts = _parts(panels * channels // lanes, channels * filters, side)
    second_parts = _parts(-(-count // block), count * (channels + filters), side)
    first = routines.all_filters(first_parts, numbers, (), element_type, side, width, flipped)
    second = routines.by_blocks(second_parts, numbers, (), element_type, side, width)
    return WinogradSchedule([first, second], panel * panels, private, starts_with_filters=True)


def gradient_schedule(element_type: str, tiling: Tiling, side: int) -> WinogradSchedule:
    """The schedule of a filter gradient, which is a sum over the tiles.

    A patch of dw is a panel of x's channels by a panel of dy's. With few tiles, all of them are
    transformed first and each thread takes patches. Otherwise each thread takes blocks of tiles,
    and sums them in its own copy of all patches.
    """
    channels, filters, count = tiling.channels, tiling.filters, tiling.count
    columns, rows = _panel_width(channels), _panel_width(filters)
    patches, patch_step = channels // columns * (filters // rows), columns * rows + PAD
    # Keep all transformed tiles, unless they are several times the threads' copies of dw.
    all_copies = threads.count() * channels * filters
    few_tiles = count * (channels + filters) <= 3 * all_copies and count <= 1024
    block = count if few_tiles else _block_of(count, _TILES_PER_BLOCK)
    step, copies = block * (channels + filters) + PAD, min(threads.count(), -(-count // block))
    patch_size, block_size = ((side + 2) ** 2 * n for n in (patch_step, step))
    private = tiling.zeros + (patch_size if few_tiles else block_size)
    numbers = (private, *tiling, *NO_EPILOGUE, *GradientLayout(block, step, copies))
    arguments = numbers, (), element_type, side, columns, rows
    if few_tiles:
        first = routines.all_tiles(_parts(count, step, side), *arguments)
        second = routines.by_patches(_parts(patches, patches * patch_step, side), *arguments)
        return WinogradSchedule([first, second], block_size, private)
    first = routines.into_copies(copies, *arguments)
    second = routines.join_copies(_parts(patches * rows, patches * patch_step, side), *arguments)
    return WinogradSchedule([first, second], copies * patches * patch_size, private)


def _panel_width(columns: int) -> int:
    """The widest panel that fits the registers and divides `columns`."""
    lanes = tiles.lanes_of("float")
    return max(n * lanes for n in range(1, tiles.max_vectors() + 1) if not columns % (n * lanes))


def _block_of(count: int, wanted: int) -> int:
    """A block size near `wanted` tiles, with which all threads get the same number of blocks."""
    blocks_per_thread = -(-count // (wanted * threads.count()))
    return -(-count // (blocks_per_thread * threads.count()))


def _parts(items: int, work: int, side: int) -> int:
    """The parts of a routine over `items`, which transform `work` elements for each component."""
    return count_parts(items, work * (side + 2) ** 2, _MIN_ELEMENTS_PER_PART)
