"""A kernel's loop as statements of CUDA C. Shapes and strides are constants."""

import math
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from cudnnwrap.base.enums import DataType
from cudnnwrap.base.toposort import toposort
from cudnnwrap.cuda.codegen import arithmetic
from cudnnwrap.cuda.codegen.geometry import THREADS, Geometry
from cudnnwrap.ir.expr.m2 import Recurrence
from cudnnwrap.ir.expr.scalar import Access, Expr, walk
from cudnnwrap.ir.expr.table import REDUCTIONS
from cudnnwrap.ir.kernel import Kernel, Store, identity

C_TYPES = {
    DataType.BOOL: "bool",
    DataType.UINT8: "unsigned char",
    DataType.INT32: "int",
    DataType.INT64: "long long",
    DataType.FLOAT16: "unsigned short",
    DataType.BFLOAT16: "unsigned short",
    DataType.FLOAT32: "float",
    DataType.FLOAT64: "double",
    DataType.COMPLEX64: "cw_complex<float>",
    DataType.COMPLEX128: "cw_complex<double>",
}
_MOST_UNROLLED = 4096
"""In expressions. The time to compile a loop grows much faster than its length."""


def shared_bytes(kernel: Kernel, geometry: Geometry) -> int:
    """The reductions take turns in one array, so that any number of them fits."""
    widest = max((reduction.dtype.itemsize for reduction in kernel.reductions), default=0)
    return widest * geometry.width * THREADS if geometry.team > 1 else 0


def _literal(value: Any, dtype: DataType) -> str:
    if dtype.is_complex:
        parts = (_literal(part, dtype.real) for part in (value.real, value.imag))
        return f"{C_TYPES[dtype]}({', '.join(parts)})"
    if not dtype.is_float:  # the least value of a type has no literal
        wide = "LL" * (dtype is DataType.INT64)
        text = f"({int(value) + 1}{wide} - 1)" if value < 0 else f"{int(value)}{wide}"
        return f"(({C_TYPES[dtype]}){text})"
    if dtype is DataType.FLOAT64:
        as_bits = f"__longlong_as_double({struct.unpack('q', struct.pack('d', value))[0]}LL)"
        return f"({float(value)!r})" if math.isfinite(value) else as_bits
    as_bits = f"__uint_as_float({struct.unpack('I', struct.pack('f', value))[0]}u)"
    return f"({float(value)!r}f)" if math.isfinite(value) else as_bits


def cast(x: str, source: DataType, target: DataType) -> str:
    """The value named `x`, ready for C's own conversion. A half type only ever meets float32."""
    if source is target:
        return x
    if target.is_half:
        return f"cw_to_{target}({x})"
    if source.is_half:
        return f"cw_from_{source}({x})"
    if source.is_float and target.is_integer:  # out of range, C leaves the result undefined
        limits = np.iinfo(target.dtype)
        low, high = _literal(limits.min, source), _literal(limits.max + 1, source)
        least, most = _literal(limits.min, target), _literal(limits.max, target)
        inside = f"({C_TYPES[target]}){x}"
        return f"{x} != {x} ? 0 : {x} < {low} ? {least} : {x} >= {high} ? {most} : {inside}"
    return x


class Body:
    """The statements of a kernel. A lane is one of the neighbours that a thread handles."""

    def __init__(self, kernel: Kernel, geometry: Geometry, block: str) -> None:
        self.lines: list[str] = []
        self._kernel, self._geometry = kernel, geometry
        self._inner = len(kernel.shape) - 1
        self._names: dict[Expr, list[str]] = {}
        self._depth, self._count = 1, 0
        largest = max(kernel.count(kernel.everything), *(d.nbytes for d in kernel.operands))
        self._index = "int" if largest < 1 << 30 else "long long"

        self._begin(block)
        for reductions, stores in kernel.passes:
            self._pass(reductions, stores)
        last = [store for store in kernel.stores if store.reduced or not kernel.reduced]
        with self._block("if (live && member == 0)"):
            self._store(last)

    def _emit(self, line: str) -> None:
        self.lines.append("  " * self._depth + line)

    def _declare(self, c_type: str, value: str, qualifier: str = "const ") -> str:
        self._count += 1
        self._emit(f"{qualifier}{c_type} v{self._count} = {value};")
        return f"v{self._count}"

    @contextmanager
    def _block(self, opening: str) -> Iterator[None]:
        outer = dict(self._names)
        self._emit(opening + " {")
        self._depth += 1
        yield
        self._depth -= 1
        self._emit("}")
        self._names = outer

    def _begin(self, block: str) -> None:
        g, index = self._geometry, self._index
        if self._kernel.unless is not None:
            self._emit(f"if (p{self._kernel.unless}[0]) return;")
        member, place = (
            (f"% {g.team}", f"/ {g.team}") if g.along_rows else (f"/ {g.across}", f"% {g.across}")
        )
        self._emit(f"const int member = threadIdx.x {member};")
        self._emit(f"const {index} point = ({index}){block} * {g.across} + threadIdx.x {place};")
        # Idle threads still meet the barriers, on a point that exists.
        self._emit(f"const bool live = point < {g.points};")
        self._positions(g.kept, "(live ? point : 0)")

    def _positions(self, axes: Sequence[tuple[int, int]], flat: str) -> None:
        inner_steps = 1
        for axis, steps in reversed(axes):
            position = f"{flat} / {inner_steps}" + (f" % {steps}" if axis != axes[0][0] else "")
            scale = self._geometry.width if axis == self._inner else 1
            self._emit(f"const {self._index} i{axis} = {position} * {scale};")
            inner_steps *= steps

    def _pass(self, reductions: list[Expr], stores: list[Store]) -> None:
        """One walk along the reduced axes."""
        g = self._geometry
        recurrences = {x: Recurrence(x) for x in reductions if x.detail[0] == "m2"}
        updates = {x: new for each in recurrences.values() for x, new in each.updates.items()}
        for x in updates:
            self._names[x] = [self._declare(C_TYPES[x.dtype], "0", "") for _ in self._lanes(x.axes)]
        totals = self._totals([x for x in reductions if x not in recurrences])
        first, step = f"blockIdx.y * {g.team} + member", g.team * g.pieces
        copies = g.turns * g.width
        short = copies <= 72 and copies * len(self._kernel.expressions) <= _MOST_UNROLLED
        self._emit(f"#pragma unroll {g.turns if short and step == 1 else 2}")
        start = "0" if step == 1 else first
        with self._block(f"for ({self._index} turn = {start}; turn < {g.turns}; turn += {step})"):
            self._positions(g.reduced, "turn")
            self._accumulate(totals)
            self._compute(list(updates.values()))
            for x, new in updates.items():
                for name, value in zip(self._names[x], self._names[new]):
                    self._emit(f"{name} = {value};")
            if stores:
                with self._block("if (live)"):
                    self._store(stores)
        self._join(totals)
        for reduction, recurrence in recurrences.items():
            for part in (x for x in walk([recurrence.result]) if x.op == "reduce"):
                self._accumulate(totals := self._totals([part]))
                self._join(totals)
            self._names[reduction] = self._names[recurrence.result]

    def _totals(self, reductions: list[Expr]) -> dict[Expr, list[str]]:
        return {
            x: [
                self._declare(C_TYPES[x.dtype], _literal(identity(x), x.dtype), "")
                for _ in self._lanes(x.axes)
            ]
            for x in reductions
        }

    def _accumulate(self, totals: dict[Expr, list[str]]) -> None:
        self._compute([reduction.args[0] for reduction in totals])
        for reduction, names in totals.items():
            for lane in self._lanes(reduction.axes | self._kernel.reduced):
                total = names[lane % len(names)]
                self._combine(reduction, total, total, self._lane(reduction.args[0], lane))

    def _combine(self, reduction: Expr, target: str, a: str, b: str) -> None:
        row = REDUCTIONS[reduction.detail[0]]
        self._emit(f"{target} = {arithmetic.expression(row, reduction.dtype, a, b)};")

    def _join(self, totals: dict[Expr, list[str]]) -> None:
        """Each team combines its totals in a fixed order, and all its threads get the result."""
        g = self._geometry
        self._names |= totals
        if g.team == 1:
            return
        apart = 1 if g.along_rows else g.across
        widest = shared_bytes(self._kernel, g) // (g.width * THREADS)
        declaration = f"  __shared__ cw_pack<char, {widest}> shared[{g.width}][{THREADS}];"
        if declaration not in self.lines:
            self.lines.insert(0, declaration)
        for reduction, names in totals.items():
            c_type = C_TYPES[reduction.dtype]
            cells = [f"(({c_type}*)shared[{lane}])[threadIdx.x" for lane in range(len(names))]
            for cell, name in zip(cells, names):
                self._emit(f"{cell}] = {name};")
            self._emit("__syncthreads();")
            with self._block(f"for (int half = {g.team // 2}; half > 0; half /= 2)"):
                with self._block("if (member < half)"):
                    for cell in cells:
                        self._combine(
                            reduction, f"{cell}]", f"{cell}]", f"{cell} + half * {apart}]"
                        )
                self._emit("__syncthreads();")
            for cell, name in zip(cells, names):
                self._emit(f"{name} = {cell} - member * {apart}];")
            self._emit("__syncthreads();")

    def _lanes(self, axes: int) -> range:
        return range(self._geometry.width if axes and axes >> self._inner else 1)

    def _lane(self, expr: Expr, lane: int) -> str:
        names = self._names[expr]
        return names[lane % len(names)]

    def _compute(self, roots: list[Expr]) -> None:
        for expr in toposort(roots, lambda e: () if e in self._names else e.args):
            if expr in self._names:
                continue
            if expr.op == "constant":
                self._names[expr] = [_literal(expr.detail, expr.dtype)]
            elif expr.op == "load":
                self._names[expr] = self._load(expr)
            else:
                c_type = C_TYPES[expr.dtype]
                values = (self._value(expr, lane) for lane in self._lanes(expr.axes))
                self._names[expr] = [self._declare(c_type, f"({c_type})({v})") for v in values]

    def _value(self, expr: Expr, lane: int) -> str:
        args = [self._lane(arg, lane) for arg in expr.args]
        if expr.op == "axis":
            return f"i{expr.detail} + {lane}"
        if expr.op == "checked":
            return "cw_checked({}, {}LL, {}LL, p{slot})".format(
                args[0], *expr.detail[1:], slot=expr.detail[0]
            )
        if expr.op == "apply":
            dtype = expr.args[-1].dtype if expr.dtype is DataType.BOOL else expr.dtype
            return arithmetic.expression(expr.detail, dtype, *args)
        return cast(args[0], expr.args[0].dtype, expr.dtype)

    def _element(self, access: Access, computed: Sequence[Expr], lane: int, reduced: bool) -> str:
        g = self._geometry
        axes = g.kept if reduced else g.kept + g.reduced
        terms = [f"i{axis} * {access.strides[axis]}" for axis, _ in axes if access.strides[axis]]
        terms += [
            f"({self._index}){self._lane(i, lane)} * {s}" for i, s in zip(computed, access.gathered)
        ]
        if reduced and g.pieces > 1:
            terms.append(f"blockIdx.y * {access.strides[g.reduced[0][0]]}")
        constant = self._kernel.operands[access.slot].origin + (lane and lane * access.strides[-1])
        return f"p{access.slot}[{' + '.join([*terms, str(constant)])}]"

    def _pack(self, access: Access, computed: Sequence[Expr]) -> int:
        """How many lanes one aligned access can move."""
        operand, g = self._kernel.operands[access.slot], self._geometry
        if g.width == 1 or access.strides[-1] != 1 or any(i.axes >> self._inner for i in computed):
            return 1
        merged = {axis for axis, _ in g.kept + g.reduced} | {self._inner}
        others = [s for axis, s in enumerate(access.strides[:-1]) if axis in merged]
        room = operand.alignment // operand.dtype.itemsize
        return math.gcd(g.width, room, operand.origin, *others, *access.gathered)

    def _load(self, load: Expr) -> list[str]:
        c_type, size = C_TYPES[load.dtype], self._pack(load.detail, load.args)
        names = []
        for lane in self._lanes(load.axes)[::size]:
            element = self._element(load.detail, load.args, lane, reduced=False)
            if size == 1:
                names.append(self._declare(c_type, element))
            else:
                pack = f"cw_pack<{c_type}, {size}>"
                name = self._declare(pack, f"*(const {pack}*)&{element}")
                names += [f"{name}.at[{at}]" for at in range(size)]
        return names

    def _store(self, stores: list[Store]) -> None:
        self._compute([store.value for store in stores])
        for access, value, reduced in stores:
            lanes = self._lanes(access.axes & ~self._kernel.reduced if reduced else access.axes)
            c_type, size = C_TYPES[value.dtype], min(self._pack(access, ()), len(lanes))
            for lane in lanes[::size]:
                element = self._element(access, (), lane, reduced)
                values = ", ".join(
                    f"({c_type}){self._lane(value, lane + at)}" for at in range(size)
                )
                pack = f"cw_pack<{c_type}, {size}>"
                self._emit(
                    f"{element} = {values};"
                    if size == 1
                    else f"*({pack}*)&{element} = {{{{{values}}}}};"
                )
