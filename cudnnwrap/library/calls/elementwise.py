"""A user's own elementwise function, as a kernel for either backend."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cudnnwrap.base.descriptors import TensorDescriptor, dense, preferred_order, require_descriptor
from cudnnwrap.base.enums import DataType
from cudnnwrap.base.errors import ArgumentTypeError, ShapeError
from cudnnwrap.ir.expr.promotion import promote
from cudnnwrap.ir.expr.scalar import Expr
from cudnnwrap.library.calls.call import CallSpec, KernelBuilder, LoopBuilder


def elementwise(function: Callable[..., Any], inputs: Sequence[TensorDescriptor]) -> CallSpec:
    """The function runs here and now, so that the call is keyed by what it computes."""
    if not callable(function) or not inputs:
        raise ArgumentTypeError("elementwise takes a function, then a descriptor for each input")
    operands = {f"x{n}": require_descriptor(x, f"input {n}") for n, x in enumerate(inputs)}
    try:
        shape = np.broadcast_shapes(*(x.shape for x in inputs))
    except ValueError:
        listed = " and ".join(str(x.shape) for x in inputs)
        raise ShapeError(f"elementwise: shapes {listed} do not broadcast") from None
    order = preferred_order(x for x in inputs if x.shape == shape)
    probe = KernelBuilder(CallSpec.of("elementwise", _store, None, operands, outputs=0), 1, 0)
    values = _values(function, probe.over(dense(shape, DataType.BOOL, order)), operands)
    common = promote(x.dtype for x in inputs)
    for n, value in enumerate(values):
        operands[f"y{n}"] = dense(
            shape, common if value.dtype is common.widened else value.dtype, order
        )
    scalable = all(value.dtype.is_float for value in values)
    return CallSpec.of(
        "elementwise",
        _store,
        values,
        operands,
        outputs=len(values),
        beta=0.0 if scalable else None,
        in_place=len(values) == 1,
    )


def _values(
    function: Callable[..., Any], loop: LoopBuilder, inputs: dict[str, TensorDescriptor]
) -> tuple[Expr, ...]:
    count = len(loop.index)
    results = function(
        *(loop.load(name, loop.index[count - x.ndim :]) for name, x in inputs.items())
    )
    values = results if isinstance(results, tuple) else (results,)
    if not values or not all(isinstance(value, Expr) and not value.stage for value in values):
        raise ArgumentTypeError(
            "an elementwise function returns what it computes from its arguments, with operators "
            f"and functions such as cw.exp and cw.where; got {results!r}"
        )
    return values


def _store(loops: KernelBuilder, values: tuple[Expr, ...]) -> None:
    loop = loops.over(loops.layouts["y0"])
    for n, value in enumerate(values):
        loop.result(f"y{n}", value)
