"""Prepared operations: checked and planned once, then called on buffers."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from cudnnwrap.base.arguments import number
from cudnnwrap.base.descriptors import TensorDescriptor
from cudnnwrap.base.enums import NumericalNote
from cudnnwrap.base.errors import ArgumentError, ArgumentTypeError
from cudnnwrap.library.algorithm import Algorithm, RefusedError
from cudnnwrap.runtime.buffer import Buffer, allocate, require_buffer
from cudnnwrap.runtime.pool import GRAIN
from cudnnwrap.runtime.runtime import Runtime, Work
from cudnnwrap.runtime.stream import Task

_TIMED_TOGETHER = 3


class Operation(ABC):
    """A library call or a kernel, ready to run: `operation(*inputs, *outputs)`.

    Where it can be scaled, it stores `alpha * result + beta * output`; with `beta` 0 the
    output is not read. It runs on the current stream, and only enqueues.
    """

    workspace_size = 0
    method = ""
    """The name of its algorithm."""
    notes: frozenset[NumericalNote] = frozenset()
    launches = 1
    last_resort = False
    """Whether its algorithm takes almost any problem, and is slow for most."""
    named = False
    """Whether the user asked for its algorithm, so that no other may take its place."""
    alternatives: Callable[[str | None], Iterable["Operation"]] | None = None
    """Gives the operations of all algorithms, or of the one with a name."""
    problem = ""
    """All that its alternatives depend on, as text."""
    default_beta: float | None = 0.0
    """None if it cannot be scaled."""
    fixed_beta = False
    capturable = True
    state: Buffer | None = None
    """Memory of the handle's that each call changes."""
    in_place = False
    """Whether an output may be the very buffer of an input that lies the same way."""

    def __init__(
        self,
        runtime: Runtime,
        name: str,
        operands: Mapping[str, TensorDescriptor],
        outputs: int = 1,
    ) -> None:
        self.runtime = runtime
        self.describe(name, operands, outputs)

    def describe(
        self, name: str, operands: Mapping[str, TensorDescriptor], outputs: int = 1
    ) -> None:
        self.name, self.operands = name, dict(operands)
        descriptors = tuple(operands.values())
        split = len(descriptors) - outputs
        self.inputs, self.outputs = descriptors[:split], descriptors[split:]
        self._roles = [(f"{name}: the buffer for {role}", d) for role, d in operands.items()]

    @property
    def output(self) -> TensorDescriptor:
        """How the first output lies."""
        return self.outputs[0]

    @property
    def modest_workspace(self) -> int:
        """The most that an algorithm may take unless it is asked for, or there is no other."""
        return max(256 << 20, 2 * sum(layout.nbytes for layout in self.operands.values()))

    @property
    def pure(self) -> bool:
        """Whether its outputs depend on its inputs alone."""
        return (
            self.capturable and self.state is None and not self.default_beta and not self.fixed_beta
        )

    @property
    def algorithm(self) -> Algorithm:
        """The one that it uses."""
        return Algorithm(self.method, self.workspace_size, self.notes)

    def algorithms(self, timed: bool = False) -> list[Algorithm]:
        """Those that this call may use, the likely best first; timed on scratch buffers."""
        self.runtime.check_open()
        with self.runtime.lock:
            operations = list(self.alternatives(None)) if self.alternatives else [self]
        if not timed:
            return [operation.algorithm for operation in operations]
        buffers = self.scratch_buffers()
        times = [(each.algorithm, each.seconds_unless_refused(buffers)) for each in operations]
        return [replace(each, seconds=seconds) for each, seconds in times if seconds is not None]

    def scratch_buffers(self) -> list[Buffer]:
        """Zeros for each operand, to be timed on."""
        self.runtime.check_not_capturing("timing")
        buffers = [allocate(self.runtime, layout.nbytes) for layout in self.operands.values()]
        for buffer in buffers:
            buffer.fill(0)
        return buffers

    def seconds_unless_refused(self, buffers: Sequence[Buffer]) -> float | None:
        """None if the library refuses this algorithm, even if another then does the call."""
        method = self.method
        with suppress(RefusedError):
            seconds = self.seconds(buffers)
            if self.method == method:
                return seconds
        return None

    def seconds(self, buffers: Sequence[Buffer]) -> float:
        """The time of one call. It is replayed as a graph, so that Python is not what is timed."""
        try:
            work = self.bind(*buffers, workspace=allocate(self.runtime, self.workspace_size))
        except MemoryError:
            return math.inf
        calls: list[Callable[[], None]] = [work] * _TIMED_TOGETHER
        if self.capturable:
            work()  # the library loads its kernels
            with self.runtime.capture() as graph:
                for call in calls:
                    call()
            calls = [graph.replay]
        events = []
        for _ in range(3):
            for call in calls:
                call()
            events.append(self.runtime.stream.record())
        return min(a.elapsed(b) for a, b in itertools.pairwise(events)) / _TIMED_TOGETHER

    def __call__(
        self,
        *buffers: Buffer,
        alpha: float = 1.0,
        beta: float | None = None,
        workspace: Buffer | None = None,
    ) -> None:
        self.bind(*buffers, alpha=alpha, beta=beta, workspace=workspace)()

    def bind(
        self,
        *buffers: Buffer,
        alpha: float = 1.0,
        beta: float | None = None,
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
        usual = self.default_beta or 0.0
        beta = usual if beta is None else beta
        if type(alpha) is not float or type(beta) is not float or alpha != 1 or beta != usual:
            alpha, beta = number(alpha, "alpha"), number(beta, "beta")
            if self.default_beta is None and (alpha, beta) != (1, 0):
                raise ArgumentError(f"{self.name} takes no alpha or beta")
            if self.fixed_beta and beta != usual:
                raise ArgumentError(f"{self.name} takes alpha, and no beta")
            with runtime.lock:
                size = self._scaled_workspace_size(alpha, beta)
        if workspace is not None:
            leases.append(require_buffer(workspace, runtime, size, f"{self.name}: the workspace"))
            if runtime.asynchronous and workspace.address % GRAIN:
                raise ArgumentError(f"{self.name}: a workspace starts at a multiple of {GRAIN}")
        elif size:
            leases.append(lease := runtime.workspace(size))
            workspace = Buffer(runtime, lease, lease.block.address, size)
        borrows = True in [lease.block.borrowed for lease in leases]
        if borrows or len(set(leases)) < len(leases):
            self._refuse_overlap(buffers, workspace, size)
        if self.state is not None:
            leases.append(self.state.lease)
        make = partial(self.task, buffers, workspace, alpha, beta)
        key = self, alpha, beta, workspace and workspace.address, *[b.address for b in buffers]
        with runtime.lock:
            task = make() if borrows else runtime.tasks.get(key, make)
        work = Work(runtime, task, leases[: len(self.inputs)], leases[len(self.inputs) :])
        if not self.capturable:
            work.not_capturable = f"the call {self.name}"
        return work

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
    def task(
        self, buffers: Sequence[Buffer], workspace: Buffer | None, alpha: float, beta: float
    ) -> Task:
        """The call on arguments that have been checked."""

    def __repr__(self) -> str:
        operands = ", ".join(
            f"{role}: {d.dtype}{list(d.shape)}" for role, d in self.operands.items()
        )
        return f"<{self.name}({operands})>"
