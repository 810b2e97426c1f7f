"""Each elementwise function, conversions between types, and integers that overflow."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import cudnnwrap as cw
from cudnnwrap import DataType
from layers.selftest.case import FLOATS, LARGE, Case, Trial
from layers.state import Array

FUNCTIONS = {
    "arithmetic": "add subtract multiply divide negative abs sign maximum minimum",
    "signs": "copysign signbit",
    "steps": "nextafter",
    "rounding": "floor ceil trunc rint",
    "division": "floor_divide remainder",
    "comparisons": "equal not_equal less less_equal greater greater_equal where",
    "powers": "power sqrt cbrt hypot exp exp2 expm1 log log2 log10 log1p sigmoid erf",
    "sums of exponentials": "logaddexp",
    "trigonometry": "sin cos tan arcsin arccos arctan arctan2",
    "hyperbolic": "sinh cosh tanh arcsinh arccosh arctanh",
    "bits": "bitwise_and bitwise_or bitwise_xor invert",
    "shifts quotients": "left_shift right_shift floor_divide remainder",
    "integers": "add subtract multiply negative abs sign maximum minimum less",
    "complex": "add multiply divide sqrt exp log sin conj angle abs",
    "complex hyperbolic": "cos tan sinh cosh tanh sigmoid",
    "complex inverses": "arcsin arccos arctan arcsinh arccosh arctanh",
    "complex composed": "expm1 log1p log2 log10 sign rint",
}
_BINARY = """add subtract multiply divide maximum minimum floor_divide remainder power hypot arctan2
    copysign nextafter logaddexp equal not_equal less less_equal greater greater_equal
    bitwise_and bitwise_or bitwise_xor left_shift right_shift"""
_INTEGERS = [dtype for dtype in DataType if dtype.is_integer]


def _apply(name: str, a: Any, b: Any) -> Any:
    """The named function of `a`, or of `a` and `b`."""
    if name == "where":
        return cw.where(a > b, a, -b)
    function = getattr(cw, name)
    return function(a, b) if name in _BINARY.split() else function(a)


def _operands(t: Trial) -> Array:
    """All pairs of some values: ordinary ones, and those at which functions have special cases."""
    values: Sequence[Any]
    if t.dtype.is_complex:
        values = [complex(a, b) for a in (-1.5, -0.3, 0.4, 2) for b in (-2, -0.6, 0.2, 1.1)]
    elif t.dtype.is_float:
        values = [-2.5, -1, -0.7, -0.3, 0, 0.4, 0.5, 0.9, 1, 1.3, 2, 3, np.inf, -np.inf, np.nan]
    else:
        limits = np.iinfo(t.dtype.dtype)
        values = [0, 1, 2, 7, 31, 32, 63, 64, 100, limits.max // 2 + 1, limits.max]
        if limits.min:
            values += [-1, -3, limits.min]
    return t.rounded(list(itertools.product(values, values))).T


def functions(t: Trial, names: Sequence[str]) -> None:
    """The named functions, all in one kernel, which compiles sooner than one for each."""
    a, b = (np.resize(values, LARGE + 4) for values in _operands(t))
    layout = t.layout(a.shape)
    kernel = t.h.kernels.elementwise(
        lambda a, b: tuple(_apply(name, a, b) for name in names), layout, layout
    )
    for name, result in zip(names, t.run(kernel, a, b)):
        t.check(name, result)


def half_conversions(t: Trial) -> None:
    """Every value of the type, and the points halfway between them, which round to even."""
    half = t.dtype.dtype
    every = np.arange(1 << 16, dtype=np.uint16).view(half)
    wide = every.astype(np.float32)
    halfway = wide / 2 + np.roll(wide, 1) / 2
    near = np.concatenate([halfway, np.nextafter(halfway, 0), np.nextafter(halfway, np.inf)])

    def convert(every: cw.Tensor, near: cw.Tensor) -> dict[str, cw.Tensor]:
        return {"widened": every.astype(np.float32), "rounded": near.astype(half)}

    expected = {"widened": wide, "rounded": near.astype(half)}
    t.jit(convert, every, near, expected=expected, tolerance=0)


def neighbours(t: Trial) -> None:
    """`nextafter`, whose step depends on the type."""
    a, b = _operands(t)
    expected = {"nextafter": np.nextafter(a, b)}
    t.jit(lambda a, b: {"nextafter": cw.nextafter(a, b)}, a, b, expected=expected, tolerance=0)


def _saturated(value: float, dtype: DataType) -> int:
    limits = np.iinfo(dtype.dtype)
    return 0 if math.isnan(value) else int(min(max(value, limits.min), limits.max))


def casts_to_integers(t: Trial) -> None:
    """They round towards zero, stop at the ends of the range, and make 0 of NaN."""
    sizes = [0, 0.9, 2.5, 255, 256, 300, 2.0**31, 3e9, 2.0**63, 1e30, np.inf, np.nan]
    values = t.rounded([*sizes, *(-size for size in sizes)])
    expected = {
        str(d): np.array([_saturated(float(x), d) for x in values], d.dtype) for d in _INTEGERS
    }
    t.jit(
        lambda x: {str(d): x.astype(d) for d in _INTEGERS}, values, expected=expected, tolerance=0
    )


def overflow(t: Trial) -> None:
    """Expressions that a compiler would simplify wrongly if it assumed that integers never wrap."""

    def compared(x: Any) -> dict[str, Any]:
        return {
            "x + 1 > x": x + 1 > x,
            "x - 1 < x": x - 1 < x,
            "abs(x) < 0": abs(x) < 0,
            "x * x >= 0": x * x >= 0,
        }

    def undone(x: Any) -> dict[str, Any]:  # a kernel of its own, which the CPU leaves to NumPy
        return {"x * 4 // 4": x * 4 // 4, "(x << 1) >> 1": (x << 1) >> 1, "x ** 3": x**3}

    values = np.unique(_operands(t))
    for function in (compared, undone):
        t.jit(function, values, expected=function(values))


_TYPES: dict[str, Sequence[DataType]] = {
    **dict.fromkeys(("bits", "shifts quotients", "integers"), _INTEGERS),
    "arithmetic": FLOATS,
    "steps": [DataType.FLOAT64],  # the reference's type; `neighbours` has the others
    **{group: [DataType.COMPLEX64] for group in FUNCTIONS if group.startswith("complex")},
}
"""The other groups run in float32 and float64."""
CASES = [
    *(
        Case(f"elementwise {group}", functions, dtype, names=names.split())
        for group, names in FUNCTIONS.items()
        for dtype in _TYPES.get(group, FLOATS[2:])
    ),
    *(Case("conversion to and from", half_conversions, dtype) for dtype in FLOATS[:2]),
    *(Case("conversion to integers from", casts_to_integers, dtype) for dtype in FLOATS),
    *(Case("elementwise neighbours", neighbours, dtype) for dtype in FLOATS[:3]),
    *(Case("overflow", overflow, dtype) for dtype in _INTEGERS),
]
