"""Renders a kernel as a routine. Its innermost axis runs in vectors, and ends with a tail.

The tail of a known extent is mostly shorter vectors, and that of a Size is masked. Either way, an
element is added to the same lane of the totals, so the two give the same bits.

Even known extents and strides are mostly passed at run time, which costs next to nothing. So the
same work on another shape, as in a network's next layer, has the same source and is not compiled.
"""

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from cudnnwrap.base.enums import DataType
from cudnnwrap.base.sizes import Size
from cudnnwrap.base.toposort import toposort
from cudnnwrap.cpu.llvm import arithmetic
from cudnnwrap.cpu.llvm.arithmetic import LLVM_TYPES, convert
from cudnnwrap.cpu.llvm.builder import IRValue, Pointer, unravel
from cudnnwrap.cpu.llvm.partition import Partition, register_lanes
from cudnnwrap.cpu.llvm.thread_pool import CompiledRoutine, Routine
from cudnnwrap.cpu.llvm.totals import Total
from cudnnwrap.ir.expr import m2
from cudnnwrap.ir.expr.scalar import Access, Expr, substitute, walk
from cudnnwrap.ir.expr.table import TABLE
from cudnnwrap.ir.kernel import Kernel, Store

_MOST_UNROLLED_STEPS = 4
"""A loop of no more iterations has its extent in the source, so that LLVM can unroll it."""


class _Vector(NamedTuple):
    """The elements of one step along the innermost axis."""

    lanes: int = 0
    mask: IRValue | None = None
    """The lanes before the end. The others repeat the first, so they are safe to compute."""
    first_total: int = 0
    """In a reduction along this axis, the lane of the totals to which the first lane is added."""


def _in_two_passes(kernel: Kernel) -> Kernel:
    """Rewrites each m2 as two sums. The second pass over a chunk is served by the cache."""
    values = [store.value for store in kernel.stores]
    while found := [x for x in walk(values) if x.op == "reduce" and x.detail[0] == "m2"]:
        values = substitute(values, {found[0]: m2.in_two_passes(found[0])})
    stores = tuple(store._replace(value=value) for store, value in zip(kernel.stores, values))
    return dataclasses.replace(kernel, stores=stores)


def _counts_up(index: Expr) -> bool:
    """Whether it is a loop's position, plus or minus a constant."""
    if index.op == "apply" and index.detail in (TABLE["add"], TABLE["subtract"]):
        return index.args[1].op == "constant" and _counts_up(index.args[0])
    return index.op == "axis"


class KernelRenderer:
    """Emits one kernel's loops. The threads divide the partition's items among themselves."""

    def __init__(self, kernel: Kernel, partition: Partition) -> None:
        self._kernel = kernel = _in_two_passes(kernel)
        self._partition, self._inner = partition, partition.inner
        self._values: dict[Expr, IRValue] = {}
        self._positions: dict[int, IRValue] = {}
        self._pending_axes = sum(1 << axis for axis in partition.extents)
        """The axes whose loops have not begun where the next instruction goes, as a bit mask."""
        self._vector = _Vector()
        self._code = code = Routine(partition.parts)
        self._strides: dict[tuple[int, Hashable], IRValue] = {}
        """By axis and value. Operands that advance together then need only one register."""
        self._operands = [
            code.operand(slot, "i8" if d.dtype is DataType.BOOL else LLVM_TYPES.get(d.dtype, "i8"))
            + d.origin
            for slot, d in enumerate(kernel.operands)
        ]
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
                self._loop_over(partition.kept, self._point)

    def finish(self) -> CompiledRoutine:
        return self._code.finish()

    def _is_short(self, axis: int) -> bool:
        extent, lanes = (
            self._partition.extents[axis],
            register_lanes() if axis == self._inner else 1,
        )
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

    def _stride(self, axis: int, stride: int) -> IRValue | int:
        if axis == self._inner:
            return stride
        key = axis, stride.text if isinstance(stride, Size) else stride
        if key not in self._strides:
            self._strides[key] = self._code.runtime_constant(stride)
        return self._strides[key]

    def _loop_over(self, axes: Sequence[int], body: Callable[[], None]) -> None:
        """Runs `body` at each position that this item has along the axes."""
        if not axes:
            return body()
        code, partition, axis = self._code, self._partition, axes[0]
        start, stop = code.constant(0, "i64"), self._bound(axis, partition.extents[axis])
        if self._is_cut(axis):
            length = code.runtime_constant(partition.length(axis))
            start = self._item_index[axis] * length
            stop = (start + length).at_most(stop)
        if axis == self._inner:
            for position, vector in self._vectors(start, stop):
                with self._inside_loop(axis, position, vector):
                    body()
        else:
            with code.loop(start, stop) as at, self._inside_loop(axis, at, self._vector):
                self._loop_over(axes[1:], body)

    def _vectors(self, start: IRValue, stop: IRValue) -> Iterator[tuple[IRValue, _Vector]]:
        """Opens each loop or branch of the innermost axis, and yields its position and vector."""
        code, width, lanes = self._code, self._partition.width, register_lanes()
        extent = self._partition.extents[self._inner]
        tail = extent % width
        whole = extent - tail
        end = self._bound(self._inner, whole)
        if type(whole) is not int or whole:
            with code.loop(start, stop.at_most(end), width) as position:
                yield position, _Vector(width)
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

    def _known_tail(self, position: IRValue, tail: int) -> Iterator[tuple[IRValue, _Vector]]:
        """LLVM takes a vector of several registers apart, unless its length is a power of two."""
        if tail <= register_lanes() or tail.bit_count() == 1:
            yield position, _Vector(tail)
        elif self._inner in self._partition.kept:  # each piece would be a pass of its own
            yield position, self._masked(1 << tail.bit_length(), self._code.constant(tail, "i64"))
        else:
            for done in range(0, tail, register_lanes()):
                yield position + done, _Vector(min(tail - done, register_lanes()), None, done)

    def _masked(self, lanes: int, remaining: IRValue, first_total: int = 0) -> _Vector:
        mask = self._code.vector("i32", range(lanes)) < remaining.to("trunc", "i32")
        return _Vector(lanes, mask, first_total)

    def _lane_offsets(self, element_type: str) -> IRValue:
        """Each lane's distance from the first, along the innermost axis."""
        offsets, mask = (
            self._code.vector(element_type, range(self._vector.lanes)),
            self._vector.mask,
        )
        return mask.select(offsets, 0) if mask else offsets

    @contextmanager
    def _inside_loop(self, axis: int, position: IRValue, vector: _Vector) -> Iterator[None]:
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
            loaded = self._shifted_row(expr, args) or self._load(*self._pointer(expr.detail, args))
            return convert(loaded, element_type)
        if expr.op == "checked":
            return self._checked(args[0], *expr.detail)
        if expr.op == "apply":
            return arithmetic.apply(expr.detail, args, element_type)
        return convert(args[0], element_type)

    def _load(self, pointer: Pointer, lanes: int) -> IRValue:
        mask = self._vector.mask
        if mask and lanes and not pointer.address.lanes:
            return mask.select(pointer.load(lanes, mask), pointer.load())
        return pointer.load(lanes)

    def _shifted_row(self, load: Expr, indices: list[IRValue]) -> IRValue | None:
        """A load at `where(inside, column - start, 0)`, as for padding, without a slow gather."""
        access, varying = load.detail, [at for at, index in enumerate(indices) if index.lanes]
        if len(varying) != 1 or access.strides[-1] or access.gathered[varying[0]] != 1:
            return None
        (at,), index = varying, load.args[varying[0]]
        if index.op != "apply" or index.detail is not TABLE["where"]:
            return None
        inside, column, otherwise = (self._values[x] for x in index.args)
        if otherwise.lanes or not (column.lanes and _counts_up(index.args[1])):
            return None
        first, other = (
            self._pointer(access, [*indices[:at], x, *indices[at + 1 :]])[0]
            for x in (column.lane(0), otherwise)
        )
        inside = inside.splat(column.lanes)
        mask = inside & self._vector.mask if self._vector.mask else inside
        return mask.select(first.load(column.lanes, mask), other.load())

    def _checked(self, index: IRValue, slot: int, limit: int, fault: int) -> IRValue:
        """The index, with 0 in lanes that are out of range. The first of those sets the flag."""
        code, flag = self._code, self._operands[slot]
        bad = (index < 0) | (index >= limit)
        with code.when(bad.any()):
            indices = code.local(index.element_type, index.lanes)
            indices.store(index)
            with code.loop(0, index.lanes or 1) as lane:
                value = (indices + lane).load()
                with code.when(((value < 0) | (value >= limit)) & flag.load().equals(0)):
                    flag.store(code.constant(fault, "i64"))
                    (flag + 1).store(value)
        return bad.select(0, index)

    def _pointer(
        self, access: Access, computed: Sequence[IRValue], reduced: bool = False
    ) -> tuple[Pointer, int]:
        """The address of the first lane, or of each if they are not contiguous, and the lanes.

        A `reduced` store has the number of its chunk as its position along the reduced axes.
        """
        at, pointer, partition = self._positions, self._operands[access.slot], self._partition
        strides = access.strides
        step = strides[-1] if strides else 0
        if reduced:
            at = at | {axis: self._item_index[axis] for axis in partition.reduced}
            if self._inner in partition.reduced:
                step = 0
        terms = [at[x] * self._stride(x, strides[x]) for x in partition.extents if strides[x]]
        terms += [
            convert(index, "i64") * stride for index, stride in zip(computed, access.gathered)
        ]
        if step and (step != 1 or any(index.lanes for index in computed)):
            terms.append(self._lane_offsets("i64") * step)
        for term in sorted(terms, key=lambda term: term.lanes):  # scalars first, which cost less
            pointer += term
        return pointer, self._vector.lanes if step else pointer.address.lanes

    def _store(self, stores: list[Store]) -> None:
        self._compute([store.value for store in stores])
        for access, value, reduced in stores:
            pointer, lanes = self._pointer(access, (), reduced)
            stored = convert(self._values[value], pointer.element_type).splat(lanes)
            pointer.store(stored, self._vector.mask if lanes else None)
