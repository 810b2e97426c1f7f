"""The kinds of op. A primitive derives from the one that says how it is run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar

from cudnnwrap.base.descriptors import Shape, TensorDescriptor, dense
from cudnnwrap.base.enums import ActivationMode, DataType
from cudnnwrap.graph.choice import NO_CHOICE, AlgorithmChoice, Chooser, chosen
from cudnnwrap.graph.node import Cotangents, Node, NoDerivativeError, Op, ValueType
from cudnnwrap.graph.scope import Scope
from cudnnwrap.handler import Handler
from cudnnwrap.ir.expr.scalar import Expr
from cudnnwrap.library.calls.convolution import Convolution
from cudnnwrap.library.calls.matmul import Matmul
from cudnnwrap.library.operation import Operation
from cudnnwrap.library.request import ANY_ALGORITHM, AlgorithmRequest

Index = tuple[Expr, ...]
"""A position along each axis, as expressions of a kernel's loop counters."""
Read = Callable[[Node, Index], Expr]
"""Gives a node's element at an index."""


class FusibleOp(Op):
    """An op whose elements can be computed one by one, so that it fuses with its neighbours."""

    pointwise: ClassVar[bool] = True
    """Whether an element reads the inputs only at its own index. It is a hint about cost."""

    def element(self, node: Node, index: Index, read: Read) -> Expr:
        """The element of `node` at `index`. `read` gives those of its inputs."""
        raise NotImplementedError(f"{self.name} has no element rule")

    def reads_per_element(self) -> int:
        """How many elements of each input go into one of the result."""
        return 1


class View(Op):
    """An op that moves no data: its `layout` describes the first input's memory anew."""

    is_view = True

    def layout(self, node: Node) -> TensorDescriptor:
        raise NotImplementedError(f"the view {self.name} has no layout rule")

    def source_index(self, node: Node, index: Index) -> Index | None:
        """Where the input has the element at `index`. None if the input must be in memory."""
        return None


class LibraryCall(Op):
    """An op that is one call of a handle, and so a step of its own. Its result is row-major."""

    takes_fault_flag: ClassVar[bool] = False
    """Whether its operation gets the fault flag as a last output."""

    def layout(self, node: Node) -> TensorDescriptor:
        return dense(node.shape, node.dtype)

    def further_scopes(self) -> Sequence[Scope | None]:
        """Those of the nodes that a pass has moved into it."""
        return ()

    def prepare(self, layouts: Sequence[TensorDescriptor], handler: Handler) -> Operation:
        """The operation of level 1, for the layouts of the inputs and then of the outputs."""
        raise NotImplementedError(f"{self.name} has no prepare rule")

    def multiplications(self, layouts: Sequence[TensorDescriptor]) -> int:
        """Those in its matrix products or convolutions, for a plan's printout."""
        return 0


@dataclass(frozen=True)
class Product(LibraryCall):
    """A convolution or a matrix product."""

    epilogue: ActivationMode | None = field(default=None, kw_only=True)
    """If set, a third input is added as a bias, and this activation follows. A pass sets it."""
    choice: AlgorithmChoice = field(default=NO_CHOICE, kw_only=True)
    """What `cw.algorithms` asks of it and of its gradients."""

    @property
    def wanted(self) -> str | Chooser | None:
        """The part of `choice` that names its own algorithm."""
        raise NotImplementedError

    @property
    def channel_axis(self) -> int:
        """The axis of the result that is contiguous."""
        raise NotImplementedError

    def call(self, layouts: Sequence[TensorDescriptor]) -> Matmul | Convolution:
        """The call of level 1, for the layouts of the inputs and then of the result."""
        raise NotImplementedError

    def requested(
        self, layouts: Sequence[TensorDescriptor], handler: Handler, request: AlgorithmRequest
    ) -> Operation:
        """`prepare`, with an algorithm that meets the request."""
        raise NotImplementedError

    def prepare(self, layouts: Sequence[TensorDescriptor], handler: Handler) -> Operation:
        if self.choice is NO_CHOICE:
            return self.requested(layouts, handler, ANY_ALGORITHM)
        prepare = partial(self.requested, layouts, handler)
        return chosen(prepare, self.wanted, self.choice.workspace_limit)

    def bias_axis(self, node: Node) -> int | None:
        """The axis along which an epilogue can add a bias, if it can have an epilogue."""
        raise NotImplementedError

    def epilogues(self, handler: Handler) -> Sequence[ActivationMode]:
        """The activations that the library can do within the call."""
        raise NotImplementedError

    def _with_epilogue(self, name: str) -> str:
        if self.epilogue is None:
            return name
        if self.epilogue is ActivationMode.IDENTITY:
            return f"{name}: bias"
        return f"{name}: bias {self.epilogue.name.lower()}"


class MultiOutputOp(Op):
    """An op with any number of outputs. `op.outputs(op(*inputs))` gives their nodes.

    The op's own node stands for the call, and has no elements. Each output is an `Output` of it.
    """

    def infer(self, *inputs: Node) -> ValueType:
        return (0,), DataType.UINT8

    def infer_outputs(self, *inputs: Node) -> Sequence[ValueType]:
        """The shape rule: each output's shape and type."""
        raise NotImplementedError

    def vjp_outputs(self, node: Node, cotangents: Cotangents, wanted: Sequence[bool]) -> Cotangents:
        """The derivative: from the cotangents of the outputs to those of the inputs.

        Only the `wanted` ones are used. It may read any of `self.outputs(node)`: a plain call
        saves those for its backward pass.
        """
        raise NoDerivativeError(f"{self.name} has no derivative")

    def keeping(self, used: frozenset[int]) -> "MultiOutputOp":
        """An op that gives the same `used` outputs, and may leave the others empty."""
        return self

    def output_layout(self, output: Node, number: int) -> TensorDescriptor:
        """For the layout pass: the layout of one output. By default it is row-major."""
        return dense(output.shape, output.dtype)

    def outputs(self, node: Node) -> list[Node]:
        types = self.infer_outputs(*node.inputs)
        return [Output(number, shape, dtype)(node) for number, (shape, dtype) in enumerate(types)]

    def results(self, *inputs: Node) -> list[Node]:
        """The outputs of a new call."""
        return self.outputs(self(*inputs))


class Expandable(MultiOutputOp):
    """An op that a pass replaces by others, so that it never runs itself."""

    def expand(self, *inputs: Node) -> Sequence[Node]:
        """The outputs, from the ops that it is made of."""
        raise NotImplementedError


@dataclass(frozen=True)
class Output(Op):
    """One output of its input, which is the node of a `MultiOutputOp`."""

    number: int
    shape: Shape
    dtype: DataType

    def infer(self, *inputs: Node) -> ValueType:
        return self.shape, self.dtype

    def layout(self, node: Node) -> TensorDescriptor:
        call = node.inputs[0].op
        assert isinstance(call, MultiOutputOp)
        return call.output_layout(node, self.number)


class LayoutHint(Op):
    """An op that asks for a layout. The layout pass replaces it, so it never runs."""

    def resolve(self, *inputs: Node) -> Node:
        """What takes its place, now that the inputs have their layouts."""
        raise NotImplementedError
