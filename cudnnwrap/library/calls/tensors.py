"""Adding one tensor to another, and copying between layouts."""

from cudnnwrap.base.descriptors import (
    TensorDescriptor,
    require_descriptor,
    require_writable,
    shared_float_type,
)
from cudnnwrap.base.errors import ShapeError
from cudnnwrap.library.calls.call import CallSpec, KernelBuilder


def add(x: TensorDescriptor, y: TensorDescriptor) -> CallSpec:
    shared_float_type("add_tensor", x=x, y=y)
    if x.ndim != y.ndim or any(m not in (1, n) for m, n in zip(x.shape, y.shape)):
        raise ShapeError(
            f"add_tensor: each extent of x {x.shape} must be 1 or that of y {y.shape}; "
            "a bias has shape (1, C, 1, 1)"
        )
    operands = {"x": x, "y": require_writable("add_tensor", y)}
    return CallSpec.of("add_tensor", copy, None, operands, beta=1.0)


def transform(x: TensorDescriptor, y: TensorDescriptor) -> CallSpec:
    if require_descriptor(x, "x").shape != require_descriptor(y, "y").shape:
        raise ShapeError(f"transform_tensor: x has shape {x.shape} and y {y.shape}")
    operands = {"x": x, "y": require_writable("transform_tensor", y)}
    return CallSpec.of(
        "transform_tensor", copy, None, operands, beta=0.0 if y.dtype.is_float else None
    )


def copy(loops: KernelBuilder, settings: None) -> None:
    loop = loops.over(y := loops.layouts["y"])
    loop.result("y", loop.load("x").astype(y.dtype.widened))
