"""Matrix products on cuBLASLt."""

import copy
import ctypes
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from cudnnwrap.base.descriptors import TensorDescriptor
from cudnnwrap.base.enums import ActivationMode, DataType, MathType, NanPropagation
from cudnnwrap.base.errors import LibraryError
from cudnnwrap.cuda.bindings.cublaslt import (
    Compute,
    Data,
    Epilogue,
    HeuristicResult,
    LayoutAttribute,
    MatmulAttribute,
    Preference,
    Reduction,
    Transpose,
)
from cudnnwrap.cuda.bindings.library import Library
from cudnnwrap.cuda.context import Owned, scale_of
from cudnnwrap.cuda.stream import CudaStream
from cudnnwrap.library.algorithm import RefusedError
from cudnnwrap.library.calls.matmul import Matmul, leading_dimension
from cudnnwrap.library.operation import Operation
from cudnnwrap.runtime.buffer import Buffer
from cudnnwrap.runtime.runtime import Runtime
from cudnnwrap.runtime.stream import Task

_WORKSPACE_LIMIT = 32 << 20  # what NVIDIA recommends for Hopper
_MOST_CHOICES = 8
_REFUSALS = 8, 15  # CUBLAS_STATUS_ARCH_MISMATCH and CUBLAS_STATUS_NOT_SUPPORTED
DATA = {
    DataType.FLOAT16: Data.R_16F,
    DataType.BFLOAT16: Data.R_16BF,
    DataType.FLOAT32: Data.R_32F,
    DataType.FLOAT64: Data.R_64F,
}


def _set(setter: Callable[..., None], owner: Owned, attribute: int, value: Any) -> None:
    setter(owner, attribute, ctypes.byref(value), ctypes.sizeof(value))


def epilogue_of(problem: Matmul) -> Epilogue | None:
    """None where cuBLASLt has no such epilogue, or would lose a NaN in it."""
    parts, activation = [], problem.activation
    if activation:
        drops_nan = activation.nan is NanPropagation.NOT_PROPAGATE
        if activation.mode is ActivationMode.GELU_TANH:
            parts.append("GELU")
        elif activation.mode is ActivationMode.RELU and drops_nan:
            parts.append("RELU")
        else:
            return None
    if problem.bias:
        parts.append("BIAS")
    unaligned = problem.bias and problem.bias.alignment < 16
    if parts and (unaligned or problem.c.dtype is DataType.FLOAT64):
        return None
    return Epilogue["_".join(parts) or "DEFAULT"]


class LtMatmul(Operation):
    """cuBLAS is column-major, so it is asked for c.T = b.T @ a.T: its A is our b."""

    def __init__(
        self, runtime: Runtime, lt: Library, handle: Owned, problem: Matmul, epilogue: Epilogue
    ) -> None:
        super().__init__(runtime, "matmul", problem.operands)
        self._lt, self._handle = lt, handle
        dtype = problem.c.dtype
        compute = Compute.COMPUTE_64F if dtype is DataType.FLOAT64 else Compute.COMPUTE_32F
        if dtype is DataType.FLOAT32 and runtime.options.math is MathType.TF32:
            compute = Compute.COMPUTE_32F_FAST_TF32
        self._product = Owned.create(
            lt.cublasLtMatmulDescCreate, lt.cublasLtMatmulDescDestroy, compute, DATA[dtype.widened]
        )
        _set(
            lt.cublasLtMatmulDescSetAttribute,
            self._product,
            MatmulAttribute.EPILOGUE,
            ctypes.c_uint32(epilogue),
        )
        if problem.bias:  # the heuristic reads only the alignment off this
            self._point_at_bias(problem.bias.alignment)
        self._layouts = []
        for matrix, attribute in zip(
            (problem.b, problem.a), (MatmulAttribute.TRANSA, MatmulAttribute.TRANSB)
        ):
            by_rows = leading_dimension(matrix) is not None
            transpose = ctypes.c_int32(Transpose.N if by_rows else Transpose.T)
            _set(lt.cublasLtMatmulDescSetAttribute, self._product, attribute, transpose)
            self._layouts.append(self._layout(matrix if by_rows else matrix.transpose()))
        self._layouts += [self._layout(problem.c)] * 2
        self._choices = self._choose(problem)
        self._take(0)
        self.problem = repr(problem)

    def _take(self, rank: int) -> None:
        self._choice, self.method = self._choices[rank], f"cuBLASLt's choice {rank + 1}"
        self.workspace_size = self._choice.workspaceSize

    def alternatives(self, name: str | None) -> Iterator[Operation]:
        for rank in range(len(self._choices)):
            (other := copy.copy(self))._take(rank)
            if name in (None, other.method):
                yield other

    def _point_at_bias(self, address: int) -> None:
        setter = self._lt.cublasLtMatmulDescSetAttribute
        _set(setter, self._product, MatmulAttribute.BIAS_POINTER, ctypes.c_void_p(address))

    def _layout(self, matrix: TensorDescriptor) -> Owned:
        """A row-major matrix, as the column-major transpose that its memory also is."""
        lt, (rows, columns) = self._lt, matrix.shape[-2:]
        layout = Owned.create(
            lt.cublasLtMatrixLayoutCreate,
            lt.cublasLtMatrixLayoutDestroy,
            *(DATA[matrix.dtype], columns, rows, leading_dimension(matrix)),
        )
        if self.output.ndim == 3:
            setter, stride = lt.cublasLtMatrixLayoutSetAttribute, _batch_stride(matrix)
            _set(setter, layout, LayoutAttribute.BATCH_COUNT, ctypes.c_int32(self.output.shape[0]))
            _set(setter, layout, LayoutAttribute.STRIDED_BATCH_OFFSET, ctypes.c_int64(stride))
        return layout

    def _choose(self, problem: Matmul) -> list[HeuristicResult]:
        lt = self._lt
        request = Owned.create(
            lt.cublasLtMatmulPreferenceCreate, lt.cublasLtMatmulPreferenceDestroy
        )
        setter = lt.cublasLtMatmulPreferenceSetAttribute
        _set(setter, request, Preference.MAX_WORKSPACE_BYTES, ctypes.c_uint64(_WORKSPACE_LIMIT))
        # The other schemes add a split product's parts in the output's type, or in any order.
        _set(
            setter,
            request,
            Preference.REDUCTION_SCHEME_MASK,
            ctypes.c_uint32(Reduction.COMPUTE_TYPE),
        )
        for name, matrix in zip("ABCD", (problem.b, problem.a, problem.c, problem.c)):
            alignment = ctypes.c_uint32(matrix.alignment)
            _set(setter, request, Preference[f"MIN_ALIGNMENT_{name}_BYTES"], alignment)
        choices, found = (HeuristicResult * _MOST_CHOICES)(), ctypes.c_int()
        try:
            lt.cublasLtMatmulAlgoGetHeuristic(
                self._handle, self._product, *self._layouts, request, _MOST_CHOICES, choices, found
            )
        except LibraryError as error:
            if error.status not in _REFUSALS:
                raise
        usable = [choice for choice in choices[: found.value] if not choice.state]
        if not usable:
            raise RefusedError(f"matmul: cuBLASLt has no algorithm for {problem.a} @ {problem.b}")
        return usable

    def task(
        self, buffers: Sequence[Buffer], workspace: Buffer | None, alpha: float, beta: float
    ) -> Task:
        scale = scale_of(self.output.dtype)
        a, b, *bias, c = (buffer.address for buffer in buffers)
        of_b, of_a, of_c, _ = self._layouts
        arguments = (
            *(self._handle, self._product),
            *(ctypes.byref(scale(alpha)), b, of_b, a, of_a),
            *(ctypes.byref(scale(beta)), c, of_c, c, of_c),
            *(self._choice.algo, workspace and workspace.address, self.workspace_size),
        )
        multiply = self._lt.cublasLtMatmul

        def run(stream: CudaStream) -> None:
            if bias:
                self._point_at_bias(*bias)
            try:
                multiply(*arguments, stream.handle)
            except LibraryError as error:
                if error.status in _REFUSALS:
                    raise RefusedError(str(error), error.status) from None
                raise

        return run


def _batch_stride(matrix: TensorDescriptor) -> int:
    return matrix.strides[0] if matrix.ndim == 3 else 0
