"""Nodes, and the three kinds of op: loops, views and library calls."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

from cudnnwrap.base.descriptors import TensorDescriptor
from cudnnwrap.base.enums import ActivationMode, DataType
from cudnnwrap.base.toposort import toposort
from cudnnwrap.handler import Handler
from cudnnwrap.ir.expr.promotion import Scalar, Symbol
from cudnnwrap.ir.expr.scalar import Expr
from cudnnwrap.ir.expr.table import ElementwiseRow
from cudnnwrap.library.operation import Operation

Index = tuple[Expr, ...]
Read = Callable[["Node", Index], Expr]
"""Gives a node's element at an index."""
Cotangents = Sequence["Node | None"]


@dataclass(frozen=True)
class Op:
    """What a node does. Equal ops on the same inputs give the same value."""

    ordered: ClassVar[bool] = False
    """Whether it must run at every call, in its turn, because other processes take part."""

    def vjp(self, node: "Node", g: "Node") -> Cotangents:
        """From the cotangent of `node` to those of its inputs; None where there is none."""
        return [None] * len(node.inputs)

    @property
    def name(self) -> str:
        return type(self).__name__.lower()


class Input(Op):
    """A value that a program is given."""

    __eq__, __hash__ = object.__eq__, object.__hash__


class FusibleOp(Op):
    """An op whose elements can be computed one by one, so that it fuses with its neighbours."""

    pointwise: ClassVar[bool] = True
    """Each element depends only on the inputs' elements at the same index."""

    def element(self, node: "Node", index: Index, read: Read) -> Expr:
        raise NotImplementedError

    def repeats(self) -> int:
        """How often an element reads each input."""
        return 1


class View(Op):
    """An op that only describes its first input's memory anew."""

    def shift(self, node: "Node") -> int:
        """How many bytes later than its input's the view's memory starts."""
        return 0

    def source_index(self, node: "Node", index: Index) -> Index | None:
        """Where the input has the element; None for a view that needs its input in memory."""
        return None


class LibraryCall(Op):
    """An op that one of the handler's libraries runs."""

    def prepare(self, node: "Node", handler: Handler) -> Operation:
        raise NotImplementedError


@dataclass(frozen=True)
class Product(LibraryCall):
    """A convolution or a matrix product."""

    epilogue: ActivationMode | None = field(default=None, kw_only=True)
    """With one, a third input is a bias, which is added first. Only the compiler sets it."""

    def multiplications(self, node: "Node") -> int:
        raise NotImplementedError

    def bias_axis(self, node: "Node") -> int | None:
        """The axis along which its epilogue can add a bias."""
        raise NotImplementedError

    def epilogues(self, handler: Handler) -> Sequence[ActivationMode]:
        """Those that the library does within the call."""
        raise NotImplementedError

    def _named(self, name: str) -> str:
        if self.epilogue is None:
            return name
        plain = self.epilogue is ActivationMode.IDENTITY
        return f"{name}: bias" + ("" if plain else f" {self.epilogue.name.lower()}")


_serials = itertools.count()
_primitives: dict[str, Callable[..., "Node"]] = {}
Function = TypeVar("Function", bound=Callable[..., "Node"])


def primitive(function: Function) -> Function:
    """Hands Node one of the ops behind its operators, which are themselves built on Node."""
    _primitives[function.__name__] = function
    return function


class Node(Symbol):
    """A value in a graph.

    `descriptor` is how it would lie in memory: `offset` bytes into the memory of `base`. Few
    nodes ever do; most live only in a kernel's registers.
    """

    __slots__ = ("_base", "descriptor", "dtype", "inputs", "offset", "op", "serial", "shape")

    def __init__(self, op: Op, inputs: Sequence["Node"], descriptor: TensorDescriptor) -> None:
        self.op, self.inputs, self.descriptor = op, tuple(inputs), descriptor
        self.shape, self.dtype = descriptor.shape, descriptor.dtype
        self.serial = next(_serials)
        self._base: Node | None = None
        self.offset: int = 0
        if isinstance(op, View):
            self._base, self.offset = inputs[0].base, inputs[0].offset + op.shift(self)

    @property
    def base(self) -> "Node":
        return self if self._base is None else self._base

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self.descriptor.size

    def constant(self, value: Scalar, dtype: DataType) -> "Node":
        return _primitives["constant"](value, dtype)

    def _cast(self, dtype: DataType) -> "Node":
        return _primitives["cast"](self, dtype)

    def _elementwise(self, op: ElementwiseRow, operands: list["Node"], dtype: DataType) -> "Node":
        return _primitives["elementwise"](op, operands, dtype)

    def reduce(self, kind: str, axes: tuple[int, ...]) -> "Node":
        return _primitives["reduce"](self, kind, axes)

    def detach(self) -> "Node":
        return _primitives["with_derivative"](self, (), lambda g: ())

    def __repr__(self) -> str:
        return f"{self.op.name} {self.dtype}{list(self.shape)}"


def placeholder(descriptor: TensorDescriptor) -> Node:
    return Node(Input(), (), descriptor)


def ancestry(roots: Iterable[Node], since: int = 0) -> list[Node]:
    """The nodes that `roots` need, from serial number `since` on, in the order of their making."""

    def sources(node: Node) -> Any:
        return [source for source in node.inputs if source.serial >= since]

    return sorted(toposort(roots, sources), key=lambda node: node.serial)
