"""BLAS level 1. A vector has one dimension and any stride, or any shape and no gaps."""

from cudnnwrap.core.calls.call import Call, Loops
from cudnnwrap.core.calls.tensors import copy
from cudnnwrap.core.descriptors import TensorDescriptor, dense, require_writable, shared_float_type
from cudnnwrap.core.errors import ArgumentError, ShapeError
from cudnnwrap.core.expr.operand import apply, where


def _vectors(call: str, x: TensorDescriptor, y: TensorDescriptor | None) -> TensorDescriptor:
    """Checks both; returns y, which is by default like x."""
    y = x if y is None else y
    shared_float_type(call, x=x, y=y)
    if x.shape != y.shape:
        raise ShapeError(f"{call}: x has shape {x.shape} and y {y.shape}")
    if x.ndim != 1 and not (x.is_dense and y.lies_in(x.order)):
        raise ArgumentError(f"{call}: x and y must lie alike, with no gaps; got {x} and {y}")
    return y


def axpy(x: TensorDescriptor, y: TensorDescriptor | None) -> Call:
    operands = {"x": x, "y": require_writable("axpy", _vectors("axpy", x, y))}
    return Call.of("axpy", copy, None, operands, beta=1.0, fixed_beta=True)


def scal(x: TensorDescriptor) -> Call:
    return Call.of(
        "scal",
        _scal,
        None,
        {"x": require_writable("scal", _vectors("scal", x, x))},
        fixed_beta=True,
    )


def _scal(loops: Loops, settings: None) -> None:
    loop = loops.over(loops.layouts["x"])
    loop.result("x", loop.load("x"))


def dot(x: TensorDescriptor, y: TensorDescriptor | None) -> Call:
    operands = {"x": x, "y": _vectors("dot", x, y), "result": dense((), x.dtype)}
    return Call.of("dot", _dot, None, operands, beta=None)


def _dot(loops: Loops, settings: None) -> None:
    loop = loops.over(loops.layouts["x"])
    axes = loop.axes(range(len(loop.index)))
    loop.store("result", (loop.load("x") * loop.load("y")).reduce("sum", axes), ())


def nrm2(x: TensorDescriptor) -> Call:
    operands = {"x": _vectors("nrm2", x, x), "result": dense((), x.dtype)}
    return Call.of("nrm2", _nrm2, None, operands, beta=None)


def _nrm2(loops: Loops, settings: None) -> None:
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
