"""What a convolution is: its settings, its shape rule and its three directions."""

import enum
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from cudnnwrap.base.arguments import Ints, integer, integers, per_axis
from cudnnwrap.base.descriptors import Shape, TensorDescriptor, channels_last, shared_float_type
from cudnnwrap.base.enums import ConvolutionMode
from cudnnwrap.base.errors import ArgumentError, ArgumentTypeError, ShapeError
from cudnnwrap.library.algorithm import Algorithm
from cudnnwrap.library.calls.activation import ActivationDescriptor
from cudnnwrap.library.operation import Operation
from cudnnwrap.library.ranking import by_preference


@dataclass(frozen=True, init=False)
class ConvolutionDescriptor:
    """The settings of a convolution over one to three spatial dimensions.

    Each is one value, or one for each spatial dimension. Uneven padding is a sequence of
    `(before, after)` pairs.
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
        """The same settings, with one value of each for every spatial dimension."""
        names = ("padding", "stride", "dilation")
        settings = {name: per_axis(getattr(self, name), dimensions, name) for name in names}
        return ConvolutionDescriptor(**settings, groups=self.groups, mode=self.mode)

    def output_shape(self, x: Shape, w: Shape) -> Shape:
        """The shape of the result for an input of shape `x` and filters of shape `w`."""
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
    def call(self) -> str:
        return f"convolution_{self.name.lower()}"


@dataclass(frozen=True)
class Convolution:
    """One checked convolution problem."""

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
        call = direction.call
        if not isinstance(settings, ConvolutionDescriptor):
            raise ArgumentTypeError(f"{call} takes a ConvolutionDescriptor first; got {settings!r}")
        shared_float_type(call, x=x, w=w, y=y or x)
        shape = settings.output_shape(x.shape, w.shape)
        last = channels_last(x.ndim)
        y = y or x.like(shape)
        if y.shape != shape:
            raise ShapeError(f"{call}: y must have shape {shape}; got {y.shape}")
        for name, operand in (("x", x), ("w", w), ("y", y)):
            if operand.format is None and not operand.lies_in(last):
                raise ArgumentError(f"{call}: {name} must lie as NCHW or NHWC; got {operand}")
        return cls(direction, settings.per_axis(x.ndim - 2), x, w, y)

    @property
    def operands(self) -> dict[str, TensorDescriptor]:
        """The descriptors by name, in the order in which the call takes their buffers."""
        if self.activation:
            return {"x": self.x, "w": self.w, "bias": self.y.like(self.y.shape[1:2]), "y": self.y}
        return {name: getattr(self, name) for name in self.direction.value}

    @property
    def name(self) -> str:
        return "convolution_bias_activation" if self.activation else self.direction.call


@dataclass(frozen=True)
class AlgorithmRequest:
    """What a user asks of a convolution's algorithm."""

    algorithm: str | None = None
    workspace_limit: int | None = None

    @classmethod
    def of(cls, algorithm: Algorithm | str | None, limit: int | None) -> "AlgorithmRequest":
        name = algorithm.name if isinstance(algorithm, Algorithm) else algorithm
        if not isinstance(name, str | None):
            raise ArgumentTypeError(
                f"algorithm must be one from algorithms(), or its name; got {name!r}"
            )
        return cls(name, None if limit is None else integer(limit, "workspace_limit", least=0))

    def allow(self, name: str, workspace_size: int = 0) -> bool:
        fits = self.workspace_limit is None or workspace_size <= self.workspace_limit
        return fits and self.algorithm in (None, name)

    def among(self, candidates: Iterable[Operation]) -> Iterator[Operation]:
        return (each for each in candidates if self.allow(each.method, each.workspace_size))

    def ranked(self, candidates: Iterable[Operation]) -> Iterator[Operation]:
        """Those that are allowed, in the order in which an untimed choice takes them."""
        return by_preference(self.among(candidates), limited=self != AlgorithmRequest())

    def first(self, problem: Convolution, candidates: Iterable[Operation]) -> Operation:
        for candidate in self.ranked(candidates):
            return candidate
        raise self.refusal(problem)

    def before(self, suffix: str) -> "AlgorithmRequest":
        """For the inner operation of one whose name ends in `suffix`."""
        return AlgorithmRequest(
            self.algorithm and self.algorithm.removesuffix(suffix), self.workspace_limit
        )

    def refusal(self, problem: Convolution) -> ArgumentError:
        named = f" {self.algorithm!r}" if self.algorithm else ""
        limit = self.workspace_limit
        within = "" if limit is None else f" within {limit:,} bytes of workspace"
        remedy = (
            "see algorithms() for those there are" if named or within else "try NHWC or float32"
        )
        return ArgumentError(
            f"{problem.name}: this device has no algorithm{named}{within} for x={problem.x}, "
            f"w={problem.w}, {problem.settings}; {remedy}"
        )
