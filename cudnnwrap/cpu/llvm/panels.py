"""Packs a factor's elements into a panel: rows of words, one row for each step of a product."""

from collections.abc import Callable
from typing import Any

from cudnnwrap.cpu.llvm import tiles, words
from cudnnwrap.cpu.llvm.arithmetic import convert
from cudnnwrap.cpu.llvm.builder import IRValue, Pointer
from cudnnwrap.cpu.llvm.words import PAIR


def mask_of(count: IRValue | None, lanes: int) -> IRValue | None:
    return count and tiles.first_lanes(count.code, count, lanes)


def in_vectors(
    count: IRValue, length: int, emit: Callable[[IRValue, IRValue | None], None]
) -> None:
    """Covers `count` elements, `length` at a time.

    `emit` takes the first of them and, for a shorter rest, how many there are. Only that rest needs
    a mask, which is slow for 16-bit elements before AVX-512.
    """
    code, whole = count.code, count & -length
    with code.loop(0, whole, length) as first:
        emit(first, None)
    with code.when(whole < count):
        emit(whole, count - whole)


def from_lines(line: Callable[[Any], IRValue], step: IRValue, depth: IRValue, word: str) -> IRValue:
    """The words of a step, where `line(d)` loads a vector from position d of the depth.

    If the depth is odd, the last pairs end in 0.
    """
    if word != PAIR:
        return convert(line(step), word)
    d = step * 2
    even, odd = line(d), (d + 1 < depth).select(line((d + 1).at_most(depth - 1)), 0)
    both = words.rounded(even.shuffled(range(2 * even.lanes), odd), "bfloat")
    order = [n // 2 + n % 2 * even.lanes for n in range(both.lanes)]
    return both.shuffled(order).reinterpreted(PAIR)


def from_run(start: Pointer, word: str, count: IRValue | None = None) -> IRValue:
    """A vector of words from elements that are contiguous along the depth.

    If only `count` elements are there, zeros follow them.
    """
    length = run_length(word)
    run = start.load(length, mask_of(count, length))
    return words.rounded(run, "bfloat").reinterpreted(PAIR) if word == PAIR else convert(run, word)


def round_run(source: Pointer, pairs: Pointer, count: IRValue) -> None:
    """Rounds contiguous floats to pairs. The last vector is stored whole, and ends in zeros."""
    in_vectors(
        count,
        run_length(PAIR),
        lambda first, rest: (pairs + first // 2).store(from_run(source + first, PAIR, rest)),
    )


def run_length(word: str) -> int:
    """The elements in a vector of words."""
    return tiles.lanes_of(word) * words.depth_of(word)


def pack_columns(
    column: Callable[[int], Pointer], depth: IRValue, panel: Pointer, width: Any
) -> None:
    """Packs one vector's worth of columns, which are contiguous along the depth.

    Transposes avoid slow gathers. The last square is stored whole.
    """
    word = panel.element_type
    starts = [column(n) for n in range(tiles.lanes_of(word))]

    def square(d: IRValue, count: IRValue | None) -> None:
        target = panel + d // words.depth_of(word) * width
        for line in tiles.transposed([from_run(start + d, word, count) for start in starts]):
            target.store(line)
            target += width

    if starts[0].element_type == word:  # one masked square takes half as long to compile
        with depth.code.loop(0, depth, run_length(word)) as first:
            square(first, depth - first)
    else:
        in_vectors(depth, run_length(word), square)
