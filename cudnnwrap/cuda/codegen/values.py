"""The CUDA C that loads, computes and stores a kernel's expressions at one place of its loop."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack

from cudnnwrap.base.enums import DataType
from cudnnwrap.base.sizes import Size
from cudnnwrap.base.toposort import toposort
from cudnnwrap.cuda.codegen.arithmetic import C_TYPES, cast, expression, literal
from cudnnwrap.cuda.codegen.code import Code
from cudnnwrap.cuda.codegen.indices import known_values
from cudnnwrap.cuda.codegen.numbers import constant_factor, is_at_most
from cudnnwrap.cuda.codegen.traits import is_exact
from cudnnwrap.cuda.codegen.unaligned import load_unaligned
from cudnnwrap.ir.expr.scalar import Access, Expr
from cudnnwrap.ir.kernel import Store


class Values:
    """A thread's values at one place. A lane is one of the neighbours that it handles at once.

    Args:
        code: takes the statements.
        positions: by merged axis, the C text of the first lane's position.
        width: the number of lanes.
        axis: the one along which they lie; by default the innermost.
        aligned: the contiguous accesses whose first lane is known to be aligned. If None, the
            position along the axis is a multiple of the width, and the strides tell.
    """

    def __init__(
        self,
        code: Code,
        positions: Mapping[int, str],
        width: int,
        axis: int | None = None,
        aligned: Collection[Access] | None = None,
    ) -> None:
        self._code, self._kernel, self._width, self._aligned = code, code.kernel, width, aligned
        self._inner = len(code.kernel.shape) - 1 if axis is None else axis
        self.positions = dict(positions)
        self.names: dict[Expr, list[str]] = {}
        """The C text of each expression that is in scope, by lane."""
        self.chunk: dict[int, str] = {}
        """The position of a chunk's partial results along the reduced axes."""
        self.skipped: str | None = None
        """C for how many of the first lanes another thread stores."""
        self.phases: dict[int, tuple[int, int]] = {}
        """For some axes, a divisor and the remainder that it leaves of the position."""
        self._known: dict[Expr, Expr | int] | None = None
        self._bytes: dict[Expr, list[tuple[str, int]]] = {}
        """For a load of bytes, each lane's word and its place in that."""

    def neighbours(self, counts: Sequence[tuple[int, int]]) -> Iterator["Values"]:
        """The values of each point in a box, which has these lengths along some outer axes.

        The positions along those must count boxes so far. The last boxes may be cut short.
        """
        code, extents = self._code, self._kernel.merged
        is_written_out = bool(counts) and code.has_indices and is_exact(self._kernel)
        ranges = [range(count if is_written_out else 1) for _, count in counts]
        for remainders in itertools.product(*ranges):
            values = Values(code, self.positions, self._width, self._inner, self._aligned)
            values.names |= self.names
            with ExitStack() as blocks:
                for (axis, count), remainder in zip(counts, remainders):
                    offset = str(remainder)
                    if is_written_out:
                        values.phases[axis] = count, remainder
                    else:
                        offset = blocks.enter_context(code.counted(count, is_exact(self._kernel)))
                    position = f"{self.positions[axis]} * {count} + {offset}"
                    values.positions[axis] = position = code.declare(code.index, position)
                    if constant_factor(extents[axis]) % count:
                        inside = f"if ({position} < {code.number(extents[axis])})"
                        blocks.enter_context(code.block(inside))
                yield values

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
            elif (known := self._known_value(expr)) is not None:
                self.names[expr] = (
                    self.names[known] if isinstance(known, Expr) else [literal(known, expr.dtype)]
                )
            elif expr.op == "load":
                self.names[expr] = self._load(expr)
            else:
                c_type = C_TYPES[expr.dtype]
                values = (self._value(expr, lane) for lane in self.lanes(expr.axes))
                self.names[expr] = [self._code.declare(c_type, f"({c_type})({v})") for v in values]

    def _known_value(self, expr: Expr) -> Expr | int | None:
        if expr.op != "apply" or not self._code.has_indices:
            return None
        if self._known is None:
            self._known = known_values(self._kernel, self.phases)
        return self._known.get(expr)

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
        if expr.op == "apply" and expr.detail.name == "equal":
            for load, other in (expr.args, expr.args[::-1]):
                if load in self._bytes and len(self.names[other]) == 1:
                    # One instruction tests a byte where it is, and none takes it out of its word.
                    (word, byte), wanted = self._bytes[load][lane], self.names[other][0]
                    return f"cw_byte_equals({word}, {byte}, {wanted})"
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
        if access.slot in code.copied:
            return f"s{access.slot}[{' + '.join(terms)} - run{access.slot}]"
        return f"p{access.slot}[{' + '.join([*terms, origin])}]"

    def direction(self, access: Access, computed: Sequence[Expr]) -> int:
        """1 if the lanes are neighbours in memory, -1 if they are so in reverse, or else 0."""
        if self._width == 1 or any(i.axes >> self._inner & 1 for i in computed):
            return 0
        stride = access.strides[self._inner]
        return -1 if type(stride) is int and stride == -1 else int(stride == 1)

    def pack_size(self, access: Access, computed: Sequence[Expr]) -> int:
        """How many lanes one aligned access can move."""
        if not (direction := self.direction(access, computed)):
            return 1
        operand = self._kernel.operands[access.slot]
        most = min(self._width, operand.alignment // operand.dtype.itemsize)
        if self._aligned is not None:
            return most if access in self._aligned else 1
        axes = (axis for axis in self.positions | self.chunk if axis != self._inner)
        offsets = operand.origin + (direction < 0), *(access.strides[axis] for axis in axes)
        return math.gcd(most, *map(self._known_divisor, offsets + access.gathered))

    def _known_divisor(self, offset: int | Size) -> int:
        """A number that divides the offset whenever the code for this width runs."""
        row: int | Size = self._kernel.merged[self._inner]
        if type(offset) is Size and type(row) is Size and is_at_most(offset % row, 0):
            return self._width
        return constant_factor(offset)

    def _load(self, load: Expr) -> list[str]:
        access, itemsize = load.detail, load.dtype.itemsize
        size, direction = self.pack_size(access, load.args), self.direction(access, load.args)
        widest = min(self._width, 16 // itemsize)
        is_narrow = size * itemsize < 8 <= widest * itemsize
        # A generic kernel has many loads of unknown alignment, and must compile quickly.
        is_generic = type(self._kernel.operands[access.slot].nbytes) is Size
        is_worthwhile = is_narrow and not (is_generic and self._aligned is None)
        is_unaligned = bool(direction and is_worthwhile and access.slot not in self._code.copied)
        size, names = widest if is_unaligned else size, []
        for lane in self.lanes(load.axes)[::size]:
            lowest = lane + size - 1 if direction < 0 else lane
            element = self._element(access, load.args, lowest, reduced=False)
            lanes = self._load_pack(load, element, size, direction, is_unaligned)
            names += lanes[:: direction or 1]
        return names

    def _load_pack(
        self, load: Expr, element: str, size: int, direction: int, is_unaligned: bool
    ) -> list[str]:
        """One access, of `size` elements from this one on. It gives them in the order of memory."""
        code, dtype, nbytes = self._code, load.dtype, size * load.dtype.itemsize
        if size == 1 and not is_unaligned:
            return [code.declare(C_TYPES[dtype], element)]
        # One instruction can test any byte of a word, or widen either of its halves.
        has_bytes = dtype is DataType.UINT8 and size >= 4 and direction > 0 and not is_unaligned
        as_words = is_unaligned or has_bytes or dtype.is_half
        item, count = ("unsigned", nbytes // 4) if as_words else (C_TYPES[dtype], size)
        pack = f"cw_pack<{item}, {count}>"
        if is_unaligned:
            name = code.declare(pack, load_unaligned(code, load.detail.slot, element, nbytes))
        else:
            name = code.declare(pack, f"*(const {pack}*)&{element}")
        if has_bytes:
            places = [(f"{name}.at[{n // 4}]", n % 4) for n in range(size)]
            self._bytes.setdefault(load, []).extend(places)
        return [_from_words(name, n, dtype) if as_words else f"{name}.at[{n}]" for n in range(size)]

    def store(self, stores: Sequence[Store]) -> None:
        self.compute([store.value for store in stores])
        for access, value, reduced in stores:
            lanes = self.lanes(access.axes & ~self._kernel.reduced if reduced else access.axes)
            c_type, size = C_TYPES[value.dtype], min(self.pack_size(access, ()), len(lanes))
            for lane in lanes[::size]:
                order = range(lane, lane + size)[:: self.direction(access, ()) or 1]
                element = self._element(access, (), order[0], reduced)
                values = ", ".join(f"({c_type}){self.lane(value, at)}" for at in order)
                if size > 1:
                    self._code.emit(f"*(cw_pack<{c_type}, {size}>*)&{element} = {{{{{values}}}}};")
                elif self.skipped and len(lanes) > 1:
                    self._code.emit(f"if ({lane} >= {self.skipped}) {element} = {values};")
                else:
                    self._code.emit(f"{element} = {values};")


def _from_words(words: str, lane: int, dtype: DataType) -> str:
    """One lane of a pack of 32-bit words, for a type that is no larger."""
    word, byte = divmod(lane * dtype.itemsize, 4)
    bits = f"{words}.at[{word}] >> {byte * 8}"
    if dtype is DataType.FLOAT32:
        return f"__uint_as_float({bits})"
    return f"({C_TYPES[dtype]})({bits}{' & 255' * (dtype is DataType.BOOL)})"


def _divides_by_a_size(expr: Expr) -> bool:
    if expr.op != "apply" or expr.detail.name not in ("floor_divide", "remainder"):
        return False
    divisor = expr.args[1].detail
    return expr.dtype in (DataType.INT32, DataType.INT64) and type(divisor) is Size and divisor > 0


def _faster_form(expr: Expr, args: list[str]) -> str | None:
    """C for a row that needs fewer instructions than its term does."""
    name, last = expr.detail.name, expr.args[-1]
    if name == "_quotient" and expr.dtype in (DataType.INT32, DataType.INT64):
        return f"(unsigned {C_TYPES[expr.dtype]}){args[0]} / {args[1]}"
    if name == "_at_least" and expr.dtype is DataType.FLOAT32 and repr(last.detail) == "0.0":
        return f"cw_max({args[0]}, 0.0f)"
    if name == "sigmoid" and expr.dtype is DataType.FLOAT32:
        return f"cw_sigmoid({args[0]})"
    if name == "_keep_zero" and last.op == "apply" and last.detail.name == "multiply":
        factor, other = last.args
        is_finite = type(other.detail) is float and math.isfinite(other.detail)
        return args[1] if factor is expr.args[0] and is_finite else None  # 0 gives no NaN
    return None
