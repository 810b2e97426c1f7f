"""Reads PTX text into variables, functions and statements."""

import math
import re
from dataclasses import dataclass


class Unsupported(NotImplementedError):
    """PTX that the translator does not know."""


@dataclass(frozen=True)
class Instruction:
    """`@%p ld.global.u8 %r, [%rd];` has a guard, an opcode, a modifier, a type and two operands."""

    opcode: str
    modifiers: tuple[str, ...]
    types: tuple[str, ...]
    operands: tuple[str, ...]
    guard: str | None = None

    @property
    def type(self) -> str:
        return self.types[-1] if self.types else ""

    def __contains__(self, modifier: str) -> bool:
        return modifier in self.modifiers

    def __str__(self) -> str:
        name = ".".join([self.opcode, *self.modifiers, *self.types])
        return f"{name} {', '.join(self.operands)}".strip()

    def which(self, choices: "tuple[str, ...] | dict[str, object]", default: str = "") -> str:
        """The first of the modifiers that is among the choices."""
        return next((modifier for modifier in self.modifiers if modifier in choices), default)


@dataclass(frozen=True)
class Variable:
    space: str
    type: str
    name: str
    alignment: int
    size: int  # in bytes; 0 for dynamic shared memory
    initializer: str


@dataclass(frozen=True)
class Registers:
    type: str
    names: list[str]


@dataclass(frozen=True)
class Label:
    name: str


@dataclass(frozen=True)
class Brace:
    text: str


Statement = Instruction | Variable | Registers | Label | Brace


@dataclass(frozen=True)
class Function:
    name: str
    is_kernel: bool
    parameters: list[Variable]  # the results come first
    max_threads: int | None
    body: list[Statement]

    @property
    def instructions(self) -> list[Instruction]:
        return [statement for statement in self.body if isinstance(statement, Instruction)]


_IGNORED = re.compile(
    r"""//[^\n]* | /\*.*?\*/ | \.pragma\s[^;]*;
    | \.(?:version|target|address_size|file|loc)\s[^\n]*""",
    re.VERBOSE | re.DOTALL,
)
_FUNCTION = re.compile(
    r"""\s* (?:\.(?:visible|extern|weak) \s+)* \.(?P<kind>entry|func) \s*
    (?:\((?P<results>[^)]*)\))? \s* (?P<name>[\w$]+) \s* (?:\((?P<parameters>[^)]*)\))?
    (?P<directives>[^{;]*) (?P<end>[{;])""",
    re.VERBOSE,
)
_VARIABLE = re.compile(
    r"""(?:\.(?:visible|extern|weak) \s+)* \.(?P<space>global|const|shared|local|param) \s+
    (?:\.align \s+ (?P<alignment>\d+) \s+)? \.(?P<type>\w+) \s+
    (?:\.ptr \s* (?:\.global \s+)? \.align \s+ \d+ \s+)?
    (?P<name>[\w$]+) (?:\[(?P<count>\d*)\])? (?:\s* = \s* (?P<initializer>.*))?""",
    re.VERBOSE | re.DOTALL,
)
_STATEMENT = re.compile(r"\s*(?:(?P<brace>[{}])|(?P<label>[\w$]+)\s*:|(?P<text>[^;]*);)")
_INSTRUCTION = re.compile(r"(?:@(\S+)\s+)?([a-z][\w.:]*)(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|\([^)]*\)|[^,]+")
_TYPE = re.compile(r"[usb](?:8|16|32|64|128)|(?:f16|bf16|f32|f64)(?:x2)?|pred")


def width(type: str) -> int:
    """In bits."""
    if type.endswith("x2"):
        return 2 * width(type[:-2])
    return 1 if type == "pred" else int(type.lstrip("usbf"))


def parse(ptx: str) -> tuple[list[Variable], list[Function]]:
    """The variables outside any function, and the functions that have a body."""
    text = _IGNORED.sub("", ptx).rstrip()
    variables, functions, position = [], [], 0
    while position < len(text):
        if header := _FUNCTION.match(text, position):
            position = header.end()
            if header["end"] == "{":
                body, position = _body(text, position)
                functions.append(_function(header, body))
        else:
            end = text.index(";", position)
            variables.append(_variable(text[position:end]))
            position = end + 1
    return variables, functions


def _function(header: re.Match[str], body: list[Statement]) -> Function:
    parameters = f"{header['results'] or ''},{header['parameters'] or ''}".split(",")
    max_threads = None
    for directive in header["directives"].split(".")[1:]:
        name, *values = directive.replace(",", " ").split()
        if name == "maxntid":
            max_threads = math.prod(map(int, values))
        elif name not in ("minnctapersm", "maxnreg", "noreturn"):  # hints to ptxas
            raise Unsupported(f"the fake GPU does not know the PTX directive `.{name}`")
    variables = [_variable(text) for text in parameters if text.strip()]
    return Function(header["name"], header["kind"] == "entry", variables, max_threads, body)


def _body(text: str, position: int) -> tuple[list[Statement], int]:
    """The statements as far as the brace that closes the function, and the position after it."""
    statements, depth = [], 1
    while True:
        found = _STATEMENT.match(text, position)
        position = found.end()
        if found["brace"]:
            depth += 1 if found["brace"] == "{" else -1
            if not depth:
                return statements, position
            statements.append(Brace(found["brace"]))
        elif found["label"]:
            statements.append(Label(found["label"]))
        elif found["text"]:
            statements.append(_statement(found["text"]))


def _statement(text: str) -> Statement:
    if text.startswith(".reg"):
        return _registers(text)
    if text.startswith("."):
        return _variable(text)
    guard, name, operands = _INSTRUCTION.match(text).groups()
    opcode, *suffixes = name.split(".")
    types = tuple(filter(_TYPE.fullmatch, suffixes))
    modifiers = tuple(suffix for suffix in suffixes if suffix not in types)
    operands = tuple(_OPERAND.findall("".join(operands.split())))
    return Instruction(opcode, modifiers, types, operands, guard)


def _registers(text: str) -> Registers:
    type, *declared = text.removeprefix(".reg").replace(",", " ").split()
    if not _TYPE.fullmatch(type[1:]) or width(type[1:]) > 64:
        raise Unsupported(f"the fake GPU does not know the PTX declaration `{text}`")
    names = []
    for name in declared:
        prefix, _, count = name.rstrip(">").partition("<")  # %r<2> is %r0 and %r1
        names += [f"{prefix}{index}" for index in range(int(count))] if count else [name]
    return Registers(type[1:], names)


def _variable(text: str) -> Variable:
    found = _VARIABLE.fullmatch(text.strip())
    if not found or not _TYPE.fullmatch(found["type"]):
        raise Unsupported(f"the fake GPU does not know the PTX declaration `{text.strip()}`")
    space, alignment, type, name, count, initializer = found.groups()
    itemsize = width(type) // 8
    size = itemsize if count is None else itemsize * int(count or 0)
    return Variable(space, type, name, int(alignment or itemsize), size, initializer or "")
