"""Softmax and its logarithm."""

from cudnnwrap.base.descriptors import TensorDescriptor
from cudnnwrap.base.enums import SoftmaxAlgorithm, SoftmaxMode
from cudnnwrap.ir.expr.operand import apply
from cudnnwrap.ir.formulas.softmax import log_softmax
from cudnnwrap.library.calls.call import CallSpec, KernelBuilder, LoopBuilder, require_images

Settings = tuple[SoftmaxMode, SoftmaxAlgorithm]


def _settings(mode: SoftmaxMode, algorithm: SoftmaxAlgorithm) -> Settings:
    return SoftmaxMode.require(mode, "mode"), SoftmaxAlgorithm.require(algorithm, "algorithm")


def forward(x: TensorDescriptor, mode: SoftmaxMode, algorithm: SoftmaxAlgorithm) -> CallSpec:
    operands = dict.fromkeys(("x", "y"), require_images("softmax_forward", x))
    return CallSpec.of("softmax_forward", _forward, _settings(mode, algorithm), operands)


def backward(x: TensorDescriptor, mode: SoftmaxMode, algorithm: SoftmaxAlgorithm) -> CallSpec:
    operands = dict.fromkeys(("y", "dy", "dx"), require_images("softmax_backward", x))
    return CallSpec.of("softmax_backward", _backward, _settings(mode, algorithm), operands)


def _loop(loops: KernelBuilder, mode: SoftmaxMode) -> tuple[LoopBuilder, tuple[int, ...]]:
    loop = loops.over(loops.layouts["y"])
    return loop, loop.axes([1] if mode is SoftmaxMode.CHANNEL else range(1, len(loop.index)))


def _forward(loops: KernelBuilder, settings: Settings) -> None:
    loop, axes = _loop(loops, settings[0])
    y = log_softmax(loop.load("x"), axes)
    loop.result("y", y if settings[1] is SoftmaxAlgorithm.LOG else apply("exp", y))


def _backward(loops: KernelBuilder, settings: Settings) -> None:
    loop, axes = _loop(loops, settings[0])
    y, dy = loop.load("y"), loop.load("dy")
    if settings[1] is SoftmaxAlgorithm.LOG:
        loop.result("dx", dy - apply("exp", y) * dy.reduce("sum", axes))
    else:
        loop.result("dx", y * (dy - (dy * y).reduce("sum", axes)))
