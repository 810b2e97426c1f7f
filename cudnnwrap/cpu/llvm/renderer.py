"""Renders a kernel as a routine. Its innermost axis runs in vectors, and ends with a tail.

The tail of a known extent is mostly shorter vectors, and that of a Size is masked. Either way, an
element is added to the same lane of the totals, so the two give the same bits.

Even known extents and strides are mostly passed at run time, which costs next to nothing. So the
same work on another shape, as in a network's next layer, has the same source and is not compiled.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from cudnnwrap.base.toposort import toposort
from cudnnwrap.cpu.llvm import arithmetic, gathers
from cudnnwrap.cpu.llvm.accesses import Accesses, Vector
from cudnnwrap.cpu.llvm.arithmetic import LLVM_TYPES, convert
from cudnnwrap.cpu.llvm.builder import IRValue, unravel
from cudnnwrap.cpu.llvm.partition import Partition, is_transposed, register_lanes
from cudnnwrap.cpu.llvm.thread_pool import CompiledRoutine
from cudnnwrap.cpu.llvm.tiles import first_lanes
from cudnnwrap.cpu.llvm.totals import Total
from cudnnwrap.ir.expr import m2
from cudnnwrap.ir.expr.scalar import Expr, substitute, walk
from cudnnwrap.ir.kernel import Kernel, Store

_MOST_UNROLLED_STEPS = 4
"""A loop of no more iterations has its extent in the source, so that LLVM can unroll it."""


def _in_two_passes(kernel: Kernel) -> Kernel:
    """Rewrites each m2 as two sums. The second pass over a chunk is served by the cache."""
    values = [store.value for store in kernel.stores]
    while found := [x for x in walk(values) if x.op == "reduce" and x.detail[0] == "m2"]:
        values = substitute(values, {found[0]: m2.in_two_passes(found[0])})
    stores = tuple(store._replace(value=value) for store, value in zip(kernel.stores, values))
    return dataclasses.replace(kernel, stores=stores)


class KernelRenderer(Accesses):
    """Emits one kernel's loops. The threads divide the partition's items among themselves."""

    def __init__(self, kernel: Kernel, partition: Partition) -> None:
        super().__init__(_in_two_passes(kernel), partition)
        code = self._code
        self._pending_axes = sum(1 << axis for axis in partition.extents)
        """The axes whose loops have not begun where the next instruction goes, as a bit mask."""
        counts = {
            x: code.runtime_constant(n) for x, n in partition.counts.items() if self._is_cut(x)
        }
        items, parts = map(code.runtime_constant, (partition.items, partition.parts))
        flag = 0 if kernel.fault_flag is None else self._operands[kernel.fault_flag].load()
        with code.when(code.broadcast(flag)[0].equals(0)):
            self._hoist()
            with code.loop(code.part * items // parts, (code.part + 1) * items // parts) as item:
                self._item_index = dict.fromkeys(partition.counts, code.constant(0, "i64"))
                self._item_index |= zip(counts, unravel(item, list(counts.values())))
                if partition.transposed is None:
                    self._loop_over(partition.kept, self._point)
                else:
                    outer = [x for x in partition.kept[:-1] if x != partition.transposed]
                    self._loop_over(outer, self._loop_over_tiles)

    def finish(self) -> CompiledRoutine:
        return self._code.finish()

    def _is_short(self, axis: int) -> bool:
        extent = self._partition.extents[axis]
        lanes = register_lanes() if axis == self._inner else 1
        return type(extent) is int and extent <= _MOST_UNROLLED_STEPS * lanes

    def _is_cut(self, axis: int) -> bool:
        """Whether the code must allow for several items along the axis."""
        partition, count = self._partition, self._partition.counts[axis]
        if not self._is_short(axis):
            return True
        if axis in partition.reduced:
            return type(count) is not int or count > 1
        return partition.extents[axis] > partition.step(axis)

    def _bound(self, axis: int, number: int) -> IRValue:
        """An end of the axis's loop."""
        code = self._code
        return (
            code.constant(number, "i64") if self._is_short(axis) else code.runtime_constant(number)
        )

    def _range(self, axis: int) -> tuple[IRValue, IRValue]:
        """Where this item starts and stops along the axis."""
        code, partition = self._code, self._partition
        start, stop = code.constant(0, "i64"), self._bound(axis, partition.extents[axis])
        if not self._is_cut(axis):
            return start, stop
        length = code.runtime_constant(partition.length(axis))
        start = self._item_index[axis] * length
        return start, (start + length).at_most(stop)

    def _loop_over(self, axes: Sequence[int], body: Callable[[], None]) -> None:
        """Runs `body` at each position that this item has along the axes."""
        if not axes:
            return body()
        code, axis = self._code, axes[0]
        start, stop = self._range(axis)
        if axis == self._inner:
            for position, vector in self._vectors(start, stop):
                with self._inside_loop(axis, position, vector):
                    body()
        else:
            with code.loop(start, stop) as at, self._inside_loop(axis, at, self._vector):
                self._loop_over(axes[1:], body)

    def _loop_over_tiles(self) -> None:
        """The loops over the transposed axis and the innermost one, in square tiles.

        Each load that is contiguous along the former is first transposed onto the stack.
        """
        code, axis, side = self._code, self._partition.transposed, self._partition.width
        assert axis is not None
        loads = [x for x in self._kernel.expressions if is_transposed(x, axis)]

        def one_tile() -> None:
            self._positions[axis] = top
            columns = self._lane_offsets("i64")
            copies = []
            for load in loads:
                first, step = self._first_lane(load.detail), load.detail.strides[-1]
                lines = [first + columns.lane(n) * step for n in range(columns.lanes)]
                copies.append(gathers.transposed_tile(lines, rows, side))
            with code.loop(0, rows) as row:
                for load, copy in zip(loads, copies):
                    line = (copy + row * side).load(columns.lanes)
                    self._values[load] = convert(line, LLVM_TYPES[load.dtype])
                with self._inside_loop(axis, top + row, self._vector):
                    self._point()

        start, stop = self._range(axis)
        with code.loop(start, stop, side) as top:
            rows = (stop - top).at_most(side)
            self._loop_over([self._inner], one_tile)

    def _vectors(self, start: IRValue, stop: IRValue) -> Iterator[tuple[IRValue, Vector]]:
        """Opens each loop or branch of the innermost axis, and yields its position and vector."""
        code, width, lanes = self._code, self._partition.width, register_lanes()
        extent = self._partition.extents[self._inner]
        tail = extent % width
        whole = extent - tail
        end = self._bound(self._inner, whole)
        if type(whole) is not int or whole:
            with code.loop(start, stop.at_most(end), width) as position:
                yield position, Vector(width)
        if type(tail) is int:
            if tail:
                with code.when(stop > end):
                    yield from self._known_tail(end, tail)
        elif self._partition.reduced and self._inner in self._partition.kept:
            # Each step here is a whole reduction, and two registers hide an addition's latency.
            end_of_pairs = whole + (tail + lanes - 1) // (2 * lanes) * (2 * lanes)
            with code.loop(end, stop.at_most(end_of_pairs), 2 * lanes) as position:
                yield position, self._masked(2 * lanes, extent - position)
            with code.when(stop > end_of_pairs):
                position = code.constant(end_of_pairs, "i64")
                yield position, self._masked(lanes, extent - position)
        else:
            for offset in range(0, width, lanes):
                position = end + offset
                with code.when(stop > position):
                    yield position, self._masked(lanes, extent - position, offset)

    def _known_tail(self, position: IRValue, tail: int) -> Iterator[tuple[IRValue, Vector]]:
        """LLVM takes a vector of several registers apart, unless its length is a power of two."""
        if tail <= register_lanes() or tail.bit_count() == 1:
            yield position, Vector(tail)
        elif self._inner in self._partition.kept:  # each piece would be a pass of its own
            yield position, self._masked(1 << tail.bit_length(), self._code.constant(tail, "i64"))
        else:
            for done in range(0, tail, register_lanes()):
                yield position + done, Vector(min(tail - done, register_lanes()), None, done)

    def _masked(self, lanes: int, remaining: IRValue, first_total: int = 0) -> Vector:
        return Vector(lanes, first_lanes(self._code, remaining, lanes), first_total)

    @contextmanager
    def _inside_loop(self, axis: int, position: IRValue, vector: Vector) -> Iterator[None]:
        """Enters a loop's body. Values that are computed in it are forgotten at its end."""
        outer = dict(self._values), self._pending_axes, self._vector
        self._positions[axis], self._vector = position, vector
        self._pending_axes &= ~(1 << axis)
        self._hoist()
        yield
        self._values, self._pending_axes, self._vector = outer

    def _hoist(self, stage: int = 0) -> None:
        """Computes here what is the same throughout the loops that are still to come.

        The reductions up to `stage` have finished. LLVM would not move a call of libm.
        """
        if self._pending_axes:
            known = (x for x in self._kernel.expressions if x.stage <= stage)
            self._compute([x for x in known if not x.axes & self._pending_axes])

    def _point(self) -> None:
        """Emits all that happens at one position of the kept axes."""
        for reductions, stores in self._kernel.passes:
            self._pass(reductions, stores)
        self._store([x for x in self._kernel.stores if x.reduced or not self._kernel.reduced])

    def _pass(self, reductions: list[Expr], stores: list[Store]) -> None:
        """One pass over the reduced axes."""
        along_rows = self._inner in self._partition.reduced
        totals = {x: self._total(x, along_rows) for x in reductions}

        def iteration() -> None:
            self._compute([x.args[0] for x in reductions])
            for x, total in totals.items():
                if along_rows:
                    total.add_to_lanes(self._values[x.args[0]], *self._vector)
                else:
                    total.add(self._values[x.args[0]])
            self._store(stores)

        self._loop_over(self._partition.reduced, iteration)
        for x, total in totals.items():
            result = total.across_lanes() if along_rows else total.get()
            self._values[x] = convert(result, LLVM_TYPES[x.dtype])
        if reductions:
            self._hoist(reductions[0].stage)

    def _total(self, reduction: Expr, along_rows: bool) -> Total:
        partition, element_type = self._partition, LLVM_TYPES[reduction.dtype]
        if element_type == "float" and reduction.detail[0] == "sum" and partition.has_long_sums():
            element_type = "double"
        lanes = self._vector.lanes if reduction.axes >> self._inner else 0
        if along_rows:
            extent = partition.extents[self._inner]
            lanes = partition.width
            if type(extent) is int:
                lanes = min(lanes, 1 << (extent - 1).bit_length())
        return Total(self._code, reduction, element_type, lanes)

    def _compute(self, roots: list[Expr]) -> None:
        for expr in toposort(roots, lambda e: () if e in self._values else e.args):
            if expr not in self._values:
                self._values[expr] = self._value(expr, [self._values[x] for x in expr.args])

    def _value(self, expr: Expr, args: list[IRValue]) -> IRValue:
        code, element_type = self._code, LLVM_TYPES[expr.dtype]
        if expr.op == "constant":
            # Most floats are passed at run time, so that one routine serves any alpha or rate.
            # Only 0, infinity, NaN and powers of two are compiled in, since LLVM can use those.
            if isinstance(expr.detail, float) and 0.5 < abs(math.frexp(expr.detail)[0]) < 1:
                return convert(code.runtime_constant(expr.detail), element_type)
            return code.constant(expr.detail, element_type)
        if expr.op == "axis":
            position = convert(self._positions[expr.detail], element_type)
            if expr.detail == self._inner:
                position += self._lane_offsets(element_type)
            return position
        if expr.op == "load":
            return convert(self._load(expr, args), element_type)
        if expr.op == "checked":
            return self._checked(args[0], *expr.detail)
        if expr.op == "apply":
            return arithmetic.apply(expr.detail, args, element_type)
        return convert(args[0], element_type)

    def _store(self, stores: list[Store]) -> None:
        self._compute([store.value for store in stores])
        for access, value, reduced in stores:
            pointer, lanes = self._pointer(access, (), reduced)
            stored = convert(self._values[value], pointer.element_type).splat(lanes)
            pointer.store(stored, self._vector.mask if lanes else None)
