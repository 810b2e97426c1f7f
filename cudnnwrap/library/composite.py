"""Operations that are made of others."""

import itertools
from collections.abc import Callable, Mapping, Sequence

from cudnnwrap.base.cache import Cache
from cudnnwrap.base.descriptors import TensorDescriptor
from cudnnwrap.ir.kernel import Kernel
from cudnnwrap.library.calls.call import CallSpec, KernelBuilder
from cudnnwrap.library.calls.tensors import transform
from cudnnwrap.library.operation import Operation
from cudnnwrap.runtime.buffer import Buffer
from cudnnwrap.runtime.pool import padded
from cudnnwrap.runtime.runtime import Runtime
from cudnnwrap.runtime.stream import Stream, Task


def in_sequence(tasks: Sequence[Task]) -> Task:
    def run(stream: Stream) -> None:
        for task in tasks:
            task(stream)

    return tasks[0] if len(tasks) == 1 else run


class CallOperation(Operation):
    """Takes its name, operands and scaling from a Call."""

    def __init__(self, runtime: Runtime, call: CallSpec) -> None:
        super().__init__(runtime, call.name, dict(call.operands), call.outputs)
        self.call, self.default_beta, self.in_place = call, call.beta, call.in_place
        self.fixed_beta = call.fixed_beta


class Generated(CallOperation):
    """A call, run as the loops that define it. `state` stands in for the first temporary."""

    method = "generated loops"

    def __init__(
        self,
        runtime: Runtime,
        call: CallSpec,
        prepare: Callable[[Kernel], Operation],
        state: Buffer | None = None,
    ) -> None:
        super().__init__(runtime, call)
        self._prepare, self.state = prepare, state
        self._variants = Cache[tuple[list[Operation], list[int]]](limit=8)
        self.workspace_size = self._scaled_workspace_size(1.0, call.beta or 0.0)

    def _variant(self, alpha: float, beta: float) -> tuple[list[Operation], list[int]]:
        """Its kernels, and where in the workspace each temporary starts and the last one ends."""

        def make() -> tuple[list[Operation], list[int]]:
            self.call.define(loops := KernelBuilder(self.call, alpha, beta), self.call.settings)
            kernels = list(map(self._prepare, loops.kernels()))
            offsets = [max(kernel.workspace_size for kernel in kernels)]
            for layout in list(loops.layouts.values())[len(self.operands) + bool(self.state) :]:
                offsets[-1] = padded(offsets[-1])
                offsets.append(offsets[-1] + layout.nbytes)
            return kernels, offsets

        return self._variants.get((alpha, beta), make)

    def _scaled_workspace_size(self, alpha: float, beta: float) -> int:
        return self._variant(alpha, beta)[1][-1]

    def task(
        self, buffers: Sequence[Buffer], workspace: Buffer | None, alpha: float, beta: float
    ) -> Task:
        kernels, offsets = self._variant(alpha, beta)
        buffers = [*buffers, *filter(None, [self.state])]
        buffers += [workspace.slice(offset) for offset in offsets[:-1] if workspace]
        return in_sequence([kernel.task(buffers, workspace, 1.0, 0.0) for kernel in kernels])


class WithEpilogue(Operation):
    """A product of the first two operands, then a bias and an activation in a second pass."""

    SUFFIX = ", then a kernel"

    def __init__(
        self,
        name: str,
        operands: Mapping[str, TensorDescriptor],
        product: Operation,
        epilogue: Operation,
    ) -> None:
        super().__init__(product.runtime, name, operands)
        self._product, self._epilogue = product, epilogue
        self.launches = product.launches + epilogue.launches
        self.method, self.notes = product.method + self.SUFFIX, product.notes
        self.workspace_size = max(product.workspace_size, epilogue.workspace_size)
        self.last_resort = product.last_resort

    @property
    def modest_workspace(self) -> int:
        return self._product.modest_workspace

    def _scaled_workspace_size(self, alpha: float, beta: float) -> int:
        return max(self._product._scaled_workspace_size(alpha, beta), self.workspace_size)

    def task(
        self, buffers: Sequence[Buffer], workspace: Buffer | None, alpha: float, beta: float
    ) -> Task:
        product = self._product.task([*buffers[:2], buffers[-1]], workspace, alpha, beta)
        return in_sequence([product, self._epilogue.task(buffers[2:], workspace, 1.0, 0.0)])


class Widened(Operation):
    """A product of a half type that the library lacks, done on float32 copies in the workspace.

    `prepare` makes the operations that copy. The result is scaled and rounded by the last one.
    """

    SUFFIX = " in float32"

    def __init__(
        self,
        operands: Mapping[str, TensorDescriptor],
        product: Operation,
        prepare: Callable[[CallSpec], Operation],
    ) -> None:
        super().__init__(product.runtime, product.name, operands)
        self._product = product
        self._widen = [prepare(transform(*pair)) for pair in zip(self.inputs, product.inputs)]
        self._round = prepare(transform(product.output, self.output))
        sizes = [padded(layout.nbytes) for layout in product.operands.values()]
        self._offsets = list(itertools.accumulate(sizes, initial=0))
        """Of each copy, and then of the product's own workspace."""
        self.workspace_size = self._offsets[-1] + product.workspace_size
        self.method, self.notes = product.method + self.SUFFIX, product.notes
        self.launches, self.last_resort = product.launches + len(operands), product.last_resort

    @property
    def modest_workspace(self) -> int:
        return self._offsets[-1] + self._product.modest_workspace

    def task(
        self, buffers: Sequence[Buffer], workspace: Buffer | None, alpha: float, beta: float
    ) -> Task:
        assert workspace
        *copies, rest = (workspace.slice(offset) for offset in self._offsets)
        tasks = [
            each.task(pair, None, 1.0, 0.0) for each, *pair in zip(self._widen, buffers, copies)
        ]
        tasks.append(self._product.task(copies, rest, 1.0, 0.0))
        tasks.append(self._round.task([copies[-1], buffers[-1]], None, alpha, beta))
        return in_sequence(tasks)


class Concatenation(Operation):
    """One copy for each part, to where it starts in the whole."""

    default_beta, method = None, "copies"

    def __init__(
        self, runtime: Runtime, copies: Sequence[tuple[Operation, int]], whole: TensorDescriptor
    ) -> None:
        parts = {f"part {number}": copy.inputs[0] for number, (copy, _) in enumerate(copies)}
        super().__init__(runtime, "concatenate", {**parts, "whole": whole})
        self._copies, self.launches = copies, len(copies)
        self.workspace_size = max(copy.workspace_size for copy, _ in copies)

    def task(
        self, buffers: Sequence[Buffer], workspace: Buffer | None, alpha: float, beta: float
    ) -> Task:
        pairs = zip(buffers, self._copies)
        return in_sequence(
            [
                copy.task([part, buffers[-1].slice(at)], workspace, 1.0, 0.0)
                for part, (copy, at) in pairs
            ]
        )
