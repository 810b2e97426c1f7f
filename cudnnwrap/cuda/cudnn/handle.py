"""The `cudnn` handle."""

import ctypes
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import NoReturn

from cudnnwrap.base.cache import Cache
from cudnnwrap.base.descriptors import ALIGNMENT, dense
from cudnnwrap.base.enums import ActivationMode, DataType, MathType
from cudnnwrap.base.errors import ArgumentError, LibraryError
from cudnnwrap.cuda.bindings.cudnn import Attribute, Kind, Type
from cudnnwrap.cuda.bindings.library import Library
from cudnnwrap.cuda.context import Context
from cudnnwrap.cuda.cudnn.descriptor import Descriptor
from cudnnwrap.cuda.cudnn.fallback import Fallback
from cudnnwrap.cuda.cudnn.graph import UIDS, ExecutionPlan, Planner, is_refusal
from cudnnwrap.cuda.cudnn.legacy import PlainCalls
from cudnnwrap.cuda.ownership import LibraryHandle
from cudnnwrap.cuda.stream import CudaStream
from cudnnwrap.ir.kernel import Kernel
from cudnnwrap.library.algorithm import RefusedError
from cudnnwrap.library.calls.call import CallSpec
from cudnnwrap.library.calls.convolution import AlgorithmRequest, Convolution
from cudnnwrap.library.composite import Widened
from cudnnwrap.library.handles.cudnn import Cudnn
from cudnnwrap.library.operation import Operation
from cudnnwrap.library.ranking import led_by, uses_tensor_cores
from cudnnwrap.runtime.buffer import Buffer
from cudnnwrap.runtime.runtime import Runtime
from cudnnwrap.runtime.stream import Task


class CudaCudnn(Cudnn):
    epilogues = ActivationMode.IDENTITY, ActivationMode.RELU

    def __init__(
        self,
        runtime: Runtime,
        loop: Callable[[Kernel], Operation],
        context: Context,
        library: Library,
    ) -> None:
        super().__init__(runtime, loop)
        handle = LibraryHandle.create(library.cudnnCreate, context.when_idle(library.cudnnDestroy))
        self._planner = Planner(library, handle, context, runtime.options)
        self._plain = PlainCalls(runtime, library, handle)
        self._refused: set[tuple[Hashable, str]] = set()
        """Each problem and algorithm that cuDNN has planned, and then would not run."""

    def _candidates(self, problem: Convolution, request: AlgorithmRequest) -> Iterator[Operation]:
        found = super()._candidates(problem, request)
        return (each for each in found if (problem, each.method) not in self._refused)

    def _with_fallback(
        self, first: Operation, problem: Convolution, request: AlgorithmRequest
    ) -> Operation:
        def candidates() -> Iterator[Operation]:
            yield from request.ranked(self._candidates(problem, request))

        return Fallback(first, candidates, self._refused, problem)

    def _convolutions(self, problem: Convolution, request: AlgorithmRequest) -> Iterator[Operation]:
        # A fused engine accepts less alignment when it plans, and refuses it when it runs.
        aligned = all(layout.alignment == ALIGNMENT for layout in problem.operands.values())
        if problem.activation and not (aligned and problem.activation.mode in self.epilogues):
            return
        engines: Iterator[Operation] = (
            _CudnnConvolution(self._runtime, self._planner, problem, request, plan)
            for plan in self._planner.plans(problem, request)
        )
        if aligned and self._suits_tensor_cores(problem):
            engines = led_by(uses_tensor_cores, engines)
        if first := next(engines, None):
            yield first
            yield from engines
        elif problem.x.dtype.is_half and not problem.activation:
            yield from self._in_float32(problem, request.before(Widened.SUFFIX))

    def _suits_tensor_cores(self, problem: Convolution) -> bool:
        """Whether they are allowed, and the channels fill their 16-byte loads."""
        dtype, options = problem.x.dtype, self._runtime.options
        allowed = dtype.is_half or (dtype is DataType.FLOAT32 and options.math is MathType.TF32)
        filled = all(count * dtype.itemsize % 16 == 0 for count in problem.w.shape[:2])
        return allowed and filled and problem.settings.groups == 1

    def _in_float32(self, problem: Convolution, request: AlgorithmRequest) -> Iterator[Operation]:
        """For a half type that no engine takes, such as bfloat16 before Ampere."""
        x, w, y = (
            dense(each.shape, DataType.FLOAT32, each.order)
            for each in (problem.x, problem.w, problem.y)
        )
        for product in self._convolutions(replace(problem, x=x, w=w, y=y), request):
            yield Widened(problem.operands, product, self._call)

    def _native(self, call: CallSpec) -> Operation | None:
        self._planner.context.bind()
        return self._plain.prepare(call)

    def seed(self, seed: int) -> None:
        super().seed(seed)
        self._plain.seed(self._seed)

    def device_properties(self) -> str:
        """cuDNN's description of the card as JSON, with which it can plan where there is none."""
        self._runtime.check_open()
        properties = Descriptor(self._planner.library, Kind.DEVICEPROP_DESCRIPTOR)
        properties.set(Attribute.DEVICEPROP_HANDLE, Type.HANDLE, self._planner.handle)
        text = properties.finalize().get(
            Attribute.DEVICEPROP_JSON_REPRESENTATION, Type.CHAR, 1 << 16
        )
        return ctypes.string_at(text).decode()

    def close(self) -> None:
        super().close()
        self._plain.close()
        self._planner.handle.close()


class _CudnnConvolution(Operation):
    def __init__(
        self,
        runtime: Runtime,
        planner: Planner,
        problem: Convolution,
        request: AlgorithmRequest,
        plan: ExecutionPlan,
    ) -> None:
        super().__init__(runtime, problem.name, problem.operands)
        self._planner, self._problem, self._unscaled = planner, problem, plan
        self._wishes = AlgorithmRequest(plan.name, request.workspace_limit)
        self._scaled = Cache[ExecutionPlan](limit=8)
        self.workspace_size, self.method, self.notes = plan.workspace_size, plan.name, plan.notes
        self.last_resort = plan.last_resort
        self.default_beta = None if problem.activation else 0.0

    def _plan(self, alpha: float, beta: float) -> ExecutionPlan:
        """The graph API builds alpha and beta into the plan."""

        def make() -> ExecutionPlan:
            for plan in self._planner.plans(self._problem, self._wishes, alpha, beta):
                return plan
            raise ArgumentError(
                f"with alpha={alpha}, beta={beta}: {self._wishes.refusal(self._problem)}"
            )

        return self._unscaled if (alpha, beta) == (1, 0) else self._scaled.get((alpha, beta), make)

    def _scaled_workspace_size(self, alpha: float, beta: float) -> int:
        return self._plan(alpha, beta).workspace_size

    def task(
        self, buffers: Sequence[Buffer], workspace: Buffer | None, alpha: float, beta: float
    ) -> Task:
        library, handle = self._planner.library, self._planner.handle
        plan = self._plan(alpha, beta).descriptor
        pack = Descriptor(library, Kind.VARIANT_PACK_DESCRIPTOR)
        pack.set(Attribute.VARIANT_PACK_UNIQUE_IDS, Type.INT64, *map(UIDS.get, self.operands))
        pack.set(Attribute.VARIANT_PACK_DATA_POINTERS, Type.VOID_PTR, *(b.address for b in buffers))
        pack.set(Attribute.VARIANT_PACK_WORKSPACE, Type.VOID_PTR, workspace and workspace.address)
        try:
            pack.finalize()
        except LibraryError as error:
            self._raise(error)

        def execute(stream: CudaStream) -> None:
            library.cudnnSetStream(handle, stream.handle)
            try:
                library.cudnnBackendExecute(handle, plan, pack)
            except LibraryError as error:
                self._raise(error)

        return execute

    def _raise(self, error: LibraryError) -> NoReturn:
        if is_refusal(error):
            text = f"{self.name}: cuDNN refuses to run {self.method!r}: {error}"
            raise RefusedError(text, error.status) from None
        raise error
