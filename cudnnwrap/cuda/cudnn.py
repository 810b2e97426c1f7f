"""The `cudnn` handle."""

import ctypes
from collections.abc import Callable, Iterator, Sequence

from cudnnwrap.core.buffer import Buffer
from cudnnwrap.core.cache import Cache
from cudnnwrap.core.calls.call import Call
from cudnnwrap.core.calls.convolution import Convolution, Wishes
from cudnnwrap.core.descriptors import ALIGNMENT
from cudnnwrap.core.enums import ActivationMode
from cudnnwrap.core.errors import ArgumentError
from cudnnwrap.core.handles.cudnn import Cudnn
from cudnnwrap.core.kernel import Kernel
from cudnnwrap.core.operation import Operation
from cudnnwrap.core.runtime import Runtime
from cudnnwrap.core.stream import Task
from cudnnwrap.cuda.bindings.cudnn import Attribute, Kind, Type
from cudnnwrap.cuda.bindings.library import Library
from cudnnwrap.cuda.context import Context
from cudnnwrap.cuda.cudnn_descriptor import Descriptor
from cudnnwrap.cuda.cudnn_graph import UIDS, ExecutionPlan, Planner
from cudnnwrap.cuda.cudnn_plain import PlainCalls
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

    def _convolutions(self, problem: Convolution, wishes: Wishes) -> Iterator[Operation]:
        # A fused engine accepts less alignment when it plans, and refuses it when it runs.
        aligned = all(layout.alignment == ALIGNMENT for layout in problem.operands.values())
        if problem.activation and not (aligned and problem.activation.mode in self.epilogues):
            return
        for plan in self._planner.plans(problem, wishes):
            yield _CudnnConvolution(self._runtime, self._planner, problem, wishes, plan)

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
        self._planner, self._problem, self._wishes, self._unscaled = planner, problem, wishes, plan
        self._scaled = Cache[ExecutionPlan](limit=8)
        self.workspace_size, self.method, self.notes = plan.workspace_size, plan.name, plan.notes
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
        pack.finalize()

        def execute(stream: CudaStream) -> None:
            library.cudnnSetStream(handle, stream.handle)
            library.cudnnBackendExecute(handle, plan, pack)

        return execute
