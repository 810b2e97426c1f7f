"""The `cudnn` handle: convolutions on the graph API, and the other calls on the legacy API."""

import ctypes
import math
from collections.abc import Hashable, Iterator
from dataclasses import replace

from cudnnwrap.base.descriptors import ALIGNMENT, dense
from cudnnwrap.base.enums import ActivationMode, DataType, MathType
from cudnnwrap.cuda.bindings.cudnn import AttributeName, AttributeType, DescriptorType
from cudnnwrap.cuda.bindings.library import Library
from cudnnwrap.cuda.context import Context
from cudnnwrap.cuda.cudnn import attention
from cudnnwrap.cuda.cudnn.convolution import CudnnConvolution, convolution_plans
from cudnnwrap.cuda.cudnn.ctc import CTCCalls
from cudnnwrap.cuda.cudnn.descriptor import BackendDescriptor
from cudnnwrap.cuda.cudnn.fallback import Fallback
from cudnnwrap.cuda.cudnn.graph_calls import GraphCalls
from cudnnwrap.cuda.cudnn.legacy.calls import LegacyCalls
from cudnnwrap.cuda.cudnn.planner import Planner
from cudnnwrap.cuda.cudnn.rnn import RNNCalls
from cudnnwrap.cuda.cudnn.schedules import CudaSchedules
from cudnnwrap.cuda.cudnn.uneven_padding import evenly_padded, is_uneven
from cudnnwrap.cuda.epilogues import GenericEpilogues
from cudnnwrap.cuda.ownership import LibraryHandle
from cudnnwrap.library.autotune import magnitudes
from cudnnwrap.library.calls.attention import AttentionCall
from cudnnwrap.library.calls.call import CallSpec, TunableCall
from cudnnwrap.library.calls.convolution import Convolution
from cudnnwrap.library.dispatch import implements
from cudnnwrap.library.handles.cublas import Cublas
from cudnnwrap.library.handles.cudnn.handle import Cudnn
from cudnnwrap.library.handles.kernels import Kernels
from cudnnwrap.library.operation import Operation
from cudnnwrap.library.pipeline import IN_FLOAT32, in_float32
from cudnnwrap.library.ranking import tensor_cores_first
from cudnnwrap.library.request import ANY_ALGORITHM
from cudnnwrap.runtime.runtime import Runtime


class CudaCudnn(Cudnn):
    epilogues = ActivationMode.IDENTITY, ActivationMode.RELU

    def __init__(
        self,
        runtime: Runtime,
        kernels: Kernels,
        cublas: Cublas,
        context: Context,
        library: Library,
    ) -> None:
        super().__init__(runtime, kernels, cublas)
        handle = LibraryHandle.create(
            library.cudnnCreate, context.waiting_destructor(library.cudnnDestroy)
        )
        self._planner = Planner(library, handle, context, runtime.options)
        self._legacy = LegacyCalls(runtime, library, handle)
        self._providers += [
            GenericEpilogues(kernels),
            self._legacy,
            RNNCalls(runtime, library, handle, self._legacy, context.capability),
            CTCCalls(runtime, library, handle),
            GraphCalls(runtime, self._planner),
            attention.CudaAttention(self._planner, kernels, cublas),
            CudaSchedules(self),
        ]
        self._refused: set[tuple[Hashable, str]] = set()
        """Each call and algorithm that cuDNN has planned, and then would not run."""

    def _native_handle(self) -> int:
        return self._planner.handle.value

    def _choose(self, call: CallSpec) -> Operation:
        self._planner.context.bind()
        operation = super()._choose(call)
        if isinstance(call, Convolution):
            operation.tuning_bucket = _tuning_bucket(call)
        elif isinstance(call, AttentionCall):
            operation.tuning_bucket = attention.tuning_bucket(call)
        return operation

    def _candidates(self, call: CallSpec) -> Iterator[Operation]:
        found = super()._candidates(call)
        if not isinstance(call, TunableCall):
            return found
        key = call.with_request(ANY_ALGORITHM)
        return (each for each in found if (key, each.method) not in self._refused)

    def _with_fallback(self, first: Operation, call: TunableCall) -> Operation:
        def candidates() -> Iterator[Operation]:
            yield from call.request.ranked(self._candidates(call))

        return Fallback(first, candidates, self._refused, call.with_request(ANY_ALGORITHM))

    @implements(Convolution)
    def _convolutions(self, call: Convolution) -> Iterator[Operation]:
        if is_uneven(call):
            yield from evenly_padded(call, self._convolutions, self._prepare)
            return
        # A fused engine accepts less alignment when it plans, and refuses it when it runs.
        aligned = all(layout.alignment == ALIGNMENT for layout in call.operands.values())
        if call.activation and not (aligned and call.activation.mode in self.epilogues):
            return
        engines: Iterator[Operation] = (
            CudnnConvolution(self._runtime, call, self._planner, plan)
            for plan in convolution_plans(self._planner, call)
        )
        if aligned and self._suits_tensor_cores(call):
            engines = tensor_cores_first(engines)
        if first := next(engines, None):
            yield first
            yield from engines
        elif call.x.dtype.is_half and not call.activation:
            yield from self._in_float32(call)

    def _suits_tensor_cores(self, call: Convolution) -> bool:
        """Whether they are allowed, and the channels fill their 16-byte loads."""
        dtype, options = call.x.dtype, self._runtime.options
        allowed = dtype.is_half or (dtype is DataType.FLOAT32 and options.math is MathType.TF32)
        filled = all(count * dtype.itemsize % 16 == 0 for count in call.w.shape[:2])
        return allowed and filled and call.settings.groups == 1

    def _in_float32(self, call: Convolution) -> Iterator[Operation]:
        """For a half type that no engine takes, such as bfloat16 before Ampere."""
        x, w, y = (dense(d.shape, DataType.FLOAT32, d.order) for d in (call.x, call.w, call.y))
        request = call.request.without_suffix(IN_FLOAT32)
        for product in self._convolutions(replace(call, x=x, w=w, y=y).with_request(request)):
            yield in_float32(call, product, self._prepare)

    def seed(self, seed: int) -> None:
        super().seed(seed)
        self._legacy.seed(self._seed)

    def device_properties(self) -> str:
        """cuDNN's description of the GPU as JSON, with which it can plan where there is none."""
        self._runtime.check_open()
        properties = BackendDescriptor(self._planner.library, DescriptorType.DEVICEPROP_DESCRIPTOR)
        properties.set(AttributeName.DEVICEPROP_HANDLE, AttributeType.HANDLE, self._planner.handle)
        text = properties.finalize().get(
            AttributeName.DEVICEPROP_JSON_REPRESENTATION, AttributeType.CHAR, 1 << 16
        )
        return ctypes.string_at(text).decode()

    def close(self) -> None:
        super().close()
        self._legacy.close()
        self._planner.handle.close()


def _tuning_bucket(call: Convolution) -> Hashable:
    """All of a call but its batch and its image's size, of which only the magnitudes count."""
    x, y = call.x, call.y
    sizes = magnitudes(x.shape[0], math.prod(x.shape[2:]))
    layouts = x.order, x.alignment, y.order, y.alignment
    return call.direction, call.settings, call.w, call.activation, call.request, layouts, sizes
