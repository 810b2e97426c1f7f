"""The innermost work of every product: a tile of the result, held in registers."""

from collections.abc import Callable, Sequence

from cudnnwrap.cpu.llvm import words
from cudnnwrap.cpu.llvm.builder import SIZES, FunctionBuilder, IRValue, LocalVariable, Pointer
from cudnnwrap.cpu.llvm.machine import machine

_MAX_TILE_ROWS = 8
"""Each row's address takes a general register."""
_MAX_NEON_ROWS = 6
"""NEON has no operands in memory, so LLVM loads the elements of several rows ahead, or spills."""


def lanes_of(element_type: str) -> int:
    """How many elements a vector register holds."""
    return machine().vector_bytes // SIZES[element_type]


def max_vectors() -> int:
    """The most vectors in a row of a tile."""
    return machine().registers // 8


def max_rows(vectors: int) -> int:
    """The most rows of a tile that the registers hold."""
    # The other registers hold a row of the panel, an element of a, and a spare.
    rows = (machine().registers - 2 - vectors) // vectors
    has_narrow_vectors = machine().vector_bytes == 16
    return min(rows, _MAX_NEON_ROWS if has_narrow_vectors and vectors > 2 else _MAX_TILE_ROWS)


def for_each_tile(rows: IRValue, vectors: int, emit: Callable[[IRValue, int], None]) -> None:
    """Covers the rows with tall tiles, and ends with short ones where those waste less.

    `emit` takes a tile's first row and its height. The last tile may reach beyond the rows.
    """
    code, tall = rows.code, max_rows(vectors)
    short = tall // 2 + 1
    top = LocalVariable(code.constant(0, "i64"))

    def tall_is_better() -> IRValue:
        left = rows - top.get()
        return (left > 2 * short) | ((left > short) & (left <= tall))

    with code.repeat(tall_is_better):
        emit(top.get(), tall)
        top.set(top.get() + tall)
    with code.loop(top.get(), rows, short) as first:
        emit(first, short)


def first_lanes(code: FunctionBuilder, count: IRValue | int, lanes: int) -> IRValue:
    """The mask of the first `count` lanes."""
    return code.vector("i32", range(lanes)) < code.broadcast(count)[0].to("trunc", "i32")


def zeros(code: FunctionBuilder, element_type: str, count: int) -> list[LocalVariable]:
    """The totals of a tile that has `count` vectors."""
    zero = code.constant(0, words.total_type(element_type), lanes_of(element_type))
    return [LocalVariable(zero) for _ in range(count)]


def multiply(
    rows: Sequence[Pointer],
    panel: Pointer,
    totals: Sequence[LocalVariable],
    depth: IRValue,
    offset: Callable[[IRValue], IRValue],
    load: Callable[[int, IRValue, Pointer], list[IRValue]] | None = None,
    pitch: int | None = None,
    prefetched: Pointer | None = None,
) -> None:
    """Adds `row[offset(d)]` times row d of the panel to a tile's row-major totals, for each d.

    Where the panel has pairs, so have the rows, and `depth` counts those.
    With `load`, each vector of the panel has its own factor. It takes the row, d and that address.
    `pitch` is the distance between the panel's rows, if they have gaps. Each step prefetches from
    its row of the panel at `prefetched`.
    """
    code, lanes, vectors = depth.code, lanes_of(panel.element_type), len(totals) // len(rows)
    with code.loop(0, depth) as d:
        first, at = d * (pitch or vectors * lanes), offset(d)
        if prefetched:
            (prefetched + first).prefetch(level=2)
        b = [(panel + first + n * lanes).load(lanes) for n in range(vectors)]
        for number, row in enumerate(rows):
            start = row + at
            a = (
                load(number, d, start)
                if load
                else [words.repeated(start, lanes, panel.element_type)] * vectors
            )
            for x, y, total in zip(a, b, totals[number * vectors :]):
                total.set(words.multiply_add(x, y, total.get()))


def sums_of_lanes(vectors: Sequence[IRValue]) -> IRValue:
    """For a square of vectors, the vector whose lane n is the sum over the lanes of vector n."""
    rows, size = list(vectors), len(vectors)
    while block := len(rows) // 2:
        halves = (_swapped(a, b, block, size) for a, b in zip(rows[:block], rows[block:]))
        rows = [upper + lower for upper, lower in halves]
    return rows[0]


def _swapped(a: IRValue, b: IRValue, block: int, size: int) -> tuple[IRValue, IRValue]:
    """Exchanges the odd blocks of a's lanes with the even blocks of b's."""
    return (
        a.shuffled([size + n - block if n & block else n for n in range(size)], b),
        a.shuffled([size + n if n & block else n + block for n in range(size)], b),
    )


def transposed(vectors: Sequence[IRValue]) -> list[IRValue]:
    """Transposes a square of vectors, by swapping ever smaller blocks."""
    rows, size = list(vectors), len(vectors)
    block = size // 2
    while block:
        for upper in (n for n in range(size) if not n & block):
            lower = upper + block
            rows[upper], rows[lower] = _swapped(rows[upper], rows[lower], block, size)
        block //= 2
    return rows
