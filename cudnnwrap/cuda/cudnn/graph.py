"""Describes an operation graph to cuDNN. Every graph of the product is built here."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cudnnwrap.base.descriptors import Array, Shape, TensorDescriptor, dense
from cudnnwrap.base.enums import DataType
from cudnnwrap.cuda.bindings.cudnn import (
    AttributeName,
    AttributeType,
    BackendNormFwdPhase,
    BackendNormMode,
    CudnnConvolutionMode,
    CudnnDataType,
    CudnnNanPropagation,
    CudnnPointwiseMode,
    CudnnReduceTensorOp,
    DescriptorType,
)
from cudnnwrap.cuda.bindings.library import Library
from cudnnwrap.cuda.cudnn.descriptor import DATA_TYPES, BackendDescriptor
from cudnnwrap.cuda.ownership import NativeObject

GRAPH_TYPES = DATA_TYPES | {
    DataType.BOOL: CudnnDataType.BOOLEAN,
    DataType.INT32: CudnnDataType.INT32,
    DataType.INT64: CudnnDataType.INT64,
}
_ATTRIBUTE_TYPES: dict[type, AttributeType] = {
    bool: AttributeType.BOOLEAN,
    int: AttributeType.INT64,
    float: AttributeType.FLOAT,
    CudnnDataType: AttributeType.DATA_TYPE,
    CudnnConvolutionMode: AttributeType.CONVOLUTION_MODE,
    CudnnNanPropagation: AttributeType.NAN_PROPOGATION,
    CudnnPointwiseMode: AttributeType.POINTWISE_MODE,
    CudnnReduceTensorOp: AttributeType.REDUCTION_OPERATOR_TYPE,
    BackendNormMode: AttributeType.NORM_MODE,
    BackendNormFwdPhase: AttributeType.NORM_FWD_PHASE,
}
_COMPARISONS_AND_LOGIC = range(CudnnPointwiseMode.CMP_EQ, CudnnPointwiseMode.LOGICAL_NOT + 1)


class BackendTensor(BackendDescriptor):
    """A tensor of a graph, which a variant pack knows by its `uid`."""

    uid: int
    layout: TensorDescriptor


class BackendGraph:
    """Collects tensors and operations, for a `Planner`.

    An operation writes to the tensor given as `out`, or else to a new virtual one, and returns it.
    Its arithmetic is in the type `compute`.
    """

    def __init__(self, library: Library, compute: DataType = DataType.FLOAT32) -> None:
        self.library, self.compute = library, compute
        self.operations: list[BackendDescriptor] = []
        self.buffers: dict[int, str] = {}
        """By UID, the name of the operand whose buffer holds each tensor."""
        self.scalars: dict[int, Array] = {}
        """By UID, the host memory of each tensor that is passed by value."""
        self.multiplies_float32 = False
        """Whether an engine with tensor cores would round a product's inputs to TF32."""
        self.strict_nan = False
        """Whether only the engines that promise to propagate NaN may be used."""
        self.has_convolution = False
        self.accumulated: list[BackendTensor] = []
        """The outputs that an engine adds to atomically, which are cleared before it runs."""
        self._uids = 0

    def tensor(
        self, operand: str, layout: TensorDescriptor, stored: CudnnDataType | None = None
    ) -> BackendTensor:
        """A tensor in the buffer of the call's operand of this name. Several may share one.

        `stored` replaces the layout's type by one of the same size that only cuDNN has.
        """
        tensor = self._tensor(layout, stored)
        self.buffers[tensor.uid] = operand
        return tensor

    def virtual(
        self, shape: Shape, dtype: DataType | None = None, strides: Shape | None = None
    ) -> BackendTensor:
        """An intermediate result, which has no buffer. It is row-major without `strides`."""
        layout = TensorDescriptor(shape, dtype or self.compute, strides=strides)
        return self._tensor(layout, IS_VIRTUAL=True)

    def scalar(self, value: float, ndim: int, dtype: DataType | None = None) -> BackendTensor:
        """A number that is passed by value, as a tensor of `ndim` axes of one element."""
        dtype = dtype or self.compute
        tensor = self._tensor(dense((1,) * ndim, dtype), IS_BY_VALUE=True)
        self.scalars[tensor.uid] = np.array(value, dtype.dtype)
        return tensor

    def _tensor(
        self, layout: TensorDescriptor, stored: CudnnDataType | None = None, **flags: bool
    ) -> BackendTensor:
        tensor = BackendTensor(self.library, DescriptorType.TENSOR_DESCRIPTOR)
        self._uids += 1
        tensor.uid, tensor.layout = self._uids, layout
        _fill(
            tensor,
            "TENSOR_",
            DATA_TYPE=stored or GRAPH_TYPES[layout.dtype],
            DIMENSIONS=layout.shape,
            STRIDES=layout.strides,
            UNIQUE_ID=tensor.uid,
            BYTE_ALIGNMENT=layout.alignment,
            **flags,
        )
        return tensor

    def descriptor(self, kind: str, prefix: str = "", **attributes: Any) -> BackendDescriptor:
        """A finalized CUDNN_BACKEND_<kind>_DESCRIPTOR with each CUDNN_ATTR_<prefix>_<keyword> set.

        `prefix` defaults to `kind`. A value is a descriptor, an enum, a `DataType`, a bool, an int,
        a float, or a sequence of one of these. A sequence that starts with an `AttributeType` has
        that type, as in `(AttributeType.DOUBLE, 0.5)`. None leaves the attribute unset.
        """
        descriptor = BackendDescriptor(self.library, DescriptorType[f"{kind}_DESCRIPTOR"])
        return _fill(descriptor, f"{prefix or kind}_", **attributes)

    def add(self, kind: str, prefix: str = "", **attributes: Any) -> None:
        """Add an operation of any kind. This is `descriptor` with OPERATION_ before both names."""
        names = f"OPERATION_{kind}", f"OPERATION_{prefix or kind}"
        self.operations.append(self.descriptor(*names, **attributes))

    def pointwise(
        self,
        mode: CudnnPointwiseMode,
        *inputs: BackendTensor,
        out: BackendTensor | None = None,
        **settings: Any,
    ) -> BackendTensor:
        """A function of x, then b and t if it takes them. `settings` are CUDNN_ATTR_POINTWISE_*."""
        is_logical = mode in _COMPARISONS_AND_LOGIC
        if out is None:
            shape = np.broadcast_shapes(*(each.layout.shape for each in inputs))
            full = [each.layout.order for each in inputs if each.layout.shape == shape]
            strides = dense(shape, self.compute, full[0] if full else None).strides
            out = self.virtual(shape, DataType.BOOL if is_logical else None, strides)
        settings = {"MODE": mode, "MATH_PREC": self.compute, **settings}
        operands = dict(zip(("XDESC", "BDESC", "TDESC"), inputs))
        function = self.descriptor("POINTWISE", **settings)
        self.add("POINTWISE", "", PW_DESCRIPTOR=function, YDESC=out, **operands)
        return out

    def matmul(
        self,
        a: BackendTensor,
        b: BackendTensor,
        out: BackendTensor | None = None,
        **overrides: BackendTensor | None,
    ) -> BackendTensor:
        """A product of stacks of matrices. `overrides` are GEMM_M_OVERRIDE_DESC and the like."""
        (*batch, m, _), (*other, _, n) = a.layout.shape, b.layout.shape
        out = out or self.virtual((*map(max, batch, other), m, n))
        self.multiplies_float32 |= DataType.FLOAT32 in (a.layout.dtype, b.layout.dtype)
        settings = self.descriptor("MATMUL", COMP_TYPE=self.compute)
        self.add("MATMUL", "", ADESC=a, BDESC=b, CDESC=out, DESC=settings, **overrides)
        return out

    def reduction(
        self, operator: CudnnReduceTensorOp, x: BackendTensor, out: BackendTensor
    ) -> BackendTensor:
        """Reduce the axes along which `out` has one element."""
        settings = self.descriptor("REDUCTION", OPERATOR=operator, COMP_TYPE=self.compute)
        self.add("REDUCTION", XDESC=x, YDESC=out, DESC=settings)
        return out

    def finalized(self, handle: NativeObject) -> BackendDescriptor:
        """cuDNN's operation graph of all that has been added."""
        return self.descriptor(
            "OPERATIONGRAPH", OPS=self.operations, HANDLE=(AttributeType.HANDLE, handle)
        )


def _fill(descriptor: BackendDescriptor, prefix: str, **attributes: Any) -> BackendDescriptor:
    for name, given in attributes.items():
        if given is None:
            continue
        values = list(given) if isinstance(given, Sequence) else [given]
        values = [GRAPH_TYPES[each] if isinstance(each, DataType) else each for each in values]
        if isinstance(values[0], AttributeType):
            kind = values.pop(0)
        elif isinstance(values[0], BackendDescriptor):
            kind = AttributeType.BACKEND_DESCRIPTOR
        else:
            kind = _ATTRIBUTE_TYPES[type(values[0])]
        descriptor.set(AttributeName[prefix + name], kind, *values)
    return descriptor.finalize()
