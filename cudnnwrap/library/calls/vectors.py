"""BLAS level 1. A vector has one dimension and any stride, or any shape and no gaps."""

from cudnnwrap.base.descriptors import TensorDescriptor, dense, require_writable, shared_float_type
from cudnnwrap.base.errors import ArgumentError, ShapeError
from cudnnwrap.ir.expr.operand import apply, where
from cudnnwrap.library.calls.call import CallSpec, KernelBuilder
from cudnnwrap.library.calls.tensors import copy


def _vectors(call: str, x: TensorDescriptor, y: TensorDescriptor | None) -> TensorDescriptor:
    """Checks both; returns y, which is by default like x."""
    y = x if y is None else y
    shared_float_type(call, x=x, y=y)
    if x.shape != y.shape:
        raise ShapeError(f"{call}: x has shape {x.shape} and y {y.shape}")
    if x.ndim != 1 and not (x.is_dense and y.lies_in(x.order)):
        raise ArgumentError(f"{call}: x and y must lie alike, with no gaps; got {x} and {y}")
    return y


def axpy(x: TensorDescriptor, y: TensorDescriptor | None) -> CallSpec:
    operands = {"x": x, "y": require_writable("axpy", _vectors("axpy", x, y))}
    return CallSpec.of("axpy", copy, None, operands, beta=1.0, fixed_beta=True)


def scal(x: TensorDescriptor) -> CallSpec:
    return CallSpec.of(
        "scal",
        _scal,
        None,
        {"x": require_writable("scal", _vectors("scal", x, x))},
        fixed_beta=True,
    )


def _scal(loops: KernelBuilder, settings: None) -> None:
    loop = loops.over(loops.layouts["x"])
    loop.result("x", loop.load("x"))


def dot(x: TensorDescriptor, y: TensorDescriptor | None) -> CallSpec:
    operands = {"x": x, "y": _vectors("dot", x, y), "result": dense((), x.dtype)}
    return CallSpec.of("dot", _dot, None, operands, beta=None)


def _dot(loops: KernelBuilder, settings: None) -> None:
    loop = loops.over(loops.layouts["x"])
    axes = loop.axes(range(len(loop.index)))
    loop.store("result", (loop.load("x") * loop.load("y")).reduce("sum", axes), ())


def nrm2(x: TensorDescriptor) -> CallSpec:
    operands = {"x": _vectors("nrm2", x, x), "result": dense((), x.dtype)}
    return CallSpec.of("nrm2", _nrm2, None, operands, beta=None)


def _nrm2(loops: KernelBuilder, settings: None) -> None:
    """Scaled by the largest value, so that no square overflows or vanishes."""
    loop = loops.over(x := loops.layouts["x"])
    axes = loop.axes(range(x.ndim))
    loops.temporary("scale", dense((), x.dtype.widened))
    largest = abs(loop.load("x")).reduce("max", axes)
    loop.store("scale", where((largest > 0) & (largest < float("inf")), largest, 1), ())
    loop = loops.over(x)
    scale = loop.load("scale", ())
    squares = ((loop.load("x") / scale) ** 2).reduce("sum", axes)
    loop.store("result", apply("sqrt", squares) * scale, ())
