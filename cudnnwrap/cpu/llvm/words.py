"""What the lanes of a product multiply.

A *word* is a float, a double, or a *pair*: two bfloat16 that follow each other along the depth.
Half types are widened to floats, unless the processor has dot products of pairs.

Such a dot product (vdpbf16ps) multiplies exactly and adds in float32, rounding to nearest even. It
takes subnormal factors and sums as 0, whatever MXCSR says. NaN and infinity propagate as usual.
"""

from typing import NamedTuple

from cudnnwrap.base.enums import DataType
from cudnnwrap.cpu.llvm.arithmetic import LLVM_TYPES, convert, to_bfloat_flushing
from cudnnwrap.cpu.llvm.builder import IRValue, Pointer
from cudnnwrap.cpu.llvm.machine import machine

PAIR = "pair"


class Types(NamedTuple):
    """The element types for which a product is compiled."""

    factors: str
    word: str
    result: str

    @classmethod
    def of(cls, dtype: DataType, rounds: bool = False) -> "Types":
        """With `rounds`, float32 factors may be rounded to bfloat16 if that is faster."""
        name = LLVM_TYPES[dtype]
        in_pairs = (rounds or name == "bfloat") and machine().has_bfloat16
        return cls(name, PAIR if in_pairs else total_type(name), name)

    @property
    def total(self) -> str:
        return total_type(self.word)

    @property
    def multiplied(self) -> str:
        """The type of the elements in a word."""
        return "bfloat" if self.word == PAIR else self.word


def can_load(dtype: DataType) -> bool:
    """Whether compiled code can convert this floating-point type."""
    return dtype is not DataType.FLOAT16 or machine().has_float16


def total_type(element_type: str) -> str:
    """The type in which products of these elements or words are added."""
    return "double" if element_type == "double" else "float"


def depth_of(word: str) -> int:
    """How many steps along the depth a word holds."""
    return 2 if word == PAIR else 1


def count(depth: IRValue, word: str) -> IRValue:
    """The words that hold `depth` steps."""
    return (depth + (depth_of(word) - 1)) // depth_of(word)


def rounded(x: IRValue, element_type: str) -> IRValue:
    """Converts whole registers. Where there are dot products, it too takes subnormals as 0."""
    if element_type == "bfloat" and x.element_type == "float" and machine().has_bfloat16:
        return to_bfloat_flushing(x)
    return convert(x, element_type)


def repeated(start: Pointer, lanes: int, word: str) -> IRValue:
    """The word at an address, in each lane."""
    value = (
        start.retyped("bfloat").load(2).reinterpreted(PAIR).lane(0)
        if word == PAIR
        else start.load()
    )
    return value.splat(lanes)


def multiply_add(a: IRValue, b: IRValue, total: IRValue) -> IRValue:
    """`total` plus the products of two vectors of words."""
    if a.element_type != PAIR:
        return a.code.multiply_add(a, b, total)
    factors = (x.reinterpreted("bf16") for x in (a, b))
    return a.code.call("llvm.x86.avx512bf16.dpbf16ps.512", "float", a.lanes, total, *factors)
