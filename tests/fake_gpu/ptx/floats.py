"""Floating-point arithmetic, on one number or on a packed pair."""

from tests.fake_gpu.ptx.operands import FLOATS, HALVES, assign, float_bits, floats, pack, scalar
from tests.fake_gpu.ptx.parser import Instruction, width
from tests.fake_gpu.ptx.table import translates, unsupported

ROUNDINGS = ("rn", "rz", "rm", "rp")

# {f} is the suffix of C's single-precision functions.
_ROUNDED = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "rcp": "1 / {0}",
    "sqrt": "__builtin_sqrt{f}({0})",
    "fma": "__builtin_fma{f}({0}, {1}, {2})",
}
_APPROXIMATE = {
    "div": "cw_divide_approximately({0}, {1})",
    "rcp": "1 / {0}",
    "sqrt": "__builtin_sqrt{f}({0})",
    "rsqrt": "1 / __builtin_sqrt({0})",
    "ex2": "__builtin_exp2f({0})",
    "lg2": "__builtin_log2f({0})",
    "sin": "__builtin_sinf({0})",
    "cos": "__builtin_cosf({0})",
    "tanh": "__builtin_tanhf({0})",
}
_EXACT = {
    "neg": "-{0}",
    "abs": "__builtin_fabs{f}({0})",
    "copysign": "__builtin_copysign{f}({1}, {0})",
}


def clamped(instruction: Instruction, number: str) -> str:
    if "sat" in instruction:
        return f"cw_saturate({number})"
    return f"cw_max_or_nan({number}, 0)" if "relu" in instruction else number


def _elementwise(instruction: Instruction, formula: str) -> str:
    """Halves are computed as floats, which have bits enough that rounding twice does no harm."""
    destination, *sources = instruction.operands
    type, ftz = scalar(instruction.type), "ftz" in instruction
    lanes = []
    for arguments in zip(*(floats(source, instruction.type, ftz) for source in sources)):
        number = formula.format(*arguments, f="" if type == "f64" else "f")
        lanes.append(float_bits(clamped(instruction, number), type, ftz=ftz))
    return assign(destination, instruction.type, pack(lanes, width(type)))


@translates([*_ROUNDED, "mad"], FLOATS, [*ROUNDINGS, "full", "ftz", "sat", "relu"])
def _rounded(instruction: Instruction) -> str:
    opcode = "fma" if instruction.opcode == "mad" else instruction.opcode
    type, rounding = scalar(instruction.type), instruction.which(ROUNDINGS, "rn")
    if len(instruction.types) > 1 or (type in HALVES and rounding != "rn"):
        raise unsupported(instruction)
    if rounding != "rn":
        arguments = ["{0}", "{1}", "{2}"][: len(instruction.operands) - 1]
        arguments = ", ".join([*arguments, "0", "0"][:3])
        formula = f"cw_directed_{type}(CW_{opcode.upper()}, CW_{rounding.upper()}, {arguments})"
    elif type in HALVES and opcode == "fma":
        formula = "cw_add_to_odd((f64){0} * {1}, {2})"
    else:
        formula = _ROUNDED[opcode]
    return _elementwise(instruction, formula)


@translates(_APPROXIMATE, FLOATS, ["approx", "ftz"])
def _approximate(instruction: Instruction) -> str:
    formula = _APPROXIMATE[instruction.opcode]
    if instruction.type == "f64" and "ftz" in instruction:  # these work on the upper 32 bits alone
        formula = f"cw_upper_half({formula.replace('{0}', 'cw_upper_half({0})')})"
    return _elementwise(instruction, formula)


@translates(_EXACT, FLOATS, ["ftz"])
def _exact(instruction: Instruction) -> str:
    return _elementwise(instruction, _EXACT[instruction.opcode])


@translates(["min", "max"], FLOATS, ["ftz", "NaN"])
def _extreme(instruction: Instruction) -> str:
    function = f"cw_{instruction.opcode}{'_or_nan' if 'NaN' in instruction else ''}"
    formula = f"{function}({{0}}, {{1}})"
    if len(instruction.operands) == 4:
        formula = f"{function}({formula}, {{2}})"
    return _elementwise(instruction, formula)


_CLASSES = {
    "finite": "__builtin_isfinite({0})",
    "infinite": "__builtin_isinf({0}) != 0",
    "number": "{0} == {0}",
    "notanumber": "{0} != {0}",
}


@translates(["testp"], ["f32", "f64"], _CLASSES)
def _classify(instruction: Instruction) -> str:
    destination, source = instruction.operands
    formula = _CLASSES[instruction.which(_CLASSES)]
    return assign(destination, "pred", formula.format(*floats(source, instruction.type)))
