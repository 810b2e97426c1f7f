"""A user's prepared operation of level 1, as an op."""

from collections.abc import Sequence
from dataclasses import dataclass

from cudnnwrap.base.descriptors import TensorDescriptor
from cudnnwrap.base.errors import ArgumentError, ArgumentTypeError
from cudnnwrap.graph.node import Cotangents, Node, NoDerivativeError, ValueType
from cudnnwrap.graph.op_kinds import LibraryCall, MultiOutputOp
from cudnnwrap.graph.ops.layout import packed
from cudnnwrap.handler import Handler
from cudnnwrap.library.operation import Operation


@dataclass(frozen=True)
class Launch(MultiOutputOp, LibraryCall):
    operation: Operation

    @property
    def name(self) -> str:
        return self.operation.name

    def infer_outputs(self, *inputs: Node) -> Sequence[ValueType]:
        operation = self.operation
        if not (
            operation.pure and operation.outputs and all(y.is_dense for y in operation.outputs)
        ):
            raise ArgumentError(f"{operation} must only compute dense outputs from its inputs")
        if [(x.shape, x.dtype) for x in inputs] != [(x.shape, x.dtype) for x in operation.inputs]:
            raise ArgumentTypeError(f"{operation} was given {list(inputs)}")
        return [(y.shape, y.dtype) for y in operation.outputs]

    def vjp_outputs(self, node: Node, cotangents: Cotangents, wanted: Sequence[bool]) -> Cotangents:
        raise NoDerivativeError(f"{self.name} has no derivative; give it one with cw.custom_op")

    def readable_inputs(self, *inputs: Node) -> Sequence[Node]:
        operands = []
        for x, layout in zip(inputs, self.operation.inputs):
            if x.descriptor == layout:
                operands.append(x)
            elif layout.is_dense:
                operands.append(packed(x, layout.order))
            else:
                raise ArgumentError(
                    f"{self.operation} needs the strided layout {layout}; describe it as dense"
                )
        return operands

    def output_layout(self, output: Node, number: int) -> TensorDescriptor:
        return self.operation.outputs[number]

    def prepare(self, layouts: Sequence[TensorDescriptor], handler: Handler) -> Operation:
        return self.operation


def launch(*inputs: Node, operation: Operation) -> list[Node]:
    return Launch(operation).results(*inputs)
