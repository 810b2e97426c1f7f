"""Prepared operations: checked and planned once, then called on buffers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from cudnnwrap.core.arguments import number
from cudnnwrap.core.buffer import Buffer, require_buffer
from cudnnwrap.core.descriptors import TensorDescriptor
from cudnnwrap.core.errors import ArgumentError, ArgumentTypeError
from cudnnwrap.core.pool import GRAIN
from cudnnwrap.core.runtime import Runtime, Work
from cudnnwrap.core.stream import Task


class Operation(ABC):
    """A library call or a kernel, ready to run: `operation(*inputs, *outputs)`.

    Where it can be scaled, it stores `alpha * result + beta * output`; with `beta` 0 the
    output is not read. It runs on the current stream, and only enqueues.
    """

    workspace_size = 0
    algorithm = ""
    scalable = True
    in_place = False
    """Whether an output may be the very buffer of an input that lies the same way."""

    def __init__(
        self,
        runtime: Runtime,
        name: str,
        operands: Mapping[str, TensorDescriptor],
        outputs: int = 1,
    ) -> None:
        self.runtime, self.name, self.operands = runtime, name, dict(operands)
        descriptors = tuple(operands.values())
        split = len(descriptors) - outputs
        self.inputs, self.outputs = descriptors[:split], descriptors[split:]
        self._roles = [(f"{name}: the buffer for {role}", d) for role, d in operands.items()]

    @property
    def output(self) -> TensorDescriptor:
        return self.outputs[0]

    def __call__(
        self,
        *buffers: Buffer,
        alpha: float = 1.0,
        beta: float = 0.0,
        workspace: Buffer | None = None,
    ) -> None:
        self.bind(*buffers, alpha=alpha, beta=beta, workspace=workspace)()

    def bind(
        self,
        *buffers: Buffer,
        alpha: float = 1.0,
        beta: float = 0.0,
        workspace: Buffer | None = None,
    ) -> Work:
        """Check the arguments once; the result enqueues the call each time that it is called."""
        runtime = self.runtime
        runtime.check_open()
        if len(buffers) != len(self._roles):
            raise ArgumentTypeError(
                f"{self.name} takes {len(self._roles)} buffers ({', '.join(self.operands)}); "
                f"got {len(buffers)}"
            )
        leases = []
        for buffer, (role, descriptor) in zip(buffers, self._roles):
            leases.append(require_buffer(buffer, runtime, descriptor.nbytes, role))
            needed = descriptor.alignment if runtime.asynchronous else descriptor.dtype.itemsize
            if buffer.address % needed:
                raise ArgumentError(
                    f"{role} does not start at a multiple of {needed} bytes; "
                    "move the slice, or give its descriptor a lower alignment="
                )
        size = self.workspace_size
        if alpha != 1 or beta != 0:
            if not self.scalable:
                raise ArgumentError(f"{self.name} takes no alpha or beta")
            size = self._scaled_workspace_size(number(alpha, "alpha"), number(beta, "beta"))
        if workspace is not None:
            leases.append(require_buffer(workspace, runtime, size, f"{self.name}: the workspace"))
            if runtime.asynchronous and workspace.address % GRAIN:
                raise ArgumentError(f"{self.name}: a workspace starts at a multiple of {GRAIN}")
        elif size:
            leases.append(lease := runtime.workspace(size))
            workspace = Buffer(runtime, lease, lease.block.address, size)
        if len(set(leases)) < len(leases):
            self._refuse_overlap(buffers, workspace, size)
        task = self._task(buffers, workspace, float(alpha), float(beta))
        return Work(runtime, task, leases[: len(self.inputs)], leases[len(self.inputs) :])

    def _refuse_overlap(
        self, buffers: Sequence[Buffer], workspace: Buffer | None, size: int
    ) -> None:
        spans: list[tuple[str, int, int, object]] = [
            (role, buffer.address, descriptor.nbytes, descriptor)
            for buffer, (role, descriptor) in zip(buffers, self.operands.items())
        ]
        if workspace is not None:
            spans.append(("the workspace", workspace.address, size, None))
        for position in range(len(self.inputs), len(spans)):
            role, start, nbytes, layout = spans[position]
            for other, other_start, other_nbytes, other_layout in spans[:position]:
                same = self.in_place and (start, layout) == (other_start, other_layout)
                apart = max(start, other_start) >= min(start + nbytes, other_start + other_nbytes)
                if not (same or apart):
                    raise ArgumentError(f"{self.name}: {role} is written, and overlaps {other}")

    def _scaled_workspace_size(self, alpha: float, beta: float) -> int:
        return self.workspace_size

    @abstractmethod
    def _task(
        self, buffers: Sequence[Buffer], workspace: Buffer | None, alpha: float, beta: float
    ) -> Task: ...

    def __repr__(self) -> str:
        operands = ", ".join(
            f"{role}: {d.dtype}{list(d.shape)}" for role, d in self.operands.items()
        )
        return f"<{self.name}({operands})>"
