"""Loads of elements that are not neighbours, as whole vectors and shuffles.

A gather instruction takes a few cycles for each lane, which is several times as long.
"""

from collections.abc import Sequence

from cudnnwrap.cpu.llvm import tiles
from cudnnwrap.cpu.llvm.builder import SIZES, IRValue, LocalVariable, Pointer
from cudnnwrap.cpu.llvm.machine import machine

_LANES, _VECTORS = 16, 4
_WINDOW = _LANES * _VECTORS
"""The elements among which `nearby` chooses by shuffles."""
LONGEST_STEP = _WINDOW // _LANES
"""The largest stride at which all lanes of a vector are within a window."""


def can_shuffle(element_type: str) -> bool:
    """Whether one instruction picks any such elements from two registers, as in AVX-512."""
    return machine().vector_bytes == _LANES * SIZES[element_type] == 64


def nearby(memory: Pointer, size: IRValue, offsets: IRValue) -> IRValue:
    """The elements at these offsets, among `size` in all. It is quick if they are close."""
    count = offsets.lanes
    pieces = [
        _from_window(
            memory, size, offsets.shuffled([min(first + n, count - 1) for n in range(_LANES)])
        )
        for first in range(0, count, _LANES)
    ]
    while len(pieces) > 1:  # their number is a power of two
        both = range(2 * pieces[0].lanes)
        pieces = [a.shuffled(both, b) for a, b in zip(pieces[::2], pieces[1::2])]
    return pieces[0].shuffled(range(count))


def _from_window(memory: Pointer, size: IRValue, offsets: IRValue) -> IRValue:
    """One vector, by shuffles if its lanes are within one window, or else by a gather."""
    code = offsets.code
    # The window is moved back so that it ends within the memory, which may be too short for one.
    start = offsets.lane(0).at_most(offsets.lane(_LANES - 1)).at_most(size - _WINDOW)
    indices = offsets - start
    is_far = (indices & -_WINDOW).differs(0).any() | (start < 0)
    result = LocalVariable(code.constant(0, memory.element_type, _LANES))
    with code.when(is_far):
        result.set((memory + offsets).load())
    with code.when(is_far ^ 1):
        indices, window = indices.to("trunc", "i32"), (memory + start).retyped("i32")
        a, b, c, d = ((window + n * _LANES).load(_LANES) for n in range(_VECTORS))
        low, high = (
            code.call("llvm.x86.avx512.vpermi2var.d.512", "i32", _LANES, first, indices, second)
            for first, second in ((a, b), (c, d))
        )
        result.set((indices < _WINDOW // 2).select(low, high).reinterpreted(memory.element_type))
    return result.get()


def transposed_tile(lines: Sequence[Pointer], rows: IRValue, lanes: int) -> Pointer:
    """A square tile on the stack, whose row n has element n of each line, for n below `rows`."""
    code, element_type = rows.code, lines[0].element_type
    mask, tile = tiles.first_lanes(code, rows, lanes), code.local(element_type, lanes, lanes)
    vectors = [line.load(lanes, mask) for line in lines]
    for n, row in enumerate(tiles.transposed(vectors + vectors[:1] * (lanes - len(lines)))):
        (tile + n * lanes).store(row)
    return tile
