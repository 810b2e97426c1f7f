"""Steps: what is left of a graph after fusion. Each is one kernel launch or one library call."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cudnnwrap.base.descriptors import TensorDescriptor
from cudnnwrap.graph.node import Node
from cudnnwrap.graph.op_kinds import LibraryCall
from cudnnwrap.handler import Handler
from cudnnwrap.ir.kernel import Kernel
from cudnnwrap.library.operation import Operation


class MemoryRef(NamedTuple):
    """Where an operand is: `offset` bytes into the memory of the node `base`."""

    base: Node
    offset: int
    descriptor: TensorDescriptor
    at_other_index: bool = False
    """Marks a load from a variable at another index than the kernel writes in that iteration."""

    @classmethod
    def of(cls, node: Node) -> "MemoryRef":
        return cls(node.base, node.offset, node.descriptor)


@dataclass
class Step:
    """Its operation takes one buffer for each of `reads`, then one for each of `writes`."""

    reads: list[MemoryRef]
    writes: list[MemoryRef]
    """A kernel that updates a variable in place reads it too."""
    label: str

    @property
    def operands(self) -> list[MemoryRef]:
        return self.reads + self.writes

    def prepare(self, handler: Handler) -> Operation:
        raise NotImplementedError


@dataclass
class CallStep(Step):
    node: Node

    @classmethod
    def of(cls, node: Node, outputs: Sequence[Node]) -> "CallStep":
        reads, writes = list(map(MemoryRef.of, node.inputs)), list(map(MemoryRef.of, outputs))
        return cls(reads, writes, node.op.name, node)

    def prepare(self, handler: Handler) -> Operation:
        assert isinstance(self.node.op, LibraryCall)
        return self.node.op.prepare(self.node, handler)


@dataclass
class KernelStep(Step):
    kernels: tuple[Kernel, ...]
    """More than one if they are independent, and share a launch."""

    @classmethod
    def of(cls, kernel: Kernel, operands: list[MemoryRef]) -> "KernelStep":
        ops = [
            expr.detail.name.lstrip("_") if expr.op == "apply" else expr.detail[0]
            for expr in kernel.expressions
            if expr.op in ("reduce", "apply")
        ]
        label = f"kernel {list(kernel.shape)}: {' '.join(dict.fromkeys(ops)) or 'copy'}"
        inputs = len(operands) - kernel.outputs
        return cls(operands[:inputs], operands[inputs:], label, (kernel,))

    def prepare(self, handler: Handler) -> Operation:
        if len(self.kernels) == 1:
            return handler.kernels.loop(self.kernels[0])
        return handler.kernels.launch_together(self.kernels)
