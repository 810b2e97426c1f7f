"""Operands as C expressions. A register is an unsigned integer, whatever type its bits have."""

import functools
import re
import struct

from tests.fake_gpu.ptx.parser import Unsupported, width

SIGNED = ("s8", "s16", "s32", "s64")
UNSIGNED = ("u8", "u16", "u32", "u64")
INTEGERS = (*SIGNED, *UNSIGNED)
BITS = ("b8", "b16", "b32", "b64")
HALVES = ("f16", "bf16")
FLOATS = (*HALVES, "f32", "f64", "f16x2", "bf16x2", "f32x2")

SPECIAL_REGISTERS = {
    **{
        f"%{name}.{axis}": f"cw_{name}.{axis}"
        for name in ("tid", "ntid", "ctaid", "nctaid")
        for axis in "xyz"
    },
    "%laneid": "cw_laneid",
    "%lanemask_eq": "(1u << cw_laneid)",
    "%lanemask_lt": "((1u << cw_laneid) - 1)",
    "WARP_SZ": "32",
}
_NAME = re.compile(r"[%$_a-zA-Z][\w$]*")
_EXPONENT_MASKS = {"f16": 0x7C00, "bf16": 0x7F80, "f32": 0xFF << 23, "f64": 0x7FF << 52}


def identifier(name: str) -> str:
    """The prefixes keep PTX's names apart from C's own."""
    return f"r_{name[1:]}" if name.startswith("%") else f"v_{name}"


def c_type(type: str) -> str:
    """The C integer that holds a type's bits."""
    return type if type in SIGNED else "u32" if type == "pred" else f"u{width(type)}"


def elements(operand: str) -> list[str]:
    """Of a `{vector}` or an `(argument list)`. A scalar is its own only element."""
    return [element for element in operand.strip("{}()").split(",") if element]


def literal(text: str, type: str) -> int:
    """A constant's bits."""
    prefix = text[:2].lower()
    if (prefix == "0f" and type != "f64") or (prefix == "0d" and type != "f32"):
        return int(text[2:], 16)
    if type in ("f32", "f64"):
        if prefix in ("0f", "0d"):
            (number,) = struct.unpack(f">{prefix[1]}", bytes.fromhex(text[2:]))
        else:
            number = float(text)
        return int.from_bytes(struct.pack(">f" if type == "f32" else ">d", number), "big")
    try:
        return int(text.rstrip("U"), 0) % (1 << width(type))
    except ValueError:
        raise Unsupported(f"the fake GPU does not know the PTX operand `{text}`") from None


@functools.lru_cache(maxsize=1 << 14)
def integer(operand: str, type: str) -> str:
    """An operand as an integer of the type's width and sign; of a float, its bits."""
    if operand.startswith("!"):
        return f"!{integer(operand[1:], type)}"
    if operand in SPECIAL_REGISTERS:
        text = SPECIAL_REGISTERS[operand]
    elif _NAME.fullmatch(operand):
        text = identifier(operand)
    else:
        text = hex(literal(operand, type))
    return f"({c_type(type)}){text}"


def assign(operand: str, type: str, expression: str) -> str:
    """A register that is wider than the type gets the value extended by the type's sign."""
    if operand == "_":
        return ""
    return f"{identifier(operand)} = ({c_type(type)})({expression});"


def scalar(type: str) -> str:
    return type.removesuffix("x2")


def floats(operand: str, type: str, ftz: bool = False) -> list[str]:
    """The one or two numbers in an operand, as C floats; for f64, as doubles."""
    bits, type_of_one = integer(operand, type), scalar(type)
    lanes = [bits] if type == type_of_one else [bits, f"{bits} >> {width(type_of_one)}"]
    if ftz:
        lanes = [_flushed(lane, type_of_one) for lane in lanes]
    return [f"cw_from_{type_of_one}({lane})" for lane in lanes]


def float_bits(number: str, type: str, rounding: str = "rn", ftz: bool = False) -> str:
    """Rounds a C number to a scalar float type."""
    if type in HALVES:
        bits = f"cw_to_{type}({number}, CW_{rounding.upper()})"
    else:
        bits = f"cw_to_{type}({number})"
    return _flushed(bits, type) if ftz else bits


def pack(lanes: list[str], lane_width: int) -> str:
    """The first lane is the lowest."""
    if len(lanes) == 1:
        return lanes[0]
    return " | ".join(
        f"(u64)(u{lane_width})({lane}) << {index * lane_width}" for index, lane in enumerate(lanes)
    )


def _flushed(bits: str, type: str) -> str:
    return f"cw_flush({bits}, {_EXPONENT_MASKS[type]:#x}, {1 << width(type) - 1:#x})"
