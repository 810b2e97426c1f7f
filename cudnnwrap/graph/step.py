"""Steps: what is left of a graph after fusion. Each is one kernel launch or one library call.

They are plain data, so that a template can fill in their sizes. A node in them is only a name for
some memory: its layout is the one that the step or the lowered graph gives.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from cudnnwrap.base.descriptors import TensorDescriptor
from cudnnwrap.graph.node import Node
from cudnnwrap.graph.op_kinds import LibraryCall, Product
from cudnnwrap.graph.ops.bounds_check import CheckIndices
from cudnnwrap.graph.ops.fused_product import Fused
from cudnnwrap.graph.scope import Scope
from cudnnwrap.handler import Handler
from cudnnwrap.ir.generic import SizedKernel
from cudnnwrap.ir.kernel import Kernel
from cudnnwrap.library.operation import Operation

NO_LAYER = "(no layer)"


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
    scopes: tuple[Scope | None, ...] = field(default=(), kw_only=True, compare=False)
    """Of the nodes that it computes, in their order."""

    @property
    def layers(self) -> list[str]:
        """The name of each of its scopes, once. It is empty if none of its work is a layer's."""
        return self.layers_by(str)

    def layers_by(self, label: Callable[[Scope], str]) -> list[str]:
        """`layers`, with another function from a scope to its name."""
        names = [
            f"{'gradient of ' if x.forward else ''}{label(x)}" if x else NO_LAYER
            for x in self.scopes
        ]
        return list(dict.fromkeys(names)) if any(self.scopes) else []

    @property
    def product(self) -> Product | Fused | None:
        """Its op, if that is a convolution or a matrix product."""
        return None

    @property
    def operands(self) -> list[MemoryRef]:
        return self.reads + self.writes

    @property
    def traffic(self) -> int:
        """The bytes that it reads and writes."""
        return sum(ref.descriptor.nbytes for ref in [*set(self.reads), *set(self.writes)])

    @property
    def label(self) -> str:
        """For the printout of a plan."""
        raise NotImplementedError

    def prepare(self, handler: Handler) -> Operation:
        raise NotImplementedError


def scopes_of(nodes: Iterable[Node]) -> tuple[Scope | None, ...]:
    return tuple(dict.fromkeys(x.scope for x in sorted(nodes, key=lambda x: x.serial)))


@dataclass
class CallStep(Step):
    op: LibraryCall

    @classmethod
    def of(cls, node: Node, outputs: Sequence[Node]) -> "CallStep":
        assert isinstance(node.op, LibraryCall)
        reads, writes = list(map(MemoryRef.of, node.inputs)), list(map(MemoryRef.of, outputs))
        scopes = tuple(dict.fromkeys([node.scope, *node.op.further_scopes()]))
        return cls(reads, writes, node.op, scopes=scopes)

    @property
    def label(self) -> str:
        return self.op.name

    @property
    def product(self) -> Product | Fused | None:
        return self.op if isinstance(self.op, (Product, Fused)) else None

    def prepare(self, handler: Handler) -> Operation:
        layouts = [ref.descriptor for ref in self.reads + self.writes]
        operation = self.op.prepare(layouts, handler)
        for given, wanted in zip(layouts, operation.operands.values()):
            assert given is wanted or _same_elements(given, wanted), (
                f"{self.label} was prepared for {wanted}, but gets {given}"
            )
        return operation


def _same_elements(a: TensorDescriptor, b: TensorDescriptor) -> bool:
    """Whether both have each element in the same place. An axis of one has no stride to compare."""
    axes = ([axis for axis in zip(x.shape, x.strides) if axis[0] > 1] for x in (a, b))
    return a.dtype is b.dtype and operator.eq(*axes)


@dataclass
class KernelStep(Step):
    kernels: tuple[Kernel, ...] | tuple[SizedKernel, ...]
    """More than one if they are independent, and share a launch."""

    @classmethod
    def of(
        cls, kernel: Kernel, operands: list[MemoryRef], nodes: Iterable[Node] = ()
    ) -> "KernelStep":
        inputs = len(operands) - kernel.outputs
        return cls(operands[:inputs], operands[inputs:], (kernel,), scopes=scopes_of(nodes))

    @property
    def is_generic(self) -> bool:
        return isinstance(self.kernels[0], SizedKernel)

    @property
    def _exact_kernels(self) -> list[Kernel]:
        return [x.specialized() if isinstance(x, SizedKernel) else x for x in self.kernels]

    @property
    def traffic(self) -> int:
        return super().traffic + sum(map(_bytes_read_in_place, self._exact_kernels))

    @property
    def label(self) -> str:
        return " | ".join(map(_describe, self._exact_kernels))

    def prepare(self, handler: Handler) -> Operation:
        if self.is_generic:
            return handler.kernels.launch_generic(self.kernels)  # type: ignore[arg-type]
        return handler.kernels.launch_together(self.kernels)  # type: ignore[arg-type]


def _bytes_read_in_place(kernel: Kernel) -> int:
    """Of the outputs that it also loads, which are not among its step's `reads`."""
    loaded = {expr.detail.slot for expr in kernel.expressions if expr.op == "load"}
    first_output = len(kernel.operands) - kernel.outputs
    return sum(kernel.operands[slot].nbytes for slot in loaded if slot >= first_output)


def _describe(kernel: Kernel) -> str:
    """The extents of the loop, and each op in it once."""
    ops = [
        expr.detail.name.lstrip("_") if expr.op == "apply" else expr.detail[0]
        for expr in kernel.expressions
        if expr.op in ("reduce", "apply")
    ]
    label = f"kernel {list(kernel.shape)}: {' '.join(dict.fromkeys(ops)) or 'copy'}"
    return label if kernel.fault_flag is None else f"{label}, in place"


LifetimeEvent = tuple[int, bool]
"""The position of a value among the temporaries, and whether it is freed rather than allocated."""


@dataclass
class LoweredGraph:
    """The steps of a graph, before they are prepared and given their memory.

    Its buffers are numbered in this order: inputs, the fault flag, results, temporaries.
    """

    inputs: list[Node]
    steps: list[Step]
    on_side_branch: list[bool]
    numbers: dict[Node, int]
    """The number of the buffer of each node that has memory."""
    layouts: list[TensorDescriptor]
    """Of each buffer. In a filled-in template, a node's own layout is symbolic."""
    first_temporary: int
    lifetimes: list[LifetimeEvent]
    results: list[tuple[int, int, TensorDescriptor]]
    """For each result: the number of its buffer, its offset there, and its layout."""
    result_sizes: list[int]
    """In bytes, of the buffers that follow the fault flag."""
    has_plain_results: bool
    """Whether each result starts a result buffer of its own, in order."""
    assigned: list[int]
    """The numbers of the inputs that the steps write."""
    can_fault: bool
    """Whether a step checks indices, and so may set the fault flag."""
    input_checks: list[tuple[int, CheckIndices]]
    """By number, the inputs that are all indices, which the host can check before an upload."""
    hoisted: dict[Node, Node]
    """For each of the last inputs, the value that the caller must keep in it."""
    folds_are_valid: Node | None
    """If scales were folded, a bool node. Where it is false, compile again without folding."""
    has_foreign_calls: bool
    """Whether a call is a user's own or a collective, so that its buffers must be checked."""
    generic_bytes: int = 0
    """What its generic kernels read and write."""
    is_template: bool = False
    """Whether it was lowered on symbols, so that making it again costs little."""
