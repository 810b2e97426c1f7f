"""Sums, copies and elementwise operations on cuDNN's legacy API."""

import copy
import ctypes
from collections.abc import Iterator, Sequence

from cudnnwrap.base.descriptors import TensorDescriptor, dense
from cudnnwrap.cuda.bindings.cudnn import (
    CudnnIndicesType,
    CudnnNanPropagation,
    CudnnOpTensorOp,
    CudnnReduceTensorIndices,
    CudnnReduceTensorOp,
)
from cudnnwrap.cuda.context import scalar_ctype
from cudnnwrap.cuda.cudnn.descriptor import DATA_TYPES
from cudnnwrap.cuda.cudnn.legacy.base import (
    LegacyBase,
    LegacyCall,
    forward_arguments,
    supported,
)
from cudnnwrap.cuda.ownership import NativeObject
from cudnnwrap.library.calls.op_tensor import OpTensorForward, OpTensorOp
from cudnnwrap.library.calls.reduce_tensor import (
    ConvolutionBackwardBias,
    ReduceTensorForward,
    ReduceTensorOp,
)
from cudnnwrap.library.calls.tensors import AddTensor, TransformTensor
from cudnnwrap.library.dispatch import implements
from cudnnwrap.library.operation import Operation
from cudnnwrap.runtime.buffer import Buffer
from cudnnwrap.runtime.stream import Task

_SUMS = {ReduceTensorOp[name]: CudnnReduceTensorOp[name] for name in ("ADD", "AVG", "NORM1")}


class ArithmeticCalls(LegacyBase):
    def _in_format_of(self, model: TensorDescriptor, x: TensorDescriptor) -> NativeObject:
        """Describe the shape of x, with at least four axes, in the type and format of `model`."""
        return self._tensor(model.like(x.shape + (1,) * (4 - x.ndim)))

    @implements(AddTensor)
    def _add_tensor(self, call: AddTensor) -> Iterator[Operation]:
        x, y = call.x, call.y
        whole_or_bias = x.shape == y.shape or x.shape[1:2] == (x.size,)
        alike = y.format and x.is_dense_in(y.order)
        if supported(x, y) and 2 <= y.ndim <= 5 and whole_or_bias and alike:
            tensors = [self._in_format_of(y, d) for d in (x, y)]
            yield LegacyCall(self, call, "cudnnAddTensor", *forward_arguments(*tensors))

    @implements(TransformTensor)
    def _transform_tensor(self, call: TransformTensor) -> Iterator[Operation]:
        x, y = call.x, call.y
        no_gaps = x.is_dense and y.is_dense
        if supported(x, y) and x.dtype is y.dtype and 0 < x.ndim <= 5 and no_gaps:
            tensors = [self._tensor(dense(d.shape, d.dtype, d.order)) for d in (x, y)]
            yield LegacyCall(self, call, "cudnnTransformTensor", *forward_arguments(*tensors))

    @implements(OpTensorForward)
    def _op_tensor(self, call: OpTensorForward) -> Iterator[Operation]:
        settings, a, b = call.settings, call.a, call.b or call.a
        # cuDNN does not say how NOT is scaled, nor what MIN and MAX give if they skip NaN.
        undefined = call.skips_nan or (settings.op is OpTensorOp.NOT and settings.alpha1 != 1)
        alike = a.format and b.is_dense_in(a.order)
        if undefined or not (supported(a, b) and alike and a.ndim <= 5):
            return
        op = self._descriptor("OpTensor")
        self.core.cudnnSetOpTensorDescriptor(
            op,
            CudnnOpTensorOp[settings.op.name],
            DATA_TYPES[a.dtype.widened],
            CudnnNanPropagation.PROPAGATE_NAN,
        )
        whole, part = (self._in_format_of(a, d) for d in (a, b))
        scale = scalar_ctype(a.dtype)
        first = ctypes.byref(scale(settings.alpha1)), whole, "a"
        second = ctypes.byref(scale(settings.alpha2)), part, "b" if call.b else "a"
        operation = _OpTensor(self, call, "cudnnOpTensor", op, *first, *second, "beta", whole, "c")
        operation.takes_scaling = lambda alpha, beta: alpha == 1  # cuDNN scales only the inputs
        yield operation

    @implements(ReduceTensorForward)
    def _reduce_tensor(self, call: ReduceTensorForward) -> Iterator[Operation]:
        """Only sums: cuDNN's extremes lose infinities, and it promises nothing of overflow."""
        x, y, library = call.x, call.y, self.core
        op = _SUMS.get(call.settings.op)
        # With nothing to reduce, cuDNN has been reported to fail.
        if op is None or not (supported(x) and x.format and x.ndim <= 5 and y.size < x.size):
            return
        reduce, size = self._descriptor("ReduceTensor"), ctypes.c_size_t()
        library.cudnnSetReduceTensorDescriptor(
            reduce,
            op,
            DATA_TYPES[x.dtype.widened],
            CudnnNanPropagation.PROPAGATE_NAN,
            CudnnReduceTensorIndices.REDUCE_TENSOR_NO_INDICES,
            CudnnIndicesType["32BIT_INDICES"],
        )
        tensors = [self._in_format_of(x, d) for d in (x, y)]
        library.cudnnGetReductionWorkspaceSize(self.handle, reduce, *tensors, size)
        rest = None, 0, "workspace", size.value, *forward_arguments(*tensors)
        operation = LegacyCall(self, call, "cudnnReduceTensor", reduce, *rest)
        operation.workspace_size = size.value
        # Its header applies alpha before the reduction, and its manual after.
        operation.takes_scaling = lambda alpha, beta: alpha == 1
        yield operation

    @implements(ConvolutionBackwardBias)
    def _backward_bias(self, call: ConvolutionBackwardBias) -> Iterator[Operation]:
        if supported(call.dy):
            dy = self._by_channel(call.dy)
            db = self._tensor(dense((1, call.dy.shape[1]), call.dy.dtype))
            rest = "alpha", dy, "dy", "beta", db, "db"
            yield LegacyCall(self, call, "cudnnConvolutionBackwardBias", *rest)


class _OpTensor(LegacyCall):
    """Its arguments are the descriptor, three for each of A and B, and three for C."""

    def task(
        self, buffers: Sequence[Buffer], workspace: Buffer | None, alpha: float, beta: float
    ) -> Task:
        operation = self
        if len(buffers) == 3 and buffers[1].address == buffers[2].address:
            # cuDNN overwrites B only if that is also A. Each operation commutes, so they swap.
            operation, given = copy.copy(self), self._arguments
            operation._arguments = given[0], *given[4:7], *given[1:4], *given[7:]
        return LegacyCall.task(operation, buffers, workspace, alpha, beta)
