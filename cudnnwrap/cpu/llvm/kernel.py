"""Renders a kernel as a routine. Its innermost axis runs in vectors, of which the last is short."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from cudnnwrap.base.descriptors import Shape
from cudnnwrap.base.enums import DataType
from cudnnwrap.base.toposort import toposort
from cudnnwrap.cpu.llvm import arithmetic
from cudnnwrap.cpu.llvm.arithmetic import LLVM_TYPES, convert
from cudnnwrap.cpu.llvm.builder import IRValue, LocalVariable, Pointer, unravel
from cudnnwrap.cpu.llvm.machine import machine
from cudnnwrap.cpu.llvm.thread_pool import NativeJob, Routine, count_parts
from cudnnwrap.cpu.operation import Workspace
from cudnnwrap.ir.expr import m2
from cudnnwrap.ir.expr.scalar import Access, Expr, substitute, walk
from cudnnwrap.ir.expr.table import REDUCTIONS
from cudnnwrap.ir.kernel import Kernel, Store, identity

_CHUNK_ITERATIONS = 512
"""A longer reduction is cut into chunks, for the threads, the cache and less rounding."""
_MIN_EXPRESSIONS_PER_PART = 1 << 17
_ENOUGH_ITEMS = 256
"""With this many items of work, the parts can be made nearly equal."""
_VECTORS_PER_TOTAL = 4
"""A reduction keeps several totals, so that its additions need not wait for each other."""


def can_render(kernel: Kernel) -> bool:
    return all(map(arithmetic.can_compute, kernel.expressions))


class LlvmKernel:
    """A kernel's routines, with its partial results in `workspace`."""

    def __init__(self, kernel: Kernel, workspace: Workspace) -> None:
        extents, chunk = kernel.merged, _chunk_shape(kernel)
        self._stages, self._partials = [(kernel, chunk, extents)], []
        counts = tuple(-(-extents.get(axis, 1) // step) for axis, step in enumerate(chunk))
        if any(n > 1 and kernel.reduced >> axis & 1 for axis, n in enumerate(counts)):
            first, finish = kernel.in_chunks(counts)
            self._partials = [
                workspace.reserve(d.shape, d.dtype) for d in first.operands[len(kernel.operands) :]
            ]
            self._stages = [
                (first, chunk, extents),
                (finish, _chunk_shape(finish, whole=True), finish.merged),
            ]
        self._routines: list[Callable[..., NativeJob]] = []

    def job(self, addresses: Sequence[int], workspace: int) -> NativeJob:
        self._routines = self._routines or [
            _KernelRenderer(*stage).finish() for stage in self._stages
        ]
        addresses = [*addresses, *(workspace + partial.offset for partial in self._partials)]
        return NativeJob.joined([routine(*addresses) for routine in self._routines])


def _width(kernel: Kernel, extents: Mapping[int, int]) -> int:
    """The lanes of one step along the innermost axis."""
    lanes = machine().vector_bytes // 4  # as many as for float32, whatever the types are
    if kernel.reductions:
        lanes *= _VECTORS_PER_TOTAL
    return min(lanes, extents.get(len(kernel.shape) - 1, 1))


def _chunk_shape(kernel: Kernel, whole: bool = False) -> Shape:
    """A chunk's extent along each merged axis. `whole` leaves the reductions uncut."""
    chunk: list[int] = []
    budget = 1 << 62 if whole or kernel.staged else _CHUNK_ITERATIONS
    for axis in reversed(range(len(kernel.shape))):
        extent = kernel.merged.get(axis, 1)
        step = _width(kernel, kernel.merged) if axis == len(kernel.shape) - 1 else 1
        if kernel.reduced >> axis & 1:
            iterations = -(-extent // step)
            taken = iterations
            if iterations > 2 * budget:
                count = -(-iterations // max(budget, 1))
                taken = -(-iterations // count)  # so that the chunks are nearly equal
            extent, budget = taken * step, budget // taken
        chunk.append(extent)
    return tuple(reversed(chunk))


def _in_two_passes(kernel: Kernel) -> Kernel:
    """Rewrites each m2 as two sums. The second pass over a chunk is served by the cache."""
    values = [store.value for store in kernel.stores]
    while found := [x for x in walk(values) if x.op == "reduce" and x.detail[0] == "m2"]:
        values = substitute(values, {found[0]: m2.in_two_passes(found[0])})
    stores = tuple(store._replace(value=value) for store, value in zip(kernel.stores, values))
    return dataclasses.replace(kernel, stores=stores)


class _KernelRenderer:
    """Emits one kernel's loops. The threads divide its items among themselves."""

    def __init__(self, kernel: Kernel, chunk: Shape, extents: Mapping[int, int]) -> None:
        self._extents, self._chunk, self._width = extents, chunk, _width(kernel, extents)
        self._kernel = kernel = _in_two_passes(kernel)
        self._inner = len(kernel.shape) - 1
        self._kept = [axis for axis in self._extents if not kernel.reduced >> axis & 1]
        self._reduced = [axis for axis in self._extents if kernel.reduced >> axis & 1]
        self._values: dict[Expr, IRValue] = {}
        self._positions: dict[int, IRValue] = {}
        self._pending_axes = sum(1 << axis for axis in self._extents)
        """The axes whose loops have not begun where the next instruction goes, as a bit mask."""
        self._lanes = 0

        # An item is a chunk, at one position of as many outer axes as make enough items.
        steps = {axis: chunk[axis] for axis in self._reduced}
        for axis in self._kept:
            too_few = math.prod(self._counts(steps)) < _ENOUGH_ITEMS
            if too_few and (axis != self._inner or self._extents[axis] > 1):
                steps[axis] = self._width if axis == self._inner else 1
        counts = self._counts(steps)
        items, work = math.prod(counts), kernel.count(kernel.all_axes) * len(kernel.expressions)
        self._code = code = Routine(count_parts(items, work, _MIN_EXPRESSIONS_PER_PART))
        self._operands = [
            code.operand(slot, "i8" if d.dtype is DataType.BOOL else LLVM_TYPES.get(d.dtype, "i8"))
            + d.origin
            for slot, d in enumerate(kernel.operands)
        ]
        flag = 0 if kernel.fault_flag is None else self._operands[kernel.fault_flag].load()
        with code.when(code.broadcast(flag)[0].equals(0)):
            self._hoist()
            with code.loop(*code.item_range(items)) as item:
                self._item_index = dict(zip(steps, unravel(item, counts)))
                self._starts = {axis: self._item_index[axis] * step for axis, step in steps.items()}
                self._loop_over(self._kept, self._point)

    def finish(self) -> Callable[..., NativeJob]:
        return self._code.finish()

    def _counts(self, steps: dict[int, int]) -> list[int]:
        return [-(-self._extents[axis] // step) for axis, step in steps.items()]

    def _loop_over(self, axes: Sequence[int], body: Callable[[], None]) -> None:
        """Runs `body` at each position that this item has along the axes."""
        if not axes:
            return body()
        code, axis, extent = self._code, axes[0], self._extents[axes[0]]
        step = self._width if axis == self._inner else 1
        length = self._chunk[axis] if axis in self._reduced else step
        start, stop = code.broadcast(0, extent)
        if axis in self._starts and length < extent:
            start, stop = self._starts[axis], (self._starts[axis] + length).at_most(extent)
        whole = extent - extent % step
        with (
            code.loop(start, stop.at_most(whole), step) as position,
            self._inside_loop(axis, position, step),
        ):
            self._loop_over(axes[1:], body)
        if whole < extent:
            with (
                code.when(stop > whole),
                self._inside_loop(axis, code.constant(whole, "i64"), extent - whole),
            ):
                self._loop_over(axes[1:], body)

    @contextmanager
    def _inside_loop(self, axis: int, position: IRValue, lanes: int) -> Iterator[None]:
        """Enters a loop's body. Values that are computed in it are forgotten at its end."""
        outer = dict(self._values), self._pending_axes, self._lanes
        self._positions[axis], self._pending_axes = position, self._pending_axes & ~(1 << axis)
        self._lanes = lanes if axis == self._inner else self._lanes
        self._hoist()
        yield
        self._values, self._pending_axes, self._lanes = outer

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
        """One pass over the reduced axes. Along rows, each length of vector has its own totals."""
        lengths = [self._lanes]
        along_rows = self._inner in self._reduced
        if along_rows:
            lengths = [n for n in (self._width, self._extents[self._inner] % self._width) if n]
        # A long sum that could not be cut into chunks would round too much in float32.
        length = math.prod(self._chunk[axis] for axis in self._reduced)
        is_long = length > 4 * _CHUNK_ITERATIONS * (self._width if along_rows else 1)

        def start(x: Expr, lanes: int) -> LocalVariable:
            widens = is_long and x.dtype is DataType.FLOAT32 and x.detail[0] == "sum"
            element_type = "double" if widens else LLVM_TYPES[x.dtype]
            is_vector = along_rows or x.axes >> self._inner
            initial = self._code.constant(identity(x), element_type, lanes if is_vector else 0)
            return LocalVariable(initial)

        totals = {n: {x: start(x, n) for x in reductions} for n in lengths}

        def iteration() -> None:
            self._compute([x.args[0] for x in reductions])
            for x, total in totals[self._lanes].items():
                total.set(_combined(x, total.get(), self._values[x.args[0]]))
            self._store(stores)

        self._loop_over(self._reduced, iteration)
        for x in reductions:
            each = [totals[n][x].get() for n in lengths]
            each = [_across_lanes(x, total) for total in each] if along_rows else each
            whole = each[0] if len(each) == 1 else _combined(x, *each)
            self._values[x] = convert(whole, LLVM_TYPES[x.dtype])
        if reductions:
            self._hoist(reductions[0].stage)

    def _compute(self, roots: list[Expr]) -> None:
        for expr in toposort(roots, lambda e: () if e in self._values else e.args):
            if expr not in self._values:
                self._values[expr] = self._value(expr, [self._values[x] for x in expr.args])

    def _value(self, expr: Expr, args: list[IRValue]) -> IRValue:
        code, element_type = self._code, LLVM_TYPES[expr.dtype]
        if expr.op == "constant":
            # Most floats are passed at run time, so that one routine serves any alpha or rate.
            # Only 0, infinity, NaN and powers of two are compiled in, since LLVM can use those.
            if expr.dtype.is_float and 0.5 < abs(math.frexp(expr.detail)[0]) < 1:
                return convert(code.runtime_constant(expr.detail), element_type)
            return code.constant(expr.detail, element_type)
        if expr.op == "axis":
            position = convert(self._positions[expr.detail], element_type)
            if expr.detail == self._inner:
                position += code.vector(element_type, range(self._lanes))
            return position
        if expr.op == "load":
            pointer, lanes = self._pointer(expr.detail, args)
            return convert(pointer.load(lanes), element_type)
        if expr.op == "checked":
            return self._checked(args[0], *expr.detail)
        if expr.op == "apply":
            return arithmetic.apply(expr.detail, args, element_type)
        return convert(args[0], element_type)

    def _checked(self, index: IRValue, slot: int, limit: int, fault: int) -> IRValue:
        """The index, with 0 in lanes that are out of range. The first of those sets the flag."""
        code, flag = self._code, self._operands[slot]
        bad = (index < 0) | (index >= limit)
        with code.when(bad.any()):
            for lane in range(index.lanes or 1):
                is_bad, value = (x.lane(lane) if x.lanes else x for x in (bad, index))
                with code.when(is_bad & flag.load().equals(0)):
                    flag.store(code.constant(fault, "i64"))
                    (flag + 1).store(value)
        return bad.select(0, index)

    def _pointer(
        self, access: Access, computed: Sequence[IRValue], reduced: bool = False
    ) -> tuple[Pointer, int]:
        """The address of the first lane, or of each if they are not contiguous, and the lanes.

        A `reduced` store has the number of its chunk as its position along the reduced axes.
        """
        at, pointer = self._positions, self._operands[access.slot]
        step = access.strides[-1] if access.strides else 0
        if reduced:
            at = at | {axis: self._item_index[axis] for axis in self._reduced}
            if self._inner in self._reduced:
                step = 0
        terms = [at[axis] * access.strides[axis] for axis in self._extents if access.strides[axis]]
        terms += [
            convert(index, "i64") * stride for index, stride in zip(computed, access.gathered)
        ]
        if step and (step != 1 or any(index.lanes for index in computed)):
            terms.append(self._code.vector("i64", [lane * step for lane in range(self._lanes)]))
        for term in sorted(terms, key=lambda term: term.lanes):  # scalars first, which cost less
            pointer += term
        return pointer, self._lanes if step else pointer.address.lanes

    def _store(self, stores: list[Store]) -> None:
        self._compute([store.value for store in stores])
        for access, value, reduced in stores:
            pointer, lanes = self._pointer(access, (), reduced)
            pointer.store(convert(self._values[value], pointer.element_type).splat(lanes))


def _combined(reduction: Expr, a: IRValue, b: IRValue) -> IRValue:
    return arithmetic.apply(REDUCTIONS[reduction.detail[0]], [a, b], a.element_type)


def _across_lanes(reduction: Expr, totals: IRValue) -> IRValue:
    """Reduces a vector to a scalar: pads it to a power of two, then combines its halves."""
    neutral = totals.code.constant(identity(reduction), totals.element_type, totals.lanes)
    half = 1 << (totals.lanes - 1).bit_length()
    totals = totals.shuffled(range(half), neutral)
    while half := half // 2:
        totals = _combined(reduction, *(totals.shuffled(range(n, n + half)) for n in (0, half)))
    return totals.lane(0)
