"""What is known of a kernel's indices from the ranges of its positions.

The compiler folds constants, but does not see that a tap is always inside the image, or that a
window never covers an even position. Here each integer is a linear sum of terms with known ranges.
"""

from collections.abc import Mapping
from typing import NamedTuple

from cudnnwrap.base.enums import DataType
from cudnnwrap.ir.expr.scalar import Expr
from cudnnwrap.ir.kernel import Kernel

_LIMIT = 1 << 31
"""A sum that may reach this may have wrapped around."""


class _Term(NamedTuple):
    """An integer that is no sum of others, and its least and largest values."""

    value: Expr
    low: int
    high: int


class _Sum(NamedTuple):
    factors: dict[_Term, int]
    constant: int

    def plus(self, other: "_Sum", factor: int = 1) -> "_Sum":
        factors = dict(self.factors)
        for term, n in other.factors.items():
            factors[term] = factors.get(term, 0) + n * factor
        kept = {term: n for term, n in factors.items() if n}
        return _Sum(kept, self.constant + other.constant * factor)

    def range(self) -> tuple[int, int]:
        ends = [sorted((n * term.low, n * term.high)) for term, n in self.factors.items()]
        return self.constant + sum(x for x, _ in ends), self.constant + sum(x for _, x in ends)


def known_values(kernel: Kernel, phases: Mapping[int, tuple[int, int]]) -> dict[Expr, Expr | int]:
    """For some integers and comparisons, the constant or the operand that they always equal.

    `phases` has a divisor for some axes, and the remainder that it leaves of the position.
    """
    sums: dict[Expr, _Sum] = {}
    known: dict[Expr, Expr | int] = {}
    for x in kernel.expressions:
        total = None
        if x.op == "axis" and type(extent := kernel.shape[x.detail]) is int:
            divisor, remainder = phases.get(x.detail, (1, 0))
            total = _Sum({_Term(x, 0, (extent - 1 - remainder) // divisor): divisor}, remainder)
        elif x.op == "constant" and type(x.detail) is int:
            total = _Sum({}, x.detail)
        elif x.op == "apply" and all(arg in sums for arg in x.args):
            total = _applied(x, [sums[arg] for arg in x.args], known)
        if total and x.dtype in (DataType.INT32, DataType.INT64):
            low, high = total.range()
            if -_LIMIT <= low <= high < _LIMIT:
                sums[x] = total
                if low == high and x.op == "apply":
                    known[x] = low
    return known


def _applied(x: Expr, args: list[_Sum], known: dict[Expr, Expr | int]) -> _Sum | None:
    """The sum that a row gives. If it is a comparison or a choice, `known` may get its result."""
    if len(args) != 2:
        return None
    name, (a, b) = x.detail.name, args
    difference = a.plus(b, -1)
    low, high = difference.range()
    match name:
        case "add":
            return a.plus(b)
        case "subtract":
            return difference
        case "multiply" if not a.factors or not b.factors:
            number, other = (b, a) if a.factors else (a, b)
            return _Sum({}, 0).plus(other, number.constant)
        case "_quotient" if not b.factors and b.constant > 0 and a.range()[0] >= 0:
            if any(n % b.constant for n in a.factors.values()):
                return _Sum({_Term(x, *(end // b.constant for end in a.range())): 1}, 0)
            factors = {term: n // b.constant for term, n in a.factors.items()}
            return _Sum(factors, a.constant // b.constant)
        case "minimum" | "maximum" if high <= 0 or low >= 0:
            chosen = int((high <= 0) == (name == "maximum"))
            known[x] = x.args[chosen]
            return args[chosen]
        case "minimum" | "maximum":
            pick = min if name == "minimum" else max
            return _Sum({_Term(x, *map(pick, a.range(), b.range())): 1}, 0)
        case "less" if high < 0 or low >= 0:
            known[x] = high < 0
        case "less_equal" if high <= 0 or low > 0:
            known[x] = high <= 0
        case "equal" if low == high or low > 0 or high < 0:
            known[x] = low == high == 0
    return None
