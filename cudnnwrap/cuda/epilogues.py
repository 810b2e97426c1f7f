"""The bias and activation after a product, from one kernel for all batches and image sizes."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from cudnnwrap.base.descriptors import dense, strided
from cudnnwrap.ir.kernel import Kernel
from cudnnwrap.library.calls.activation import Epilogue
from cudnnwrap.library.calls.generic_loops import generic_kernels
from cudnnwrap.library.calls.loops import KernelBuilder
from cudnnwrap.library.dispatch import implements
from cudnnwrap.library.handles.kernels import Kernels
from cudnnwrap.library.operation import Operation


class GenericEpilogues:
    """Gives cuDNN's and cuBLAS's handles their second pass. Only the channels are a constant."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    @implements(Epilogue)
    def _epilogue(self, call: Epilogue) -> Iterator[Operation]:
        """A product's result has no gaps, so its axes merge on either side of the channels."""
        y = call.y
        if not y.is_dense:
            return
        channels = y.shape[call.axis] if call.bias else 1
        position = y.order.index(call.axis % y.ndim)
        inner = math.prod(y.shape[axis] for axis in y.order[position + 1 :]) if call.bias else 1

        def write(symbols: list[Any]) -> list[Kernel]:
            shape = symbols[0], channels, 1 if symbols[1] == 1 else symbols[1]
            merged = strided(shape, y.dtype, dense(shape, y.dtype).strides, y.alignment)
            flat = replace(call, y=merged, axis=1)
            loops = KernelBuilder(flat.operands, flat.outputs, 1.0, 0.0)
            flat.define(loops)
            return loops.kernels()

        key = Epilogue, call.settings, call.bias, y.dtype, y.alignment
        (kernel,) = generic_kernels(key, (y.size // (channels * inner), inner), write)
        yield self._kernels.launch_generic((kernel,))
