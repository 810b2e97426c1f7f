"""Pooling: the geometry of sliding windows, and the choice of a window's maximum."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from cudnnwrap.core.errors import ArgumentError, ShapeError
from cudnnwrap.core.expr.operand import Operand, apply, where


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


def first_maximum(values: Operand, largest: Any, taps: Any, count: int, axes: Any) -> Any:
    """The first of `count` numbered taps whose value is the window's `largest`, or NaN."""
    is_largest = apply("equal", values, largest) | apply("not_equal", values, values)
    # Counted from the end, so that a miss is 0: selecting a zero is the cheap case.
    return count - where(is_largest, count - taps, 0).reduce("max", axes)
