"""Finds what each step of a program launches, without running it."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

from benchmarks.gpu_model.launch import Launch, Region, region_address
from cudnnwrap.base.descriptors import TensorDescriptor
from cudnnwrap.cuda.module import Module
from cudnnwrap.cuda.nvrtc import Nvrtc
from cudnnwrap.graph.program import Program
from cudnnwrap.graph.step import CallStep, Step
from cudnnwrap.library.operation import Operation
from cudnnwrap.runtime.buffer import Buffer

_LIBRARIES = "cudnn", "cublas", "cufft", "curand", "communicator"
"""An operation is a library's call if its class is in a module or a package of such a name."""


@dataclass
class RecordedStep:
    label: str
    is_call: bool
    """Whether it is other than a fused loop."""
    operand_bytes: int
    multiplications: int
    is_half: bool
    launches: list[Launch] = field(default_factory=list)
    library_calls: int = 0
    transfers: list[int] = field(default_factory=list)
    """The bytes that each memset or copy moves."""


class Recorder:
    """While it is installed, it notes the source of each kernel that the product loads.

    Unless they are `to_run`, kernels are neither compiled nor launched.
    """

    def __init__(self, to_run: bool) -> None:
        self._to_run, self._is_recording = to_run, False
        self._sources: dict[bytes, str] = {}
        """By their compiled images."""

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        compile, load, find, launch = Nvrtc.compile, Module.__init__, Module.function, Module.launch

        def noting_compile(compiler: Nvrtc, source: str) -> bytes:
            image = compile(compiler, source) if self._to_run else source.encode()
            self._sources[image] = source
            return image

        def noting_load(module: Any, context: Any, image: bytes) -> None:
            module.source, module.names = self._sources[image], {}
            if self._to_run:
                load(module, context, image)

        def noting_find(module: Any, name: str) -> Any:
            function = find(module, name) if self._to_run else name
            module.names[str(function)] = name
            return function

        def noting_launch(*given: Any) -> None:
            if self._is_recording:
                self._launch(*given)
            elif self._to_run:
                launch(*given)

        with (
            mock.patch.object(Nvrtc, "compile", noting_compile),
            mock.patch.multiple(
                Module, __init__=noting_load, function=noting_find, launch=noting_launch
            ),
        ):
            yield

    def steps(self, program: Program) -> list[RecordedStep]:
        with contextlib.ExitStack() as patches:
            for kind in _library_operations(Operation):
                patches.enter_context(mock.patch.object(kind, "task", self._library_task))
            memory = program._handler._runtime.memory
            patches.enter_context(mock.patch.multiple(memory, fill=self._fill, copy=self._copy))
            patches.enter_context(mock.patch.object(self, "_is_recording", True))
            buffer = program._handler.allocate(1)
            return [self._record(*pair, buffer) for pair in zip(program.steps, program.operations)]

    def _record(self, step: Step, operation: Operation, any_buffer: Buffer) -> RecordedStep:
        def buffer_at(number: int, offset: int, nbytes: int) -> Buffer:
            address = region_address(number) + offset
            return Buffer(any_buffer._runtime, any_buffer._allocation, address, nbytes)

        bases = list(dict.fromkeys(ref.base for ref in step.operands))
        regions = []
        for base in bases:
            views = {(x.offset, x.descriptor) for x in step.operands if x.base is base}
            span = max(offset + layout.nbytes for offset, layout in views)
            nbytes = min(sum(_element_bytes(layout) for _, layout in views), span)
            regions.append(Region(min(str(layout.dtype) for _, layout in views), span, nbytes))
        workspace = None
        if size := operation.workspace_size:
            workspace = buffer_at(len(regions), 0, size)
            regions.append(Region("float32", size, size, is_workspace=True))
        layouts = [ref.descriptor for ref in step.operands]
        self._regions = tuple(regions)
        self._step = RecordedStep(
            step.label,
            isinstance(step, CallStep),
            sum(_element_bytes(x.descriptor) for x in [*set(step.reads), *set(step.writes)]),
            step.op.multiplications(layouts) if isinstance(step, CallStep) else 0,
            layouts[0].dtype.itemsize == 2,
        )
        buffers = [
            buffer_at(bases.index(x.base), x.offset, x.descriptor.nbytes) for x in step.operands
        ]
        task = operation.task(buffers, workspace, 1.0, operation.default_beta or 0.0)
        task(any_buffer._runtime.stream)
        return self._step

    def _library_task(self, *_: object) -> Any:
        def call(stream: object) -> None:
            self._step.library_calls += 1

        return call

    def _fill(self, target: int, pattern: bytes, count: int, stream: object) -> None:
        self._step.transfers.append(len(pattern) * count)

    def _copy(self, target: int, source: int, nbytes: int, stream: object) -> None:
        self._step.transfers.append(2 * nbytes)

    def _launch(
        self, module: Any, function: Any, grid: Any, block: Any, shared: int, packed: Any, _: object
    ) -> None:
        name, arguments = module.names[str(function)], packed[len(packed) // 2 :]
        shape = tuple(grid), tuple(block), shared
        self._step.launches.append(
            Launch(module.source, name, *shape, (*arguments,), self._regions)
        )


def _element_bytes(layout: TensorDescriptor) -> int:
    """Without the gaps of a slice, or the repeats of a broadcast."""
    return min(layout.size * layout.dtype.itemsize, layout.nbytes)


def _library_operations(kind: type[Any]) -> set[type]:
    found = {x for subclass in kind.__subclasses__() for x in _library_operations(subclass)}
    is_library = any(part in _LIBRARIES for part in kind.__module__.split("."))
    return found | {kind} if is_library and "task" in vars(kind) else found
