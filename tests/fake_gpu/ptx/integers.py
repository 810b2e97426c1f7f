"""Integer arithmetic, logic and shifts. All of it wraps, so the C is unsigned where it can be."""

from tests.fake_gpu.ptx.operands import BITS, INTEGERS, SIGNED, assign, integer
from tests.fake_gpu.ptx.parser import Instruction, width
from tests.fake_gpu.ptx.table import translates

# {u} is an unsigned type that C does not promote to int.
_FORMULAS = {
    "add": "({u}){0} + ({u}){1}",
    "sub": "({u}){0} - ({u}){1}",
    "neg": "-({u}){0}",
    "abs": "{0} < 0 ? -({u}){0} : ({u}){0}",
    "min": "{0} < {1} ? {0} : {1}",
    "max": "{0} > {1} ? {0} : {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "not": "~{0}",
    "cnot": "!{0}",
    "brev": "cw_reverse_bits({0}) >> (64 - {width})",
    "prmt": "cw_permute({0}, {1}, {2})",
    "lop3": "cw_look_up({0}, {1}, {2}, {3})",
}
_COUNTS = {
    "popc": "__builtin_popcountll({0})",
    "clz": "{0} ? __builtin_clzll({0}) - (64 - {width}) : {width}",
}


def _sources(instruction: Instruction) -> list[str]:
    return [integer(operand, instruction.type) for operand in instruction.operands[1:]]


def _result(instruction: Instruction, expression: str) -> str:
    return assign(instruction.operands[0], instruction.type, expression)


def _unsigned(type: str) -> str:
    return "u64" if width(type) == 64 else "u32"


@translates(["not"], ["pred"])
def _negate_predicate(instruction: Instruction) -> str:
    return _result(instruction, f"!{_sources(instruction)[0]}")


@translates(_FORMULAS, [*INTEGERS, *BITS, "pred"])
def _by_formula(instruction: Instruction) -> str:
    formula, type = _FORMULAS[instruction.opcode], instruction.type
    expression = formula.format(*_sources(instruction), u=_unsigned(type), width=width(type))
    return _result(instruction, expression)


@translates(_COUNTS, BITS)
def _count_bits(instruction: Instruction) -> str:
    formula = _COUNTS[instruction.opcode]
    count = formula.format(*_sources(instruction), width=width(instruction.type))
    return assign(instruction.operands[0], "u32", count)


@translates(["bfind"], ["u32", "u64"], ["shiftamt"])
def _find_top_bit(instruction: Instruction) -> str:
    (a,) = _sources(instruction)
    position = f"63 - __builtin_clzll({a})"
    if "shiftamt" in instruction:
        position = f"{width(instruction.type) - 1} - ({position})"
    return assign(instruction.operands[0], "u32", f"{a} ? {position} : -1")


def _product(instruction: Instruction) -> str:
    """The part of a * b that `.lo`, `.hi` or `.wide` asks for, unsigned."""
    a, b = (integer(operand, instruction.type) for operand in instruction.operands[1:3])
    bits, sign, unsigned = width(instruction.type), instruction.type[0], _unsigned(instruction.type)
    if "lo" in instruction:
        return f"({unsigned}){a} * ({unsigned}){b}"
    full = f"({sign}{2 * bits}){a} * {b}"
    return f"(u{bits})({full} >> {bits})" if "hi" in instruction else f"(u{2 * bits})({full})"


@translates(["mul", "mad"], INTEGERS, ["lo", "hi", "wide"])
def _multiply(instruction: Instruction) -> str:
    bits = width(instruction.type)
    type = f"u{2 * bits}" if "wide" in instruction else f"u{bits}"
    addends = [integer(operand, type) for operand in instruction.operands[3:]]
    return assign(instruction.operands[0], type, " + ".join([_product(instruction), *addends]))


@translates(["add", "addc", "sub", "subc", "mad", "madc"], INTEGERS, ["cc", "lo", "hi"])
def _with_carry(instruction: Instruction) -> str:
    """`.cc` writes the carry, or the borrow, and an opcode that ends in c reads it."""
    bits = width(instruction.type)
    first, last = (integer(instruction.operands[index], f"u{bits}") for index in (1, -1))
    if instruction.opcode.startswith("mad"):
        first = _product(instruction)
    terms = [f"(u{2 * bits})({first})", last]
    if instruction.opcode.endswith("c"):
        terms.append("carry")
    total = (" - " if instruction.opcode.startswith("sub") else " + ").join(terms)
    keep = f"carry = total >> {bits} & 1;" if "cc" in instruction else ""
    return f"{{ u{2 * bits} total = {total}; {_result(instruction, 'total')} {keep} }}"


@translates(["div", "rem"], INTEGERS)
def _divide(instruction: Instruction) -> str:
    """A GPU gives an unspecified value for these divisions, which no kernel may rely on."""
    a, b = _sources(instruction)
    undefined = f"{b} == 0"
    if instruction.type in SIGNED:
        lowest = integer(str(1 << width(instruction.type) - 1), instruction.type)
        undefined += f" || ({b} == -1 && {a} == {lowest})"
    result = _result(instruction, f"{a} / {b}" if instruction.opcode == "div" else f"{a} % {b}")
    return f"if ({undefined}) cw_fail(CW_BAD_DIVISION); {result}"


@translates(["dp4a", "dp2a"], ["u32", "s32"], ["lo", "hi"])
def _dot_product(instruction: Instruction) -> str:
    """Of four bytes with four bytes, or of two 16-bit halves with two of four bytes."""
    a, b, c = (integer(operand, "u32") for operand in instruction.operands[1:])
    a_sign, b_sign = (type[0] for type in instruction.types)
    count = int(instruction.opcode[2])
    a_bits, b_start = 32 // count, 16 if "hi" in instruction else 0
    products = (
        f"({a_sign}{a_bits})({a} >> {a_bits * index}) * ({b_sign}8)({b} >> {b_start + 8 * index})"
        for index in range(count)
    )
    return _result(instruction, " + ".join([c, *products]))


@translates(["shl", "shr"], [*INTEGERS, *BITS])
def _shift(instruction: Instruction) -> str:
    """An amount beyond the width counts as the width."""
    type, bits = instruction.type, width(instruction.type)
    a, amount = integer(instruction.operands[1], type), integer(instruction.operands[2], "u32")
    if instruction.opcode == "shl":
        return _result(instruction, f"{amount} < {bits} ? ({_unsigned(type)}){a} << {amount} : 0")
    beyond = f"{a} >> {bits - 1}" if type in SIGNED else "0"
    return _result(instruction, f"{amount} < {bits} ? {a} >> {amount} : {beyond}")


@translates(["shf"], ["b32"], ["l", "r", "wrap", "clamp"])
def _funnel_shift(instruction: Instruction) -> str:
    low, high, amount = _sources(instruction)
    amount = f"({amount} & 31)" if "wrap" in instruction else f"({amount} < 32 ? {amount} : 32)"
    both = f"((u64){high} << 32 | {low})"
    shifted = f"{both} << {amount} >> 32" if "l" in instruction else f"{both} >> {amount}"
    return _result(instruction, shifted)


@translates(["bfe"], INTEGERS)
def _extract_field(instruction: Instruction) -> str:
    a, start, length = _sources(instruction)
    signed = int(instruction.type in SIGNED)
    return _result(instruction, f"cw_extract_field({a}, {start}, {length}, {signed})")


@translates(["bfi"], BITS)
def _insert_field(instruction: Instruction) -> str:
    return _result(instruction, f"cw_insert_field({', '.join(_sources(instruction))})")
