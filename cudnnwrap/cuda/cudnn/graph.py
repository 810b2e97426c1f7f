"""cuDNN's graph API: describe a convolution, ask the heuristics, filter, plan."""

from collections.abc import Iterator
from dataclasses import dataclass

from cudnnwrap.base.descriptors import TensorDescriptor, channels_last, dense
from cudnnwrap.base.enums import ActivationMode, DataType, MathType, NanPropagation, NumericalNote
from cudnnwrap.base.errors import LibraryError
from cudnnwrap.cuda.bindings.cudnn import (
    AttributeName,
    AttributeType,
    BackendHeurMode,
    BackendNumericalNote,
    CudnnConvolutionMode,
    CudnnNanPropagation,
    CudnnPointwiseMode,
    CudnnStatus,
    DescriptorType,
)
from cudnnwrap.cuda.bindings.library import Library
from cudnnwrap.cuda.context import Context, NativeObject
from cudnnwrap.cuda.cudnn.descriptor import DATA_TYPES, BackendDescriptor
from cudnnwrap.cuda.cudnn.errata import faulty_engines
from cudnnwrap.library.calls.convolution import Convolution, Direction
from cudnnwrap.runtime.runtime import HandlerOptions

UIDS = {"x": 1, "w": 2, "y": 3, "bias": 4, "product": 5, "sum": 6}
"""The unique ID of each tensor in a graph. The last two are virtual: they have no buffer."""

_MOST_NOTES = 32  # more than cuDNN defines
_USUAL_KNOBS, _MOST_KNOBS = 16, 64
"""Room for an engine's knobs, at first and if that fills up. cuDNN does not tell their number."""
_FIRST_CONFIGURATIONS = 8
"""One of these is usually taken, and the heuristics need several times as long to list them all."""
_LAST_RESORT = 0
"""The engine that takes any problem, fused or not: a direct loop without tensor cores."""
_REFUSALS = (
    CudnnStatus.BAD_PARAM_MISALIGNED_POINTER,
    CudnnStatus.INTERNAL_ERROR_COMPILATION_FAILED,
    CudnnStatus.INTERNAL_ERROR_BAD_LAUNCH_PARAM,
)
_OUT_OF_MEMORY = (
    CudnnStatus.INTERNAL_ERROR_HOST_ALLOCATION_FAILED,
    CudnnStatus.INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED,
)
_OPERATIONS = {
    Direction.FORWARD: ("FORWARD", {"x": "X", "w": "W", "y": "Y"}),
    Direction.BACKWARD_DATA: ("BWD_DATA", {"x": "DX", "w": "W", "y": "DY"}),
    Direction.BACKWARD_FILTER: ("BWD_FILTER", {"x": "X", "w": "DW", "y": "DY"}),
}
"""How cuDNN's attribute names spell each direction, and its operands."""


def is_refusal(error: LibraryError) -> bool:
    """Whether a failure is one engine's alone, and leaves the device as it was."""
    return _category(error) == CudnnStatus.NOT_SUPPORTED or error.status in _REFUSALS


def _category(error: LibraryError) -> int:
    return error.status // 1000 * 1000


@dataclass(frozen=True)
class ExecutionPlan:
    """An engine configuration that cuDNN has built, and that is ready to run."""

    descriptor: BackendDescriptor
    name: str
    notes: frozenset[NumericalNote]
    workspace_size: int
    last_resort: bool


@dataclass(frozen=True)
class Planner:
    """Turns a convolution into execution plans, one for each engine configuration."""

    library: Library
    handle: NativeObject
    context: Context
    options: HandlerOptions

    def plans(
        self, call: Convolution, alpha: float = 1.0, beta: float = 0.0
    ) -> Iterator[ExecutionPlan]:
        """In the heuristics' order, those that build and that the options and request allow."""
        self.context.bind()
        faulty = faulty_engines(call, self.context.capability, self.library.cudnnGetVersion())
        seen, planned, failure = set(), False, None
        for config in self._configurations(call, self._graph(call, alpha, beta)):
            (engine,) = config.related(
                AttributeName.ENGINECFG_ENGINE, DescriptorType.ENGINE_DESCRIPTOR
            )
            (index,) = engine.get(AttributeName.ENGINE_GLOBAL_INDEX, AttributeType.INT64, 1)
            notes = set(
                engine.get(
                    AttributeName.ENGINE_NUMERICAL_NOTE, AttributeType.NUMERICAL_NOTE, _MOST_NOTES
                )
            )
            if index in faulty or not self._is_accurate(call, notes):
                continue
            name = _name(index, config)
            if name in seen or not call.request.allows(name):
                continue
            seen.add(name)
            try:
                plan = self._build(config)
            except LibraryError as error:  # the heuristics only guess that an engine fits
                if error.status in _OUT_OF_MEMORY:
                    raise
                # If no other engine plans either, the fault was not this one's.
                if not is_refusal(error):
                    failure = str(error), error.status
                continue
            planned = True
            (size,) = plan.get(AttributeName.EXECUTION_PLAN_WORKSPACE_SIZE, AttributeType.INT64, 1)
            if call.request.allows(name, size):
                known = frozenset(
                    note for note in NumericalNote if BackendNumericalNote[note.name] in notes
                )
                yield ExecutionPlan(plan, name, known, size, index == _LAST_RESORT)
        if failure and not planned:
            raise LibraryError(*failure)

    def _build(self, config: BackendDescriptor) -> BackendDescriptor:
        self.context.bind()
        plan = BackendDescriptor(
            self.library, DescriptorType.EXECUTION_PLAN_DESCRIPTOR, self.context
        )
        plan.set(AttributeName.EXECUTION_PLAN_HANDLE, AttributeType.HANDLE, self.handle)
        plan.refer(AttributeName.EXECUTION_PLAN_ENGINE_CONFIG, config)
        return plan.finalize()

    def _is_true_float32(self, call: Convolution) -> bool:
        return call.x.dtype is DataType.FLOAT32 and self.options.math is not MathType.TF32

    def _is_accurate(self, call: Convolution, notes: set[int]) -> bool:
        """Whether an engine with these notes has the precision, determinism and NaN asked for."""
        banned = {
            BackendNumericalNote.DOWN_CONVERT_INPUTS,
            BackendNumericalNote.REDUCED_PRECISION_REDUCTION,
        }
        if self._is_true_float32(call) and BackendNumericalNote.FULL_PRECISION_MATH not in notes:
            banned.add(BackendNumericalNote.TENSOR_CORE)  # which on float32 would mean TF32
        if self.options.deterministic:
            banned.add(BackendNumericalNote.NONDETERMINISTIC)
        fused = call.activation
        keeps_nan = (
            fused and fused.mode is ActivationMode.RELU and fused.nan is NanPropagation.PROPAGATE
        )
        return not notes & banned and (
            BackendNumericalNote.STRICT_NAN_PROP in notes or not keeps_nan
        )

    def _configurations(
        self, call: Convolution, graph: BackendDescriptor
    ) -> Iterator[BackendDescriptor]:
        """Ask the main heuristic for engine configurations, and then the fallback one."""
        # For float32 the list starts with engines that round to TF32, which are passed over.
        few = 0 if self._is_true_float32(call) else _FIRST_CONFIGURATIONS
        for mode in (BackendHeurMode.A, BackendHeurMode.FALLBACK):
            heuristic = BackendDescriptor(self.library, DescriptorType.ENGINEHEUR_DESCRIPTOR)
            heuristic.refer(AttributeName.ENGINEHEUR_OPERATION_GRAPH, graph)
            heuristic.set(AttributeName.ENGINEHEUR_MODE, AttributeType.HEUR_MODE, mode)
            try:
                heuristic.finalize()
                results = AttributeName.ENGINEHEUR_RESULTS
                kind = DescriptorType.ENGINECFG_DESCRIPTOR
                yield from (first := heuristic.related(results, kind, few))
                if len(first) == few:
                    rest = heuristic.related(results, kind, heuristic.count(results))
                    yield from rest[few:]
            except LibraryError as error:
                if _category(error) != CudnnStatus.NOT_SUPPORTED:
                    raise

    def _graph(self, call: Convolution, alpha: float, beta: float) -> BackendDescriptor:
        infix, roles = _OPERATIONS[call.direction]
        kind = DescriptorType[f"OPERATION_CONVOLUTION_{call.direction.name}_DESCRIPTOR"]
        prefix = f"OPERATION_CONVOLUTION_{infix}_"
        scale = AttributeType.DOUBLE if call.x.dtype is DataType.FLOAT64 else AttributeType.FLOAT
        operation = BackendDescriptor(self.library, kind)
        layouts = {name: getattr(call, name) for name in roles}
        nhwc = all(layout.is_dense_in(channels_last(layout.ndim)) for layout in layouts.values())
        tensors = {name: self._tensor(name, layout, nhwc) for name, layout in layouts.items()}
        epilogue = self._epilogue(call, tensors, nhwc) if call.activation else []
        for name, role in roles.items():
            operation.refer(AttributeName[prefix + role], tensors[name])
        operation.refer(AttributeName[prefix + "CONV_DESC"], self._settings(call))
        operation.set(AttributeName[prefix + "ALPHA"], scale, alpha)
        operation.set(AttributeName[prefix + "BETA"], scale, beta)
        graph = BackendDescriptor(self.library, DescriptorType.OPERATIONGRAPH_DESCRIPTOR)
        graph.set(
            AttributeName.OPERATIONGRAPH_OPS,
            AttributeType.BACKEND_DESCRIPTOR,
            operation.finalize(),
            *epilogue,
        )
        graph.set(AttributeName.OPERATIONGRAPH_HANDLE, AttributeType.HANDLE, self.handle)
        return graph.finalize()

    def _epilogue(
        self, call: Convolution, tensors: dict[str, BackendDescriptor], nhwc: bool
    ) -> list[BackendDescriptor]:
        """The operations that add the bias and apply ReLU. The convolution's y becomes virtual."""
        assert call.activation
        y, result = call.y, tensors["y"]
        between = dense(y.shape, y.dtype.widened, y.order)
        bias = self._tensor("bias", y.like((1, y.shape[1], *[1] * (y.ndim - 2))), nhwc)
        tensors["y"] = self._tensor("product", between, nhwc)
        if call.activation.mode is ActivationMode.IDENTITY:
            return [self._pointwise(call, CudnnPointwiseMode.ADD, X=tensors["y"], B=bias, Y=result)]
        total = self._tensor("sum", between, nhwc)
        return [
            self._pointwise(call, CudnnPointwiseMode.ADD, X=tensors["y"], B=bias, Y=total),
            self._pointwise(call, CudnnPointwiseMode.RELU_FWD, X=total, Y=result),
        ]

    def _pointwise(
        self, call: Convolution, mode: CudnnPointwiseMode, **tensors: BackendDescriptor
    ) -> BackendDescriptor:
        assert call.activation
        settings = BackendDescriptor(self.library, DescriptorType.POINTWISE_DESCRIPTOR)
        settings.set(AttributeName.POINTWISE_MODE, AttributeType.POINTWISE_MODE, mode)
        settings.set(
            AttributeName.POINTWISE_MATH_PREC,
            AttributeType.DATA_TYPE,
            DATA_TYPES[call.y.dtype.widened],
        )
        if mode is CudnnPointwiseMode.RELU_FWD:
            nan = CudnnNanPropagation[f"{call.activation.nan.name}_NAN"]
            settings.set(
                AttributeName.POINTWISE_NAN_PROPAGATION, AttributeType.NAN_PROPOGATION, nan
            )
        operation = BackendDescriptor(self.library, DescriptorType.OPERATION_POINTWISE_DESCRIPTOR)
        operation.refer(AttributeName.OPERATION_POINTWISE_PW_DESCRIPTOR, settings.finalize())
        for role, tensor in tensors.items():
            operation.refer(AttributeName[f"OPERATION_POINTWISE_{role}DESC"], tensor)
        return operation.finalize()

    def _tensor(self, name: str, given: TensorDescriptor, prefer_nhwc: bool) -> BackendDescriptor:
        # cuDNN wants two spatial axes or more, and infers the format from all strides, even those
        # of axes of one element.
        # Its depthwise engines take a 1-D convolution as one row, and not as one column.
        shape = (*given.shape[:2], 1, given.shape[2]) if given.ndim == 3 else given.shape
        nchw = not prefer_nhwc and given.is_dense_in(tuple(range(given.ndim)))
        strides = dense(shape, given.dtype, None if nchw else channels_last(len(shape))).strides
        tensor = BackendDescriptor(self.library, DescriptorType.TENSOR_DESCRIPTOR)
        tensor.set(AttributeName.TENSOR_DATA_TYPE, AttributeType.DATA_TYPE, DATA_TYPES[given.dtype])
        tensor.set(AttributeName.TENSOR_DIMENSIONS, AttributeType.INT64, *shape)
        tensor.set(AttributeName.TENSOR_STRIDES, AttributeType.INT64, *strides)
        tensor.set(AttributeName.TENSOR_UNIQUE_ID, AttributeType.INT64, UIDS[name])
        tensor.set(AttributeName.TENSOR_BYTE_ALIGNMENT, AttributeType.INT64, given.alignment)
        tensor.set(
            AttributeName.TENSOR_IS_VIRTUAL, AttributeType.BOOLEAN, name in ("product", "sum")
        )
        return tensor.finalize()

    def _settings(self, call: Convolution) -> BackendDescriptor:
        given = call.settings
        padding, stride, dilation = given.padding, given.stride, given.dilation
        if call.x.ndim == 3:  # `_tensor` gives it a height of one
            padding, stride, dilation = ((0, 0), *padding), (1, *stride), (1, *dilation)
        before, after = zip(*padding)
        settings = BackendDescriptor(self.library, DescriptorType.CONVOLUTION_DESCRIPTOR)
        settings.set(
            AttributeName.CONVOLUTION_COMP_TYPE,
            AttributeType.DATA_TYPE,
            DATA_TYPES[call.x.dtype.widened],
        )
        settings.set(
            AttributeName.CONVOLUTION_CONV_MODE,
            AttributeType.CONVOLUTION_MODE,
            CudnnConvolutionMode[given.mode.name],
        )
        settings.set(AttributeName.CONVOLUTION_SPATIAL_DIMS, AttributeType.INT64, len(before))
        settings.set(AttributeName.CONVOLUTION_PRE_PADDINGS, AttributeType.INT64, *before)
        settings.set(AttributeName.CONVOLUTION_POST_PADDINGS, AttributeType.INT64, *after)
        settings.set(AttributeName.CONVOLUTION_FILTER_STRIDES, AttributeType.INT64, *stride)
        settings.set(AttributeName.CONVOLUTION_DILATIONS, AttributeType.INT64, *dilation)
        return settings.finalize()


def _name(index: int, config: BackendDescriptor) -> str:
    """An engine's number and its knobs' values, which identify it within one cuDNN version."""
    for room in _USUAL_KNOBS, _MOST_KNOBS:
        choices = config.related(
            AttributeName.ENGINECFG_KNOB_CHOICES, DescriptorType.KNOB_CHOICE_DESCRIPTOR, room
        )
        if len(choices) < room:
            break
    knobs = sorted(
        knob.get(AttributeName.KNOB_CHOICE_KNOB_TYPE, AttributeType.KNOB_TYPE, 1)
        + knob.get(AttributeName.KNOB_CHOICE_KNOB_VALUE, AttributeType.INT64, 1)
        for knob in choices
    )
    return " ".join([f"engine {index}", *(f"k{knob}={value}" for knob, value in knobs)])
