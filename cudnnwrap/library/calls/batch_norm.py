"""Batch normalisation. Its parameters are float32, or float64 for float64 data."""

from dataclasses import dataclass
from typing import ClassVar

from cudnnwrap.base.arguments import number
from cudnnwrap.base.descriptors import TensorDescriptor, dense
from cudnnwrap.base.enums import BatchNormMode
from cudnnwrap.base.errors import ShapeError
from cudnnwrap.ir.expr.scalar import ZERO
from cudnnwrap.ir.formulas import normalization as formulas
from cudnnwrap.library.calls.call import (
    LARGEST_SETTING,
    CallWithLoops,
    Operands,
    require_images,
    require_settings,
)
from cudnnwrap.library.calls.loops import Index, KernelBuilder, LoopBuilder


@dataclass(frozen=True)
class BatchNormDescriptor:
    """The settings of `y = (x - mean) / sqrt(variance + eps) * weight + bias`.

    Args:
        mode: SPATIAL keeps statistics for each channel, PER_ACTIVATION for each element of a
            sample.
        eps: added to the variance.
        momentum: the share of a batch's statistics in the running ones, as in PyTorch.
    """

    mode: BatchNormMode = BatchNormMode.SPATIAL
    eps: float = 1e-5
    momentum: float = 0.1

    def __post_init__(self) -> None:
        BatchNormMode.require(self.mode, "mode")
        vars(self).update(
            eps=number(self.eps, "eps", 0, LARGEST_SETTING),
            momentum=number(self.momentum, "momentum", 0, 1),
        )

    def parameters(self, x: TensorDescriptor) -> TensorDescriptor:
        """The descriptor of the weight, the bias and each statistic.

        Its shape is (C,), or for PER_ACTIVATION that of one sample. Its type is float32, or
        float64 for float64 data.

        Args:
            x: the data, of shape (N, C, ...).

        Example:
            >>> x = cw.TensorDescriptor((8, 3, 4, 4), cw.DataType.FLOAT16)
            >>> weight = cw.BatchNormDescriptor().parameters(x)
            >>> weight.shape, weight.dtype
            ((3,), DataType.FLOAT32)
        """
        if self.mode is BatchNormMode.SPATIAL:
            return dense(x.shape[1:2], x.dtype.widened)
        return dense(x.shape[1:], x.dtype.widened, tuple(axis - 1 for axis in x.order if axis))


@dataclass(frozen=True)
class BatchNormCall(CallWithLoops):
    settings: BatchNormDescriptor
    x: TensorDescriptor

    buffers: ClassVar[tuple[str, ...]]
    uses_batch_statistics: ClassVar[bool] = True

    def __post_init__(self) -> None:
        require_settings(self.name, self.settings, BatchNormDescriptor)
        require_images(self.name, self.x)
        if self.uses_batch_statistics and self.x.size < 2 * self.parameters.size:
            raise ShapeError(
                f"{self.name} needs more than one value for each statistic; "
                f"got shape {self.x.shape}"
            )

    @property
    def parameters(self) -> TensorDescriptor:
        return self.settings.parameters(self.x)

    @property
    def operands(self) -> Operands:
        data, parameters = ("x", "y", "dx", "dy"), self.parameters
        return {name: self.x if name in data else parameters for name in self.buffers}

    def _over_x(self, loops: KernelBuilder) -> tuple[LoopBuilder, Index, tuple[int, ...], int]:
        """A loop over x, the parameters' index in it, the other axes, and their count of values."""
        loop, end = loops.over(self.x), 1 + self.parameters.ndim
        axes = loop.axes([0, *range(end, self.x.ndim)])
        return loop, loop.index[1:end], axes, self.x.size // self.parameters.size


class BatchNormForward(BatchNormCall):
    name = "batch_norm_forward"
    buffers = (
        *("x", "weight", "bias"),
        *("y", "running_mean", "running_var", "saved_mean", "saved_inverse"),
    )
    outputs = 5
    reads_outputs = True

    def define(self, loops: KernelBuilder) -> None:
        loop, at, axes, count = self._over_x(loops)
        origin = loop.load("x", (ZERO, *at, *[ZERO] * (len(loop.index) - 1 - len(at))))
        mean, _, variance = formulas.moments(loop.load("x"), origin, axes, count)
        names = "running_mean", "running_var"
        loop.store("saved_mean", mean, at)
        loop.store("saved_inverse", formulas.inverse_deviation(variance, self.settings.eps), at)
        before = loop.load(names[0], at), loop.load(names[1], at)
        after = formulas.running_moments(*before, mean, variance, count, self.settings.momentum)
        for name, value in zip(names, after):
            loop.store(name, value, at)

        loop = loops.over(self.x)
        given = [loop.load(name, at) for name in ("saved_mean", "saved_inverse", "weight", "bias")]
        loop.result("y", formulas.normalize(loop.load("x"), *given))


class BatchNormInference(BatchNormCall):
    name = "batch_norm_inference"
    buffers = "x", "weight", "bias", "running_mean", "running_var", "y"
    uses_batch_statistics = False

    def define(self, loops: KernelBuilder) -> None:
        loop, at, _, _ = self._over_x(loops)
        mean, weight, bias = (loop.load(name, at) for name in ("running_mean", "weight", "bias"))
        inverse = formulas.inverse_deviation(loop.load("running_var", at), self.settings.eps)
        loop.result("y", formulas.normalize(loop.load("x"), mean, inverse, weight, bias))


class BatchNormBackward(BatchNormCall):
    name = "batch_norm_backward"
    buffers = "x", "dy", "weight", "saved_mean", "saved_inverse", "dx", "dweight", "dbias"
    outputs = 3

    def define(self, loops: KernelBuilder) -> None:
        loop, at, axes, count = self._over_x(loops)
        mean, inverse = loop.load("saved_mean", at), loop.load("saved_inverse", at)
        x, dy, weight = loop.load("x"), loop.load("dy"), loop.load("weight", at)
        gradients = formulas.affine_gradients(dy, x, mean, inverse, axes)
        for name, total in zip(("weight", "bias"), gradients):
            # dx needs these sums as they are, and the outputs have them scaled by alpha and beta.
            loops.temporary(f"unscaled {name}", self.parameters)
            loop.store(f"unscaled {name}", total, at)
            loop.result(f"d{name}", total, at)

        loop = loops.over(self.x)
        totals = loop.load("unscaled weight", at), loop.load("unscaled bias", at)
        loop.result("dx", formulas.input_gradient(dy, x, mean, inverse, weight, *totals, count))
