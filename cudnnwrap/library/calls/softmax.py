"""Softmax and its logarithm."""

from dataclasses import dataclass

from cudnnwrap.base.descriptors import TensorDescriptor
from cudnnwrap.base.enums import SoftmaxAlgorithm, SoftmaxMode
from cudnnwrap.ir.expr.operand import apply
from cudnnwrap.ir.formulas.softmax import log_softmax, softmax
from cudnnwrap.library.calls.call import CallWithLoops, Operands, require_images
from cudnnwrap.library.calls.loops import KernelBuilder, LoopBuilder


@dataclass(frozen=True)
class SoftmaxCall(CallWithLoops):
    x: TensorDescriptor
    mode: SoftmaxMode
    algorithm: SoftmaxAlgorithm

    def __post_init__(self) -> None:
        require_images(self.name, self.x)
        SoftmaxMode.require(self.mode, "mode")
        SoftmaxAlgorithm.require(self.algorithm, "algorithm")

    def _over_x(self, loops: KernelBuilder) -> tuple[LoopBuilder, tuple[int, ...]]:
        """A loop over x, and the axes along which the probabilities sum to 1."""
        loop = loops.over(self.x)
        return loop, loop.axes([1] if self.mode is SoftmaxMode.CHANNEL else range(1, self.x.ndim))


class SoftmaxForward(SoftmaxCall):
    name = "softmax_forward"
    in_place = ("x",)

    @property
    def operands(self) -> Operands:
        return {"x": self.x, "y": self.x}

    def define(self, loops: KernelBuilder) -> None:
        loop, axes = self._over_x(loops)
        formula = log_softmax if self.algorithm is SoftmaxAlgorithm.LOG else softmax
        loop.result("y", formula(loop.load("x"), axes))


class SoftmaxBackward(SoftmaxCall):
    name = "softmax_backward"
    in_place = ("dy",)

    @property
    def operands(self) -> Operands:
        return dict.fromkeys(("y", "dy", "dx"), self.x)

    def define(self, loops: KernelBuilder) -> None:
        loop, axes = self._over_x(loops)
        y, dy = loop.load("y"), loop.load("dy")
        if self.algorithm is SoftmaxAlgorithm.LOG:
            loop.result("dx", dy - apply("exp", y) * dy.reduce("sum", axes))
        else:
            loop.result("dx", y * (dy - (dy * y).reduce("sum", axes)))
