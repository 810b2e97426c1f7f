"""Reductions over some axes of a tensor, their gradients, and the gradient of a bias."""

import enum
import math
from dataclasses import dataclass
from typing import Any

from cudnnwrap.base.arguments import Ints, integers
from cudnnwrap.base.descriptors import (
    Shape,
    TensorDescriptor,
    dense,
    require_writable,
    shared_float_type,
)
from cudnnwrap.base.enums import DataType, NanPropagation, Option
from cudnnwrap.base.errors import ArgumentError, ShapeError
from cudnnwrap.ir.expr.operand import apply, where
from cudnnwrap.ir.formulas.exponents import scaled, split
from cudnnwrap.library.calls import reductions
from cudnnwrap.library.calls.call import CallWithLoops, Operands, require_images
from cudnnwrap.library.calls.loops import KernelBuilder


class ReduceTensorOp(Option):
    """What `h.cudnn.reduce_tensor` computes from the values that it reduces.

    Attributes:
        ADD: their sum.
        MUL: their product.
        MIN: the least.
        MAX: the greatest.
        AMAX: the greatest absolute value.
        AVG: their mean.
        NORM1: the sum of their absolute values.
        NORM2: the root of the sum of their squares.
        MUL_NO_ZEROS: the product of those that are not 0.
    """

    ADD = enum.auto()
    MUL = enum.auto()
    MIN = enum.auto()
    MAX = enum.auto()
    AMAX = enum.auto()
    AVG = enum.auto()
    NORM1 = enum.auto()
    NORM2 = enum.auto()
    MUL_NO_ZEROS = enum.auto()


_EXTREMES = ReduceTensorOp.MIN, ReduceTensorOp.MAX, ReduceTensorOp.AMAX
_PRODUCTS = ReduceTensorOp.MUL, ReduceTensorOp.MUL_NO_ZEROS


@dataclass(frozen=True, init=False)
class ReduceTensorDescriptor:
    """The settings of a reduction. Its result keeps each reduced axis, with one element.

    Args:
        op: the reduction.
        axes: one axis or several; a negative one counts from the end. None means all.
        indices: whether MIN, MAX or AMAX also gives where the first such value is: its row-major
            position among the reduced axes, as an int64.
        nan: with NOT_PROPAGATE, MIN, MAX and AMAX skip NaN, unless there is nothing else.

    Example:
        >>> cw.ReduceTensorDescriptor(cw.ReduceTensorOp.MAX, axes=1, indices=True).axes
        (1,)
    """

    op: ReduceTensorOp
    axes: Shape | None
    indices: bool
    nan: NanPropagation

    def __init__(
        self,
        op: ReduceTensorOp,
        axes: Ints | None = None,
        indices: bool = False,
        nan: NanPropagation = NanPropagation.PROPAGATE,
    ) -> None:
        vars(self).update(
            op=ReduceTensorOp.require(op, "op"),
            axes=None if axes is None else integers(axes, "axes"),
            indices=bool(indices),
            nan=NanPropagation.require(nan, "nan"),
        )
        if indices and op not in _EXTREMES:
            raise ArgumentError(f"only MIN, MAX and AMAX have indices; got {op!r}")

    @classmethod
    def of(cls, given: "ReduceTensorDescriptor | ReduceTensorOp") -> "ReduceTensorDescriptor":
        """A descriptor as it is, or that of a reduction over all axes.

        Args:
            given: a descriptor or a reduction.
        """
        return given if isinstance(given, ReduceTensorDescriptor) else cls(given)


@dataclass(frozen=True)
class ReduceTensorCall(CallWithLoops):
    settings: ReduceTensorDescriptor
    x: TensorDescriptor

    generic = True

    def __post_init__(self) -> None:
        shared_float_type(self.name, x=self.x)
        given, ndim = self.settings.axes or (), self.x.ndim
        if not all(-ndim <= axis < ndim for axis in given) or len(self.axes) < len(given):
            raise ShapeError(
                f"{self.name}: axes {given} must be different axes of x, of shape {self.x.shape}"
            )

    @property
    def axes(self) -> Shape:
        given, ndim = self.settings.axes, self.x.ndim
        return tuple(range(ndim) if given is None else sorted({axis % ndim for axis in given}))

    @property
    def y(self) -> TensorDescriptor:
        return self.x.like(reductions.reduced_shape(self.x.shape, self.axes))

    @property
    def _count(self) -> int:
        return math.prod(self.x.shape[axis] for axis in self.axes)

    def _first_extreme(self, loops: KernelBuilder) -> tuple[Any, Any, Any]:
        op = self.settings.op
        return reductions.first_extreme(
            loops,
            self.axes,
            "min" if op is ReduceTensorOp.MIN else "max",
            absolute=op is ReduceTensorOp.AMAX,
            skips_nan=self.settings.nan is NanPropagation.NOT_PROPAGATE,
        )


class ReduceTensorForward(ReduceTensorCall):
    name = "reduce_tensor"

    @property
    def outputs(self) -> int:
        return 2 if self.settings.indices else 1

    @property
    def operands(self) -> Operands:
        y = self.y
        indices = {"indices": dense(y.shape, DataType.INT64, y.order)}
        return {"x": self.x, "y": y, **(indices if self.settings.indices else {})}

    def define(self, loops: KernelBuilder) -> None:
        settings, op = self.settings, self.settings.op
        skips_nan = settings.nan is NanPropagation.NOT_PROPAGATE
        if op in _EXTREMES and (settings.indices or skips_nan):
            loop, value, position = self._first_extreme(loops)
            if settings.indices:
                loop.store("indices", position)
        elif op in _PRODUCTS:
            reductions.product(loops, self.axes, skips_zeros=op is ReduceTensorOp.MUL_NO_ZEROS)
            loop = loops.over(self.y)
            value = scaled(loop.load("mantissa"), loop.load("exponent"))
        elif op is ReduceTensorOp.NORM2:
            loop, root, scale = reductions.norm2(loops, self.axes)
            value = root * scale
        else:
            loop = loops.over(self.x)
            x = loop.load("x")
            x = abs(x) if op in (ReduceTensorOp.AMAX, ReduceTensorOp.NORM1) else x
            kind = "min" if op is ReduceTensorOp.MIN else "max" if op in _EXTREMES else "sum"
            value = x.reduce(kind, loop.axes(self.axes))
            value = value / self._count if op is ReduceTensorOp.AVG else value
        loop.result("y", value)


class ReduceTensorBackward(ReduceTensorCall):
    name = "reduce_tensor_backward"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_writable(self.name, self.x)

    @property
    def operands(self) -> Operands:
        return {"x": self.x, "dy": self.y, "dx": self.x}

    def _reduce_again(self, loops: KernelBuilder) -> None:
        """Store in temporaries what the gradient needs of the forward call."""
        op = self.settings.op
        if op in _EXTREMES:
            loop, _, position = self._first_extreme(loops)
            reductions.keep(loops, loop, self.axes, first=position)
        elif op in _PRODUCTS:
            reductions.product(loops, self.axes, skips_zeros=True)
            loop = loops.over(self.x)
            is_zero = apply("equal", loop.load("x"), 0).astype(DataType.INT64)
            reductions.keep(
                loops, loop, self.axes, zeros=is_zero.reduce("sum", loop.axes(self.axes))
            )
        elif op is ReduceTensorOp.NORM2:
            loop, root, _ = reductions.norm2(loops, self.axes)
            reductions.keep(loops, loop, self.axes, root=root)

    def define(self, loops: KernelBuilder) -> None:
        self._reduce_again(loops)
        op, loop = self.settings.op, loops.over(self.x)
        x, dx = loop.load("x"), loop.load("dy")
        if op in (ReduceTensorOp.AMAX, ReduceTensorOp.NORM1):
            dx = dx * apply("sign", x)
        if op in _EXTREMES:
            here = reductions.position(loop, self.x.shape, self.axes)
            dx = where(apply("equal", here, loop.load("first")), dx, 0)
        elif op in _PRODUCTS:
            is_zero = apply("equal", x, 0)
            mantissa, exponent = split(where(is_zero, 1, x))
            others = scaled(loop.load("mantissa") / mantissa, loop.load("exponent") - exponent)
            if op is ReduceTensorOp.MUL:
                vanishes = loop.load("zeros") > is_zero.astype(DataType.INT64)
            else:
                vanishes = is_zero
            dx = where(vanishes, 0, dx * others)
        elif op is ReduceTensorOp.NORM2:
            root = loop.load("root")
            dx = where(apply("equal", root, 0), 0, dx * (x / loop.load("scale") / root))
        elif op is ReduceTensorOp.AVG:
            dx = dx / self._count
        loop.result("dx", dx)


@dataclass(frozen=True)
class SumToAxis(CallWithLoops):
    """db = the sum of dy over all axes but one."""

    dy: TensorDescriptor
    axis: int

    name = "sum_to_axis"
    generic = True

    @property
    def operands(self) -> Operands:
        return {"dy": self.dy, "db": dense((self.dy.shape[self.axis],), self.dy.dtype)}

    def define(self, loops: KernelBuilder) -> None:
        loop = loops.over(self.dy)
        others = loop.axes(axis for axis in range(self.dy.ndim) if axis != self.axis)
        loop.result("db", loop.load("dy").reduce("sum", others), (loop.index[self.axis],))


@dataclass(frozen=True)
class ConvolutionBackwardBias(SumToAxis):
    axis: int = 1

    name = "convolution_backward_bias"

    def __post_init__(self) -> None:
        require_images(self.name, self.dy)
