"""Matrix products on cuBLASLt."""

import copy
import ctypes
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from cudnnwrap.base.descriptors import ALIGNMENT, TensorDescriptor
from cudnnwrap.base.enums import ActivationMode, DataType, MathType, NanPropagation
from cudnnwrap.base.errors import LibraryError
from cudnnwrap.cuda.bindings.cublaslt import (
    CublasComputeType,
    CublasOperation,
    CudaDataType,
    LtAlgoConfigAttribute,
    LtEpilogue,
    LtMatmulDescAttribute,
    LtMatmulHeuristicResult,
    LtMatmulPreferenceAttribute,
    LtMatrixLayoutAttribute,
    LtReductionScheme,
)
from cudnnwrap.cuda.bindings.library import Library
from cudnnwrap.cuda.context import scalar_ctype
from cudnnwrap.cuda.ownership import NativeObject
from cudnnwrap.cuda.stream import CudaStream
from cudnnwrap.library.algorithm import RefusedError
from cudnnwrap.library.autotune import magnitudes
from cudnnwrap.library.calls.matmul import ComputeType, Matmul, leading_dimension
from cudnnwrap.library.calls.matmul_epilogues import (
    ExtendedProduct,
    MatmulActivationBackward,
    MatmulBiasGradient,
    MatmulOperand,
    MatmulWithOperands,
)
from cudnnwrap.library.compound import CallOperation
from cudnnwrap.library.operation import Operation
from cudnnwrap.runtime.buffer import Buffer
from cudnnwrap.runtime.runtime import Runtime
from cudnnwrap.runtime.stream import Task

_WORKSPACE_LIMIT = 32 << 20  # what NVIDIA recommends for Hopper
_MOST_CHOICES = 8  # as many as the autotuner times
_REFUSALS = 8, 15  # CUBLAS_STATUS_ARCH_MISMATCH and CUBLAS_STATUS_NOT_SUPPORTED
_SIXTEEN_BITS = LtAlgoConfigAttribute.INNER_SHAPE_ID, LtAlgoConfigAttribute.CLUSTER_SHAPE_ID
DATA_TYPES = {
    DataType.FLOAT16: CudaDataType.R_16F,
    DataType.BFLOAT16: CudaDataType.R_16BF,
    DataType.FLOAT32: CudaDataType.R_32F,
    DataType.FLOAT64: CudaDataType.R_64F,
}
_COMPUTE_TYPES = {
    ComputeType.FLOAT16: CublasComputeType.COMPUTE_16F,
    ComputeType.FLOAT32: CublasComputeType.COMPUTE_32F,
    ComputeType.FLOAT32_FAST_TF32: CublasComputeType.COMPUTE_32F_FAST_TF32,
    ComputeType.FLOAT32_FAST_FLOAT16: CublasComputeType.COMPUTE_32F_FAST_16F,
    ComputeType.FLOAT32_FAST_BFLOAT16: CublasComputeType.COMPUTE_32F_FAST_16BF,
    ComputeType.FLOAT64: CublasComputeType.COMPUTE_64F,
}
_POINTERS = {
    "bias": LtMatmulDescAttribute.BIAS_POINTER,
    "dbias": LtMatmulDescAttribute.BIAS_POINTER,
    "aux": LtMatmulDescAttribute.EPILOGUE_AUX_POINTER,
}
"""The operands whose addresses cuBLASLt keeps in the descriptor, so that each call sets them."""
_AUX_MULTIPLE = 8
"""The length of a row of GELU's auxiliary matrix must be a multiple of this."""


def _set(setter: Callable[..., None], owner: NativeObject, attribute: int, value: Any) -> None:
    """Set an attribute of a cuBLASLt descriptor to a ctypes value."""
    setter(owner, attribute, ctypes.byref(value), ctypes.sizeof(value))


def epilogue_of(call: Matmul) -> LtEpilogue | None:
    """The epilogue for a bias and activation; None if there is none, or it would lose a NaN."""
    parts, activation = [], call.activation
    if activation:
        drops_nan = activation.nan is NanPropagation.NOT_PROPAGATE
        if activation.mode is ActivationMode.GELU_TANH:
            parts.append("GELU")
        elif activation.mode is ActivationMode.RELU and drops_nan:
            parts.append("RELU")
        else:
            return None
    if call.bias:
        parts.append("BIAS")
    unaligned = call.bias and call.bias.alignment < 16
    if parts and (unaligned or call.c.dtype is DataType.FLOAT64):
        return None
    return LtEpilogue["_".join(parts) or "DEFAULT"]


def extended_epilogue_of(call: ExtendedProduct) -> LtEpilogue | None:
    """The same for a product with further operands. Batches get only a separate C."""
    product, result = call.product, call.product.c
    fusible = result.ndim == 2 and result.dtype is not DataType.FLOAT64
    has_aux = fusible and result.shape[-1] % _AUX_MULTIPLE == 0
    if isinstance(call, MatmulBiasGradient):
        # Its A is our b. It sums an operand whose K axis is the slower one in memory.
        if call.operand is MatmulOperand.B:
            return LtEpilogue.BGRADA if fusible and leading_dimension(product.b) else None
        return LtEpilogue.BGRADB if fusible and not leading_dimension(product.a) else None
    if isinstance(call, MatmulActivationBackward):
        if has_aux and call.activation.mode is ActivationMode.GELU_TANH:
            return LtEpilogue.DGELU_BGRAD if call.bias_gradient else LtEpilogue.DGELU
        return None
    assert isinstance(call, MatmulWithOperands)
    if call.c and not call.c.is_dense_in(result.order):
        return None
    epilogue = epilogue_of(product)
    if not (call.aux and epilogue):
        return epilogue
    saving = {LtEpilogue.GELU: LtEpilogue.GELU_AUX, LtEpilogue.GELU_BIAS: LtEpilogue.GELU_AUX_BIAS}
    return saving.get(epilogue) if has_aux else None


def _compute_type(call: Matmul, math: MathType) -> ComputeType:
    if call.compute:
        return call.compute
    if call.c.dtype is DataType.FLOAT32 and math is MathType.TF32:
        return ComputeType.FLOAT32_FAST_TF32
    return ComputeType.FLOAT64 if call.c.dtype is DataType.FLOAT64 else ComputeType.FLOAT32


class LtMatmul(CallOperation):
    """cuBLAS is column-major, so it is asked for c.T = b.T @ a.T: its A is our b."""

    def __init__(
        self,
        runtime: Runtime,
        lt: Library,
        handle: NativeObject,
        whole: Matmul | ExtendedProduct,
        epilogue: LtEpilogue,
    ) -> None:
        super().__init__(runtime, whole)
        call = whole if isinstance(whole, Matmul) else whole.product
        self._lt, self._handle, self._epilogue = lt, handle, epilogue
        self._names = tuple(self.operands)  # gemv renames the operands afterwards
        compute = _compute_type(call, runtime.options.math)
        in_half = compute is ComputeType.FLOAT16
        self._scale_type = DataType.FLOAT16 if in_half else call.c.dtype.widened
        self._product = NativeObject.create(
            lt.cublasLtMatmulDescCreate,
            lt.cublasLtMatmulDescDestroy,
            _COMPUTE_TYPES[compute],
            DATA_TYPES[self._scale_type],
        )
        self._set_attribute = partial(_set, lt.cublasLtMatmulDescSetAttribute, self._product)
        self._set_attribute(LtMatmulDescAttribute.EPILOGUE, ctypes.c_uint32(epilogue))
        for name in self.operands.keys() & _POINTERS:  # the heuristic reads only their alignment
            self._set_attribute(_POINTERS[name], ctypes.c_void_p(self.operands[name].alignment))
        if "aux" in self.operands:
            self._set_attribute(
                LtMatmulDescAttribute.EPILOGUE_AUX_LD, ctypes.c_int64(call.c.shape[-1])
            )
        self._layouts = []
        for matrix, attribute in zip(
            (call.b, call.a), (LtMatmulDescAttribute.TRANSA, LtMatmulDescAttribute.TRANSB)
        ):
            by_rows = leading_dimension(matrix) is not None
            self._set_attribute(
                attribute, ctypes.c_int32(CublasOperation.N if by_rows else CublasOperation.T)
            )
            self._layouts.append(self._layout(matrix if by_rows else matrix.transpose()))
        self._layouts += [self._layout(call.c)] * 2
        self._choices = self._ask_heuristic(call)
        self._use_choice(0)
        self._call, self.tuning_key = call, whole

    def _use_choice(self, rank: int) -> None:
        self._choice = self._choices[rank]
        self.workspace_size = self._choice.workspaceSize

    # Only the tuner and printed plans read these two, so a plain call does not pay for them.

    @property
    def method(self) -> str:  # type: ignore[override]
        """The algorithm's number and settings. Unlike its rank, they mean the same at any size."""
        values = []
        for attribute in LtAlgoConfigAttribute:
            value = ctypes.c_uint16() if attribute in _SIXTEEN_BITS else ctypes.c_int32()
            self._lt.cublasLtMatmulAlgoConfigGetAttribute(
                self._choice.algo, attribute, ctypes.byref(value), ctypes.sizeof(value), None
            )
            values.append(value.value)
        return f"cuBLASLt {'.'.join(map(str, values))}"

    @property
    def tuning_bucket(self) -> Hashable:  # type: ignore[override]
        """Any extent can be a sequence's length, as in attention or a weight's gradient."""
        call, layouts = self._call, []
        for matrix in call.a, call.b, call.c:
            by_rows = leading_dimension(matrix)
            step = (by_rows or leading_dimension(matrix.transpose()) or 0) * matrix.dtype.itemsize
            is_aligned = step % ALIGNMENT == 0 and matrix.alignment == ALIGNMENT
            layouts.append((bool(by_rows), is_aligned, magnitudes(*matrix.shape)))
        return call.c.dtype, call.compute, self._epilogue, *layouts

    def alternatives(self, name: str | None) -> Iterator[Operation]:
        for rank in range(len(self._choices)):
            (other := copy.copy(self))._use_choice(rank)
            if name in (None, other.method):
                yield other

    def _layout(self, matrix: TensorDescriptor) -> NativeObject:
        """A row-major matrix, as the column-major transpose that its memory also is."""
        lt, (rows, columns) = self._lt, matrix.shape[-2:]
        layout = NativeObject.create(
            lt.cublasLtMatrixLayoutCreate,
            lt.cublasLtMatrixLayoutDestroy,
            *(DATA_TYPES[matrix.dtype], columns, rows, leading_dimension(matrix)),
        )
        if self.output.ndim == 3:
            describe = partial(_set, lt.cublasLtMatrixLayoutSetAttribute, layout)
            stride = matrix.strides[0] if matrix.ndim == 3 else 0
            describe(LtMatrixLayoutAttribute.BATCH_COUNT, ctypes.c_int32(self.output.shape[0]))
            describe(LtMatrixLayoutAttribute.STRIDED_BATCH_OFFSET, ctypes.c_int64(stride))
        return layout

    def _preference(self, call: Matmul) -> NativeObject:
        """What the heuristic may assume, and what it must keep to."""
        lt, limit = self._lt, call.workspace_limit
        preference = NativeObject.create(
            lt.cublasLtMatmulPreferenceCreate, lt.cublasLtMatmulPreferenceDestroy
        )
        prefer = partial(_set, lt.cublasLtMatmulPreferenceSetAttribute, preference)
        limit = _WORKSPACE_LIMIT if limit is None else min(limit, _WORKSPACE_LIMIT)
        prefer(LtMatmulPreferenceAttribute.MAX_WORKSPACE_BYTES, ctypes.c_uint64(limit))
        # The other schemes add a split product's parts in the output's type, or in any order.
        scheme = ctypes.c_uint32(LtReductionScheme.COMPUTE_TYPE)
        prefer(LtMatmulPreferenceAttribute.REDUCTION_SCHEME_MASK, scheme)
        for name, matrix in zip("ABCD", (call.b, call.a, self.operands["c"], call.c)):
            attribute = LtMatmulPreferenceAttribute[f"MIN_ALIGNMENT_{name}_BYTES"]
            prefer(attribute, ctypes.c_uint32(matrix.alignment))
        return preference

    def _ask_heuristic(self, call: Matmul) -> list[LtMatmulHeuristicResult]:
        problem = self._handle, self._product, *self._layouts, self._preference(call)
        choices, found = (LtMatmulHeuristicResult * _MOST_CHOICES)(), ctypes.c_int()
        try:
            self._lt.cublasLtMatmulAlgoGetHeuristic(*problem, _MOST_CHOICES, choices, found)
        except LibraryError as error:
            if error.status not in _REFUSALS:
                raise
        usable = [choice for choice in choices[: found.value] if not choice.state]
        if not usable:
            raise RefusedError(f"matmul: cuBLASLt has no algorithm for {call.a} @ {call.b}")
        return usable

    def task(
        self, buffers: Sequence[Buffer], workspace: Buffer | None, alpha: float, beta: float
    ) -> Task:
        scale = _half if self._scale_type.is_half else scalar_ctype(self._scale_type)
        addresses = {name: buffer.address for name, buffer in zip(self._names, buffers)}
        a, b, c = addresses["a"], addresses["b"], addresses["c"]
        pointers = [
            (_POINTERS[x], ctypes.c_void_p(at)) for x, at in addresses.items() if x in _POINTERS
        ]
        of_b, of_a, of_c, _ = self._layouts
        arguments = (
            *(self._handle, self._product),
            *(ctypes.byref(scale(alpha)), b, of_b, a, of_a),
            *(ctypes.byref(scale(beta)), c, of_c, addresses.get("d", c), of_c),
            *(self._choice.algo, workspace and workspace.address, self.workspace_size),
        )
        multiply = self._lt.cublasLtMatmul

        def run(stream: CudaStream) -> None:
            for attribute, address in pointers:
                self._set_attribute(attribute, address)
            try:
                multiply(*arguments, stream.handle)
            except LibraryError as error:
                if error.status in _REFUSALS:
                    raise RefusedError(str(error), error.status) from None
                raise

        return run


def _half(value: float) -> ctypes.c_uint16:
    return ctypes.c_uint16(int(np.float16(value).view(np.uint16)))
