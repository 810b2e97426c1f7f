"""Renders a kernel as NumPy calls on one block of its loop.

Every value is an array with the loop's axes, one element long where the value does not vary.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cudnnwrap.base.descriptors import Array, Shape
from cudnnwrap.base.enums import DataType
from cudnnwrap.base.toposort import toposort
from cudnnwrap.cpu import threads
from cudnnwrap.cpu.operation import Scratch, Workspace
from cudnnwrap.cpu.threads import Job
from cudnnwrap.ir.expr import numpy_functions, scalar
from cudnnwrap.ir.expr.scalar import Access, Expr, axis_mask
from cudnnwrap.ir.expr.table import REDUCTIONS
from cudnnwrap.ir.kernel import Kernel, Store

_MAX_ROWS_PER_SUM = 512
"""BLAS adds rows one after the other, so more are summed in groups to limit the rounding."""


class Rows(NamedTuple):
    """A whole operand, as rows of `length` elements."""

    slot: int
    length: int


class Computed(NamedTuple):
    """An array that `function(*arguments)` makes when the kernel is bound."""

    function: Callable[..., Array]
    arguments: tuple[Any, ...]


@dataclass(eq=False)
class Register:
    """An array: a fixed one, a view of an operand, or scratch."""

    source: Computed | Access | Rows | Scratch
    axes: int = 0
    """The loop axes along which it varies, as a bit mask."""
    per_thread: bool = False
    """Whether each thread has its own."""
    by_chunk: int = 0
    """The axes along which it holds partial results, one for each block."""


class NumpyCall(NamedTuple):
    bind: Callable[..., Job]
    """Takes the arrays of `registers`, of which the last is the output, and gives the call."""
    registers: tuple[Register, ...]


def _calling(function: Callable[..., Any]) -> Callable[..., Job]:
    """An instruction's `bind`, for a function that takes `out=`."""
    return lambda *arrays: partial(function, *arrays[:-1], out=arrays[-1])


def _copy(source: Array, out: Array) -> Job:
    return partial(np.copyto, out, source, "unsafe")


def _take(rows: Array, index: Array, out: Array) -> Job:
    return partial(rows.take, index, 0, out.reshape(*index.shape, -1, copy=False), "clip")


def _positions(extent: int, shape: Shape, dtype: np.dtype[Any]) -> Array:
    return np.arange(extent, dtype=dtype).reshape(shape)


def _check(index: Array, limit: Array, code: Array, flag: Array, out: Array) -> None:
    """Copies indices. One that is out of range becomes 0, and sets the fault flag."""
    out[...] = index
    if (bad := (index < 0) | (index >= limit)).any():
        flag[:, 0] = code, index[bad][0]
        out[bad] = 0


def _reduce(kind: str, reduced: int, values: Array, out: Array) -> Job:
    axes = tuple(axis for axis in range(values.ndim) if reduced >> axis & 1)
    leading = all(axis in axes or values.shape[axis] == 1 for axis in range(axes[-1]))
    suits_blas = values.flags.c_contiguous and values.dtype.kind == "f"
    if kind == "sum" and leading and suits_blas and out.size > 1:
        # BLAS adds short rows nine times as fast as NumPy.
        rows, total = values.reshape(-1, out.size), out.reshape(-1, copy=False)
        ones = np.ones(len(rows), values.dtype)
        return partial(
            np.matmul if len(rows) <= _MAX_ROWS_PER_SUM else _sum_in_groups, ones, rows, total
        )
    reduce = REDUCTIONS[kind].numpy.reduce  # type: ignore[attr-defined]
    kept = [1 if axis in axes else extent for axis, extent in enumerate(values.shape)]
    return partial(reduce, values, axes, out.dtype, out.reshape(kept, copy=False), True)


def _sum_in_groups(ones: Array, rows: Array, out: Array) -> None:
    """Sums n rows in two steps of about sqrt(n) rows each."""
    size = math.isqrt(len(rows))
    groups, rest = divmod(len(rows), size)
    totals = (ones[:groups] @ rows[rest:].reshape(groups, -1)).reshape(size, -1)
    totals[:rest] += rows[:rest]
    np.matmul(ones[:size], totals, out)


def _count(block: Array, out: Array) -> Job:
    """The sum of ones over a block."""
    return partial(out.fill, block.size // out.size)


def _m2(reduced: int, values: Array, scratch: Array, out: Array) -> Job:
    """The m2 reduction in two passes, over a block that is in the cache."""
    steps: list[Job] = [
        _reduce("sum", reduced, values, out),
        partial(np.divide, out, values.size // out.size, out=out),
        partial(np.subtract, values, out, out=scratch),
        partial(np.square, scratch, out=scratch),
        _reduce("sum", reduced, scratch, out),
    ]
    return partial(threads.run, steps)


class Instructions:
    """`prologue` is the same for all blocks and runs once; `body` runs for each block."""

    def __init__(
        self, kernel: Kernel, block: Shape, thread_count: int, workspace: Workspace
    ) -> None:
        self.prologue: list[NumpyCall] = []
        self.body: list[NumpyCall] = []
        self._kernel, self._block = kernel, block
        self._thread_count, self._workspace = thread_count, workspace
        self._cut = axis_mask(
            axis for axis, extent in enumerate(kernel.shape) if block[axis] < extent
        )
        """The axes along which there are several blocks. `_inner` are those inside all of them."""
        self._inner = kernel.all_axes >> self._cut.bit_length() << self._cut.bit_length()
        self._gathers = {
            expr: self._gather(expr)
            for expr in kernel.expressions
            if expr.op == "load" and expr.args
        }
        self._registers: dict[Expr, Register] = {}
        self._tiles: dict[Expr, Register] = {}
        self._free: defaultdict[tuple[int, DataType], list[Register]] = defaultdict(list)
        self._schedule()

    def _sources(self, expr: Expr) -> tuple[Expr, ...]:
        return (self._gathers[expr][1],) if expr in self._gathers else expr.args

    def _schedule(self) -> None:
        """Emits the instructions, and reuses each scratch array after its value's last use."""
        stores = list(self._kernel.stores)
        order = toposort((store.value for store in stores), self._sources)
        last_use = {s: time for time, expr in enumerate(order) for s in self._sources(expr)}
        last_use |= {store.value: len(order) for store in stores}
        last_read: defaultdict[int, int] = defaultdict(int)
        for load in (expr for expr in order if expr.op == "load"):
            last_read[load.detail.slot] = max(last_read[load.detail.slot], last_use[load])

        for time, expr in enumerate(order):
            if (fixed := self._fixed(expr)) is not None:
                self._registers[expr] = fixed
                continue
            bind, arguments = self._instruction(expr)
            last_used = [s for s in dict.fromkeys(self._sources(expr)) if last_use[s] == time]
            is_ufunc = expr.op == "apply" and isinstance(expr.detail.numpy, np.ufunc)
            if is_ufunc:  # a ufunc may write over its argument, which spares the cache
                self._release(last_used)
            in_prologue = not (expr.axes & self._cut or expr.stage) and self._cut != 0
            # The result goes straight to an output whose old values no later instruction reads.
            overwritten_from = time + 1 if is_ufunc else time
            direct = [
                store
                for store in stores
                if store.value is expr
                and expr.op in ("apply", "cast")
                and not in_prologue
                and _is_like_scratch(store.access, expr)
                and last_read[store.access.slot] < overwritten_from
            ]
            if direct:
                stores.remove(direct[0])
                out = Register(direct[0].access, expr.axes)
            else:
                out = self._scratch(expr.axes, expr.dtype, per_thread=not in_prologue)
            self._registers[expr] = out
            (self.prologue if in_prologue else self.body).append(NumpyCall(bind, (*arguments, out)))
            if not is_ufunc:
                self._release(last_used)
        self._copy_out(stores)

    def _copy_out(self, stores: list[Store]) -> None:
        """Emits the stores whose values were not computed straight into their outputs."""
        written = {store.access.slot for store in stores}
        values = [self._safe_to_store(written, store.value) for store in stores]
        for store, value in zip(stores, values):
            by_chunk = self._kernel.reduced if store.reduced else 0
            target = Register(store.access, store.access.axes, by_chunk=by_chunk)
            self.body.append(NumpyCall(_copy, (value, target)))

    def _fixed(self, expr: Expr) -> Register | None:
        """The register of a value that takes no instruction."""
        if expr.op == "constant":
            return _constant(expr.detail, expr.dtype)
        if expr.op == "axis":
            shape = tuple(-1 if axis == expr.detail else 1 for axis in range(len(self._block)))
            arguments = self._kernel.shape[expr.detail], shape, expr.dtype.dtype
            return Register(Computed(_positions, arguments), expr.axes)
        return Register(expr.detail, expr.axes) if expr.op == "load" and not expr.args else None

    def _instruction(self, expr: Expr) -> tuple[Callable[..., Job], list[Register]]:
        arguments = [self._registers[source] for source in self._sources(expr)]
        if expr.op == "apply":
            return _calling(expr.detail.numpy), [self._tiled(arg, expr) for arg in expr.args]
        if expr.op == "load":
            return _take, [Register(self._gathers[expr][0]), *arguments]
        if expr.op == "checked":
            slot, *limit_and_code = expr.detail
            arguments += [_constant(number, DataType.INT64) for number in limit_and_code]
            return _calling(_check), [*arguments, Register(Rows(slot, 1))]
        if expr.op == "reduce":
            (value,), reduced = expr.args, self._kernel.reduced
            if reduced & ~value.axes:  # it is constant along a reduced axis, so repeat it
                repeated = self._scratch(value.axes | reduced, value.dtype, per_thread=True)
                if expr.detail[0] == "sum" and value.op == "constant" and value.detail == 1:
                    return _count, [repeated]
                self.body.append(NumpyCall(_copy, (*arguments, repeated)))
                arguments = [repeated]
            if expr.detail[0] == "m2":
                scratch = self._scratch(value.axes | reduced, value.dtype, per_thread=True)
                return partial(_m2, reduced), [*arguments, scratch]
            return partial(_reduce, *expr.detail), arguments
        if expr.dtype.is_integer and expr.args[0].dtype.is_float:
            return _calling(numpy_functions.cast), arguments
        return _copy, arguments

    def _tiled(self, argument: Expr, user: Expr) -> Register:
        """NumPy is slow on a short innermost axis, so repeat such an argument once, up front."""
        register, inner = self._registers[argument], self._inner
        wide = self._cut and user.axes & inner == inner and user.axes & self._cut
        if not wide or argument.stage or argument.axes & self._cut or not inner & ~argument.axes:
            return register
        if not argument.axes and user.detail.numpy not in (np.maximum, np.minimum):
            return register  # the other ufuncs have fast loops for a scalar
        if argument not in self._tiles:
            tile = self._tiles[argument] = self._scratch(
                argument.axes | inner, argument.dtype, per_thread=False
            )
            self.prologue.append(NumpyCall(_copy, (register, tile)))
        return self._tiles[argument]

    def _gather(self, load: Expr) -> tuple[Rows, Expr]:
        """A gather as `np.take`: the longest contiguous rows that fit, and their numbers."""
        access, shape = load.detail, self._kernel.shape
        origin = self._kernel.operands[access.slot].origin
        fixed = self._cut | axis_mask(
            a for a in range(len(shape)) for i in load.args if i.axes >> a & 1
        )
        length, outer = 1, len(shape)
        while outer and access.strides[outer - 1] == length and not fixed >> (outer - 1) & 1:
            longer = length * shape[outer - 1]
            if any(
                step % longer for step in (*access.strides[: outer - 1], *access.gathered, origin)
            ):
                break
            length, outer = longer, outer - 1
        terms = [(scalar.axis(a, shape[a]), access.strides[a]) for a in range(outer)]
        terms += zip(load.args, access.gathered)
        row = scalar.constant(origin // length, DataType.INT64)
        for index, step in sorted(terms, key=lambda term: term[0].axes & self._cut):
            row = row + index.astype(DataType.INT64) * (step // length) if step else row
        return Rows(access.slot, length), row

    def _safe_to_store(self, written: set[int], value: Expr) -> Register:
        """A value to store, copied first if it is an operand that another store changes."""
        register = self._registers[value]
        if value.op != "load" or value.detail.slot not in written:
            return register
        copy = self._scratch(value.axes, value.dtype, per_thread=True)
        self.body.append(NumpyCall(_copy, (register, copy)))
        return copy

    def _scratch(self, axes: int, dtype: DataType, per_thread: bool) -> Register:
        if per_thread and self._free[axes, dtype]:
            return self._free[axes, dtype].pop()
        shape = tuple(extent if axes >> a & 1 else 1 for a, extent in enumerate(self._block))
        scratch = self._workspace.reserve((self._thread_count if per_thread else 1, *shape), dtype)
        return Register(scratch, axes, per_thread)

    def _release(self, values: list[Expr]) -> None:
        for value in values:
            if (register := self._registers[value]).per_thread:
                self._free[value.axes, value.dtype].append(register)


def _constant(value: Any, dtype: DataType) -> Register:
    return Register(Computed(np.array, (value, dtype.dtype)))


def _is_like_scratch(access: Access, value: Expr) -> bool:
    """Whether an output has the value's axes in the loop's order, so it can stand for scratch."""
    steps = [stride for stride in access.strides if stride]
    return access.axes == value.axes and steps == sorted(steps, reverse=True)
