"""The `cudnn` handle."""

import ctypes
from collections.abc import Sequence

from cudnnwrap.core.backend import Cudnn
from cudnnwrap.core.buffer import Buffer
from cudnnwrap.core.cache import Cache
from cudnnwrap.core.convolution import Convolution
from cudnnwrap.core.operation import Operation
from cudnnwrap.core.runtime import Runtime
from cudnnwrap.core.stream import Task
from cudnnwrap.cuda.bindings.cudnn import Attribute, Kind, Type
from cudnnwrap.cuda.bindings.library import Library
from cudnnwrap.cuda.context import Context, Owned
from cudnnwrap.cuda.cudnn_graph import UIDS, Descriptor, ExecutionPlan, Planner
from cudnnwrap.cuda.stream import CudaStream


class CudaCudnn(Cudnn):
    def __init__(self, runtime: Runtime, context: Context, library: Library) -> None:
        super().__init__(runtime)
        handle = Owned.create(library.cudnnCreate, context.when_idle(library.cudnnDestroy))
        self._planner = Planner(library, handle, context, runtime.options)

    def _convolution(self, problem: Convolution) -> Operation:
        return _CudnnConvolution(self._runtime, self._planner, problem)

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
        self._planner.handle.close()


class _CudnnConvolution(Operation):
    def __init__(self, runtime: Runtime, planner: Planner, problem: Convolution) -> None:
        super().__init__(runtime, problem.direction.call, problem.operands)
        self._planner, self._problem = planner, problem
        self._plans = Cache[ExecutionPlan](limit=8)
        plan = self._plan(1.0, 0.0)
        self.workspace_size, self.algorithm = plan.workspace_size, f"engine {plan.engine}"

    def _plan(self, alpha: float, beta: float) -> ExecutionPlan:
        """The graph API builds alpha and beta into the plan."""
        with self.runtime.lock:
            return self._plans.get(
                (alpha, beta), lambda: self._planner.best(self._problem, alpha, beta)
            )

    def _scaled_workspace_size(self, alpha: float, beta: float) -> int:
        return self._plan(alpha, beta).workspace_size

    def _task(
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
