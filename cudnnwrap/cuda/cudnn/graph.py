"""cuDNN's graph API: describe a convolution, ask the heuristics, filter, plan."""

from collections.abc import Iterator
from dataclasses import dataclass

from cudnnwrap.base.descriptors import TensorDescriptor, channels_last, dense
from cudnnwrap.base.enums import ActivationMode, DataType, MathType, NanPropagation, NumericalNote
from cudnnwrap.base.errors import LibraryError
from cudnnwrap.cuda.bindings.cudnn import (
    Attribute,
    Heuristic,
    Kind,
    Mode,
    Nan,
    Note,
    Pointwise,
    Status,
    Type,
)
from cudnnwrap.cuda.bindings.library import Library
from cudnnwrap.cuda.context import Context, Owned
from cudnnwrap.cuda.cudnn.descriptor import DATA, Descriptor
from cudnnwrap.cuda.cudnn.errata import faulty_engines
from cudnnwrap.library.calls.convolution import AlgorithmRequest, Convolution, Direction
from cudnnwrap.runtime.runtime import Options

UIDS = {"x": 1, "w": 2, "y": 3, "bias": 4, "product": 5, "sum": 6}

_LAST_RESORT = 0
"""In every direction, fused or not: a direct loop for any problem, without tensor cores."""
_REFUSALS = (
    Status.BAD_PARAM_MISALIGNED_POINTER,
    Status.INTERNAL_ERROR_COMPILATION_FAILED,
    Status.INTERNAL_ERROR_BAD_LAUNCH_PARAM,
)
_OUT_OF_MEMORY = (
    Status.INTERNAL_ERROR_HOST_ALLOCATION_FAILED,
    Status.INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED,
)
_OPERATIONS = {
    Direction.FORWARD: ("FORWARD", {"x": "X", "w": "W", "y": "Y"}),
    Direction.BACKWARD_DATA: ("BWD_DATA", {"x": "DX", "w": "W", "y": "DY"}),
    Direction.BACKWARD_FILTER: ("BWD_FILTER", {"x": "X", "w": "DW", "y": "DY"}),
}


def is_refusal(error: LibraryError) -> bool:
    """Whether a failure is one engine's alone, and leaves the device as it was."""
    return _category(error) == Status.NOT_SUPPORTED or error.status in _REFUSALS


def _category(error: LibraryError) -> int:
    return error.status // 1000 * 1000


@dataclass(frozen=True)
class ExecutionPlan:
    descriptor: Descriptor
    name: str
    notes: frozenset[NumericalNote]
    workspace_size: int
    last_resort: bool


@dataclass(frozen=True)
class Planner:
    library: Library
    handle: Owned
    context: Context
    options: Options

    def plans(
        self, problem: Convolution, request: AlgorithmRequest, alpha: float = 1.0, beta: float = 0.0
    ) -> Iterator[ExecutionPlan]:
        """In the heuristics' order, those that keep the handler's promises and can be built."""
        self.context.bind()
        faulty = faulty_engines(problem, self.context.capability, self.library.cudnnGetVersion())
        seen, planned, failure = set(), False, None
        for config in self._configurations(self._graph(problem, alpha, beta)):
            (engine,) = config.related(Attribute.ENGINECFG_ENGINE, Kind.ENGINE_DESCRIPTOR)
            (index,) = engine.get(Attribute.ENGINE_GLOBAL_INDEX, Type.INT64, 1)
            notes = set(engine.get(Attribute.ENGINE_NUMERICAL_NOTE, Type.NUMERICAL_NOTE, 32))
            if index in faulty or not self._keeps_promises(problem, notes):
                continue
            if (name := _name(index, config)) in seen or not request.allow(name):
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
            (size,) = plan.get(Attribute.EXECUTION_PLAN_WORKSPACE_SIZE, Type.INT64, 1)
            if request.allow(name, size):
                known = frozenset(note for note in NumericalNote if Note[note.name] in notes)
                yield ExecutionPlan(plan, name, known, size, index == _LAST_RESORT)
        if failure and not planned:
            raise LibraryError(*failure)

    def _build(self, config: Descriptor) -> Descriptor:
        self.context.bind()
        plan = Descriptor(self.library, Kind.EXECUTION_PLAN_DESCRIPTOR, self.context)
        plan.set(Attribute.EXECUTION_PLAN_HANDLE, Type.HANDLE, self.handle)
        plan.refer(Attribute.EXECUTION_PLAN_ENGINE_CONFIG, config)
        return plan.finalize()

    def _keeps_promises(self, problem: Convolution, notes: set[int]) -> bool:
        banned = {Note.DOWN_CONVERT_INPUTS, Note.REDUCED_PRECISION_REDUCTION}
        exact = problem.x.dtype is DataType.FLOAT32 and self.options.math is not MathType.TF32
        if exact and Note.FULL_PRECISION_MATH not in notes:
            banned.add(Note.TENSOR_CORE)  # on float32, tensor cores otherwise mean TF32
        if self.options.deterministic:
            banned.add(Note.NONDETERMINISTIC)
        fused = problem.activation
        keeps_nan = (
            fused and fused.mode is ActivationMode.RELU and fused.nan is NanPropagation.PROPAGATE
        )
        return not notes & banned and (Note.STRICT_NAN_PROP in notes or not keeps_nan)

    def _configurations(self, graph: Descriptor) -> Iterator[Descriptor]:
        for mode in (Heuristic.A, Heuristic.FALLBACK):
            heuristic = Descriptor(self.library, Kind.ENGINEHEUR_DESCRIPTOR)
            heuristic.refer(Attribute.ENGINEHEUR_OPERATION_GRAPH, graph)
            heuristic.set(Attribute.ENGINEHEUR_MODE, Type.HEUR_MODE, mode)
            try:
                heuristic.finalize()
                yield from heuristic.related(
                    Attribute.ENGINEHEUR_RESULTS, Kind.ENGINECFG_DESCRIPTOR
                )
            except LibraryError as error:
                if _category(error) != Status.NOT_SUPPORTED:
                    raise

    def _graph(self, problem: Convolution, alpha: float, beta: float) -> Descriptor:
        infix, roles = _OPERATIONS[problem.direction]
        kind = Kind[f"OPERATION_CONVOLUTION_{problem.direction.name}_DESCRIPTOR"]
        prefix = f"OPERATION_CONVOLUTION_{infix}_"
        scale = Type.DOUBLE if problem.x.dtype is DataType.FLOAT64 else Type.FLOAT
        operation = Descriptor(self.library, kind)
        layouts = {name: getattr(problem, name) for name in roles}
        last = all(layout.lies_in(channels_last(layout.ndim)) for layout in layouts.values())
        tensors = {name: self._tensor(name, layout, last) for name, layout in layouts.items()}
        later = self._epilogue(problem, tensors, last) if problem.activation else []
        for name, role in roles.items():
            operation.refer(Attribute[prefix + role], tensors[name])
        operation.refer(Attribute[prefix + "CONV_DESC"], self._settings(problem))
        operation.set(Attribute[prefix + "ALPHA"], scale, alpha)
        operation.set(Attribute[prefix + "BETA"], scale, beta)
        graph = Descriptor(self.library, Kind.OPERATIONGRAPH_DESCRIPTOR)
        graph.set(
            Attribute.OPERATIONGRAPH_OPS, Type.BACKEND_DESCRIPTOR, operation.finalize(), *later
        )
        graph.set(Attribute.OPERATIONGRAPH_HANDLE, Type.HANDLE, self.handle)
        return graph.finalize()

    def _epilogue(
        self, problem: Convolution, tensors: dict[str, Descriptor], last: bool
    ) -> list[Descriptor]:
        """The operations that add the bias and apply ReLU. The convolution's y becomes virtual."""
        assert problem.activation
        y, result = problem.y, tensors["y"]
        between = dense(y.shape, y.dtype.widened, y.order)
        bias = self._tensor("bias", y.like((1, y.shape[1], *[1] * (y.ndim - 2))), last)
        tensors["y"] = self._tensor("product", between, last)
        if problem.activation.mode is ActivationMode.IDENTITY:
            return [self._pointwise(problem, Pointwise.ADD, X=tensors["y"], B=bias, Y=result)]
        total = self._tensor("sum", between, last)
        return [
            self._pointwise(problem, Pointwise.ADD, X=tensors["y"], B=bias, Y=total),
            self._pointwise(problem, Pointwise.RELU_FWD, X=total, Y=result),
        ]

    def _pointwise(
        self, problem: Convolution, mode: Pointwise, **tensors: Descriptor
    ) -> Descriptor:
        assert problem.activation
        settings = Descriptor(self.library, Kind.POINTWISE_DESCRIPTOR)
        settings.set(Attribute.POINTWISE_MODE, Type.POINTWISE_MODE, mode)
        settings.set(Attribute.POINTWISE_MATH_PREC, Type.DATA_TYPE, DATA[problem.y.dtype.widened])
        if mode is Pointwise.RELU_FWD:
            nan = Nan[f"{problem.activation.nan.name}_NAN"]
            settings.set(Attribute.POINTWISE_NAN_PROPAGATION, Type.NAN_PROPOGATION, nan)
        operation = Descriptor(self.library, Kind.OPERATION_POINTWISE_DESCRIPTOR)
        operation.refer(Attribute.OPERATION_POINTWISE_PW_DESCRIPTOR, settings.finalize())
        for role, tensor in tensors.items():
            operation.refer(Attribute[f"OPERATION_POINTWISE_{role}DESC"], tensor)
        return operation.finalize()

    def _tensor(self, name: str, given: TensorDescriptor, prefer_last: bool) -> Descriptor:
        # cuDNN wants two spatial axes or more, and reads the format off even the moot strides.
        # Its depthwise engines take a 1-D convolution as one row, and not as one column.
        shape = (*given.shape[:2], 1, given.shape[2]) if given.ndim == 3 else given.shape
        first = not prefer_last and given.lies_in(tuple(range(given.ndim)))
        strides = dense(shape, given.dtype, None if first else channels_last(len(shape))).strides
        tensor = Descriptor(self.library, Kind.TENSOR_DESCRIPTOR)
        tensor.set(Attribute.TENSOR_DATA_TYPE, Type.DATA_TYPE, DATA[given.dtype])
        tensor.set(Attribute.TENSOR_DIMENSIONS, Type.INT64, *shape)
        tensor.set(Attribute.TENSOR_STRIDES, Type.INT64, *strides)
        tensor.set(Attribute.TENSOR_UNIQUE_ID, Type.INT64, UIDS[name])
        tensor.set(Attribute.TENSOR_BYTE_ALIGNMENT, Type.INT64, given.alignment)
        tensor.set(Attribute.TENSOR_IS_VIRTUAL, Type.BOOLEAN, name in ("product", "sum"))
        return tensor.finalize()

    def _settings(self, problem: Convolution) -> Descriptor:
        given, extra = problem.settings, int(problem.x.ndim == 3)
        before, after = zip(*[(0, 0)] * extra, *given.padding)
        settings = Descriptor(self.library, Kind.CONVOLUTION_DESCRIPTOR)
        settings.set(Attribute.CONVOLUTION_COMP_TYPE, Type.DATA_TYPE, DATA[problem.x.dtype.widened])
        settings.set(Attribute.CONVOLUTION_CONV_MODE, Type.CONVOLUTION_MODE, Mode[given.mode.name])
        settings.set(Attribute.CONVOLUTION_SPATIAL_DIMS, Type.INT64, len(before))
        settings.set(Attribute.CONVOLUTION_PRE_PADDINGS, Type.INT64, *before)
        settings.set(Attribute.CONVOLUTION_POST_PADDINGS, Type.INT64, *after)
        settings.set(Attribute.CONVOLUTION_FILTER_STRIDES, Type.INT64, *[1] * extra, *given.stride)
        settings.set(Attribute.CONVOLUTION_DILATIONS, Type.INT64, *[1] * extra, *given.dilation)
        return settings.finalize()


def _name(index: int, config: Descriptor) -> str:
    """An engine's number and its knobs' values, which identify it within one cuDNN version."""
    knobs = sorted(
        knob.get(Attribute.KNOB_CHOICE_KNOB_TYPE, Type.KNOB_TYPE, 1)
        + knob.get(Attribute.KNOB_CHOICE_KNOB_VALUE, Type.INT64, 1)
        for knob in config.related(Attribute.ENGINECFG_KNOB_CHOICES, Kind.KNOB_CHOICE_DESCRIPTOR)
    )
    return " ".join([f"engine {index}", *(f"k{knob}={value}" for knob, value in knobs)])
