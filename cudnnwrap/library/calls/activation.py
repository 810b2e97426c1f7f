"""Activations, alone and as the epilogue of a convolution or a product."""

from dataclasses import dataclass

from cudnnwrap.base.arguments import number
from cudnnwrap.base.descriptors import TensorDescriptor, require_dense
from cudnnwrap.base.enums import ActivationMode, NanPropagation
from cudnnwrap.base.errors import ArgumentError
from cudnnwrap.ir.expr.scalar import Expr, chain_rule
from cudnnwrap.ir.formulas.activation import COEFFICIENTS, activation, nan_as
from cudnnwrap.library.calls.call import CallSpec, KernelBuilder


@dataclass(frozen=True)
class ActivationDescriptor:
    """`coefficient` is the ceiling of CLIPPED_RELU (6), ELU's alpha (1) or SWISH's beta (1)."""

    mode: ActivationMode
    coefficient: float | None = None
    nan: NanPropagation = NanPropagation.PROPAGATE

    def __post_init__(self) -> None:
        NanPropagation.require(self.nan, "nan")
        default = COEFFICIENTS.get(ActivationMode.require(self.mode, "mode"))
        if self.coefficient is None:
            vars(self)["coefficient"] = default
        elif default is None:
            raise ArgumentError(f"{self.mode!r} takes no coefficient; got {self.coefficient!r}")
        else:
            vars(self)["coefficient"] = number(self.coefficient, "coefficient", 0, 1e30)

    @classmethod
    def of(cls, given: "ActivationDescriptor | ActivationMode") -> "ActivationDescriptor":
        """A descriptor as it is, or that of a mode with its defaults."""
        return given if isinstance(given, ActivationDescriptor) else cls(given)

    def apply(self, x: Expr) -> Expr:
        """For the backends: the activation as an expression of a kernel."""
        clips = self.mode in (ActivationMode.RELU, ActivationMode.CLIPPED_RELU)
        if clips and self.nan is NanPropagation.NOT_PROPAGATE:
            x = nan_as(x, 0)
        y: Expr = activation(x, self.mode, self.coefficient)
        return y


def forward(settings: ActivationDescriptor, x: TensorDescriptor) -> CallSpec:
    require_dense("activation_forward", x=x)
    return CallSpec.of("activation_forward", _forward, settings, {"x": x, "y": x}, in_place=True)


def _forward(loops: KernelBuilder, settings: ActivationDescriptor) -> None:
    loop = loops.over(loops.layouts["x"])
    loop.result("y", settings.apply(loop.load("x")))


def backward(settings: ActivationDescriptor, x: TensorDescriptor) -> CallSpec:
    require_dense("activation_backward", x=x)
    operands = dict.fromkeys(("x", "y", "dy", "dx"), x)
    return CallSpec.of("activation_backward", _backward, settings, operands)


def _backward(loops: KernelBuilder, settings: ActivationDescriptor) -> None:
    loop = loops.over(loops.layouts["x"])
    x = loop.load("x")
    loop.result("dx", chain_rule(settings.apply(x), x, loop.load("dy")))


def epilogue(
    settings: ActivationDescriptor, y: TensorDescriptor, bias: TensorDescriptor | None, axis: int
) -> CallSpec:
    """In place: adds a bias along `axis` if there is one, then activates."""
    operands = {"bias": bias, "y": y} if bias else {"y": y}
    return CallSpec.of("epilogue", _epilogue, (settings, axis), operands)


def _epilogue(loops: KernelBuilder, settings: tuple[ActivationDescriptor, int]) -> None:
    loop, (function, axis) = loops.over(loops.layouts["y"]), settings
    y = loop.load("y")
    if "bias" in loops.layouts:
        y = y + loop.load("bias", (loop.index[axis],))
    loop.store("y", function.apply(y))
