"""What each arithmetic instruction computes.

Integers and predicates are exact. So are the few float instructions with which a GPU divides
integers. Any other float is taken to be 1, and counts as data.
"""

import functools
import operator
from collections.abc import Callable, Sequence

import numpy as np

from benchmarks.gpu_model.h100 import WARP
from benchmarks.gpu_model.registers import (
    FALSE,
    TRUE,
    WORD,
    ZERO,
    Array,
    Registers,
    following,
    is_predicate,
    signed,
    uniform,
)
from benchmarks.gpu_model.sass import Instruction

ONES = {"float32": 0x3F800000, "bfloat16": 0x3F803F80, "float16": 0x3C003C00}
"""A word that is full of ones of each type."""
DOUBLE_ONE = 0x3FF00000 << 32
_COMPARISONS = {
    name.upper(): getattr(operator, name) for name in ["lt", "le", "gt", "ge", "eq", "ne"]
}

Names = Sequence[str]
Rule = Callable[[Registers, Names, Names], None]
"""It takes the registers, the modifiers and the operands."""
_RULES: dict[str, Rule] = {}


def execute(r: Registers, instruction: Instruction) -> bool:
    """False if there is no rule for the instruction. Its result then counts as data."""
    opcode, operands = instruction.opcode, instruction.operands
    # An instruction on uniform registers has a U before its name.
    rule = _RULES.get(opcode) or _RULES.get(opcode.removeprefix("U"))
    if any(x.endswith("16x2") for x in instruction.modifiers):  # the rules are for whole words
        rule = None
    if rule:
        rule(r, instruction.modifiers, operands)
    elif operands and operands[0] in instruction.registers:
        r.write(operands[0], r.unknown(FALSE if is_predicate(operands[0]) else ZERO))
    return rule is not None


def _rule(opcodes: str) -> Callable[[Rule], Rule]:
    def add(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(opcodes.split(), rule))
        return rule

    return add


@functools.cache
def _parts(operands: Names) -> tuple[Names, Names, Names]:
    """After a sum's result come the carries that it sets, its terms, and the carries it adds."""
    first = next(n for n, x in enumerate(operands) if n and not is_predicate(x))
    terms = [x for x in operands[first:] if not is_predicate(x)]
    return operands[1:first], terms, operands[first + len(terms) :]


def _integer(r: Registers, modifiers: Names, operand: str) -> Array:
    word = r.read(operand) & WORD
    return word if "U32" in modifiers else signed(word)


def _sum(r: Registers, operands: Names, first: Array) -> Array:
    return sum(map(r.read, operands), first)


@_rule("MOV R2UR S2R S2UR")
def _move(r: Registers, modifiers: Names, operands: Names) -> None:
    target, source = [x for x in operands if not is_predicate(x)][:2]
    r.write(target, r.read(source))


@_rule("LDC")
def _load_constant(r: Registers, modifiers: Names, operands: Names) -> None:
    if "64" in modifiers:
        return r.write_pair(operands[0], r.read_pair(operands[1]))
    value, kind = r.read(operands[1]), modifiers[0] if modifiers else "U32"
    r.write_word(operands[0], _extended(value, int(kind[1:]), kind[0] == "S"))


@_rule("CS2R")
def _clear_pair(r: Registers, modifiers: Names, operands: Names) -> None:
    (r.write if "32" in modifiers else r.write_pair)(operands[0], r.read(operands[1]))


@_rule("IADD3 VIADD")
def _add(r: Registers, modifiers: Names, operands: Names) -> None:
    carries, terms, added = _parts(operands)
    total = _sum(r, [*terms[1:], *added], r.read(terms[0]))
    r.write_word(operands[0], total)
    for number, carry in enumerate(carries):
        r.write(carry, total >> 32 > number)


@_rule("IMAD")
def _multiply_add(r: Registers, modifiers: Names, operands: Names) -> None:
    carries, (a, b, c), added = _parts(operands)
    if "MOV" in modifiers:
        return (r.write_word if c[0] == "-" else r.write)(operands[0], r.read(c))
    if "WIDE" not in modifiers and "HI" not in modifiers:
        return r.write_word(operands[0], _sum(r, [c, *added], r.read(a) * r.read(b)))
    addend = r.read_pair(c)
    total = _sum(r, added, _integer(r, modifiers, a) * _integer(r, modifiers, b) + addend)
    if "HI" in modifiers:
        r.write_word(operands[0], total >> 32)
    else:
        r.write_pair(operands[0], total)
    for carry in carries:
        r.write(carry, total.view(np.uint64) < addend.view(np.uint64))


@_rule("LEA")
def _shift_add(r: Registers, modifiers: Names, operands: Names) -> None:
    carries, terms, added = _parts(operands)
    name, shift = terms[0].lstrip("-~"), int(terms[-1], 16)
    value = r.read(name)
    if "HI" in modifiers:
        value = signed(value) if "SX32" in modifiers else value | r.read(terms[2]) << 32
    value = value << shift >> 32 * ("HI" in modifiers) & WORD
    if name != terms[0]:
        value = (value ^ WORD) + (terms[0][0] == "-")
    total = _sum(r, [terms[1], *added], value)
    r.write_word(operands[0], total)
    for carry in carries:
        r.write(carry, total > WORD)


@_rule("SHF")
def _funnel_shift(r: Registers, modifiers: Names, operands: Names) -> None:
    low, count, high = map(r.read, operands[1:])
    kind = next(x for x in modifiers if x[1:] in ("32", "64"))
    bits, pair = int(kind[1:]), low | high << 32
    count = count & bits - 1 if "W" in modifiers else np.minimum(count, bits)
    if "L" in modifiers:
        pair = pair << count
    elif kind[0] == "S":
        pair = pair >> count
    else:
        pair = (pair.view(np.uint64) >> count.view(np.uint64)).view(np.int64)
    r.write_word(operands[0], pair >> 32 if "HI" in modifiers else pair)


def _look_up(table: int, *inputs: Array) -> Array | int:
    """The bitwise function with this truth table, whose first input picks the table's half."""
    half = 1 << len(inputs) >> 1
    if table in (0, (1 << (1 << len(inputs))) - 1):
        return -bool(table)
    low, high = table & (1 << half) - 1, table >> half
    first, *rest = inputs
    if low == high:
        return _look_up(low, *rest)
    return first & _look_up(high, *rest) | ~first & _look_up(low, *rest)


@_rule("LOP3")
def _logic(r: Registers, modifiers: Names, operands: Names) -> None:
    *targets, a, b, c, table, other = operands
    value = np.atleast_1d(_look_up(int(table, 16), r.read(a), r.read(b), r.read(c))) & WORD
    r.write(targets[-1], value)
    for target in targets[:-1]:
        r.write(target, (value != 0) | r.read(other))


@_rule("PLOP3")
def _predicate_logic(r: Registers, modifiers: Names, operands: Names) -> None:
    inputs = [
        r.read(x) + ZERO if is_predicate(x) else r.read(x.removesuffix(".SIGN")) >> 31
        for x in operands[2:5]
    ]
    for target, table in zip(operands[:2], operands[5:]):
        r.write(target, np.atleast_1d(_look_up(int(table, 16), *inputs)) & 1 > 0)


def _set_predicates(r: Registers, modifiers: Names, operands: Names, result: Array) -> None:
    join = operator.or_ if "OR" in modifiers else operator.and_
    join, other = operator.xor if "XOR" in modifiers else join, r.read(operands[4])
    r.write(operands[0], join(result, other))
    if operands[1][-1] != "T":
        r.write(operands[1], join(~result, other))


@_rule("ISETP")
def _compare_integers(r: Registers, modifiers: Names, operands: Names) -> None:
    a, b = (_integer(r, modifiers, x) for x in operands[2:4])
    result = _COMPARISONS[modifiers[0]](a, b)
    if "EX" in modifiers:  # where the high words are equal, the low words have decided
        result = np.where(a == b, r.read(operands[5]), result)
    _set_predicates(r, modifiers, operands, result)


@_rule("FSETP DSETP HSETP2")
def _compare_floats(r: Registers, modifiers: Names, operands: Names) -> None:
    """It is data in any case, and each register but RZ is taken to hold 1."""

    def assumed(operand: str) -> Array:
        name = operand.lstrip("-").strip("|")
        return ZERO + ("Z" not in name) if name[0] in "RUc" else r.read_float(operand)

    test = next(x for x in modifiers if x != "BF16_V2")
    if compare := _COMPARISONS.get(test[:2]):
        result = compare(assumed(operands[2]), assumed(operands[3]))
    else:
        result = TRUE if test == "NUM" else FALSE
    _set_predicates(r, modifiers, [*operands[:4], operands[-1]], r.unknown(result))


@_rule("FCHK")
def _check_division(r: Registers, modifiers: Names, operands: Names) -> None:
    r.write(operands[0], r.unknown(FALSE))


@_rule("SEL")
def _select(r: Registers, modifiers: Names, operands: Names) -> None:
    r.write_word(operands[0], np.where(*map(r.read, (operands[3], *operands[1:3]))))


@_rule("IMNMX VIMNMX VIADDMNMX")
def _minimum_or_maximum(r: Registers, modifiers: Names, operands: Names) -> None:
    *terms, b = (_integer(r, modifiers, x) for x in operands[1:-1])
    a = sum(terms, ZERO) & WORD
    a = a if "U32" in modifiers else signed(a)
    value = np.where(r.read(operands[-1]), np.minimum(a, b), np.maximum(a, b))
    r.write_word(operands[0], np.maximum(value, 0) if "RELU" in modifiers else value)


@_rule("VIMNMX3")
def _minimum_or_maximum_of_three(r: Registers, modifiers: Names, operands: Names) -> None:
    values = np.broadcast_arrays(*(_integer(r, modifiers, x) for x in operands[1:-1]))
    r.write_word(operands[0], np.where(r.read(operands[-1]), np.min(values, 0), np.max(values, 0)))


@_rule("IABS")
def _absolute(r: Registers, modifiers: Names, operands: Names) -> None:
    r.write(operands[0], abs(signed(r.read(operands[1]))))


@_rule("PRMT")
def _permute_bytes(r: Registers, modifiers: Names, operands: Names) -> None:
    low, selectors, high = map(r.read, operands[1:])
    pair, value = low | high << 32, ZERO
    chosen = int(selectors[0]) if len(selectors) == 1 else selectors
    for position in range(4):
        selector = chosen >> 4 * position
        byte = pair >> 8 * (selector & 7) & 255
        if np.any(selector & 8):  # which asks for copies of the byte's sign
            byte = np.where(selector & 8, (byte >> 7) * 255, byte)
        value = value | byte << 8 * position
    r.write(operands[0], value)


def _extended(value: Array, bits: Array | int, is_signed: bool) -> Array:
    sign = (1 << bits >> 1) * is_signed
    return (value & (1 << bits) - 1 ^ sign) - sign


@_rule("SGXT")
def _extend_sign(r: Registers, modifiers: Names, operands: Names) -> None:
    value, bits = map(r.read, operands[1:])
    r.write_word(operands[0], _extended(value, bits, "U32" not in modifiers))


@_rule("IDP")
def _dot_product(r: Registers, modifiers: Names, operands: Names) -> None:
    """Of four bytes with four, or of two halves with two bytes."""
    a, b, total = map(r.read, operands[1:])
    (*_, of_a, of_b), b = modifiers, b >> 16 * ("HI" in modifiers)
    bits = int(of_a[1:])
    for n in range(32 // bits):
        byte = _extended(b >> 8 * n, 8, of_b[0] == "S")
        total = total + _extended(a >> bits * n, bits, of_a[0] == "S") * byte
    r.write_word(operands[0], total)


@_rule("BMSK")
def _bit_mask(r: Registers, modifiers: Names, operands: Names) -> None:
    start, count = (np.minimum(r.read(x), 32) for x in operands[1:])
    r.write_word(operands[0], (1 << count) - 1 << start)


@_rule("POPC")
def _count_bits(r: Registers, modifiers: Names, operands: Names) -> None:
    r.write(operands[0], np.bitwise_count(r.read(operands[1])).astype(np.int64))


@_rule("FLO")
def _find_leading_one(r: Registers, modifiers: Names, operands: Names) -> None:
    value = _integer(r, modifiers, operands[-1])
    position = np.frexp(np.where(value < 0, ~value, value))[1].astype(np.int64) - 1
    if "SH" in modifiers:
        position = np.where(position < 0, position, 31 - position)
    r.write_word(operands[0], position)


@_rule("BREV")
def _reverse_bits(r: Registers, modifiers: Names, operands: Names) -> None:
    value = r.read(operands[1])
    r.write(operands[0], sum(((value >> bit & 1) << 31 - bit for bit in range(32)), ZERO))


def _bits_of_predicates(mask: str) -> list[int]:
    return [bit for bit in range(7) if int(mask, 16) >> bit & 1]


@_rule("P2R")
def _pack_predicates(r: Registers, modifiers: Names, operands: Names) -> None:
    value, start = r.read(operands[2]), 8 * int(modifiers[0][1]) if modifiers else 0
    for bit in _bits_of_predicates(operands[3]):
        value = value & ~(1 << start + bit) | (r.read(f"P{bit}") + ZERO) << start + bit
    r.write(operands[0], value)


@_rule("R2P")
def _unpack_predicates(r: Registers, modifiers: Names, operands: Names) -> None:
    name, _, byte = operands[1].partition(".B")
    value = r.read(name) >> 8 * int(byte or 0)
    for bit in _bits_of_predicates(operands[2]):
        r.write(f"P{bit}", value >> bit & 1 > 0)


def _by_warp(r: Registers, value: Array) -> Array:
    return np.broadcast_to(value, r.special["SR_LANEID"].shape).reshape(-1, WARP)


@_rule("SHFL")
def _shuffle(r: Registers, modifiers: Names, operands: Names) -> None:
    offset, limits, lane = r.read(operands[3]) & 31, r.read(operands[4]), r.special["SR_LANEID"]
    segment = limits >> 8 & 31
    first = lane & segment
    limit = first | limits & 31 & ~segment
    mode = modifiers[0]
    ways = {"UP": lane - offset, "DOWN": lane + offset, "BFLY": lane ^ offset}
    source = ways.get(mode, first | offset & ~segment)
    is_valid = source >= limit if mode == "UP" else source <= limit
    threads = np.arange(len(lane)) + np.where(is_valid, source - lane, 0)
    r.write(operands[0], is_valid)
    value = r.read(operands[2])
    if r.origin is not None and len(r.origin) > 1:
        r.origin = r.origin[threads]
    r.write(operands[1], value[threads] if len(value) > 1 else value)


@_rule("VOTE VOTEU")
def _vote(r: Registers, modifiers: Names, operands: Names) -> None:
    *ballot, verdict, vote = operands
    voters = _by_warp(r, TRUE if r.mask is None else r.mask)
    votes = _by_warp(r, r.read(vote)) & voters
    for target in ballot:
        r.write(target, (votes @ (1 << np.arange(WARP))).repeat(WARP))
    result = (votes == voters).all(1) if "ALL" in modifiers else votes.any(1)
    r.write(verdict, result.repeat(WARP))


def _write_float(r: Registers, target: str, value: Array) -> None:
    r.write(target, value.astype(np.float32).view(np.uint32).astype(np.int64))


@_rule("I2F I2FP")
def _to_float(r: Registers, modifiers: Names, operands: Names) -> None:
    """Only a divisor is rounded up."""
    if "RP" not in modifiers or "F64" in modifiers:
        return _some_float(r, modifiers, operands)
    is_wide = "U64" in modifiers or "S64" in modifiers
    exact = r.read_pair(operands[1]) if is_wide else _integer(r, modifiers, operands[1])
    nearest = exact.astype(np.float32)
    _write_float(r, operands[0], np.where(nearest < exact, np.nextafter(nearest, np.inf), nearest))


@_rule("MUFU")
def _special_function(r: Registers, modifiers: Names, operands: Names) -> None:
    if modifiers[0] != "RCP" or operands[1].strip("-|") in r.origins:
        return _some_float(r, modifiers, operands)
    _write_float(r, operands[0], 1 / r.read_float(operands[1]))


@_rule("F2I")
def _to_integer(r: Registers, modifiers: Names, operands: Names) -> None:
    is_exact = "TRUNC" in modifiers and not {"F64", "F16", "BF16"} & {*modifiers}
    value = r.read_float(operands[1]) if is_exact else r.unknown()
    if "U64" in modifiers or "S64" in modifiers:
        r.write_pair(operands[0], value.astype(np.uint64).view(np.int64))
    else:
        r.write_word(operands[0], value.astype(np.int64))


@_rule("FADD FMUL FFMA FSEL FMNMX FRND FSET F2F")
def _some_float(r: Registers, modifiers: Names, operands: Names) -> None:
    if "F64" in modifiers[:1]:
        return _some_double(r, modifiers, operands)
    r.write(operands[0], r.unknown(uniform(ONES["float32"])))


@_rule("DADD DMUL DFMA")
def _some_double(r: Registers, modifiers: Names, operands: Names) -> None:
    r.write(operands[0], r.unknown())
    r.write(following(operands[0]), uniform(DOUBLE_ONE >> 32))


@_rule("F2FP HADD2 HMUL2 HFMA2 HMNMX2 HSET2")
def _some_halves(r: Registers, modifiers: Names, operands: Names) -> None:
    if operands[1:3] == ("-RZ", "RZ") and len(operands) == 5:  # the compiler's way to set a word
        high, low = (
            int(r.read_float(x).astype(np.float16).view(np.uint16)[0]) for x in operands[3:]
        )
        return r.write(operands[0], uniform(high << 16 | low))
    kind = "float32" if modifiers[:1] == ("F32",) else "float16"
    kind = "bfloat16" if any(x.startswith("BF16") for x in modifiers) else kind
    r.write(operands[0], r.unknown(uniform(ONES[kind])))
