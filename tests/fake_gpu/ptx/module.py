"""A PTX module as C: its functions, the places of its variables, and a description of both."""

import json
import re

# Importing a family of instructions registers it in the table.
from tests.fake_gpu.ptx import comparisons, control, conversions, floats, integers, memory  # noqa: F401
from tests.fake_gpu.ptx.operands import SPECIAL_REGISTERS, elements, identifier, literal
from tests.fake_gpu.ptx.parser import (
    Brace,
    Function,
    Instruction,
    Label,
    Registers,
    Statement,
    Unsupported,
    Variable,
    parse,
    width,
)
from tests.fake_gpu.ptx.table import to_c, unsupported

_GAP = 256  # before each variable, so that an access just outside one does not land in another
_NAME = re.compile(r"[\w$%.]+")


class _Layout:
    """Gives each variable of one state space an offset."""

    def __init__(self) -> None:
        self.offsets: dict[Variable, int] = {}
        self.size = _GAP

    def place(self, variable: Variable) -> int:
        if variable not in self.offsets:
            start = -(-self.size // variable.alignment) * variable.alignment
            self.offsets[variable], self.size = start, start + variable.size + _GAP
        return self.offsets[variable]


def translate(ptx: str) -> str:
    """C that follows launch.h and arithmetic.h, and exports these names.

    cw_kernel_NAME: runs one thread of a kernel, given the addresses of its parameters.
    cw_description: JSON, with
        kernels: for each name, the `sizes` of its parameters, its `max_threads`, and whether
            it `waits` for other threads;
        shared: the start and end of each shared variable;
        globals: the start of each global or constant variable, and its bytes in hexadecimal.
    """
    return _Module(*parse(ptx)).to_c()


class _Module:
    def __init__(self, variables: list[Variable], functions: list[Function]) -> None:
        self._variables = {variable.name: variable for variable in variables}
        self._functions = {function.name: function for function in functions}
        self._shared, self._globals = _Layout(), _Layout()

    def to_c(self) -> str:
        functions = self._functions.values()
        lines = [f"{_signature(function)};" for function in functions]
        for function in functions:
            lines += self._define(function)
        description = json.dumps(json.dumps(self._describe()))
        return "\n".join([*lines, f"const char* cw_description = {description};\n"])

    def _describe(self) -> dict[str, object]:
        kernels = {
            name: {
                "sizes": [parameter.size for parameter in function.parameters],
                "max_threads": function.max_threads,
                "waits": self._waits(function, set()),
            }
            for name, function in self._functions.items()
            if function.is_kernel
        }
        shared, globals = self._shared.offsets.items(), self._globals.offsets.items()
        return {
            "kernels": kernels,
            "shared": [(start, start + variable.size) for variable, start in shared],
            "globals": [(start, _content(variable).hex()) for variable, start in globals],
        }

    def _waits(self, function: Function, seen: set[str]) -> bool:
        seen.add(function.name)
        if any(instruction.opcode in control.WAITING for instruction in function.instructions):
            return True
        called = {control.callee(call) for call in function.instructions if call.opcode == "call"}
        others = (called - seen) & self._functions.keys()
        return any(self._waits(self._functions[name], seen) for name in others)

    def _define(self, function: Function) -> list[str]:
        lines = [f"{_signature(function)} {{", "u32 carry = 0;"]
        if function.is_kernel:
            lines += [
                f"u64 {identifier(parameter.name)} = parameters[{index}];"
                for index, parameter in enumerate(function.parameters)
            ]
        operands = " ".join(" ".join(instruction.operands) for instruction in function.instructions)
        names = set(_NAME.findall(operands))
        _check_registers(function, names)
        # NVIDIA's headers leave hundreds of variables that nothing uses.
        used = sorted(names & self._variables.keys())
        lines += [self._declare(self._variables[name]) for name in used]
        return [*lines, "{", *map(self._statement, function.body), "}}"]

    def _statement(self, statement: Statement) -> str:
        match statement:
            case Instruction(opcode="call"):
                if control.callee(statement) not in (*self._functions, control.ASSERTION):
                    raise unsupported(statement)
                return to_c(statement)
            case Instruction():
                return to_c(statement)
            case Registers(type, names):
                return f"u{max(width(type), 8)} {', '.join(map(identifier, names))};"
            case Variable():
                return self._declare(statement)
            case Label(name):
                return f"{identifier(name)}:;"
            case Brace(text):
                return text

    def _declare(self, variable: Variable) -> str:
        """In PTX, a variable's name stands for its address."""
        name = identifier(variable.name)
        if variable.space in ("local", "param"):
            storage = f"_Alignas({variable.alignment}) u8 bytes_{name}[{variable.size}];"
            return f"{storage} u64 {name} = (u64)bytes_{name};"
        if variable.space != "shared":
            return f"u64 {name} = cw_globals + {self._globals.place(variable)};"
        offset = self._shared.place(variable) if variable.size else "cw_dynamic_shared"
        return f"u64 {name} = {offset};"


def _check_registers(function: Function, names: set[str]) -> None:
    declared = (each.names for each in function.body if isinstance(each, Registers))
    for name in sorted(names.difference(SPECIAL_REGISTERS, *declared)):
        if name.startswith("%"):
            raise Unsupported(f"the fake GPU does not know the PTX register `{name}`")


def _signature(function: Function) -> str:
    if function.is_kernel:
        return f"void cw_kernel_{function.name}(const u64* parameters)"
    parameters = ", ".join(f"u64 {identifier(each.name)}" for each in function.parameters)
    return f"static void {identifier(function.name)}({parameters})"


def _content(variable: Variable) -> bytes:
    values = elements("".join(variable.initializer.split()))
    itemsize = width(variable.type) // 8
    given = b"".join(literal(value, variable.type).to_bytes(itemsize, "little") for value in values)
    return given.ljust(variable.size, b"\0")
