"""The cvt instruction."""

from tests.fake_gpu.ptx.floats import ROUNDINGS, clamped
from tests.fake_gpu.ptx.operands import (
    FLOATS,
    HALVES,
    INTEGERS,
    SIGNED,
    assign,
    float_bits,
    floats,
    integer,
    pack,
    scalar,
)
from tests.fake_gpu.ptx.parser import Instruction, width
from tests.fake_gpu.ptx.table import translates, unsupported

_TO_WHOLE = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}


@translates(["cvt"], [*INTEGERS, *FLOATS], [*ROUNDINGS, *_TO_WHOLE, "ftz", "sat", "relu"])
def _convert(instruction: Instruction) -> str:
    target, source = instruction.types
    destination, *operands = instruction.operands
    if source != scalar(source):
        raise unsupported(instruction)
    convert = _to_float if target in FLOATS else _to_integer
    # Of two operands, the first goes to the upper half.
    lanes = [convert(instruction, _number(instruction, operand)) for operand in reversed(operands)]
    return assign(destination, target, pack(lanes, width(scalar(target))))


def _number(instruction: Instruction, operand: str) -> str:
    source = instruction.type
    if source in INTEGERS:
        return integer(operand, source)
    (number,) = floats(operand, source, ftz="ftz" in instruction and source == "f32")
    if rounding := instruction.which(_TO_WHOLE):
        return f"__builtin_{_TO_WHOLE[rounding]}({number})"
    return number


def _to_float(instruction: Instruction, number: str) -> str:
    target, source = scalar(instruction.types[0]), instruction.type
    rounding = instruction.which(ROUNDINGS, "rn")
    if source in ("s64", "u64") and (target in HALVES or rounding != "rn"):
        # No double holds every such integer, but the sum of two does.
        terms = f"({number} >> 32) * 0x1p32, (u32){number}"
        if target == "f64":
            number = f"cw_directed_f64(CW_ADD, CW_{rounding.upper()}, {terms}, 0)"
        else:
            number = f"cw_add_to_odd({terms})"
    if target == "f32" and rounding != "rn":
        number = f"cw_narrow_to_f32({number}, CW_{rounding.upper()})"
    ftz = "ftz" in instruction and target == "f32"
    return float_bits(clamped(instruction, number), target, rounding, ftz)


def _to_integer(instruction: Instruction, number: str) -> str:
    """A float is always clamped to the target's range, and an integer with `.sat`."""
    target, source = instruction.types
    bits = width(target)
    low, high = (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if target in SIGNED else (0, 2**bits - 1)
    limits = f"{integer(str(low), target)}, {integer(str(high), target)}"
    if source in FLOATS:
        for_nan = 1 << bits - 1 if source == "f64" or bits == 64 else 0
        return f"{number} != {number} ? {for_nan:#x} : cw_clamp_float({number}, {limits})"
    return f"cw_clamp_integer({number}, {limits})" if "sat" in instruction else number
