"""Pooling over one to three spatial dimensions."""

import math
from dataclasses import dataclass
from functools import partial

from cudnnwrap.base.arguments import Ints, integers, per_axis
from cudnnwrap.base.descriptors import Shape, TensorDescriptor, dense
from cudnnwrap.base.enums import DataType, NanPropagation, PoolingMode
from cudnnwrap.base.errors import ArgumentTypeError
from cudnnwrap.ir.expr.operand import apply, where
from cudnnwrap.ir.expr.scalar import Expr, constant
from cudnnwrap.ir.formulas import pooling as formulas
from cudnnwrap.ir.formulas.activation import nan_as
from cudnnwrap.ir.formulas.pooling import Slide
from cudnnwrap.library.calls.call import CallSpec, Index, KernelBuilder, LoopBuilder, require_images


@dataclass(frozen=True, init=False)
class PoolingDescriptor:
    """Each size is one value, or one for each spatial dimension. `stride` is by default the window.

    The pooled size rounds down.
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

    def slides(self, x: TensorDescriptor) -> tuple[Slide, ...]:
        """For the backends: how the window moves along each spatial axis of x."""
        sizes = [per_axis(getattr(self, n), x.ndim - 2, n) for n in ("window", "stride", "padding")]
        return tuple(Slide.over(n, *each, 1, False) for n, *each in zip(x.shape[2:], *sizes))  # type: ignore[call-arg]


def _output(call: str, settings: PoolingDescriptor, x: TensorDescriptor) -> TensorDescriptor:
    if not isinstance(settings, PoolingDescriptor):
        raise ArgumentTypeError(f"{call} takes a PoolingDescriptor first; got {settings!r}")
    slides = settings.slides(require_images(call, x, least=3))
    return x.like((*x.shape[:2], *(slide.count for slide in slides)))


def forward(settings: PoolingDescriptor, x: TensorDescriptor) -> CallSpec:
    y = _output("pooling_forward", settings, x)
    return CallSpec.of("pooling_forward", _forward, settings, {"x": x, "y": y})


def backward(settings: PoolingDescriptor, x: TensorDescriptor) -> CallSpec:
    y = _output("pooling_backward", settings, x)
    return CallSpec.of("pooling_backward", _backward, settings, {"x": x, "y": y, "dy": y, "dx": x})


def _windows(
    loops: KernelBuilder, settings: PoolingDescriptor
) -> tuple[LoopBuilder, Expr, tuple[int, ...]]:
    """A loop over the taps of all windows, the value under each, and the taps' axes."""
    x, is_max = loops.layouts["x"], settings.mode is PoolingMode.MAX
    slides = settings.slides(x)
    loop = loops.over(formulas.windows_layout(x, slides))
    value = formulas.window_value(
        slides, loop.index, partial(loop.load, "x"), -math.inf if is_max else 0
    )
    if is_max and settings.nan is NanPropagation.NOT_PROPAGATE:
        value = nan_as(value, -math.inf)
    return loop, value, loop.axes(range(x.ndim, len(loop.index)))


def _divisor(settings: PoolingDescriptor, slides: tuple[Slide, ...], windows: Index) -> Expr | int:
    if settings.mode is PoolingMode.AVERAGE_INCLUDE_PADDING:
        return math.prod(slide.taps for slide in slides)
    return math.prod(map(Slide.cells_inside, slides, windows))  # type: ignore[no-any-return]


def _forward(loops: KernelBuilder, settings: PoolingDescriptor) -> None:
    x, (loop, value, taps) = loops.layouts["x"], _windows(loops, settings)
    window = loop.index[: x.ndim]
    if settings.mode is PoolingMode.MAX:
        loop.result("y", value.reduce("max", taps), window)
    else:
        divisor = _divisor(settings, settings.slides(x), window[2:])
        loop.result("y", value.reduce("sum", taps) / divisor, window)


def _backward(loops: KernelBuilder, settings: PoolingDescriptor) -> None:
    x, y = loops.layouts["x"], loops.layouts["y"]
    slides = settings.slides(x)

    def tap_number(index: Index) -> Expr:
        number = constant(0, DataType.INT32)
        for slide, tap in zip(slides, index[x.ndim :]):
            number = number * slide.taps + tap
        return number

    if settings.mode is PoolingMode.MAX:
        loops.temporary("first", dense(y.shape, DataType.INT32, y.order))
        loop, value, taps = _windows(loops, settings)
        count, largest = math.prod(slide.taps for slide in slides), value.reduce("max", taps)
        on_input = formulas.unless_padding(slides, loop.index, tap_number(loop.index), count)
        first = formulas.first_maximum(value, largest, on_input, count, taps)
        loop.store("first", first, loop.index[: x.ndim])
    loop = loops.over(x)

    def share(index: Index) -> Expr:
        window = index[: x.ndim]
        dy = loop.load("dy", window)
        if settings.mode is not PoolingMode.MAX:
            return dy / _divisor(settings, slides, window[2:])  # type: ignore[no-any-return]
        return where(apply("equal", loop.load("first", window), tap_number(index)), dy, 0)  # type: ignore[no-any-return]

    loop.result("dx", formulas.overlap_sum(slides, loop.index, share))
