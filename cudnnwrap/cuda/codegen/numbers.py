"""The numbers in a kernel's source: a constant is written out, and a `Size` is an argument."""

import math
import struct
from typing import Any

from cudnnwrap.base.enums import DataType
from cudnnwrap.base.sizes import Size, computed, maximum
from cudnnwrap.cuda.codegen.arithmetic import C_TYPES, literal

# Granlund and Montgomery's division by a multiplication, for n below half its type's range.
DIVISION = """\
__device__ __forceinline__ int cw_quotient(unsigned n, unsigned multiplier, int shift) {
  return (__umulhi(n, multiplier) + n) >> shift;
}
__device__ __forceinline__ long long cw_quotient(unsigned long long n,
                                                 unsigned long long multiplier, int shift) {
  return (__umul64hi(n, multiplier) + n) >> shift;
}"""


class NumberArguments:
    """Collects the parameters that follow a function's pointers. Their names share a prefix."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._names: dict[tuple[str, str], str] = {}
        self.values: list[Size] = []
        """The bits of each, as an integer."""

    @property
    def names(self) -> list[str]:
        return list(self._names.values())

    @property
    def declarations(self) -> list[str]:
        return [f"{c_type} {name}" for (c_type, _), name in self._names.items()]

    def integer(self, value: Any, c_type: str = "int") -> str:
        """The C text of a number. If that is a parameter, it has this type."""
        if type(value) is not Size:
            return str(value)
        if (key := (c_type, value.text)) not in self._names:
            self._names[key] = f"{self._prefix}{len(self._names)}"
            self.values.append(value)
        return self._names[key]

    def constant(self, value: Any, dtype: DataType) -> str:
        """The C text of a constant of an expression."""
        if type(value) is not Size:
            return literal(value, dtype)
        if dtype.is_complex:
            parts = (computed(getattr, value, name) for name in ("real", "imag"))
            return f"{C_TYPES[dtype]}({', '.join(self.constant(x, dtype.real) for x in parts)})"
        if dtype.is_float:
            value = computed(_float_bits, value, dtype.itemsize)
        return self.integer(value, C_TYPES[dtype])

    def quotient(self, dividend: str, divisor: Any, c_type: str) -> str:
        """The C text that divides an `int` or a `long long` from 0 up by a positive number."""
        if type(divisor) is not Size:
            return f"({c_type})((unsigned {c_type})({dividend}) / {divisor})"
        divisor = maximum(divisor, 1)  # a loop over a row's vectors may have none, and never run
        shift, unsigned = computed(_shift, divisor), f"unsigned {c_type}"
        multiplier = computed(_multiplier, divisor, shift, 32 if c_type == "int" else 64)
        magic = f"{self.integer(multiplier, unsigned)}, {self.integer(shift)}"
        return f"cw_quotient(({unsigned})({dividend}), {magic})"

    def remainder(self, dividend: str, divisor: Any, c_type: str) -> str:
        """The C text of what `quotient` leaves. The compiler computes that quotient only once."""
        if type(divisor) is not Size:
            return f"({c_type})((unsigned {c_type})({dividend}) % {divisor})"
        quotient = self.quotient(dividend, divisor, c_type)
        return f"({dividend} - {quotient} * {self.integer(divisor, c_type)})"

    def floored(self, name: str, dividend: str, divisor: Size, c_type: str) -> str:
        """The C text of "floor_divide" or "remainder", for a dividend of either sign."""
        # For a negative n, n // d is ~(~n // d), and n % d is d + ~(~n % d).
        sign = f"-({c_type})({dividend} < 0)"
        positive = f"({dividend} ^ {sign})"
        if name == "floor_divide":
            return f"{self.quotient(positive, divisor, c_type)} ^ {sign}"
        remainder = self.remainder(positive, divisor, c_type)
        return f"({remainder} ^ {sign}) + ({self.integer(divisor, c_type)} & {sign})"


def is_at_most(value: int | Size, limit: int) -> bool:
    """Whether a number is a constant, and no larger than `limit`. Nothing is noted of a Size."""
    return type(value) is not Size and value <= limit


def power_of_two(least: int) -> int:
    """The smallest one that is not below `least`."""
    return 1 << (least - 1).bit_length()


def constant_factor(value: int | Size) -> int:
    """The largest number that is known to divide this one, whatever the sizes are."""
    return math.gcd(*value.terms.values()) if isinstance(value, Size) else value


def _float_bits(value: float, itemsize: int) -> int:
    return int.from_bytes(struct.pack("<f" if itemsize == 4 else "<d", value), "little")


def _shift(divisor: int) -> int:
    return (divisor - 1).bit_length()


def _multiplier(divisor: int, shift: int, bits: int) -> int:
    """2 ** (bits + shift) / divisor, rounded up, and without its top bit, which is always set."""
    return (((1 << shift) - divisor) << bits) // divisor + 1
