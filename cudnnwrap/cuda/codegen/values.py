"""The CUDA C that loads, computes and stores a kernel's expressions at one place of its loop."""

import math
from collections.abc import Mapping, Sequence

from cudnnwrap.base.enums import DataType
from cudnnwrap.base.sizes import Size
from cudnnwrap.base.toposort import toposort
from cudnnwrap.cuda.codegen.arithmetic import C_TYPES, cast, expression
from cudnnwrap.cuda.codegen.code import Code
from cudnnwrap.cuda.codegen.geometry import constant_factor, is_at_most
from cudnnwrap.ir.expr.scalar import Access, Expr
from cudnnwrap.ir.kernel import Store


class Values:
    """A thread's values at one place. A lane is one of the neighbours that it handles at once.

    Args:
        code: takes the statements.
        positions: by merged axis, the C text of the first lane's position.
        width: the number of lanes.
        axis: the one along which they lie; by default the innermost. The position along it is a
            multiple of the width, unless `in_phase`.
        in_phase: whether the first lane of every contiguous access is known to be aligned.
    """

    def __init__(
        self,
        code: Code,
        positions: Mapping[int, str],
        width: int,
        axis: int | None = None,
        in_phase: bool = False,
    ) -> None:
        self._code, self._kernel, self._width, self._in_phase = code, code.kernel, width, in_phase
        self._inner = len(code.kernel.shape) - 1 if axis is None else axis
        self.positions = dict(positions)
        self.names: dict[Expr, list[str]] = {}
        """The C text of each expression that is in scope, by lane."""
        self.chunk: dict[int, str] = {}
        """The position of a chunk's partial results along the reduced axes."""

    def lanes(self, axes: int) -> range:
        """The lanes of a value with these axes: one, unless it varies along the innermost."""
        return range(self._width if axes and axes >> self._inner & 1 else 1)

    def lane(self, expr: Expr, lane: int) -> str:
        names = self.names[expr]
        return names[lane % len(names)]

    def compute(self, roots: Sequence[Expr]) -> None:
        for expr in toposort(roots, lambda e: () if e in self.names else e.args):
            if expr in self.names:
                continue
            if expr.op == "constant":
                self.names[expr] = [self._code.arguments.constant(expr.detail, expr.dtype)]
            elif expr.op == "load":
                self.names[expr] = self._load(expr)
            else:
                c_type = C_TYPES[expr.dtype]
                values = (self._value(expr, lane) for lane in self.lanes(expr.axes))
                self.names[expr] = [self._code.declare(c_type, f"({c_type})({v})") for v in values]

    def _value(self, expr: Expr, lane: int) -> str:
        args = [self.lane(arg, lane) for arg in expr.args]
        if expr.op == "axis":
            return f"{self.positions[expr.detail]} + {lane}"
        if expr.op == "inverse":
            is_single = expr.dtype is DataType.FLOAT32
            return f"__fdividef(1, {args[0]})" if is_single else f"1 / {args[0]}"
        if expr.op == "checked":
            slot, *numbers = expr.detail
            limit, code = (self._code.arguments.constant(x, DataType.INT64) for x in numbers)
            return f"cw_checked({args[0]}, {limit}, {code}, p{slot})"
        if _divides_by_a_size(expr):
            divisor, c_type = expr.args[1].detail, C_TYPES[expr.dtype]
            return self._code.arguments.floored(expr.detail.name, args[0], divisor, c_type)
        if expr.op == "apply" and (faster := _faster_form(expr, args)):
            return faster
        if expr.op == "apply":
            dtype = expr.args[-1].dtype if expr.dtype is DataType.BOOL else expr.dtype
            return expression(expr.detail, dtype, *args)
        (source,) = expr.args
        if source.op == "cast" and source.dtype is DataType.BFLOAT16:
            return f"cw_round_to_bfloat16({self.lane(source.args[0], lane)})"
        return cast(args[0], source.dtype, expr.dtype)

    def _element(self, access: Access, computed: Sequence[Expr], lane: int, reduced: bool) -> str:
        """The C lvalue of an access. A `reduced` store of a chunk goes to that chunk's place."""
        code = self._code
        positions = self.positions | self.chunk if reduced else self.positions
        steps = [(positions[axis], access.strides[axis]) for axis in sorted(positions)]
        steps += zip((f"({code.index}){self.lane(i, lane)}" for i in computed), access.gathered)
        if lane:
            steps.append((f"({code.index}){lane}", access.strides[self._inner]))
        terms = [f"{position} * {code.number(stride)}" for position, stride in steps if stride]
        origin = code.number(self._kernel.operands[access.slot].origin)
        return f"p{access.slot}[{' + '.join([*terms, origin])}]"

    def pack_size(self, access: Access, computed: Sequence[Expr]) -> int:
        """How many lanes one aligned access can move."""
        operand, inner = self._kernel.operands[access.slot], self._inner
        if self._width == 1 or access.strides[inner] != 1:
            return 1
        if any(i.axes >> inner & 1 for i in computed):
            return 1
        aligned = operand.alignment // operand.dtype.itemsize
        if self._in_phase:
            return min(self._width, aligned)
        others = [access.strides[axis] for axis in self.positions | self.chunk if axis != inner]
        offsets = operand.origin, *others, *access.gathered
        return math.gcd(self._width, aligned, *map(self._known_divisor, offsets))

    def _known_divisor(self, offset: int | Size) -> int:
        """A number that divides the offset whenever the code for this width runs."""
        row: int | Size = self._kernel.merged[self._inner]
        if type(offset) is Size and type(row) is Size and is_at_most(offset % row, 0):
            return self._width
        return constant_factor(offset)

    def _load(self, load: Expr) -> list[str]:
        c_type, size = C_TYPES[load.dtype], self.pack_size(load.detail, load.args)
        names = []
        for lane in self.lanes(load.axes)[::size]:
            element = self._element(load.detail, load.args, lane, reduced=False)
            if size == 1:
                names.append(self._code.declare(c_type, element))
            elif load.dtype.is_half:  # as words, of which one instruction widens either half
                pack = f"cw_pack<unsigned, {size // 2}>"
                name = self._code.declare(pack, f"*(const {pack}*)&{element}")
                names += [f"({c_type})({name}.at[{n // 2}] >> {n % 2 * 16})" for n in range(size)]
            else:
                pack = f"cw_pack<{c_type}, {size}>"
                name = self._code.declare(pack, f"*(const {pack}*)&{element}")
                names += [f"{name}.at[{at}]" for at in range(size)]
        return names

    def store(self, stores: Sequence[Store]) -> None:
        self.compute([store.value for store in stores])
        for access, value, reduced in stores:
            lanes = self.lanes(access.axes & ~self._kernel.reduced if reduced else access.axes)
            c_type, size = C_TYPES[value.dtype], min(self.pack_size(access, ()), len(lanes))
            for lane in lanes[::size]:
                element = self._element(access, (), lane, reduced)
                values = ", ".join(f"({c_type}){self.lane(value, lane + at)}" for at in range(size))
                if size == 1:
                    self._code.emit(f"{element} = {values};")
                else:
                    self._code.emit(f"*(cw_pack<{c_type}, {size}>*)&{element} = {{{{{values}}}}};")


def _divides_by_a_size(expr: Expr) -> bool:
    if expr.op != "apply" or expr.detail.name not in ("floor_divide", "remainder"):
        return False
    divisor = expr.args[1].detail
    return expr.dtype in (DataType.INT32, DataType.INT64) and type(divisor) is Size and divisor > 0


def _faster_form(expr: Expr, args: list[str]) -> str | None:
    """C for a row that needs fewer instructions than its term does, and gives the same values."""
    name, last = expr.detail.name, expr.args[-1]
    if name == "_quotient" and expr.dtype in (DataType.INT32, DataType.INT64):
        return f"(unsigned {C_TYPES[expr.dtype]}){args[0]} / {args[1]}"
    if name == "_at_least" and expr.dtype is DataType.FLOAT32 and repr(last.detail) == "0.0":
        return f"cw_max({args[0]}, 0.0f)"
    return None
