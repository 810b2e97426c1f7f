"""A schedule's loop as one job of the thread pool, with no Python between its steps.

A product's right factor is the same in each step. So it is packed once, and each thread keeps
coming back to the same panels of it, which stay in that core's cache.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cudnnwrap.cpu import threads
from cudnnwrap.cpu.llvm import panels, tiles, words
from cudnnwrap.cpu.llvm.axes import Arguments, generic_routine
from cudnnwrap.cpu.llvm.builder import IRValue
from cudnnwrap.cpu.llvm.kernel import LlvmKernel
from cudnnwrap.cpu.llvm.thread_pool import CompiledRoutine, NativeJob, Routine, count_parts
from cudnnwrap.cpu.llvm.words import PAIR, Types
from cudnnwrap.cpu.steps import Steps
from cudnnwrap.ir.kernel import Kernel
from cudnnwrap.library.calls.kernels import GenericLaunch
from cudnnwrap.library.calls.places import Place, PlaceAllocator
from cudnnwrap.library.calls.schedule import TimeLoop
from cudnnwrap.library.operation import Operation
from cudnnwrap.runtime.buffer import Buffer
from cudnnwrap.runtime.runtime import Runtime
from cudnnwrap.runtime.stream import Task

_MIN_MULTIPLICATIONS_PER_PART = 1 << 16
_TOTALS_THAT_HIDE_LATENCY = 8
"""A tile of very few rows is wider, so that its additions need not wait for each other."""
_PACKED = "the packed factors"


class _Call(NamedTuple):
    routine: CompiledRoutine
    places: Sequence[Place]


class CompiledLoop(Operation):
    """Its body is products of float32 or float64, and kernels with no reduction.

    With `rounds`, the products' factors may be rounded to bfloat16.
    """

    def __init__(self, runtime: Runtime, loop: TimeLoop, rounds: bool = False) -> None:
        layouts = {x.buffer: x.layout for _, places in loop.body for x in places}
        super().__init__(runtime, "time loop", layouts)
        self.places = [Place(name, layout) for name, layout in layouts.items()]
        """The start of each buffer that the loop uses."""
        self._steps, self._packed = loop.steps, PlaceAllocator(_PACKED)
        self._rounds = rounds
        self._packing: list[_Call] = []
        self._body = [
            _Call(call.kernels[0].applied(_routine), places)
            if isinstance(call, GenericLaunch)
            else self._product(*places)
            for call, places in loop.body
        ]
        self.workspace_size = self._packed.nbytes
        self.launches = len(self._packing) + loop.steps * len(self._body)

    def _product(self, a: Place, b: Place, c: Place) -> _Call:
        (rows, depth), columns, dtype = a.shape, b.shape[1], b.layout.dtype
        types = Types.of(dtype, self._rounds)
        lanes = tiles.lanes_of(types.word)
        vectors = max(tiles.max_vectors(), _TOTALS_THAT_HIDE_LATENCY // rows)
        count = -(-columns // (vectors * lanes))
        panel_depth = -(-depth // panels.run_length(types.word)) * lanes
        packed = self._packed.reserve((count, panel_depth, vectors * lanes), dtype)
        places = [a, packed, c]
        if types.word == PAIR:
            places.append(self._packed.reserve((threads.count(), rows, panel_depth), dtype))
        # With one part for each thread, a panel is multiplied where it was packed.
        most_parts = count_parts(rows * count, c.layout.size * depth, _MIN_MULTIPLICATIONS_PER_PART)
        parts = min(most_parts, threads.count())
        sizes, (down, across) = [count, panel_depth, depth, columns], b.layout.strides
        pack = _pack(min(parts, count), [*sizes, down, across], (), types, vectors, across != 1)
        self._packing.append(_Call(pack, (b, packed)))
        return _Call(_multiply(parts, [*sizes, rows], (), types, vectors), places)

    def task(
        self, buffers: Sequence[Buffer], workspace: Buffer | None, alpha: float, beta: float
    ) -> Task:
        named = zip((*self.operands, _PACKED), (*buffers, workspace))
        starts = {name: buffer.address for name, buffer in named if buffer}
        packing = [_repeated(self._packing, starts, 1)] if self._packing else []
        return Steps([*packing, _repeated(self._body, starts, self._steps)])


def _routine(kernel: Kernel) -> CompiledRoutine:
    (routine,) = LlvmKernel(kernel).compiled.routines
    return routine


def _repeated(body: Sequence[_Call], starts: Mapping[str, int], steps: int) -> NativeJob:
    """The job of all steps. NumPy writes its tables, so that a long loop is quick to bind."""
    tables, calls, step = [], np.empty((steps, len(body), 3), np.int64), np.arange(steps)
    for number, (routine, places) in enumerate(body):
        first = [*routine.words, *(starts[x.buffer] + x.offset for x in places)]
        advances = [0] * len(routine.words) + [x.advance for x in places]
        tables.append(table := np.array(first, np.int64) + np.outer(step, advances))
        addresses = table.ctypes.data + table.itemsize * len(routine.words)
        calls[:, number] = routine.code.address, addresses, routine.parts
        calls[:, number, 1] += step * table.strides[0]
    return NativeJob(calls.ravel().tolist(), [None] * (steps * len(body)), (tables, body))


@generic_routine
def _pack(types: Types, vectors: int, transposes: bool) -> Routine:
    """A routine of (b, packed). The rows of b are contiguous or, if it `transposes`, its columns.

    It takes the number of panels and of the rows of each, b's shape, and its strides.
    """
    code, lanes = Routine(1), tiles.lanes_of(types.word)
    count, panel_depth, depth, columns, down, across = Arguments(code).numbers(6)
    b, packed = code.operand(0, types.factors), code.operand(1, types.word)
    width = vectors * lanes
    with code.loop(*code.item_range(count)) as panel, code.loop(0, width, lanes) as start:
        target, first = packed + panel * panel_depth * width + start, panel * width + start
        if transposes:
            panels.pack_columns(
                lambda n: b + (first + n).at_most(columns - 1) * across, depth, target, width
            )
        else:
            mask = tiles.first_lanes(code, columns - first, lanes)
            with code.loop(0, words.count(depth, types.word)) as step:
                line = panels.from_lines(
                    lambda d: (b + d * down + first).load(lanes, mask), step, depth, types.word
                )
                (target + step * width).store(line)
    return code


@generic_routine
def _multiply(types: Types, vectors: int) -> Routine:
    """A routine of (a, packed, c), where a and c are row-major with no gaps.

    It takes the number of panels and of the rows of each, b's shape, and the rows of a. An item
    of work is one of those rows times one panel. For pairs, each thread first rounds a into its
    part of a fourth operand.
    """
    code, lanes = Routine(1), tiles.lanes_of(types.word)
    count, panel_depth, depth, columns, rows = Arguments(code).numbers(5)
    a, packed, c = (code.operand(number, each) for number, each in enumerate(types))
    width, tall = vectors * lanes, max(tiles.max_rows(vectors), 1)
    start, stop = code.item_range(count * rows)
    steps, pitch = words.count(depth, types.word), depth
    if types.word == PAIR:
        pairs = code.operand(3, PAIR) + code.thread * rows * panel_depth
        with code.loop(0, rows) as row:
            panels.round_run(a + row * depth, pairs + row * panel_depth, depth)
        a, pitch = pairs, panel_depth

    def tile(panel: IRValue, top: IRValue, height: int) -> None:
        totals = tiles.zeros(code, types.word, height * vectors)
        sources = [a + (top + n) * pitch for n in range(height)]
        tiles.multiply(sources, packed + panel * panel_depth * width, totals, steps, lambda d: d)
        for vector in range(vectors):
            first = panel * width + vector * lanes
            mask = tiles.first_lanes(code, columns - first, lanes)
            for n, total in enumerate(totals[vector::vectors]):
                (c + (top + n) * columns + first).store(total.get(), mask)

    with code.loop(start // rows, (stop + rows - 1) // rows) as panel:
        first, bottom = start - panel * rows, (stop - panel * rows).at_most(rows)
        with code.loop(first.at_least(0), bottom, tall) as top:
            for height in range(1, tall + 1):
                with code.when((bottom - top).at_most(tall).equals(height)):
                    tile(panel, top, height)
    return code
