"""What a convolution is: its settings, its shape rule and its three directions."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass

from cudnnwrap.base.arguments import Ints, integer, integers, per_axis
from cudnnwrap.base.descriptors import Shape, TensorDescriptor, shared_float_type
from cudnnwrap.base.enums import ConvolutionMode
from cudnnwrap.base.errors import ArgumentError, ShapeError
from cudnnwrap.library.calls.activation import ActivationDescriptor
from cudnnwrap.library.calls.call import (
    Operands,
    TunableCall,
    require_image_format,
    require_settings,
)


@dataclass(frozen=True, init=False)
class ConvolutionDescriptor:
    """The settings of a convolution over one to three spatial dimensions.

    Each size is one value, or one for each spatial dimension. With a filter of `k` elements, an
    axis of `n` becomes `(n + before + after - dilation * (k - 1) - 1) // stride + 1`.

    Args:
        padding: the zeros on both sides of the input. Uneven padding is a sequence of
            `(before, after)` pairs.
        stride: the distance between windows.
        dilation: the distance between the elements of a window.
        groups: into how many independent groups the input and output channels are split.
        mode: CONVOLUTION flips the filter; CROSS_CORRELATION, which networks use, does not.

    Example:
        >>> conv = cw.ConvolutionDescriptor(padding=1, stride=2)
        >>> conv.output_shape((8, 3, 32, 32), (16, 3, 3, 3))
        (8, 16, 16, 16)
    """

    padding: tuple[tuple[int, int], ...]
    stride: Shape
    dilation: Shape
    groups: int
    mode: ConvolutionMode

    def __init__(
        self,
        padding: int | Sequence[Ints] = 0,
        stride: Ints = 1,
        dilation: Ints = 1,
        groups: int = 1,
        mode: ConvolutionMode = ConvolutionMode.CROSS_CORRELATION,
    ) -> None:
        each = padding if isinstance(padding, (tuple, list)) else (padding,)
        sides = [integers(side, "padding", least=0) for side in each]
        if any(len(side) not in (1, 2) for side in sides):
            raise ArgumentError(f"padding takes numbers or (before, after) pairs; got {padding}")
        vars(self).update(
            padding=tuple((side[0], side[-1]) for side in sides),
            stride=integers(stride, "stride", least=1),
            dilation=integers(dilation, "dilation", least=1),
            groups=integer(groups, "groups", least=1),
            mode=ConvolutionMode.require(mode, "mode"),
        )

    def per_axis(self, dimensions: int) -> "ConvolutionDescriptor":
        """The same settings, with one value of each for every spatial dimension.

        Args:
            dimensions: how many spatial dimensions there are.
        """
        names = ("padding", "stride", "dilation")
        settings = {name: per_axis(getattr(self, name), dimensions, name) for name in names}
        return ConvolutionDescriptor(**settings, groups=self.groups, mode=self.mode)

    def output_shape(self, x: Shape, w: Shape) -> Shape:
        """The shape of the result, (N, K, ...). Shapes that do not fit raise `ShapeError`.

        Args:
            x: the shape of the input, (N, C, ...).
            w: the shape of the filters, (K, C / groups, ...).
        """
        operands = f"convolution of input {x} with filters {w}"
        if len(x) != len(w) or not 3 <= len(x) <= 5:
            raise ShapeError(f"{operands}: both need the same 3 to 5 dimensions (N, C, H, W)")
        if x[1] != w[1] * self.groups:
            raise ShapeError(
                f"{operands}: the input has {x[1]} channels, "
                f"but the filters expect {w[1] * self.groups}"
            )
        if w[0] % self.groups:
            raise ShapeError(f"{operands}: {w[0]} filters do not make {self.groups} equal groups")
        full = self.per_axis(len(x) - 2)
        padded = [extent + sum(sides) for extent, sides in zip(x[2:], full.padding)]
        window = [(taps - 1) * gap + 1 for taps, gap in zip(w[2:], full.dilation)]
        if any(not 0 < needed <= there for needed, there in zip(window, padded)):
            raise ShapeError(f"{operands}: the window {window} exceeds the padded input {padded}")
        return (x[0], w[0], *((p - k) // s + 1 for p, k, s in zip(padded, window, full.stride)))


class Direction(enum.Enum):
    """Which of x, w and y is computed: the value names the two inputs, then the output."""

    FORWARD = ("x", "w", "y")
    BACKWARD_DATA = ("y", "w", "x")
    BACKWARD_FILTER = ("x", "y", "w")

    @property
    def call_name(self) -> str:
        return f"convolution_{self.name.lower()}"


@dataclass(frozen=True)
class Convolution(TunableCall):
    """A convolution or one of its gradients.

    The constructor trusts its arguments, as a graph has checked them; `checked` is for a user's.
    """

    direction: Direction
    settings: ConvolutionDescriptor
    x: TensorDescriptor
    w: TensorDescriptor
    y: TensorDescriptor
    activation: ActivationDescriptor | None = None
    """With one, a bias is added first."""

    @classmethod
    def checked(
        cls,
        direction: Direction,
        settings: ConvolutionDescriptor,
        x: TensorDescriptor,
        w: TensorDescriptor,
        y: TensorDescriptor | None,
    ) -> "Convolution":
        call = direction.call_name
        require_settings(call, settings, ConvolutionDescriptor)
        shared_float_type(call, x=x, w=w, y=y or x)
        shape = settings.output_shape(x.shape, w.shape)
        y = y or x.like(shape)
        if y.shape != shape:
            raise ShapeError(f"{call}: y must have shape {shape}; got {y.shape}")
        for name, operand in (("x", x), ("w", w), ("y", y)):
            require_image_format(call, name, operand)
        return cls(direction, settings.per_axis(x.ndim - 2), x, w, y)

    @property
    def operands(self) -> Operands:
        if self.activation:
            return {"x": self.x, "w": self.w, "bias": self.y.like(self.y.shape[1:2]), "y": self.y}
        return {name: getattr(self, name) for name in self.direction.value}

    @property
    def name(self) -> str:
        return "convolution_bias_activation" if self.activation else self.direction.call_name

    @property
    def default_beta(self) -> float | None:
        return None if self.activation else 0.0

    @property
    def summary(self) -> str:
        return f"x={self.x}, w={self.w}, {self.settings}"
