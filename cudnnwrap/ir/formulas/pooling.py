"""Pooling: the geometry of sliding windows, and the choice of a window's maximum."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from cudnnwrap.base.descriptors import TensorDescriptor, dense
from cudnnwrap.base.errors import ArgumentError, ShapeError
from cudnnwrap.ir.expr.operand import Operand, apply, where


@dataclass(frozen=True)
class Slide:
    """Windows along one axis of `extent` cells. A validity of None means always valid."""

    extent: int
    taps: int
    stride: int
    padding: int
    dilation: int
    count: int

    @classmethod
    def over(
        cls, extent: int, taps: int, stride: int, padding: int, dilation: int, ceil_mode: bool
    ) -> "Slide":
        span = (taps - 1) * dilation + 1
        if 2 * padding > taps:
            raise ArgumentError(f"pooling: padding {padding} is over half the window of {taps}")
        room = extent + 2 * padding - span + (stride - 1 if ceil_mode else 0)
        count = room // stride + 1
        if (count - 1) * stride >= extent + padding:  # no window starts in the padding at the end
            count -= 1
        if count < 1:
            raise ShapeError(f"pooling: a window of {span} exceeds the input's {extent} cells")
        return cls(extent, taps, stride, padding, dilation, count)

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def overlap(self) -> int:
        """The most windows that cover one cell."""
        return min(-(-self.span // self.stride), self.count)

    def cell(self, window: Any, tap: Any) -> tuple[Any, Any]:
        """The cell under a window's tap (0 in the padding), and whether there is one."""
        cell = window * self.stride + tap * self.dilation - self.padding
        if not self.padding and (self.count - 1) * self.stride + self.span <= self.extent:
            return cell, None
        valid = (cell >= 0) & (cell < self.extent)
        return where(valid, cell, 0), valid

    def cells_inside(self, window: Any, with_padding: bool = False) -> Any:
        """How many of an undilated window's taps are on the input, or on it and its padding."""
        margin, start = self.padding * with_padding, window * self.stride - self.padding
        if (
            margin == self.padding
            and (self.count - 1) * self.stride + self.taps <= self.extent + 2 * margin
        ):
            return self.taps
        return apply("minimum", start + self.taps, self.extent + margin) - apply(
            "maximum", start, -margin
        )

    def covering(self, cell: Any) -> Iterator[tuple[Any, Any, Any]]:
        """Each window that may cover a cell: its number, its tap, and whether it does."""
        shifted = cell + self.padding
        last = apply("_quotient", shifted, self.stride)
        tiled = self.taps == self.span == self.stride
        if tiled and self.count * self.stride >= self.extent + self.padding:
            yield last, shifted - last * self.stride, None
            return
        for back in range(self.overlap):
            window = apply("minimum", last, self.count - 1) - back
            reach = shifted - window * self.stride
            tap = apply("_quotient", reach, self.dilation)
            valid = (window >= 0) & (tap < self.taps) & apply("equal", tap * self.dilation, reach)
            yield where(valid, window, 0), where(valid, tap, 0), valid


Index = tuple[Any, ...]


def windows_layout(x: TensorDescriptor, slides: tuple[Slide, ...]) -> TensorDescriptor:
    """The last axes of x become the windows' positions, then their taps."""
    shape = (*x.shape[: -len(slides)], *(s.count for s in slides), *(s.taps for s in slides))
    # Taps lie outside positions, so that a reduction over them works on long runs.
    order = list(x.order)
    first = min(order.index(axis) for axis in range(x.ndim - len(slides), x.ndim))
    order[first:first] = range(x.ndim, len(shape))
    return dense(shape, x.dtype, tuple(order))


def window_value(
    slides: tuple[Slide, ...], index: Index, read: Callable[[Index], Any], fill: float
) -> Any:
    """The element at an index of `windows_layout`, where `read` gives those of x."""
    count = len(slides)
    cells, validities = zip(*map(Slide.cell, slides, index[-2 * count : -count], index[-count:]))
    return _where_valid(validities, read((*index[: -2 * count], *cells)), fill)


def unless_padding(slides: tuple[Slide, ...], index: Index, value: Any, otherwise: float) -> Any:
    """`value`, at an index of `windows_layout` whose tap is on the input."""
    return window_value(slides, index, lambda cells: value, otherwise)


def overlap_sum(slides: tuple[Slide, ...], index: Index, read: Callable[[Index], Any]) -> Any:
    """The adjoint: at an index of x, the sum of the windows' elements that `read` gives."""
    leading, cells = index[: -len(slides)], index[-len(slides) :]
    terms = []
    for candidates in itertools.product(*map(Slide.covering, slides, cells)):
        positions, taps, validities = zip(*candidates)
        terms.append(_where_valid(validities, read((*leading, *positions, *taps)), 0))
    return functools.reduce(operator.add, terms)


def _where_valid(validities: Iterable[Any], value: Any, otherwise: float) -> Any:
    conditions = [valid for valid in validities if valid is not None]
    if not conditions:
        return value
    return where(functools.reduce(operator.and_, conditions), value, otherwise)


def first_maximum(values: Operand, largest: Any, taps: Any, count: int, axes: Any) -> Any:
    """The first of `count` numbered taps whose value is the window's `largest`, or NaN.

    A tap with the number `count` is passed over.
    """
    is_largest = apply("equal", values, largest) | apply("not_equal", values, values)
    # Counted from the end, so that a miss is 0: selecting a zero is the cheap case.
    return count - where(is_largest, count - taps, 0).reduce("max", axes)
