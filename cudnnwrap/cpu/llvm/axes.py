"""Strided axes that a routine reads at run time, so that it serves any shape and layout."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cudnnwrap.cpu.llvm.builder import IRValue, LocalVariable, Pointer
from cudnnwrap.cpu.llvm.machine import machine
from cudnnwrap.cpu.llvm.thread_pool import CompiledRoutine, Routine

REPEATS = 8
"""How often a table repeats its last offset. It is also filled this many offsets at a time."""


class Axis(NamedTuple):
    """An extent, and its strides in the three operands."""

    extent: int
    a: int = 0
    b: int = 0
    c: int = 0


def merged(axes: Sequence[Axis]) -> list[Axis]:
    """The axes, with neighbours merged where all three operands allow it."""
    result: list[Axis] = []
    for axis in axes:
        extent, a, b, c = axis
        if extent > 1:
            if result and result[-1][1:] == (extent * a, extent * b, extent * c):
                axis = Axis(extent * result.pop().extent, a, b, c)
            result.append(axis)
    return result


def positions(axes: Sequence[Axis]) -> int:
    """The product of the extents."""
    count = 1
    for axis in axes:
        count *= axis.extent
    return count


def generic_routine(render: Callable[..., Routine]) -> Callable[..., CompiledRoutine]:
    """Decorates a function that renders a routine whose numbers are all arguments.

    The result takes the parts, the numbers and the lists of axes, which `Arguments` reads, and
    then the settings for `render`. It compiles once for each of those settings.
    """

    @functools.lru_cache(maxsize=64)
    def compiled(processor: object, *settings: Any) -> CompiledRoutine:
        return render(*settings).finish()

    def routine(
        parts: int, numbers: Sequence[int], lists: Sequence[Sequence[Axis]], *settings: Any
    ) -> CompiledRoutine:
        target = machine()
        code = compiled((target, target.vector_bytes, target.registers), *settings).code
        words = [parts, *numbers]
        for axes in lists:
            words.append(len(axes) or 1)
            words += itertools.chain(*reversed(axes or [Axis(1)]))
        return CompiledRoutine(code, parts, tuple(reversed(words)))

    return routine


class Arguments:
    """Reads a `generic_routine`'s numbers in order. They lie before the addresses, backwards."""

    def __init__(self, code: Routine) -> None:
        self._next = Pointer(code.parameters[0], "i64") + -1
        # This replaces the number of parts that the routine was made with.
        code.parts = self.numbers(1)[0]

    def numbers(self, count: int) -> list[Any]:
        first, self._next = self._next, self._next + -count
        return [(first + -n).load() for n in range(count)]

    def axes(self) -> "RuntimeAxes":
        (count,) = self.numbers(1)
        first, self._next = self._next, self._next + count * -len(Axis._fields)
        return RuntimeAxes(first, count)


class RuntimeAxes:
    """Any number of axes, from the innermost on. `operands` names some of "abc"."""

    def __init__(self, first: Pointer, count: IRValue) -> None:
        self._code, self._first, self._count = count.code, first, count

    def _field(self, axis: IRValue | int, name: str) -> IRValue:
        return (self._first + (axis * -len(Axis._fields) - Axis._fields.index(name))).load()

    def each_run(
        self,
        start: IRValue,
        length: IRValue,
        emit: Callable[[IRValue, IRValue], None],
        is_wanted: IRValue | None = None,
    ) -> None:
        """Covers `length` positions from `start` on with runs along the innermost axis.

        `emit` takes the number of positions before a run, and its length. Where `is_wanted` is 0,
        each position is a run.
        """
        code, extent = self._code, self._field(0, "extent")
        if is_wanted:
            extent = is_wanted.differs(0).select(extent, 1)
        done, left = LocalVariable(start * 0), LocalVariable(extent - start % extent)
        with code.repeat(lambda: done.get() < length):
            at = done.get()
            run = left.get().at_most(length - at)
            emit(at, run)
            done.set(at + run)
            left.set(extent)

    def offsets(self, flat: IRValue, operands: str) -> list[IRValue]:
        """The offset in each operand of a row-major position."""
        code, rest = self._code, LocalVariable(flat)
        totals = [LocalVariable(code.constant(0, "i64")) for _ in operands]
        with code.loop(0, self._count) as axis:
            extent = self._field(axis, "extent")
            at = rest.get() % extent
            rest.set(rest.get() // extent)
            for total, name in zip(totals, operands):
                total.set(total.get() + at * self._field(axis, name))
        return [total.get() for total in totals]

    def tables(self, start: IRValue, length: IRValue, most: int, operands: str) -> list[Pointer]:
        """For each operand, the offsets of `length` positions from `start` on, up to `most`.

        The last offset is repeated after the end, for a tile that reaches beyond it.
        """
        code, lanes = self._code, REPEATS
        tables = [code.local("i64", 0, most + lanes) for _ in operands]
        steps = [self._field(0, name) for name in operands]

        def fill(at: IRValue, run: IRValue) -> None:
            firsts = self.offsets(start + at, operands)  # only this costs divisions
            with code.loop(0, run, lanes) as n:
                for table, first, step in zip(tables, firsts, steps):
                    within = code.vector("i64", range(lanes)) * step
                    (table + at + n).store(within + (first + n * step))

        self.each_run(start, length, fill)
        for table in tables:
            (table + length).store((table + length + -1).load().splat(lanes))
        return tables
