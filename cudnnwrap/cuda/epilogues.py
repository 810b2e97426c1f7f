"""The bias and activation after a product, from one kernel for all batches and image sizes."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from cudnnwrap.base.cache import Cache
from cudnnwrap.base.descriptors import dense, strided
from cudnnwrap.base.templates import Templates
from cudnnwrap.ir.generic import GenericKernel
from cudnnwrap.library.calls.activation import Epilogue
from cudnnwrap.library.calls.loops import KernelBuilder
from cudnnwrap.library.dispatch import implements
from cudnnwrap.library.handles.kernels import Kernels
from cudnnwrap.library.operation import Operation


class GenericEpilogues:
    """Gives cuDNN's and cuBLAS's handles their second pass. Only the channels are a constant."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._templates = Cache[Templates[None]](limit=256)

    @implements(Epilogue)
    def _epilogue(self, call: Epilogue) -> Iterator[Operation]:
        """A product's result has no gaps, so its axes merge on either side of the channels."""
        y = call.y
        if not y.is_dense:
            return
        channels = y.shape[call.axis] if call.bias else 1
        position = y.order.index(call.axis % y.ndim)
        inner = math.prod(y.shape[axis] for axis in y.order[position + 1 :]) if call.bias else 1

        def build(symbols: list[Any]) -> tuple[None, Any]:
            shape = symbols[0], channels, 1 if symbols[1] == 1 else symbols[1]
            merged = strided(shape, y.dtype, dense(shape, y.dtype).strides, y.alignment)
            flat = replace(call, y=merged, axis=1)
            loops = KernelBuilder(flat.operands, flat.outputs, 1.0, 0.0)
            flat.define(loops)
            return None, GenericKernel(*loops.kernels()).sized()

        templates = self._templates.get((call.settings, call.bias, y.dtype, y.alignment), Templates)
        _, sized = templates.get((y.size // (channels * inner), inner), build)
        yield self._kernels.launch_generic((sized,))
