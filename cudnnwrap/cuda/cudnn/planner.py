"""From a graph to its execution plans: ask the heuristics, filter by notes, build."""

from collections.abc import Container, Iterator
from dataclasses import dataclass

from cudnnwrap.base.enums import MathType, NumericalNote
from cudnnwrap.base.errors import LibraryError
from cudnnwrap.cuda.bindings.cudnn import (
    AttributeName,
    AttributeType,
    BackendHeurMode,
    BackendNumericalNote,
    CudnnStatus,
    DescriptorType,
)
from cudnnwrap.cuda.bindings.library import Library
from cudnnwrap.cuda.context import Context
from cudnnwrap.cuda.cudnn.descriptor import BackendDescriptor
from cudnnwrap.cuda.cudnn.graph import BackendGraph
from cudnnwrap.cuda.ownership import NativeObject
from cudnnwrap.library.request import ANY_ALGORITHM, AlgorithmRequest
from cudnnwrap.runtime.runtime import HandlerOptions

_MOST_NOTES = 32  # more than cuDNN defines
_USUAL_KNOBS, _MOST_KNOBS = 16, 64
"""Room for an engine's knobs, at first and if that fills up. cuDNN does not tell their number."""
_FIRST_CONFIGURATIONS = 8
"""One of these is usually taken, and the heuristics need several times as long to list them all."""
_LAST_RESORT = 0
"""The engine that takes any convolution, fused or not: a direct loop without tensor cores."""
_REFUSALS = (
    CudnnStatus.BAD_PARAM_MISALIGNED_POINTER,
    CudnnStatus.INTERNAL_ERROR_COMPILATION_FAILED,
    CudnnStatus.INTERNAL_ERROR_BAD_LAUNCH_PARAM,
)
_OUT_OF_MEMORY = (
    CudnnStatus.INTERNAL_ERROR_HOST_ALLOCATION_FAILED,
    CudnnStatus.INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED,
)


def is_refusal(error: LibraryError) -> bool:
    """Whether a failure is one engine's alone, and leaves the device as it was."""
    return _category(error) == CudnnStatus.NOT_SUPPORTED or error.status in _REFUSALS


def is_out_of_memory(error: LibraryError) -> bool:
    return error.status in _OUT_OF_MEMORY


def _category(error: LibraryError) -> int:
    return error.status // 1000 * 1000


@dataclass(frozen=True)
class ExecutionPlan:
    """An engine configuration that cuDNN has built, and that is ready to run."""

    graph: BackendGraph
    descriptor: BackendDescriptor
    name: str
    notes: frozenset[NumericalNote]
    workspace_size: int
    last_resort: bool


@dataclass(frozen=True)
class Planner:
    """Turns a graph into execution plans, one for each engine configuration."""

    library: Library
    handle: NativeObject
    context: Context
    options: HandlerOptions

    def plans(
        self,
        graph: BackendGraph,
        request: AlgorithmRequest = ANY_ALGORITHM,
        faulty: Container[int] = (),
    ) -> Iterator[ExecutionPlan]:
        """In the heuristics' order, those that build and that the options and request allow.

        The engines whose indices are in `faulty` are passed over.
        """
        self.context.bind()
        seen, planned, failure = set(), False, None
        for config in self._configurations(graph):
            index, notes = _engine(config)
            if index in faulty or not self._is_accurate(graph, notes):
                continue
            name = _name(index, config)
            if name in seen or not request.allows(name):
                continue
            seen.add(name)
            try:
                plan = self._build(config)
            except LibraryError as error:  # the heuristics only guess that an engine fits
                if is_out_of_memory(error):
                    raise
                # If no other engine plans either, the fault was not this one's.
                if not is_refusal(error):
                    failure = str(error), error.status
                continue
            planned = True
            (size,) = plan.get(AttributeName.EXECUTION_PLAN_WORKSPACE_SIZE, AttributeType.INT64, 1)
            if request.allows(name, size):
                known = frozenset(
                    note for note in NumericalNote if BackendNumericalNote[note.name] in notes
                )
                last_resort = graph.has_convolution and index == _LAST_RESORT
                yield ExecutionPlan(graph, plan, name, known, size, last_resort)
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

    def _is_true_float32(self, graph: BackendGraph) -> bool:
        return graph.multiplies_float32 and self.options.math is not MathType.TF32

    def _is_accurate(self, graph: BackendGraph, notes: set[int]) -> bool:
        """Whether an engine with these notes has the precision, determinism and NaN asked for."""
        banned = {
            BackendNumericalNote.DOWN_CONVERT_INPUTS,
            BackendNumericalNote.REDUCED_PRECISION_REDUCTION,
        }
        if self._is_true_float32(graph) and BackendNumericalNote.FULL_PRECISION_MATH not in notes:
            banned.add(BackendNumericalNote.TENSOR_CORE)  # which on float32 would mean TF32
        if self.options.deterministic:
            banned.add(BackendNumericalNote.NONDETERMINISTIC)
        return not notes & banned and (
            BackendNumericalNote.STRICT_NAN_PROP in notes or not graph.strict_nan
        )

    def _configurations(self, graph: BackendGraph) -> Iterator[BackendDescriptor]:
        """Ask the main heuristic for engine configurations, and then the fallback one."""
        # For float32 the list starts with engines that round to TF32, which are passed over.
        few = 0 if self._is_true_float32(graph) else _FIRST_CONFIGURATIONS
        try:
            operations = graph.finalized(self.handle)
        except LibraryError as error:
            if _category(error) != CudnnStatus.NOT_SUPPORTED:
                raise
            return
        for mode in (BackendHeurMode.A, BackendHeurMode.FALLBACK):
            heuristic = BackendDescriptor(self.library, DescriptorType.ENGINEHEUR_DESCRIPTOR)
            heuristic.refer(AttributeName.ENGINEHEUR_OPERATION_GRAPH, operations)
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


def _engine(config: BackendDescriptor) -> tuple[int, set[int]]:
    """The index of a configuration's engine, and its numerical notes."""
    (engine,) = config.related(AttributeName.ENGINECFG_ENGINE, DescriptorType.ENGINE_DESCRIPTOR)
    (index,) = engine.get(AttributeName.ENGINE_GLOBAL_INDEX, AttributeType.INT64, 1)
    attribute = AttributeName.ENGINE_NUMERICAL_NOTE
    return index, set(engine.get(attribute, AttributeType.NUMERICAL_NOTE, _MOST_NOTES))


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
