"""Pooling over one to three spatial dimensions."""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from cudnnwrap.base.arguments import Ints, integers, per_axis
from cudnnwrap.base.descriptors import Shape, TensorDescriptor, dense
from cudnnwrap.base.enums import DataType, NanPropagation, PoolingMode
from cudnnwrap.ir.expr.operand import apply, where
from cudnnwrap.ir.expr.scalar import Expr, constant
from cudnnwrap.ir.formulas import pooling as formulas
from cudnnwrap.ir.formulas.activation import nan_as
from cudnnwrap.ir.formulas.pooling import WindowAxis
from cudnnwrap.library.calls.call import CallWithLoops, Operands, require_images, require_settings
from cudnnwrap.library.calls.loops import Index, KernelBuilder, LoopBuilder


@dataclass(frozen=True, init=False)
class PoolingDescriptor:
    """The settings of pooling over one to three spatial dimensions.

    Each size is one value, or one for each spatial dimension. An axis of `n` elements is pooled to
    `(n + 2 * padding - window) // stride + 1`.

    Args:
        mode: the maximum, or an average that counts or does not count the padding.
        window: the size of the window.
        stride: the distance between windows; None means `window`.
        padding: added on both sides; at most half the window.
        nan: with NOT_PROPAGATE, a maximum ignores NaN.
    """

    mode: PoolingMode
    window: Shape
    stride: Shape
    padding: Shape
    nan: NanPropagation

    def __init__(
        self,
        mode: PoolingMode,
        window: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        nan: NanPropagation = NanPropagation.PROPAGATE,
    ) -> None:
        vars(self).update(
            mode=PoolingMode.require(mode, "mode"),
            window=integers(window, "window", least=1),
            stride=integers(window if stride is None else stride, "stride", least=1),
            padding=integers(padding, "padding", least=0),
            nan=NanPropagation.require(nan, "nan"),
        )


@dataclass(frozen=True)
class PoolingCall(CallWithLoops):
    settings: PoolingDescriptor
    x: TensorDescriptor
    window_axes: tuple[WindowAxis, ...] = field(init=False, compare=False, repr=False)
    """How the window moves along each spatial axis."""

    def __post_init__(self) -> None:
        require_settings(self.name, self.settings, PoolingDescriptor)
        require_images(self.name, self.x, least=3)
        settings, extents = self.settings, self.x.shape[2:]
        windows = per_axis(settings.window, len(extents), "window")
        strides = per_axis(settings.stride, len(extents), "stride")
        paddings = per_axis(settings.padding, len(extents), "padding")
        vars(self)["window_axes"] = tuple(
            WindowAxis.over(extent, window, stride, padding, dilation=1, ceil_mode=False)
            for extent, window, stride, padding in zip(extents, windows, strides, paddings)
        )

    @property
    def y(self) -> TensorDescriptor:
        return self.x.like((*self.x.shape[:2], *(axis.count for axis in self.window_axes)))

    def _windows(self, loops: KernelBuilder) -> tuple[LoopBuilder, Expr, tuple[int, ...]]:
        """A loop over the taps of all windows, the value under each, and the taps' axes."""
        is_max = self.settings.mode is PoolingMode.MAX
        loop = loops.over(formulas.windows_layout(self.x, self.window_axes))
        value = formulas.window_value(
            self.window_axes, loop.index, partial(loop.load, "x"), -math.inf if is_max else 0
        )
        if is_max and self.settings.nan is NanPropagation.NOT_PROPAGATE:
            value = nan_as(value, -math.inf)
        return loop, value, loop.axes(range(self.x.ndim, len(loop.index)))

    def _divisor(self, window: Index) -> Any:
        """How many values the average counts in the window that has this index in y."""
        if self.settings.mode is PoolingMode.AVERAGE_INCLUDE_PADDING:
            return math.prod(axis.taps for axis in self.window_axes)
        return math.prod(map(WindowAxis.taps_inside, self.window_axes, window[2:]))


class PoolingForward(PoolingCall):
    name = "pooling_forward"

    @property
    def operands(self) -> Operands:
        return {"x": self.x, "y": self.y}

    def define(self, loops: KernelBuilder) -> None:
        loop, value, taps = self._windows(loops)
        window = loop.index[: self.x.ndim]
        if self.settings.mode is PoolingMode.MAX:
            loop.result("y", value.reduce("max", taps), window)
        else:
            loop.result("y", value.reduce("sum", taps) / self._divisor(window), window)


class PoolingBackward(PoolingCall):
    name = "pooling_backward"

    @property
    def operands(self) -> Operands:
        return {"x": self.x, "y": self.y, "dy": self.y, "dx": self.x}

    def define(self, loops: KernelBuilder) -> None:
        is_max = self.settings.mode is PoolingMode.MAX
        if is_max:
            self._find_first_maxima(loops)
        loop = loops.over(self.x)

        def gradient_of_tap(index: Index) -> Any:
            window = index[: self.x.ndim]
            dy = loop.load("dy", window)
            if not is_max:
                return dy / self._divisor(window)
            return where(apply("equal", loop.load("first", window), self._tap_number(index)), dy, 0)

        loop.result("dx", formulas.overlap_sum(self.window_axes, loop.index, gradient_of_tap))

    def _find_first_maxima(self, loops: KernelBuilder) -> None:
        """Store in "first" which tap of each window is the first to hold its maximum."""
        loops.temporary("first", dense(self.y.shape, DataType.INT32, self.y.order))
        loop, value, taps = self._windows(loops)
        count = math.prod(axis.taps for axis in self.window_axes)
        largest = value.reduce("max", taps)
        number = formulas.unless_padding(
            self.window_axes, loop.index, self._tap_number(loop.index), count
        )
        first = formulas.first_maximum(value, largest, number, count, taps)
        loop.store("first", first, loop.index[: self.x.ndim])

    def _tap_number(self, index: Index) -> Expr:
        """A tap's row-major position in its window."""
        number = constant(0, DataType.INT32)
        for axis, tap in zip(self.window_axes, index[self.x.ndim :]):
            number = number * axis.taps + tap
        return number
