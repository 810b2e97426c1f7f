"""What the CPU backend's operations share: scratch arrays, staging and scaling."""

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

_CACHE_LINE = 64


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
        self.nbytes += -(-scratch.descriptor.nbytes // _CACHE_LINE) * _CACHE_LINE
        return scratch


NO_WORKSPACE = np.empty(0, np.uint8)


class BlasOperation(Operation):
    """Runs on float32 or float64 arrays laid out in `order`. Others are staged in scratch.

    One that reads and writes half types itself passes `widens=False`.

    Subclasses reserve their scratch arrays in `self.workspace`.
    """

    own_scratch = False
    """Whether it allocates its scratch itself, and so needs no workspace from the caller."""

    def __init__(
        self,
        runtime: Runtime,
        name: str,
        operands: Mapping[str, TensorDescriptor],
        order: Order | None = None,
        widens: bool = True,
    ) -> None:
        super().__init__(runtime, name, operands)
        self.workspace, self._layouts = Workspace(), tuple(operands.values())
        self.dtype = self.output.dtype.widened if widens else self.output.dtype
        self._staging = [
            self.workspace.reserve(d.shape, self.dtype, order)
            if (widens and d.dtype.is_half) or (order and not d.is_dense_in(order))
            else None
            for d in operands.values()
        ]
        self.used_layouts = [s.descriptor if s else d for s, d in zip(self._staging, self._layouts)]

    @property
    def workspace_size(self) -> int:  # type: ignore[override]
        return 0 if self.own_scratch else self.workspace.nbytes

    # An operation may have thousands of cached tasks. They run one at a time, and share these two.
    @cached_property
    def _scratch_of_its_own(self) -> Array:
        return np.empty(self.workspace.nbytes, np.uint8)

    @cached_property
    def _unscaled(self) -> Array:
        """Where the result goes while the output's old value is still needed, for beta."""
        return self._layouts[-1].view(np.empty(self._layouts[-1].nbytes, np.uint8))

    def task(
        self, buffers: Sequence[Buffer], workspace: Buffer | None, alpha: float, beta: float
    ) -> Task:
        memory = workspace._host if workspace else NO_WORKSPACE
        if self.own_scratch:
            memory = self._scratch_of_its_own
        given = [d.view(buffer._host) for d, buffer in zip(self._layouts, buffers)]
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
    def _steps(self, arrays: list[Array], workspace: Array) -> list[Job]:
        """The jobs that compute the last array from the others."""


class NumpyOperation(Operation):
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
        arrays = [d.view(buffer._host) for d, buffer in zip(self.operands.values(), buffers)]
        return lambda stream: self._function(*arrays)


class CompiledOperation(NumpyOperation):
    """Runs the compiled job that `function` makes from the operands' addresses."""

    method = "compiled"

    def task(
        self, buffers: Sequence[Buffer], workspace: Buffer | None, alpha: float, beta: float
    ) -> Task:
        return Steps([self._function(*(buffer.address for buffer in buffers))])


def blend(output: Array, result: Array, alpha: float, beta: float) -> None:
    """`output = alpha * result + beta * output`. It overwrites `result`."""
    if alpha != 1:
        result *= alpha
    if beta:
        result += beta * output.astype(result.dtype, copy=False)
    np.copyto(output, result, casting="unsafe")
