"""Finds the function that translates an instruction."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from tests.fake_gpu.ptx.operands import integer
from tests.fake_gpu.ptx.parser import Instruction, Unsupported

Translator = Callable[[Instruction], str]

_TABLE: dict[str, list[tuple[set[str], set[str], Translator]]] = defaultdict(list)


def translates(
    opcodes: Iterable[str], types: Iterable[str] = (), modifiers: Iterable[str] = ()
) -> Callable[[Translator], Translator]:
    """Registers a function for the instructions that have no other types and modifiers."""

    def register(function: Translator) -> Translator:
        for opcode in opcodes:
            _TABLE[opcode].append((set(types), set(modifiers), function))
        return function

    return register


def unsupported(instruction: Instruction) -> Unsupported:
    return Unsupported(f"the fake GPU does not know the PTX instruction `{instruction}`")


def to_c(instruction: Instruction) -> str:
    for types, modifiers, function in _TABLE[instruction.opcode]:
        if types.issuperset(instruction.types) and modifiers.issuperset(instruction.modifiers):
            code = function(instruction)
            if instruction.guard:
                return f"if ({integer(instruction.guard, 'pred')}) {{ {code} }}"
            return code
    raise unsupported(instruction)
