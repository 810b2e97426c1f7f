"""Writes one function of LLVM's assembly language, from values that have Python's operators."""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from cudnnwrap.base.sizes import Size

# Bytes by element type. The order is that of C's conversions, from narrow to wide.
SIZES = {
    "i1": 1,
    **{f"{sign}{8 * size}": size for size in (1, 2, 4, 8) for sign in "iu"},
    "bfloat": 2,
    "bf16": 2,
    "half": 2,
    "float": 4,
    "double": 8,
    "ptr": 8,
    "pair": 4,
}
UNSIGNED = {"u8": "i8", "u16": "i16", "u32": "i32", "u64": "i64"}
"""LLVM's integers have no sign, so these element types only choose instructions."""
_HELD_AS = UNSIGNED | {"bfloat": "i16", "pair": "i32", "bf16": "bfloat"}
"""LLVM's type for each element type that has another name there. A bfloat, and a pair of them, is
only moved and converted. It is a bf16 for the instructions that compute with it."""
FLOATS = {"half": "f16", "float": "f32", "double": "f64"}
"""How the names of intrinsics spell each float type."""


def _operator(
    for_integers: str, for_floats: str = "", for_unsigned: str = "", reflected: bool = False
) -> Callable[[Any, Any], "IRValue"]:
    """Makes the method that emits one of these instructions."""

    def apply(self: "IRValue", other: Any) -> "IRValue":
        a, b = self.code.broadcast(*((other, self) if reflected else (self, other)))
        name = for_floats if a.element_type in FLOATS else for_integers
        if for_unsigned and a.element_type in UNSIGNED:
            name = for_unsigned
        element_type = "i1" if "cmp" in name else a.element_type
        return self.code.value(element_type, a.lanes, f"{name} {a}, {b.text}")

    return apply


@dataclass(frozen=True, eq=False)
class IRValue:
    """A vector of `lanes` elements, or a scalar if that is 0. Its operators emit instructions.

    `//`, `%` and `>>` are unsigned, and so are for values that are not negative.
    """

    code: "FunctionBuilder"
    text: str
    element_type: str
    lanes: int = 0

    @property
    def type(self) -> str:
        return type_of(self.element_type, self.lanes)

    @property
    def suffix(self) -> str:
        """Its type, as the names of intrinsics spell it."""
        held = type_of(self.element_type, 0)
        name = "p0" if held == "ptr" else FLOATS.get(held, held)
        return f"v{self.lanes}{name}" if self.lanes else name

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", reflected=True)
    __truediv__ = _operator("sdiv", "fdiv", "udiv")
    shifted_with_sign = _operator("ashr", for_unsigned="lshr")
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")
    __rfloordiv__, __rmod__ = _operator("udiv", reflected=True), _operator("urem", reflected=True)
    __and__ = __rand__ = _operator("and")
    __xor__ = __rxor__ = _operator("xor")
    __or__, __lshift__, __rshift__ = _operator("or"), _operator("shl"), _operator("lshr")
    __lt__ = _operator("icmp slt", "fcmp olt", "icmp ult")
    __le__ = _operator("icmp sle", "fcmp ole", "icmp ule")
    __gt__ = _operator("icmp sgt", "fcmp ogt", "icmp ugt")
    __ge__ = _operator("icmp sge", "fcmp oge", "icmp uge")
    equals, differs = _operator("icmp eq", "fcmp oeq"), _operator("icmp ne", "fcmp une")

    def to(self, instruction: str, element_type: str) -> "IRValue":
        return self.code.value(
            element_type, self.lanes, f"{instruction} {self} to {type_of(element_type, self.lanes)}"
        )

    def reinterpreted(self, element_type: str) -> "IRValue":
        """The bits of a vector, as elements of any size."""
        lanes = self.lanes * SIZES[self.element_type] // SIZES[element_type]
        bitcast = f"bitcast {self} to {type_of(element_type, lanes)}"
        return self.code.value(element_type, lanes, bitcast)

    def select(self, a: Any, b: Any) -> "IRValue":
        a, b = self.code.broadcast(a, b, lanes=self.lanes)
        return self.code.value(a.element_type, a.lanes, f"select {self}, {a}, {b}")

    def at_most(self, limit: Any) -> "IRValue":
        smaller: IRValue = self < limit
        return smaller.select(self, limit)

    def at_least(self, limit: Any) -> "IRValue":
        larger: IRValue = self > limit
        return larger.select(self, limit)

    def splat(self, lanes: int) -> "IRValue":
        """A scalar, repeated in each lane. A vector of that length stays as it is."""
        if self.lanes == lanes:
            return self
        first = f"insertelement {type_of(self.element_type, 1)} poison, {self}, i32 0"
        return self.code.value(self.element_type, 1, first).shuffled([0] * lanes)

    def shuffled(self, order: Sequence[int], more: "IRValue | None" = None) -> "IRValue":
        """The lanes that `order` names. Those of `more` are numbered after this vector's."""
        mask = self.code.vector("i32", order)
        return self.code.value(
            self.element_type, len(order), f"shufflevector {self}, {more or self}, {mask}"
        )

    def lane(self, number: int) -> "IRValue":
        return self.code.value(self.element_type, 0, f"extractelement {self}, i32 {number}")

    def any(self) -> "IRValue":
        if not self.lanes:
            return self
        return self.code.call(f"llvm.vector.reduce.or.{self.suffix}", "i1", 0, self)


def type_of(element_type: str, lanes: int) -> str:
    """LLVM's name for a vector of these elements, or for one if `lanes` is 0."""
    held = _HELD_AS.get(element_type, element_type)
    return f"<{lanes} x {held}>" if lanes else held


@dataclass(frozen=True, eq=False)
class Pointer:
    """A typed address. After adding a vector of offsets, it gathers and scatters."""

    address: IRValue
    element_type: str

    def __add__(self, offset: IRValue | int) -> "Pointer":
        code = self.address.code
        if not isinstance(offset, IRValue):
            offset = code.constant(offset, "i64")
        step = f"getelementptr {type_of(self.element_type, 0)}, {self.address}, {offset}"
        return Pointer(
            code.value("ptr", max(offset.lanes, self.address.lanes), step), self.element_type
        )

    def distance_from(self, start: "Pointer") -> IRValue:
        """In elements."""
        nbytes = self.address.to("ptrtoint", "i64") - start.address.to("ptrtoint", "i64")
        distance: IRValue = nbytes.shifted_with_sign(SIZES[self.element_type].bit_length() - 1)
        return distance

    def retyped(self, element_type: str) -> "Pointer":
        return Pointer(self.address, element_type)

    def where(self, condition: IRValue, otherwise: "Pointer") -> "Pointer":
        """This address if the condition holds, and else the other, with this one's type."""
        return Pointer(condition.select(self.address, otherwise.address), self.element_type)

    def load(self, lanes: int = 0, mask: IRValue | None = None) -> IRValue:
        """Lanes that the mask leaves out are 0."""
        code, lanes = self.address.code, self.address.lanes or lanes
        if mask is None and not self.address.lanes:
            loaded, alignment = type_of(self.element_type, lanes), SIZES[self.element_type]
            text = f"load {loaded}, {self.address}, align {alignment}"
            return code.value(self.element_type, lanes, text)
        zeros = code.constant(0, self.element_type, lanes)
        name, *arguments = self._masked("gather", "load", zeros, mask)
        return code.call(name, self.element_type, lanes, *arguments, zeros)

    def store(self, value: IRValue, mask: IRValue | None = None) -> None:
        if mask is None and not self.address.lanes:
            value.code.emit(f"store {value}, {self.address}, align {SIZES[self.element_type]}")
        else:
            name, *arguments = self._masked("scatter", "store", value, mask)
            value.code.call(name, "void", 0, value, *arguments)

    def prefetch(self, level: int = 1) -> None:
        """Into that level of cache. Any address will do, since this never faults."""
        code = self.address.code
        settings = (code.constant(n, "i32") for n in (0, 4 - level, 1))  # to read, locality, data
        code.call("llvm.prefetch.p0", "void", 0, self.address, *settings)

    def clear(self, nbytes: IRValue | int) -> None:
        self._memory_intrinsic("memset.p0", self.address.code.constant(0, "i8"), nbytes)

    def copy(self, source: "Pointer", nbytes: IRValue | int) -> None:
        self._memory_intrinsic("memcpy.p0.p0", source.address, nbytes)

    def _memory_intrinsic(self, name: str, source: IRValue, nbytes: IRValue | int) -> None:
        code = source.code
        count, volatile = code.broadcast(nbytes)[0], code.constant(0, "i1")
        code.call(f"llvm.{name}.i64", "void", 0, self.address, source, count, volatile)

    def _masked(
        self, indexed: str, contiguous: str, value: IRValue, mask: IRValue | None
    ) -> list[Any]:
        """The name of a masked intrinsic, and its address, alignment and mask."""
        code, verb = value.code, indexed if self.address.lanes else contiguous
        return [
            f"llvm.masked.{verb}.{value.suffix}.{self.address.suffix}",
            self.address,
            code.constant(SIZES[self.element_type], "i32"),
            mask or code.constant(1, "i1", value.lanes),
        ]


class LocalVariable:
    """A value that can be assigned again. It is on the stack until LLVM moves it to a register."""

    def __init__(self, start: IRValue) -> None:
        self._pointer, self._lanes = start.code.local(start.element_type, start.lanes), start.lanes
        self.set(start)

    def get(self) -> IRValue:
        address, element_type = self._pointer.address, self._pointer.element_type
        load = f"load {type_of(element_type, self._lanes)}, {address}"
        return address.code.value(element_type, self._lanes, load)

    def set(self, value: IRValue) -> None:
        value.code.emit(f"store {value}, {self._pointer.address}")


class FunctionBuilder:
    """Collects the instructions of a function that returns an i64. `parameters` are its types."""

    def __init__(self, name: str, *parameters: str) -> None:
        self.parameters = [
            IRValue(self, f"%p{n}", element_type) for n, element_type in enumerate(parameters)
        ]
        self.declarations: dict[str, str] = {}
        self._name, self._count = name, 0
        self._entry: list[str] = []
        """The instructions that run before all others."""
        self._lines: list[str] = []

    def source(self, result: IRValue | int = 0) -> str:
        """The text of a module with the function, which returns `result`."""
        head = f"define i64 @{self._name}({', '.join(map(str, self.parameters))}) nounwind"
        # Without these, LLVM would split each 512-bit vector in two.
        wide = '"min-legal-vector-width"="512" "prefer-vector-width"="512"'
        body = [*self._entry, *self._lines, f"ret {self.broadcast(result)[0]}"]
        return "\n".join([*self.declarations.values(), f"{head} {wide} {{", *body, "}"])

    def emit(self, line: str) -> None:
        self._lines.append(line)

    @contextmanager
    def _at_entry(self) -> Iterator[None]:
        """What is emitted inside goes to the function's start, so it can be used anywhere."""
        lines, self._lines = self._lines, self._entry
        yield
        self._lines = lines

    def _fresh(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def value(self, element_type: str, lanes: int, instruction: str) -> IRValue:
        """Emits an instruction, and returns its result."""
        name = self._fresh()
        self.emit(f"%{name} = {instruction}")
        return IRValue(self, f"%{name}", element_type, lanes)

    def constant(self, number: float, element_type: str, lanes: int = 0) -> IRValue:
        """A number, in each lane. A `Size` is one too, if this is a `Routine`."""
        if isinstance(number, Size):
            raise TypeError("only a routine can take a symbolic size")
        if element_type == "float":
            number = struct.unpack("f", struct.pack("f", number))[0]
        if element_type in FLOATS:  # LLVM takes the bits of a double that the type holds exactly
            text = "0x" + struct.pack(">d", number).hex()
        else:
            text = str(int(number))
        if lanes:
            text = f"splat ({type_of(element_type, 0)} {text})"
        return IRValue(self, text, element_type, lanes)

    def vector(self, element_type: str, numbers: Sequence[int]) -> IRValue:
        held = type_of(element_type, 0)
        elements = ", ".join(f"{held} {n}" for n in numbers)
        return IRValue(self, f"<{elements}>", element_type, len(numbers))

    def broadcast(self, *operands: Any, lanes: int = 0) -> list[IRValue]:
        """Gives all operands one length. Python's numbers take the others' type, or else i64."""
        values = [x for x in operands if isinstance(x, IRValue)]
        element_type = values[0].element_type if values else "i64"
        lanes = max([lanes, *(x.lanes for x in values)])
        return [
            x.splat(lanes) if isinstance(x, IRValue) else self.constant(x, element_type, lanes)
            for x in operands
        ]

    def local(self, element_type: str, lanes: int, count: int = 1) -> Pointer:
        """Allocates `count` scalars or vectors on the stack."""
        name = self._fresh()
        self._entry.append(f"%{name} = alloca {type_of(element_type, lanes)}, i64 {count}")
        return Pointer(IRValue(self, f"%{name}", "ptr"), element_type)

    def call(
        self, name: str, element_type: str, lanes: int, *arguments: IRValue, attributes: str = ""
    ) -> IRValue:
        result = type_of(element_type, lanes)
        self.declarations[name] = (
            f"declare {result} @{name}({', '.join(x.type for x in arguments)})"
        )
        call = f"call {result} @{name}({', '.join(map(str, arguments))}) {attributes}"
        if element_type != "void":
            return self.value(element_type, lanes, call)
        self.emit(call)
        return IRValue(self, "", element_type)

    def call_at(self, address: IRValue, *arguments: IRValue) -> None:
        """Calls another function of this kind, whose address is an i64."""
        function = address.to("inttoptr", "ptr")
        self.value("i64", 0, f"call i64 {function.text}({', '.join(map(str, arguments))})")

    def multiply_add(self, a: Any, b: Any, c: Any) -> IRValue:
        a, b, c = self.broadcast(a, b, c)
        return self.call(f"llvm.fmuladd.{a.suffix}", a.element_type, a.lanes, a, b, c)

    def _branch(self, condition: IRValue) -> str:
        """Starts the block for a true condition, and returns the label for a false one."""
        then, otherwise = self._fresh(), self._fresh()
        self.emit(f"br {condition}, label %{then}, label %{otherwise}\n{then}:")
        return otherwise

    @contextmanager
    def when(self, condition: IRValue) -> Iterator[None]:
        """An `if` around what is emitted inside."""
        after = self._branch(condition)
        yield
        self.emit(f"br label %{after}\n{after}:")

    @contextmanager
    def repeat(self, condition: Callable[[], IRValue]) -> Iterator[None]:
        """A `while` loop."""
        head = self._fresh()
        self.emit(f"br label %{head}\n{head}:")
        after = self._branch(condition())
        yield
        self.emit(f"br label %{head}\n{after}:")

    @contextmanager
    def loop(self, start: IRValue | int, stop: IRValue | int, step: int = 1) -> Iterator[IRValue]:
        """A `for` loop over a range. Yields the position."""
        counter = LocalVariable(self.broadcast(start)[0])
        with self.repeat(lambda: counter.get() < stop):
            position = counter.get()
            yield position
            counter.set(position + step)


def unravel(flat: IRValue, extents: Sequence[IRValue | int]) -> list[IRValue]:
    """The position along each axis, from a row-major number."""
    found = []
    for extent in reversed(extents[1:]):
        found.append(flat % extent)
        flat = flat // extent
    return [flat, *reversed(found)][: len(extents)]
