"""A prepared operation of level 1, as an op."""

from dataclasses import dataclass

from cudnnwrap.base.errors import ArgumentError, ArgumentTypeError
from cudnnwrap.graph.node import LibraryCall, Node
from cudnnwrap.graph.ops.layout import packed
from cudnnwrap.handler import Handler
from cudnnwrap.library.operation import Operation


@dataclass(frozen=True)
class Launch(LibraryCall):
    operation: Operation

    @property
    def name(self) -> str:
        return self.operation.name

    def prepare(self, node: Node, handler: Handler) -> Operation:
        return self.operation


def launch(*inputs: Node, operation: Operation) -> Node:
    if len(operation.outputs) != 1 or not operation.output.is_dense or not operation.pure:
        raise ArgumentError(f"{operation} must only compute one dense output from its inputs")
    given, wanted = ([(x.shape, x.dtype) for x in each] for each in (inputs, operation.inputs))
    if given != wanted:
        raise ArgumentTypeError(f"{operation} was given {list(inputs)}")
    operands = []
    for x, layout in zip(inputs, operation.inputs):
        if x.descriptor != layout and not layout.is_dense:
            raise ArgumentError(f"{operation} wants the gaps of {layout}; describe it as dense")
        operands.append(x if x.descriptor == layout else packed(x, layout.order))
    return Node(Launch(operation), operands, operation.output)
