"""Scatter and running sums, which are no loops of independent points."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from cudnnwrap.base.descriptors import Array, TensorDescriptor
from cudnnwrap.cpu.steps import Steps
from cudnnwrap.ir.expr.table import REDUCTIONS
from cudnnwrap.library.operation import Operation
from cudnnwrap.runtime.buffer import Buffer
from cudnnwrap.runtime.runtime import Runtime
from cudnnwrap.runtime.stream import Task


class OnArrays(Operation):
    default_beta, method = None, "numpy"

    def __init__(
        self,
        runtime: Runtime,
        name: str,
        operands: Mapping[str, TensorDescriptor],
        function: Callable[..., Any],
    ) -> None:
        super().__init__(runtime, name, operands)
        self._function = function

    def task(
        self, buffers: Sequence[Buffer], workspace: Buffer | None, alpha: float, beta: float
    ) -> Task:
        arrays = [d.view(buffer.host) for d, buffer in zip(self.operands.values(), buffers)]
        return lambda stream: self._function(*arrays)


class OnAddresses(OnArrays):
    """Its function makes a compiled job."""

    method = "compiled"

    def task(
        self, buffers: Sequence[Buffer], workspace: Buffer | None, alpha: float, beta: float
    ) -> Task:
        return Steps([self._function(*(buffer.address for buffer in buffers))])


def scatter(kind: str, indices: Array, values: Array, out: Array) -> None:
    out.fill(0)
    rows, columns = out.shape
    if not (inside := (indices >= 0) & (indices < rows)).all():
        indices, values = indices[inside], values[inside]
    flat = indices[:, None] * columns + np.arange(columns)  # `at` is fast only in one dimension
    REDUCTIONS[kind].numpy.at(out.reshape(-1), flat.ravel(), values.ravel())  # type: ignore[attr-defined]


def cumsum(x: Array, y: Array) -> None:
    np.cumsum(x, axis=1, dtype=y.dtype, out=y)
