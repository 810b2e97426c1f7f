"""Batch normalisation. Its parameters are float32, or float64 for float64 data."""

from dataclasses import dataclass

from cudnnwrap.base.arguments import number
from cudnnwrap.base.descriptors import TensorDescriptor, dense
from cudnnwrap.base.enums import BatchNormMode
from cudnnwrap.base.errors import ArgumentTypeError, ShapeError
from cudnnwrap.ir.expr.scalar import ZERO
from cudnnwrap.ir.formulas import normalization as formulas
from cudnnwrap.library.calls.call import CallSpec, Index, KernelBuilder, LoopBuilder, require_images


@dataclass(frozen=True)
class BatchNormDescriptor:
    """`momentum` is the share of a batch's statistics in the running ones, as in PyTorch."""

    mode: BatchNormMode = BatchNormMode.SPATIAL
    eps: float = 1e-5
    momentum: float = 0.1

    def __post_init__(self) -> None:
        BatchNormMode.require(self.mode, "mode")
        vars(self).update(
            eps=number(self.eps, "eps", 0, 1e30), momentum=number(self.momentum, "momentum", 0, 1)
        )

    def parameters(self, x: TensorDescriptor) -> TensorDescriptor:
        """Describes the weight, the bias and each statistic: (C,), or one sample's shape."""
        if self.mode is BatchNormMode.SPATIAL:
            return dense(x.shape[1:2], x.dtype.widened)
        return dense(x.shape[1:], x.dtype.widened, tuple(axis - 1 for axis in x.order if axis))


def _operands(
    call: str, settings: BatchNormDescriptor, x: TensorDescriptor, names: str, least: int
) -> dict[str, TensorDescriptor]:
    if not isinstance(settings, BatchNormDescriptor):
        raise ArgumentTypeError(f"{call} takes a BatchNormDescriptor first; got {settings!r}")
    parameters = settings.parameters(require_images(call, x))
    if x.size < least * parameters.size:
        raise ShapeError(
            f"{call} needs more than one value for each statistic; got shape {x.shape}"
        )
    return {name: x if name in ("x", "y", "dx", "dy") else parameters for name in names.split()}


def forward(settings: BatchNormDescriptor, x: TensorDescriptor) -> CallSpec:
    names = "x weight bias y running_mean running_var saved_mean saved_inverse"
    operands = _operands("batch_norm_forward", settings, x, names, least=2)
    return CallSpec.of("batch_norm_forward", _forward, settings, operands, outputs=5)


def inference(settings: BatchNormDescriptor, x: TensorDescriptor) -> CallSpec:
    names = "x weight bias running_mean running_var y"
    operands = _operands("batch_norm_inference", settings, x, names, least=1)
    return CallSpec.of("batch_norm_inference", _inference, settings, operands)


def backward(settings: BatchNormDescriptor, x: TensorDescriptor) -> CallSpec:
    names = "x dy weight saved_mean saved_inverse dx dweight dbias"
    operands = _operands("batch_norm_backward", settings, x, names, least=2)
    return CallSpec.of("batch_norm_backward", _backward, settings, operands, outputs=3)


def _over_x(loops: KernelBuilder) -> tuple[LoopBuilder, Index, tuple[int, ...], int]:
    """A loop over x, the parameters' index in it, the other axes, and their count of values."""
    x, weight = loops.layouts["x"], loops.layouts["weight"]
    loop, end = loops.over(x), 1 + weight.ndim
    return loop, loop.index[1:end], loop.axes([0, *range(end, x.ndim)]), x.size // weight.size


def _forward(loops: KernelBuilder, settings: BatchNormDescriptor) -> None:
    loop, at, axes, count = _over_x(loops)
    origin = loop.load("x", (ZERO, *at, *[ZERO] * (len(loop.index) - 1 - len(at))))
    mean, _, variance = formulas.moments(loop.load("x"), origin, axes, count)
    names = "running_mean", "running_var"
    loop.store("saved_mean", mean, at)
    loop.store("saved_inverse", formulas.inverse_deviation(variance, settings.eps), at)
    before = loop.load(names[0], at), loop.load(names[1], at)
    after = formulas.running_moments(*before, mean, variance, count, settings.momentum)
    for name, value in zip(names, after):
        loop.store(name, value, at)

    loop = loops.over(loops.layouts["x"])
    given = [loop.load(name, at) for name in ("saved_mean", "saved_inverse", "weight", "bias")]
    loop.result("y", formulas.normalize(loop.load("x"), *given))


def _inference(loops: KernelBuilder, settings: BatchNormDescriptor) -> None:
    loop, at, _, _ = _over_x(loops)
    mean, weight, bias = (loop.load(name, at) for name in ("running_mean", "weight", "bias"))
    inverse = formulas.inverse_deviation(loop.load("running_var", at), settings.eps)
    loop.result("y", formulas.normalize(loop.load("x"), mean, inverse, weight, bias))


def _backward(loops: KernelBuilder, settings: BatchNormDescriptor) -> None:
    loop, at, axes, count = _over_x(loops)
    mean, inverse, weight = (loop.load(n, at) for n in ("saved_mean", "saved_inverse", "weight"))
    x, dy = loop.load("x"), loop.load("dy")
    for name, total in zip(
        ("weight", "bias"), formulas.affine_gradients(dy, x, mean, inverse, axes)
    ):
        loops.temporary(f"unscaled {name}", loops.layouts["weight"])
        loop.store(f"unscaled {name}", total, at)
        loop.result(f"d{name}", total, at)

    loop = loops.over(loops.layouts["x"])
    totals = loop.load("unscaled weight", at), loop.load("unscaled bias", at)
    loop.result("dx", formulas.input_gradient(dy, x, mean, inverse, weight, *totals, count))
