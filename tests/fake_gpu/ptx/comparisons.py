"""Comparison and selection."""

from tests.fake_gpu.ptx.operands import (
    BITS,
    FLOATS,
    INTEGERS,
    assign,
    float_bits,
    floats,
    integer,
    pack,
    scalar,
)
from tests.fake_gpu.ptx.parser import Instruction, width
from tests.fake_gpu.ptx.table import translates

_TYPES = (*INTEGERS, *BITS, *FLOATS)
# With a NaN, the comparisons that end in u are true and the others false.
_COMPARISONS = {
    "eq": "{0} == {1}",
    "ne": "__builtin_islessgreater({0}, {1})",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "gt": "{0} > {1}",
    "ge": "{0} >= {1}",
    "equ": "!__builtin_islessgreater({0}, {1})",
    "neu": "{0} != {1}",
    "ltu": "!({0} >= {1})",
    "leu": "!({0} > {1})",
    "gtu": "!({0} <= {1})",
    "geu": "!({0} < {1})",
    "num": "!__builtin_isunordered({0}, {1})",
    "nan": "__builtin_isunordered({0}, {1})",
}
_FOR_INTEGERS = {"ne": "neu", "lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
_COMBINATIONS = {"and": "&", "or": "|", "xor": "^"}
_MODIFIERS = (*_COMPARISONS, *_FOR_INTEGERS, *_COMBINATIONS, "ftz")


def _compare(instruction: Instruction) -> list[str]:
    """The outcome for each lane."""
    name, type, sources = instruction.modifiers[0], instruction.type, instruction.operands[1:3]
    if type in FLOATS:
        pairs = zip(*(floats(source, type, "ftz" in instruction) for source in sources))
    else:
        name = _FOR_INTEGERS.get(name, name)
        pairs = [[integer(source, type) for source in sources]]
    return [f"({_COMPARISONS[name].format(*pair)})" for pair in pairs]


def _combine(instruction: Instruction, outcome: str) -> str:
    if name := instruction.which(_COMBINATIONS):
        return f"({outcome} {_COMBINATIONS[name]} {integer(instruction.operands[3], 'pred')})"
    return outcome


@translates(["setp"], _TYPES, _MODIFIERS)
def _set_predicate(instruction: Instruction) -> str:
    """In `p|q`, q is for the upper lane of a pair, or else for the opposite outcome."""
    first, _, second = instruction.operands[0].partition("|")
    outcomes = _compare(instruction)
    if not second:
        return assign(first, "pred", _combine(instruction, outcomes[0]))
    p, q = (_combine(instruction, outcome) for outcome in [*outcomes, f"!{outcomes[0]}"][:2])
    return f"{{ u32 q = {q}; {assign(first, 'pred', p)} {assign(second, 'pred', 'q')} }}"


@translates(["set"], _TYPES, _MODIFIERS)
def _set(instruction: Instruction) -> str:
    """True is 1.0 in a float, and all ones in an integer."""
    target, outcomes = instruction.types[0], _compare(instruction)
    true = float_bits("1", scalar(target)) if target in FLOATS else "-1"
    lanes = [f"{_combine(instruction, outcome)} ? {true} : 0" for outcome in outcomes]
    return assign(instruction.operands[0], target, pack(lanes, width(target) // len(lanes)))


@translates(["selp"], _TYPES)
def _select(instruction: Instruction) -> str:
    destination, a, b, condition = instruction.operands
    type = instruction.type
    choice = f"{integer(condition, 'pred')} ? {integer(a, type)} : {integer(b, type)}"
    return assign(destination, type, choice)
