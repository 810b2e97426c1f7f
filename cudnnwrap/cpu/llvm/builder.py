"""Writes one function of LLVM's assembly language, from values that have Python's operators."""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

SIZES = {
    "i1": 1,
    "i8": 1,
    "i16": 2,
    "i32": 4,
    "i64": 8,
    "half": 2,
    "float": 4,
    "double": 8,
    "ptr": 8,
}
FLOATS = {"half": "f16", "float": "f32", "double": "f64"}


def _operator(
    whole: str, real: str = "", reflected: bool = False
) -> Callable[[Any, Any], "IRValue"]:
    def apply(self: "IRValue", other: Any) -> "IRValue":
        a, b = self.code.alike(*((other, self) if reflected else (self, other)))
        name = real if a.kind in FLOATS else whole
        kind = "i1" if "cmp" in name else a.kind
        return self.code.value(kind, a.lanes, f"{name} {a}, {b.text}")

    return apply


@dataclass(frozen=True, eq=False)
class IRValue:
    """A scalar, or a vector of `lanes`. `//`, `%` and `>>` are for values that are not negative."""

    code: "Code"
    text: str
    kind: str
    lanes: int = 0

    @property
    def type(self) -> str:
        return type_of(self.kind, self.lanes)

    @property
    def suffix(self) -> str:
        """Its type, as the names of intrinsics spell it."""
        name = "p0" if self.kind == "ptr" else FLOATS.get(self.kind, self.kind)
        return f"v{self.lanes}{name}" if self.lanes else name

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", reflected=True)
    __truediv__, __floordiv__, __mod__ = (
        _operator("sdiv", "fdiv"),
        _operator("udiv"),
        _operator("urem"),
    )
    __and__ = __rand__ = _operator("and")
    __xor__ = __rxor__ = _operator("xor")
    __or__, __lshift__, __rshift__ = _operator("or"), _operator("shl"), _operator("lshr")
    __lt__, __le__ = _operator("icmp slt", "fcmp olt"), _operator("icmp sle", "fcmp ole")
    __gt__, __ge__ = _operator("icmp sgt", "fcmp ogt"), _operator("icmp sge", "fcmp oge")
    equals, differs = _operator("icmp eq", "fcmp oeq"), _operator("icmp ne", "fcmp une")

    def to(self, instruction: str, kind: str) -> "IRValue":
        return self.code.value(
            kind, self.lanes, f"{instruction} {self} to {type_of(kind, self.lanes)}"
        )

    def select(self, a: Any, b: Any) -> "IRValue":
        a, b = self.code.alike(a, b, lanes=self.lanes)
        return self.code.value(a.kind, a.lanes, f"select {self}, {a}, {b}")

    def at_most(self, limit: Any) -> "IRValue":
        smaller: IRValue = self < limit
        return smaller.select(self, limit)

    def spread(self, lanes: int) -> "IRValue":
        if self.lanes == lanes:
            return self
        first = f"insertelement <1 x {self.kind}> poison, {self}, i32 0"
        return self.code.value(self.kind, 1, first).shuffled([0] * lanes)

    def shuffled(self, order: Sequence[int], more: "IRValue | None" = None) -> "IRValue":
        """The lanes of these numbers, which go on counting through `more`."""
        mask = self.code.vector("i32", order)
        return self.code.value(
            self.kind, len(order), f"shufflevector {self}, {more or self}, {mask}"
        )

    def lane(self, number: int) -> "IRValue":
        return self.code.value(self.kind, 0, f"extractelement {self}, i32 {number}")

    def any(self) -> "IRValue":
        return (
            self.code.call(f"llvm.vector.reduce.or.{self.suffix}", "i1", 0, self)
            if self.lanes
            else self
        )


def type_of(kind: str, lanes: int) -> str:
    return f"<{lanes} x {kind}>" if lanes else kind


@dataclass(frozen=True, eq=False)
class Pointer:
    """To elements of `kind`. Adding a vector of offsets makes it gather and scatter."""

    address: IRValue
    kind: str

    def __add__(self, offset: IRValue | int) -> "Pointer":
        code = self.address.code
        if isinstance(offset, int):
            offset = code.constant(offset, "i64")
        step = f"getelementptr {self.kind}, {self.address}, {offset}"
        return Pointer(code.value("ptr", max(offset.lanes, self.address.lanes), step), self.kind)

    def load(self, lanes: int = 0, mask: IRValue | None = None) -> IRValue:
        """Lanes that the mask leaves out are 0."""
        code, lanes = self.address.code, self.address.lanes or lanes
        if mask is None and not self.address.lanes:
            text = f"load {type_of(self.kind, lanes)}, {self.address}, align {SIZES[self.kind]}"
            return code.value(self.kind, lanes, text)
        zeros = code.constant(0, self.kind, lanes)
        name, *arguments = self._masked("gather", "load", zeros, mask)
        return code.call(name, self.kind, lanes, *arguments, zeros)

    def store(self, value: IRValue, mask: IRValue | None = None) -> None:
        if mask is None and not self.address.lanes:
            value.code.emit(f"store {value}, {self.address}, align {SIZES[self.kind]}")
        else:
            name, *arguments = self._masked("scatter", "store", value, mask)
            value.code.call(name, "void", 0, value, *arguments)

    def prefetch(self) -> None:
        """Any address will do, since this never faults."""
        code = self.address.code
        settings = (code.constant(n, "i32") for n in (0, 3, 1))  # to read, into all caches, data
        code.call("llvm.prefetch.p0", "void", 0, self.address, *settings)

    def clear(self, nbytes: IRValue | int) -> None:
        self._bytes("memset.p0", self.address.code.constant(0, "i8"), nbytes)

    def copy(self, source: "Pointer", nbytes: IRValue | int) -> None:
        self._bytes("memcpy.p0.p0", source.address, nbytes)

    def _bytes(self, name: str, source: IRValue, nbytes: IRValue | int) -> None:
        code = source.code
        code.call(
            f"llvm.{name}.i64",
            "void",
            0,
            self.address,
            source,
            *code.alike(nbytes),
            code.constant(0, "i1"),
        )

    def _masked(self, apart: str, together: str, value: IRValue, mask: IRValue | None) -> list[Any]:
        code, verb = value.code, apart if self.address.lanes else together
        return [
            f"llvm.masked.{verb}.{value.suffix}.{self.address.suffix}",
            self.address,
            code.constant(SIZES[self.kind], "i32"),
            mask or code.constant(1, "i1", value.lanes),
        ]


class Cell:
    """A variable. LLVM keeps it in a register."""

    def __init__(self, start: IRValue) -> None:
        self._place, self._lanes = start.code.local(start.kind, start.lanes), start.lanes
        self.set(start)

    def get(self) -> IRValue:
        kind = type_of(self._place.kind, self._lanes)
        return self._place.address.code.value(
            self._place.kind, self._lanes, f"load {kind}, {self._place.address}"
        )

    def set(self, value: IRValue) -> None:
        value.code.emit(f"store {value}, {self._place.address}")


class Code:
    """A function that returns an i64."""

    def __init__(self, name: str, *parameters: str) -> None:
        self.parameters = [IRValue(self, f"%p{n}", kind) for n, kind in enumerate(parameters)]
        self.declarations: dict[str, str] = {}
        self._name, self._count = name, 0
        self._locals: list[str] = []
        self._lines: list[str] = []

    def source(self, result: IRValue | int = 0) -> str:
        head = f"define i64 @{self._name}({', '.join(map(str, self.parameters))}) nounwind"
        wide = '"min-legal-vector-width"="512" "prefer-vector-width"="512"'
        body = [*self._locals, *self._lines, f"ret {self.alike(result)[0]}"]
        return "\n".join([*self.declarations.values(), f"{head} {wide} {{", *body, "}"])

    def emit(self, line: str) -> None:
        self._lines.append(line)

    def _fresh(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def value(self, kind: str, lanes: int, instruction: str) -> IRValue:
        self.emit(f"%{(name := self._fresh())} = {instruction}")
        return IRValue(self, f"%{name}", kind, lanes)

    def constant(self, number: float, kind: str, lanes: int = 0) -> IRValue:
        text = str(int(number)) if kind not in FLOATS else ""
        if kind in FLOATS:  # by the bits of a double that the type holds exactly
            exact = struct.unpack("f", struct.pack("f", number))[0] if kind == "float" else number
            text = "0x" + struct.pack(">d", exact).hex()
        return IRValue(self, f"splat ({kind} {text})" if lanes else text, kind, lanes)

    def vector(self, kind: str, numbers: Sequence[int]) -> IRValue:
        return IRValue(self, f"<{', '.join(f'{kind} {n}' for n in numbers)}>", kind, len(numbers))

    def alike(self, *operands: Any, lanes: int = 0) -> list[IRValue]:
        """Numbers as constants, and scalars as vectors, where any operand is one."""
        values = [x for x in operands if isinstance(x, IRValue)]
        kind, lanes = values[0].kind if values else "i64", max([lanes, *(x.lanes for x in values)])
        return [
            x.spread(lanes) if isinstance(x, IRValue) else self.constant(x, kind, lanes)
            for x in operands
        ]

    def local(self, kind: str, lanes: int, count: int = 1) -> Pointer:
        """Room on the stack."""
        self._locals.append(
            f"%{(name := self._fresh())} = alloca {type_of(kind, lanes)}, i64 {count}"
        )
        return Pointer(IRValue(self, f"%{name}", "ptr"), kind)

    def call(self, name: str, kind: str, lanes: int, *arguments: IRValue) -> IRValue:
        result = type_of(kind, lanes)
        self.declarations[name] = (
            f"declare {result} @{name}({', '.join(x.type for x in arguments)})"
        )
        call = f"call {result} @{name}({', '.join(map(str, arguments))})"
        if kind != "void":
            return self.value(kind, lanes, call)
        self.emit(call)
        return IRValue(self, "", kind)

    def multiply_add(self, a: Any, b: Any, c: Any) -> IRValue:
        a, b, c = self.alike(a, b, c)
        return self.call(f"llvm.fmuladd.{a.suffix}", a.kind, a.lanes, a, b, c)

    def _branch(self, condition: IRValue) -> str:
        """Goes on where it holds, and returns the label for where it does not."""
        then, otherwise = self._fresh(), self._fresh()
        self.emit(f"br {condition}, label %{then}, label %{otherwise}\n{then}:")
        return otherwise

    @contextmanager
    def when(self, condition: IRValue) -> Iterator[None]:
        after = self._branch(condition)
        yield
        self.emit(f"br label %{after}\n{after}:")

    @contextmanager
    def repeat(self, condition: Callable[[], IRValue]) -> Iterator[None]:
        self.emit(f"br label %{(head := self._fresh())}\n{head}:")
        after = self._branch(condition())
        yield
        self.emit(f"br label %{head}\n{after}:")

    @contextmanager
    def loop(self, start: IRValue | int, stop: IRValue | int, step: int = 1) -> Iterator[IRValue]:
        counter = Cell(self.alike(start)[0])
        with self.repeat(lambda: counter.get() < stop):
            yield (position := counter.get())
            counter.set(position + step)


def positions(flat: IRValue, extents: Sequence[int]) -> list[IRValue]:
    """Along each axis, of a row-major number."""
    found = []
    for extent in reversed(extents[1:]):
        found.append(flat % extent)
        flat = flat // extent
    return [flat, *reversed(found)][: len(extents)]
