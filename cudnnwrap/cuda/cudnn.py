"""The `cudnn` handle."""

import ctypes
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import NoReturn

from cudnnwrap.core.algorithm import RefusedError
from cudnnwrap.core.buffer import Buffer
from cudnnwrap.core.cache import Cache
from cudnnwrap.core.calls.call import Call
from cudnnwrap.core.calls.convolution import Convolution, Wishes
from cudnnwrap.core.composite import Widened
from cudnnwrap.core.descriptors import ALIGNMENT, dense
from cudnnwrap.core.enums import ActivationMode, DataType, MathType
from cudnnwrap.core.errors import ArgumentError, LibraryError
from cudnnwrap.core.handles.cudnn import Cudnn
from cudnnwrap.core.kernel import Kernel
from cudnnwrap.core.operation import Operation
from cudnnwrap.core.ranking import led_by, uses_tensor_cores
from cudnnwrap.core.runtime import Runtime
from cudnnwrap.core.stream import Task
from cudnnwrap.cuda.bindings.cudnn import Attribute, Kind, Type
from cudnnwrap.cuda.bindings.library import Library
from cudnnwrap.cuda.context import Context
from cudnnwrap.cuda.cudnn_descriptor import Descriptor
from cudnnwrap.cuda.cudnn_graph import UIDS, ExecutionPlan, Planner, is_refusal
from cudnnwrap.cuda.cudnn_plain import PlainCalls
from cudnnwrap.cuda.fallback import Fallback
from cudnnwrap.cuda.ownership import LibraryHandle
from cudnnwrap.cuda.stream import CudaStream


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

    def _candidates(self, problem: Convolution, wishes: Wishes) -> Iterator[Operation]:
        found = super()._candidates(problem, wishes)
        return (each for each in found if (problem, each.method) not in self._refused)

    def _with_fallback(self, first: Operation, problem: Convolution, wishes: Wishes) -> Operation:
        def candidates() -> Iterator[Operation]:
            yield from wishes.ranked(self._candidates(problem, wishes))

        return Fallback(first, candidates, self._refused, problem)

    def _convolutions(self, problem: Convolution, wishes: Wishes) -> Iterator[Operation]:
        # A fused engine accepts less alignment when it plans, and refuses it when it runs.
        aligned = all(layout.alignment == ALIGNMENT for layout in problem.operands.values())
        if problem.activation and not (aligned and problem.activation.mode in self.epilogues):
            return
        engines: Iterator[Operation] = (
            _CudnnConvolution(self._runtime, self._planner, problem, wishes, plan)
            for plan in self._planner.plans(problem, wishes)
        )
        if aligned and self._suits_tensor_cores(problem):
            engines = led_by(uses_tensor_cores, engines)
        if first := next(engines, None):
            yield first
            yield from engines
        elif problem.x.dtype.is_half and not problem.activation:
            yield from self._in_float32(problem, wishes.before(Widened.SUFFIX))

    def _suits_tensor_cores(self, problem: Convolution) -> bool:
        """Whether they are allowed, and the channels fill their 16-byte loads."""
        dtype, options = problem.x.dtype, self._runtime.options
        allowed = dtype.is_half or (dtype is DataType.FLOAT32 and options.math is MathType.TF32)
        filled = all(count * dtype.itemsize % 16 == 0 for count in problem.w.shape[:2])
        return allowed and filled and problem.settings.groups == 1

    def _in_float32(self, problem: Convolution, wishes: Wishes) -> Iterator[Operation]:
        """For a half type that no engine takes, such as bfloat16 before Ampere."""
        x, w, y = (
            dense(each.shape, DataType.FLOAT32, each.order)
            for each in (problem.x, problem.w, problem.y)
        )
        for product in self._convolutions(replace(problem, x=x, w=w, y=y), wishes):
            yield Widened(problem.operands, product, self._call)

    def _native(self, call: Call) -> Operation | None:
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
        wishes: Wishes,
        plan: ExecutionPlan,
    ) -> None:
        super().__init__(runtime, problem.name, problem.operands)
        self._planner, self._problem, self._unscaled = planner, problem, plan
        self._wishes = Wishes(plan.name, wishes.workspace_limit)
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
