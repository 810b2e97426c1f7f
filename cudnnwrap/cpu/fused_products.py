"""Products on the CPU that do their epilogue themselves, and read weights that are packed."""

from collections.abc import Iterator, Sequence
from typing import cast

from cudnnwrap.cpu.llvm.arithmetic import can_compute
from cudnnwrap.cpu.llvm.products import CompiledProduct, NativeConvolution, NativeMatmul, PackedForm
from cudnnwrap.cpu.llvm.winograd import Winograd, best_side
from cudnnwrap.cpu.steps import Steps
from cudnnwrap.ir.expr.scalar import walk
from cudnnwrap.library.calls.convolution import Convolution
from cudnnwrap.library.calls.fused_product import (
    FusedProduct,
    PackWeights,
    ProductEpilogue,
)
from cudnnwrap.library.calls.matmul import Matmul
from cudnnwrap.library.compound import CallOperation
from cudnnwrap.library.dispatch import implements
from cudnnwrap.library.handles.cudnn.handle import Cudnn
from cudnnwrap.library.operation import Operation
from cudnnwrap.runtime.buffer import Buffer
from cudnnwrap.runtime.runtime import Runtime
from cudnnwrap.runtime.stream import Task

_MATMUL_WORTH_COMPILING, _CONVOLUTION_WORTH_COMPILING = 1 << 19, 1 << 20
"""From this many multiplications on, a product is compiled for its first call."""
_LEAST_SIDE_TO_PACK = 4
"""The compiled product packs its operands first. For a result with fewer rows or columns, that
would cost as much as the product, and BLAS does without."""
_CHEAP_TO_PACK = 1 << 14
"""Operands with fewer elements than this are quick to pack, whatever their shapes."""


def is_worth_compiling(call: Matmul | Convolution) -> bool:
    if isinstance(call, Matmul):
        return call.c.size * call.a.shape[-1] >= _MATMUL_WORTH_COMPILING
    return call.y.size * call.w.size // call.w.shape[0] >= _CONVOLUTION_WORTH_COMPILING


def beats_blas(call: Matmul) -> bool:
    a, b = call.a, call.b
    return (
        min(call.c.shape[-2:]) >= _LEAST_SIDE_TO_PACK
        or a.size + b.size < _CHEAP_TO_PACK
        or a.strides[-1] == b.strides[-2] == 1  # dot products pack nothing
        or a.dtype.is_half  # BLAS would need widened copies
    )


class FusedProducts:
    """The `ProductFuser` of the CPU's `cudnn` handle."""

    def __init__(self, cudnn: Cudnn) -> None:
        self._cudnn, self._runtime = cudnn, cudnn._runtime

    def is_large(self, product: Matmul | Convolution) -> bool:
        return is_worth_compiling(product)

    def can_fuse(self, epilogue: ProductEpilogue) -> bool:
        return all(map(can_compute, walk([epilogue.value])))

    def packing(self, product: Matmul | Convolution, has_epilogue: bool) -> PackWeights | None:
        # A plan for symbolic sizes packs nothing, and BLAS there would give other bits.
        uses_blas = isinstance(product, Matmul) and not (has_epilogue or beats_blas(product))
        if uses_blas or not is_worth_compiling(product):
            return None
        _, weights, _ = product.operands.values()
        # Asking a product on packed weights compiles no routine that would stay unused.
        trial = FusedProduct(product, None, (), PackWeights(weights, weights.nbytes, None))
        operation = self._compiled(trial)
        form = operation.packed_form() if operation.dtype is weights.dtype else None
        return PackWeights(weights, form.nbytes, form) if form else None

    def prepare(self, call: FusedProduct | PackWeights) -> Operation:
        return self._cudnn._prepare(call)

    def _compiled(self, call: FusedProduct) -> CompiledProduct:
        """It is the method of the plain product, so that both give the same bits."""
        if isinstance(product := call.product, Matmul):
            return NativeMatmul(self._runtime, call)
        if is_worth_compiling(product) and (side := best_side(product)):
            return Winograd(self._runtime, call, side)
        return NativeConvolution(self._runtime, call)

    @implements(FusedProduct)
    def _fused(self, call: FusedProduct) -> Iterator[Operation]:
        operation = self._compiled(call)
        fits = call.request.allows(operation.method, operation.workspace_size)
        if not fits and isinstance(operation, Winograd):
            operation = NativeConvolution(self._runtime, call)
        yield operation

    @implements(PackWeights)
    def _pack(self, call: PackWeights) -> Iterator[Operation]:
        yield _Packing(self._runtime, call)


class _Packing(CallOperation):
    method = "compiled"

    def __init__(self, runtime: Runtime, call: PackWeights) -> None:
        super().__init__(runtime, call)
        self._form = cast(PackedForm, call.form)
        self.workspace_size = self._form.workspace_size

    def task(
        self, buffers: Sequence[Buffer], workspace: Buffer | None, alpha: float, beta: float
    ) -> Task:
        weights, packed = (buffer.address for buffer in buffers)
        return Steps(self._form.jobs(weights, packed, workspace.address if workspace else 0))
