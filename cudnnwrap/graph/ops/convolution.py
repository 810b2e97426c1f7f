"""The three convolutions, each of which has the other two as its derivative."""

from collections.abc import Sequence
from dataclasses import dataclass

from cudnnwrap.base.descriptors import Shape, channels_last, dense
from cudnnwrap.base.enums import ActivationMode
from cudnnwrap.graph.node import Cotangents, Node, Product
from cudnnwrap.graph.ops.layout import packed
from cudnnwrap.graph.ops.reduction import broadcast_to
from cudnnwrap.handler import Handler
from cudnnwrap.library.calls.activation import ActivationDescriptor
from cudnnwrap.library.calls.convolution import (
    AlgorithmRequest,
    Convolution,
    ConvolutionDescriptor,
    Direction,
)
from cudnnwrap.library.operation import Operation

_COMPUTING = {direction.value[-1]: direction for direction in Direction}


@dataclass(frozen=True)
class Convolve(Product):
    direction: Direction
    settings: ConvolutionDescriptor

    @property
    def name(self) -> str:
        return self._named(self.direction.call)

    def multiplications(self, node: Node) -> int:
        named = dict(zip(self.direction.value, (*node.inputs[:2], node)))
        return named["y"].size * named["w"].size // named["w"].shape[0]

    def bias_axis(self, node: Node) -> int | None:
        return 1 if self.direction is Direction.FORWARD else None

    def epilogues(self, handler: Handler) -> Sequence[ActivationMode]:
        return handler.cudnn.epilogues

    def prepare(self, node: Node, handler: Handler) -> Operation:
        order = channels_last(node.ndim)
        named = zip(self.direction.value, (*node.inputs[:2], node))
        layouts = {name: dense(x.shape, x.dtype, order) for name, x in named}
        activation = self.epilogue and ActivationDescriptor(self.epilogue)
        problem = Convolution(self.direction, self.settings, **layouts, activation=activation)
        return handler.cudnn.convolution(problem, AlgorithmRequest())

    def vjp(self, node: Node, g: Node) -> Cotangents:
        named = dict(zip(self.direction.value, (*node.inputs, _channels_last(g))))
        return [
            _convolve(_COMPUTING[name], self.settings, named, named[name].shape)
            for name in self.direction.value[:2]
        ]


def _channels_last(x: Node) -> Node:
    return packed(x, channels_last(x.ndim))


def _convolve(
    direction: Direction, settings: ConvolutionDescriptor, named: dict[str, Node], shape: Shape
) -> Node:
    a, b = (_channels_last(named[name]) for name in direction.value[:2])
    if not (a.size and b.size):
        return broadcast_to(a.constant(0, a.dtype), shape)
    return Node(Convolve(direction, settings), (a, b), dense(shape, a.dtype, channels_last(a.ndim)))


def convolution(x: Node, w: Node, settings: ConvolutionDescriptor) -> Node:
    shape = settings.output_shape(x.shape, w.shape)
    return _convolve(Direction.FORWARD, settings.per_axis(x.ndim - 2), {"x": x, "w": w}, shape)


def transposed_convolution(y: Node, w: Node, settings: ConvolutionDescriptor, shape: Shape) -> Node:
    """The adjoint of a convolution of an input of `shape`."""
    return _convolve(
        Direction.BACKWARD_DATA, settings.per_axis(y.ndim - 2), {"y": y, "w": w}, shape
    )
