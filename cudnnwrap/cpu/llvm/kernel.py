"""Renders a kernel as a routine. Its innermost axis runs in vectors, and a last shorter one."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from cudnnwrap.base.descriptors import Shape
from cudnnwrap.base.enums import DataType
from cudnnwrap.base.toposort import toposort
from cudnnwrap.cpu.llvm import arithmetic
from cudnnwrap.cpu.llvm.arithmetic import KINDS, convert
from cudnnwrap.cpu.llvm.builder import Cell, IRValue, Pointer, positions
from cudnnwrap.cpu.llvm.machine import machine
from cudnnwrap.cpu.llvm.thread_pool import NativeJob, Routine, count_parts
from cudnnwrap.cpu.operation import Workspace
from cudnnwrap.ir.expr import m2
from cudnnwrap.ir.expr.scalar import Access, Expr, substitute
from cudnnwrap.ir.expr.table import REDUCTIONS
from cudnnwrap.ir.kernel import Kernel, Store, identity

_PIECE_TURNS = 512
"""A longer reduction is cut. That shares it out, bounds its rounding, and suits the cache."""
_WORTH_A_PART = 1 << 17
"""In expressions."""


def can_render(kernel: Kernel) -> bool:
    return all(map(arithmetic.can_compute, kernel.expressions))


class LlvmKernel:
    """A kernel's routines, with its partial results in `workspace`."""

    def __init__(self, kernel: Kernel, workspace: Workspace) -> None:
        extents, piece = kernel.merged, _piece(kernel)
        self._stages, self._partials = [(kernel, piece, extents)], []
        counts = tuple(-(-extents.get(axis, 1) // step) for axis, step in enumerate(piece))
        if any(n > 1 and kernel.reduced >> axis & 1 for axis, n in enumerate(counts)):
            first, finish = kernel.in_pieces(counts)
            self._partials = [
                workspace.reserve(d.shape, d.dtype) for d in first.operands[len(kernel.operands) :]
            ]
            self._stages = [
                (first, piece, extents),
                (finish, _piece(finish, whole=True), finish.merged),
            ]
        self._routines: list[Callable[..., NativeJob]] = []

    def job(self, addresses: Sequence[int], workspace: int) -> NativeJob:
        self._routines = self._routines or [_Body(*stage).finish() for stage in self._stages]
        addresses = [*addresses, *(workspace + partial.offset for partial in self._partials)]
        return NativeJob.joined([routine(*addresses) for routine in self._routines])


def _width(kernel: Kernel, extents: Mapping[int, int]) -> int:
    """Several registers for each total, so that its additions need not wait for each other."""
    lanes = machine().vector_bytes // 4
    return min(lanes * (4 if kernel.reductions else 1), extents.get(len(kernel.shape) - 1, 1))


def _piece(kernel: Kernel, whole: bool = False) -> Shape:
    """The extents of a piece of each reduction, by merged axis."""
    piece: list[int] = []
    room = 1 << 62 if whole or kernel.staged else _PIECE_TURNS
    for axis in reversed(range(len(kernel.shape))):
        extent, step = kernel.merged.get(axis, 1), _width(kernel, kernel.merged) if not piece else 1
        if kernel.reduced >> axis & 1:
            turns = -(-extent // step)
            taken = turns if turns <= 2 * room else -(-turns // -(-turns // max(room, 1)))
            extent, room = taken * step, room // taken
        piece.append(extent)
    return tuple(reversed(piece))


def _in_two_passes(kernel: Kernel) -> Kernel:
    """A spread's second pass over its piece is served by the cache."""
    values = [store.value for store in kernel.stores]
    while found := [
        x for x in toposort(values, lambda e: e.args) if x.op == "reduce" and x.detail[0] == "m2"
    ]:
        values = substitute(values, {found[0]: m2.in_two_passes(found[0])})
    stores = tuple(store._replace(value=value) for store, value in zip(kernel.stores, values))
    return dataclasses.replace(kernel, stores=stores)


class _Body:
    def __init__(self, kernel: Kernel, piece: Shape, extents: Mapping[int, int]) -> None:
        self._extents, self._piece, self._width = extents, piece, _width(kernel, extents)
        self._kernel = kernel = _in_two_passes(kernel)
        self._inner = len(kernel.shape) - 1
        self._kept = [axis for axis in self._extents if not kernel.reduced >> axis & 1]
        self._reduced = [axis for axis in self._extents if kernel.reduced >> axis & 1]
        self._values: dict[Expr, IRValue] = {}
        self._at: dict[int, IRValue] = {}
        self._closed = sum(1 << axis for axis in self._extents)
        self._lanes = 0

        # An item is a piece, at one position of as many outer axes as make enough items.
        steps = {axis: piece[axis] for axis in self._reduced}
        for axis in self._kept:
            if math.prod(self._counts(steps)) < 256 and (
                axis != self._inner or self._extents[axis] > 1
            ):
                steps[axis] = self._width if axis == self._inner else 1
        counts = self._counts(steps)
        items, work = math.prod(counts), kernel.count(kernel.everything) * len(kernel.expressions)
        self._code = code = Routine(count_parts(items, work, _WORTH_A_PART))
        self._operands = [
            code.operand(slot, "i8" if d.dtype is DataType.BOOL else KINDS.get(d.dtype, "i8"))
            + d.origin
            for slot, d in enumerate(kernel.operands)
        ]
        flag = 0 if kernel.unless is None else self._operands[kernel.unless].load()
        with code.when(code.alike(flag)[0].equals(0)):
            self._hoist()
            with code.loop(*code.share(items)) as item:
                self._numbers = dict(zip(steps, positions(item, counts)))
                self._starts = {axis: self._numbers[axis] * step for axis, step in steps.items()}
                self._nest(self._kept, self._point)

    def finish(self) -> Callable[..., NativeJob]:
        return self._code.finish()

    def _counts(self, steps: dict[int, int]) -> list[int]:
        return [-(-self._extents[axis] // step) for axis, step in steps.items()]

    def _nest(self, axes: Sequence[int], body: Callable[[], None]) -> None:
        """Runs `body` at each position that this item has along the axes."""
        if not axes:
            return body()
        code, axis, extent = self._code, axes[0], self._extents[axes[0]]
        step = self._width if axis == self._inner else 1
        length = self._piece[axis] if axis in self._reduced else step
        start, stop = code.alike(0, extent)
        if axis in self._starts and length < extent:
            start, stop = self._starts[axis], (self._starts[axis] + length).at_most(extent)
        whole = extent - extent % step
        with (
            code.loop(start, stop.at_most(whole), step) as position,
            self._opened(axis, position, step),
        ):
            self._nest(axes[1:], body)
        if whole < extent:
            with (
                code.when(stop > whole),
                self._opened(axis, code.constant(whole, "i64"), extent - whole),
            ):
                self._nest(axes[1:], body)

    @contextmanager
    def _opened(self, axis: int, position: IRValue, lanes: int) -> Iterator[None]:
        outer = dict(self._values), self._closed, self._lanes
        self._at[axis], self._closed = position, self._closed & ~(1 << axis)
        self._lanes = lanes if axis == self._inner else self._lanes
        self._hoist()
        yield
        self._values, self._closed, self._lanes = outer

    def _hoist(self, stage: int = 0) -> None:
        """Computes here what is the same throughout the loops that are still to come.

        The reductions up to `stage` have finished. LLVM would not move a call of libm.
        """
        if self._closed:
            known = (x for x in self._kernel.expressions if x.stage <= stage)
            self._compute([x for x in known if not x.axes & self._closed])

    def _point(self) -> None:
        for reductions, stores in self._kernel.passes:
            self._pass(reductions, stores)
        self._store([x for x in self._kernel.stores if x.reduced or not self._kernel.reduced])

    def _pass(self, reductions: list[Expr], stores: list[Store]) -> None:
        """One walk along the reduced axes. Along rows, each length of vector has its own totals."""
        lengths = [self._lanes]
        if along_rows := self._inner in self._reduced:
            lengths = [n for n in (self._width, self._extents[self._inner] % self._width) if n]
        # A walk that could not be cut into pieces would round too much in float32.
        length = math.prod(self._piece[axis] for axis in self._reduced)
        is_long = length > 4 * _PIECE_TURNS * (self._width if along_rows else 1)

        def start(x: Expr, lanes: int) -> Cell:
            widens = is_long and x.dtype is DataType.FLOAT32 and x.detail[0] == "sum"
            kind, varies = "double" if widens else KINDS[x.dtype], x.axes >> self._inner
            return Cell(self._code.constant(identity(x), kind, lanes * (along_rows or varies)))

        totals = {n: {x: start(x, n) for x in reductions} for n in lengths}

        def turn() -> None:
            self._compute([x.args[0] for x in reductions])
            for x, total in totals[self._lanes].items():
                total.set(_combined(x, total.get(), self._values[x.args[0]]))
            self._store(stores)

        self._nest(self._reduced, turn)
        for x in reductions:
            each = [totals[n][x].get() for n in lengths]
            each = [_across_lanes(x, total) for total in each] if along_rows else each
            whole = each[0] if len(each) == 1 else _combined(x, *each)
            self._values[x] = convert(whole, KINDS[x.dtype])
        if reductions:
            self._hoist(reductions[0].stage)

    def _compute(self, roots: list[Expr]) -> None:
        for expr in toposort(roots, lambda e: () if e in self._values else e.args):
            if expr not in self._values:
                self._values[expr] = self._value(expr, [self._values[x] for x in expr.args])

    def _value(self, expr: Expr, args: list[IRValue]) -> IRValue:
        code, kind = self._code, KINDS[expr.dtype]
        if expr.op == "constant":
            # One routine serves any alpha or rate. LLVM can make use only of the plainest numbers.
            is_odd = expr.dtype.is_float and 0.5 < abs(math.frexp(expr.detail)[0]) < 1
            return (
                convert(code.given(expr.detail), kind)
                if is_odd
                else code.constant(expr.detail, kind)
            )
        if expr.op == "axis":
            position = convert(self._at[expr.detail], kind)
            return (
                position + code.vector(kind, range(self._lanes))
                if expr.detail == self._inner
                else position
            )
        if expr.op == "load":
            place, lanes = self._place(expr.detail, args, self._at)
            return convert(place.load(lanes), kind)
        if expr.op == "checked":
            return self._checked(args[0], *expr.detail)
        return (
            arithmetic.apply(expr.detail, args, kind)
            if expr.op == "apply"
            else convert(args[0], kind)
        )

    def _checked(self, index: IRValue, slot: int, limit: int, fault: int) -> IRValue:
        code, flag = self._code, self._operands[slot]
        bad = (index < 0) | (index >= limit)
        with code.when(bad.any()):
            for lane in range(index.lanes or 1):
                is_bad, value = (x.lane(lane) if x.lanes else x for x in (bad, index))
                with code.when(is_bad & flag.load().equals(0)):
                    flag.store(code.constant(fault, "i64"))
                    (flag + 1).store(value)
        return bad.select(0, index)

    def _place(
        self, access: Access, computed: Sequence[IRValue], at: dict[int, IRValue]
    ) -> tuple[Pointer, int]:
        """The first element, or each element where they lie apart, and their number."""
        place = self._operands[access.slot]
        terms = [at[axis] * access.strides[axis] for axis in self._extents if access.strides[axis]]
        terms += [convert(index, "i64") * step for index, step in zip(computed, access.gathered)]
        step = (
            access.strides[-1]
            if access.strides and not (at is not self._at and self._inner in self._reduced)
            else 0
        )
        if step and (step != 1 or any(index.lanes for index in computed)):
            terms.append(self._code.vector("i64", [lane * step for lane in range(self._lanes)]))
        for term in sorted(terms, key=lambda term: term.lanes):
            place += term
        return place, self._lanes if step else place.address.lanes

    def _store(self, stores: list[Store]) -> None:
        self._compute([store.value for store in stores])
        for access, value, reduced in stores:
            # A partial result has the number of its piece as its position.
            at = (
                self._at | {axis: self._numbers[axis] for axis in self._reduced}
                if reduced
                else self._at
            )
            place, lanes = self._place(access, (), at)
            place.store(convert(self._values[value], place.kind).spread(lanes))


def _combined(reduction: Expr, a: IRValue, b: IRValue) -> IRValue:
    return arithmetic.apply(REDUCTIONS[reduction.detail[0]], [a, b], a.kind)


def _across_lanes(reduction: Expr, totals: IRValue) -> IRValue:
    neutral = totals.code.constant(identity(reduction), totals.kind, totals.lanes)
    half = 1 << (totals.lanes - 1).bit_length()
    totals = totals.shuffled(range(half), neutral)
    while half := half // 2:
        totals = _combined(reduction, *(totals.shuffled(range(n, n + half)) for n in (0, half)))
    return totals.lane(0)
