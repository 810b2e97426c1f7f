"""A user's own elementwise function, as a kernel for either backend."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cudnnwrap.base.descriptors import TensorDescriptor, dense, preferred_order, require_descriptor
from cudnnwrap.base.enums import DataType
from cudnnwrap.base.errors import ArgumentTypeError, ShapeError
from cudnnwrap.ir.expr.promotion import promote
from cudnnwrap.ir.expr.scalar import Expr
from cudnnwrap.library.calls.call import CallWithLoops, Operands
from cudnnwrap.library.calls.loops import KernelBuilder, LoopBuilder


@dataclass(frozen=True)
class ElementwiseCall(CallWithLoops):
    """Holds what the function computes and not the function, whose globals may change."""

    inputs: tuple[TensorDescriptor, ...]
    results: tuple[TensorDescriptor, ...]
    values: tuple[Expr, ...]
    """One element of each result."""

    name = "elementwise"

    @classmethod
    def traced(
        cls, function: Callable[..., Any], inputs: Sequence[TensorDescriptor]
    ) -> "ElementwiseCall":
        """Run `function` on symbols, to learn its expressions and the types of its results."""
        if not callable(function) or not inputs:
            raise ArgumentTypeError(
                "elementwise takes a function, then a descriptor for each input"
            )
        operands = {f"x{n}": require_descriptor(x, f"input {n}") for n, x in enumerate(inputs)}
        try:
            shape = np.broadcast_shapes(*(x.shape for x in inputs))
        except ValueError:
            listed = " and ".join(str(x.shape) for x in inputs)
            raise ShapeError(f"elementwise: shapes {listed} do not broadcast") from None
        order = preferred_order(x for x in inputs if x.shape == shape)
        loops = KernelBuilder(operands, outputs=0, alpha=1, beta=0)
        values = _trace(function, loops.over(dense(shape, DataType.BOOL, order)), operands)
        # Half-precision inputs are computed on in float32, and give half-precision results.
        common = promote(x.dtype for x in inputs)
        types = [common if value.dtype is common.widened else value.dtype for value in values]
        return cls(tuple(inputs), tuple(dense(shape, dtype, order) for dtype in types), values)

    @property
    def operands(self) -> Operands:
        inputs = {f"x{n}": x for n, x in enumerate(self.inputs)}
        return inputs | {f"y{n}": y for n, y in enumerate(self.results)}

    @property
    def outputs(self) -> int:
        return len(self.results)

    @property
    def default_beta(self) -> float | None:
        return 0.0 if all(value.dtype.is_float for value in self.values) else None

    @property
    def in_place(self) -> bool:
        return len(self.results) == 1

    def define(self, loops: KernelBuilder) -> None:
        loop = loops.over(self.results[0])
        for n, value in enumerate(self.values):
            loop.result(f"y{n}", value)


def _trace(function: Callable[..., Any], loop: LoopBuilder, inputs: Operands) -> tuple[Expr, ...]:
    """Call the function on one element of each input, and check what it returns."""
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
