"""cuDNN's graph API: describe a convolution, ask the heuristics, filter, plan."""

import ctypes
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from cudnnwrap.core.convolution import Convolution, Direction
from cudnnwrap.core.descriptors import TensorDescriptor, channels_last, dense
from cudnnwrap.core.enums import DataType, MathType
from cudnnwrap.core.errors import LibraryError
from cudnnwrap.core.runtime import Options
from cudnnwrap.cuda.bindings.cudnn import Attribute, Data, Heuristic, Kind, Mode, Note, Type
from cudnnwrap.cuda.bindings.library import Library
from cudnnwrap.cuda.context import Context, Owned

UIDS = {"x": 1, "w": 2, "y": 3}

DATA = {
    DataType.FLOAT16: Data.HALF,
    DataType.BFLOAT16: Data.BFLOAT16,
    DataType.FLOAT32: Data.FLOAT,
    DataType.FLOAT64: Data.DOUBLE,
}
_ELEMENTS: dict[Type, Any] = {
    Type.HANDLE: ctypes.c_void_p,
    Type.VOID_PTR: ctypes.c_void_p,
    Type.BACKEND_DESCRIPTOR: ctypes.c_void_p,
    Type.INT64: ctypes.c_int64,
    Type.FLOAT: ctypes.c_float,
    Type.DOUBLE: ctypes.c_double,
    Type.CHAR: ctypes.c_char,
}
"""Every other type is a C enum."""
_OPERATIONS = {
    Direction.FORWARD: ("FORWARD", {"x": "X", "w": "W", "y": "Y"}),
    Direction.BACKWARD_DATA: ("BWD_DATA", {"x": "DX", "w": "W", "y": "DY"}),
    Direction.BACKWARD_FILTER: ("BWD_FILTER", {"x": "X", "w": "DW", "y": "DY"}),
}


class Descriptor(Owned):
    """A backend descriptor. It keeps the descriptors that it refers to."""

    def __init__(self, library: Library, kind: Kind, context: Context | None = None) -> None:
        value, destroy = ctypes.c_void_p(), library.cudnnBackendDestroyDescriptor
        library.cudnnBackendCreateDescriptor(kind, ctypes.byref(value))
        self.library = library
        self.parts: list[Owned] = []
        super().__init__(
            value.value, context.when_idle(destroy) if context else destroy, self.parts
        )

    def set(self, attribute: Attribute, type: Type, *values: Any) -> None:
        self.parts += [value for value in values if isinstance(value, Owned)]
        plain = [value.value if isinstance(value, Owned) else value for value in values]
        array = (_ELEMENTS.get(type, ctypes.c_int) * len(plain))(*plain)
        self.library.cudnnBackendSetAttribute(self, attribute, type, len(plain), array)

    def refer(self, attribute: Attribute, other: "Descriptor") -> None:
        self.set(attribute, Type.BACKEND_DESCRIPTOR, other)

    def finalize(self) -> "Descriptor":
        self.library.cudnnBackendFinalize(self)
        return self

    def get(self, attribute: Attribute, type: Type, most: int, given: Sequence[int] = ()) -> Any:
        array, count = (_ELEMENTS.get(type, ctypes.c_int) * most)(*given), ctypes.c_int64()
        self.library.cudnnBackendGetAttribute(self, attribute, type, most, count, array)
        return array[: min(count.value, most)]

    def related(self, attribute: Attribute, kind: Kind, most: int) -> list["Descriptor"]:
        """An attribute that holds descriptors: cuDNN fills in those that it is given."""
        blanks = [Descriptor(self.library, kind) for _ in range(most)]
        for blank in blanks:
            blank.parts.append(self)
        filled = self.get(attribute, Type.BACKEND_DESCRIPTOR, most, [b.value for b in blanks])
        return blanks[: len(filled)]


@dataclass(frozen=True)
class ExecutionPlan:
    descriptor: Descriptor
    engine: int
    notes: frozenset[int]
    workspace_size: int


@dataclass(frozen=True)
class Planner:
    library: Library
    handle: Owned
    context: Context
    options: Options

    def best(self, problem: Convolution, alpha: float, beta: float) -> ExecutionPlan:
        """The heuristics' first choice that keeps the handler's promises and can be built."""
        self.context.bind()
        graph = self._graph(problem, alpha, beta)
        banned, failure = self._banned_notes(problem.x.dtype), ""
        for config in self._configurations(graph):
            (engine,) = config.related(Attribute.ENGINECFG_ENGINE, Kind.ENGINE_DESCRIPTOR, 1)
            notes = frozenset(engine.get(Attribute.ENGINE_NUMERICAL_NOTE, Type.NUMERICAL_NOTE, 32))
            if notes & banned:
                continue
            plan = Descriptor(self.library, Kind.EXECUTION_PLAN_DESCRIPTOR, self.context)
            plan.set(Attribute.EXECUTION_PLAN_HANDLE, Type.HANDLE, self.handle)
            plan.refer(Attribute.EXECUTION_PLAN_ENGINE_CONFIG, config)
            try:
                plan.finalize()
            except LibraryError as error:
                failure = f" (the last one tried: {error})"
                continue
            (index,) = engine.get(Attribute.ENGINE_GLOBAL_INDEX, Type.INT64, 1)
            (size,) = plan.get(Attribute.EXECUTION_PLAN_WORKSPACE_SIZE, Type.INT64, 1)
            return ExecutionPlan(plan, index, notes, size)
        raise LibraryError(
            f"{problem.direction.call}: cuDNN has no fitting engine for x={problem.x}, "
            f"w={problem.w}, {problem.settings}; try NHWC or float32{failure}"
        )

    def _banned_notes(self, dtype: DataType) -> set[int]:
        banned: set[int] = {Note.DOWN_CONVERT_INPUTS, Note.REDUCED_PRECISION_REDUCTION}
        if dtype is DataType.FLOAT32 and self.options.math is not MathType.TF32:
            banned.add(Note.TENSOR_CORE)  # on float32, tensor cores mean TF32
        if self.options.deterministic:
            banned.add(Note.NONDETERMINISTIC)
        return banned

    def _configurations(self, graph: Descriptor) -> Iterator[Descriptor]:
        for mode in (Heuristic.A, Heuristic.FALLBACK):
            heuristic = Descriptor(self.library, Kind.ENGINEHEUR_DESCRIPTOR)
            heuristic.refer(Attribute.ENGINEHEUR_OPERATION_GRAPH, graph)
            heuristic.set(Attribute.ENGINEHEUR_MODE, Type.HEUR_MODE, mode)
            results, count = Attribute.ENGINEHEUR_RESULTS, ctypes.c_int64()
            try:
                self.library.cudnnBackendGetAttribute(
                    heuristic.finalize(), results, Type.BACKEND_DESCRIPTOR, 0, count, None
                )
                if count.value:
                    yield from heuristic.related(results, Kind.ENGINECFG_DESCRIPTOR, count.value)
            except LibraryError:
                if mode is Heuristic.FALLBACK:
                    raise

    def _graph(self, problem: Convolution, alpha: float, beta: float) -> Descriptor:
        infix, tensors = _OPERATIONS[problem.direction]
        kind = Kind[f"OPERATION_CONVOLUTION_{problem.direction.name}_DESCRIPTOR"]
        prefix = f"OPERATION_CONVOLUTION_{infix}_"
        scale = Type.DOUBLE if problem.x.dtype is DataType.FLOAT64 else Type.FLOAT
        operation = Descriptor(self.library, kind)
        last = all(d.lies_in(channels_last(d.ndim)) for d in problem.operands.values())
        for name, descriptor in problem.operands.items():
            operation.refer(Attribute[prefix + tensors[name]], self._tensor(name, descriptor, last))
        operation.refer(Attribute[prefix + "CONV_DESC"], self._settings(problem))
        operation.set(Attribute[prefix + "ALPHA"], scale, alpha)
        operation.set(Attribute[prefix + "BETA"], scale, beta)
        graph = Descriptor(self.library, Kind.OPERATIONGRAPH_DESCRIPTOR)
        graph.refer(Attribute.OPERATIONGRAPH_OPS, operation.finalize())
        graph.set(Attribute.OPERATIONGRAPH_HANDLE, Type.HANDLE, self.handle)
        return graph.finalize()

    def _tensor(self, name: str, given: TensorDescriptor, prefer_last: bool) -> Descriptor:
        # cuDNN wants two spatial axes or more, and reads the format off even the moot strides.
        shape = (*given.shape, 1) if given.ndim == 3 else given.shape
        first = not prefer_last and given.lies_in(tuple(range(given.ndim)))
        strides = dense(shape, given.dtype, None if first else channels_last(len(shape))).strides
        tensor = Descriptor(self.library, Kind.TENSOR_DESCRIPTOR)
        tensor.set(Attribute.TENSOR_DATA_TYPE, Type.DATA_TYPE, DATA[given.dtype])
        tensor.set(Attribute.TENSOR_DIMENSIONS, Type.INT64, *shape)
        tensor.set(Attribute.TENSOR_STRIDES, Type.INT64, *strides)
        tensor.set(Attribute.TENSOR_UNIQUE_ID, Type.INT64, UIDS[name])
        tensor.set(Attribute.TENSOR_BYTE_ALIGNMENT, Type.INT64, given.alignment)
        return tensor.finalize()

    def _settings(self, problem: Convolution) -> Descriptor:
        given, extra = problem.settings, int(problem.x.ndim == 3)
        before, after = zip(*given.padding, *[(0, 0)] * extra)
        settings = Descriptor(self.library, Kind.CONVOLUTION_DESCRIPTOR)
        settings.set(Attribute.CONVOLUTION_COMP_TYPE, Type.DATA_TYPE, DATA[problem.x.dtype.widened])
        settings.set(Attribute.CONVOLUTION_CONV_MODE, Type.CONVOLUTION_MODE, Mode[given.mode.name])
        settings.set(Attribute.CONVOLUTION_SPATIAL_DIMS, Type.INT64, len(before))
        settings.set(Attribute.CONVOLUTION_PRE_PADDINGS, Type.INT64, *before)
        settings.set(Attribute.CONVOLUTION_POST_PADDINGS, Type.INT64, *after)
        settings.set(Attribute.CONVOLUTION_FILTER_STRIDES, Type.INT64, *given.stride, *[1] * extra)
        settings.set(Attribute.CONVOLUTION_DILATIONS, Type.INT64, *given.dilation, *[1] * extra)
        return settings.finalize()
