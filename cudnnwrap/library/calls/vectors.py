"""BLAS level 1. A vector has one dimension and any stride, or any shape and no gaps."""

import math
from dataclasses import dataclass

from cudnnwrap.base.descriptors import TensorDescriptor, dense, require_writable, shared_float_type
from cudnnwrap.base.errors import ArgumentError, ShapeError
from cudnnwrap.ir.expr.operand import apply, where
from cudnnwrap.library.calls.call import CallWithLoops, Operands
from cudnnwrap.library.calls.loops import KernelBuilder
from cudnnwrap.library.calls.tensors import ScaledCopy


def _require_vectors(call: str, x: TensorDescriptor, y: TensorDescriptor) -> None:
    shared_float_type(call, x=x, y=y)
    if x.shape != y.shape:
        raise ShapeError(f"{call}: x has shape {x.shape} and y {y.shape}")
    if x.ndim != 1 and not (x.is_dense and y.is_dense_in(x.order)):
        raise ArgumentError(
            f"{call}: x and y must be laid out alike, with no gaps; got {x} and {y}"
        )


class Axpy(ScaledCopy):
    name = "axpy"
    default_beta = 1.0
    fixed_beta = True

    def __post_init__(self) -> None:
        _require_vectors(self.name, self.x, self.y)
        require_writable(self.name, self.y)


@dataclass(frozen=True)
class Scal(CallWithLoops):
    x: TensorDescriptor

    name = "scal"
    fixed_beta = True

    def __post_init__(self) -> None:
        _require_vectors(self.name, self.x, self.x)
        require_writable(self.name, self.x)

    @property
    def operands(self) -> Operands:
        return {"x": self.x}

    def define(self, loops: KernelBuilder) -> None:
        loop = loops.over(self.x)
        loop.result("x", loop.load("x"))


@dataclass(frozen=True)
class Dot(CallWithLoops):
    x: TensorDescriptor
    y: TensorDescriptor

    name = "dot"
    default_beta = None

    def __post_init__(self) -> None:
        _require_vectors(self.name, self.x, self.y)

    @property
    def operands(self) -> Operands:
        return {"x": self.x, "y": self.y, "result": dense((), self.x.dtype)}

    def define(self, loops: KernelBuilder) -> None:
        loop = loops.over(self.x)
        axes = loop.axes(range(self.x.ndim))
        loop.store("result", (loop.load("x") * loop.load("y")).reduce("sum", axes), ())


@dataclass(frozen=True)
class Nrm2(CallWithLoops):
    x: TensorDescriptor

    name = "nrm2"
    default_beta = None

    def __post_init__(self) -> None:
        _require_vectors(self.name, self.x, self.x)

    @property
    def operands(self) -> Operands:
        return {"x": self.x, "result": dense((), self.x.dtype)}

    def define(self, loops: KernelBuilder) -> None:
        # The values are divided by the largest, so that no square overflows or vanishes.
        loop = loops.over(self.x)
        axes = loop.axes(range(self.x.ndim))
        loops.temporary("scale", dense((), self.x.dtype.widened))
        largest = abs(loop.load("x")).reduce("max", axes)
        loop.store("scale", where((largest > 0) & (largest < math.inf), largest, 1), ())

        loop = loops.over(self.x)
        scale = loop.load("scale", ())
        squares = ((loop.load("x") / scale) ** 2).reduce("sum", axes)
        loop.store("result", apply("sqrt", squares) * scale, ())
