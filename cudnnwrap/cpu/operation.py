"""What the NumPy backend's operations share: scratch arrays, staging and scaling."""

import dataclasses
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from cudnnwrap.base.descriptors import Array, Order, Shape, TensorDescriptor, dense
from cudnnwrap.base.enums import DataType
from cudnnwrap.cpu.steps import Steps
from cudnnwrap.cpu.threads import Job
from cudnnwrap.library.operation import Operation
from cudnnwrap.runtime.buffer import Buffer
from cudnnwrap.runtime.runtime import Runtime
from cudnnwrap.runtime.stream import Task


@dataclasses.dataclass(frozen=True)
class Scratch:
    """The place of an array in a workspace."""

    offset: int
    descriptor: TensorDescriptor

    def within(self, workspace: Array) -> Array:
        return self.descriptor.view(workspace[self.offset :])


class Workspace:
    """Lays scratch arrays out one after the other."""

    def __init__(self) -> None:
        self.nbytes = 0

    def reserve(self, shape: Shape, dtype: DataType, order: Order | None = None) -> Scratch:
        scratch = Scratch(self.nbytes, dense(shape, dtype, order))
        self.nbytes += -(-scratch.descriptor.nbytes // 64) * 64
        return scratch


NO_WORKSPACE = np.empty(0, np.uint8)


class BlasOperation(Operation):
    """Runs on float32 or float64 arrays that lie in `order`; other operands are staged.

    Subclasses reserve their scratch arrays in `self.workspace`.
    """

    own_scratch = False

    def __init__(
        self,
        runtime: Runtime,
        name: str,
        operands: Mapping[str, TensorDescriptor],
        order: Order | None = None,
    ) -> None:
        super().__init__(runtime, name, operands)
        self.workspace, self._layouts = Workspace(), tuple(operands.values())
        self.dtype = self.output.dtype.widened
        self._staging = [
            self.workspace.reserve(d.shape, self.dtype, order)
            if d.dtype.is_half or (order and not d.lies_in(order))
            else None
            for d in operands.values()
        ]
        self.used_layouts = [s.descriptor if s else d for s, d in zip(self._staging, self._layouts)]

    @property
    def workspace_size(self) -> int:  # type: ignore[override]
        return 0 if self.own_scratch else self.workspace.nbytes

    # Tasks are kept by the thousand, and run one at a time, so they share these two.
    @cached_property
    def _scratch_of_its_own(self) -> Array:
        return np.empty(self.workspace.nbytes, np.uint8)

    @cached_property
    def _unscaled(self) -> Array:
        return self._layouts[-1].view(np.empty(self._layouts[-1].nbytes, np.uint8))

    def task(
        self, buffers: Sequence[Buffer], workspace: Buffer | None, alpha: float, beta: float
    ) -> Task:
        memory = workspace.host if workspace else NO_WORKSPACE
        if self.own_scratch:
            memory = self._scratch_of_its_own
        given = [d.view(buffer.host) for d, buffer in zip(self._layouts, buffers)]
        used = [s.within(memory) if s else array for s, array in zip(self._staging, given)]
        if beta and used[-1] is given[-1]:
            used[-1] = self._unscaled
        steps: list[Job] = [
            partial(np.copyto, copy, array)
            for copy, array in zip(used[:-1], given)
            if copy is not array
        ]
        steps += self._steps(used, memory)
        if used[-1] is not given[-1] or alpha != 1:
            steps.append(partial(blend, given[-1], used[-1], alpha, beta))
        return Steps(steps, used, memory)

    @abstractmethod
    def _steps(self, arrays: list[Array], workspace: Array) -> list[Job]: ...


class OnArrays(Operation):
    """Calls `function` with a NumPy view of each operand."""

    default_beta, method = None, "numpy"

    def __init__(
        self,
        runtime: Runtime,
        name: str,
        operands: Mapping[str, TensorDescriptor],
        function: Callable[..., Any],
    ) -> None:
        super().__init__(runtime, name, operands)
        self._function = function

    def task(
        self, buffers: Sequence[Buffer], workspace: Buffer | None, alpha: float, beta: float
    ) -> Task:
        arrays = [d.view(buffer.host) for d, buffer in zip(self.operands.values(), buffers)]
        return lambda stream: self._function(*arrays)


class OnAddresses(OnArrays):
    """Runs the compiled job that `function` makes from the operands' addresses."""

    method = "compiled"

    def task(
        self, buffers: Sequence[Buffer], workspace: Buffer | None, alpha: float, beta: float
    ) -> Task:
        return Steps([self._function(*(buffer.address for buffer in buffers))])


def blend(output: Array, result: Array, alpha: float, beta: float) -> None:
    if alpha != 1:
        result *= alpha
    if beta:
        result += beta * output.astype(result.dtype, copy=False)
    np.copyto(output, result, casting="unsafe")
