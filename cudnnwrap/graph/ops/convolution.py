"""The three convolutions, each of which has the other two as its derivative."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from cudnnwrap.base.descriptors import Shape, TensorDescriptor, channels_last, dense
from cudnnwrap.base.enums import ActivationMode
from cudnnwrap.graph.choice import NO_CHOICE, AlgorithmChoice, Chooser
from cudnnwrap.graph.node import Batch, Cotangents, Node, ValueType
from cudnnwrap.graph.op_kinds import Product
from cudnnwrap.graph.ops.layout import laid_out_like, move_axes, packed, reshape
from cudnnwrap.graph.ops.reduction import zeros
from cudnnwrap.handler import Handler
from cudnnwrap.library.calls.activation import ActivationDescriptor
from cudnnwrap.library.calls.convolution import (
    Convolution,
    ConvolutionDescriptor,
    Direction,
)
from cudnnwrap.library.operation import Operation
from cudnnwrap.library.request import AlgorithmRequest

_DIRECTION_FOR = {direction.value[-1]: direction for direction in Direction}
"""The direction that computes "x", "w" or "y"."""


@dataclass(frozen=True)
class Convolve(Product):
    """One of x, w and y from the other two, in channels-last layouts, which are the fastest."""

    direction: Direction
    settings: ConvolutionDescriptor
    shape: Shape
    """The result's. With a stride, the inputs of a backward direction leave it open."""

    @property
    def name(self) -> str:
        return self._with_epilogue(self.direction.call_name)

    def infer(self, *inputs: Node) -> ValueType:
        return self.shape, inputs[0].dtype

    def vjp(self, node: Node, g: Node) -> Cotangents:
        roles = dict(zip(self.direction.value, (*node.inputs, g)))
        return [
            laid_out_like(
                _convolve(_DIRECTION_FOR[role], self.settings, roles, x.shape, self.choice), x
            )
            for role, x in zip(self.direction.value, node.inputs)
        ]

    def batch(self, node: Node, batch: Batch) -> Node:
        names, size = self.direction.value, batch.size
        shared = [role for role, has_axis in zip(names, batch.has_axis) if not has_axis]
        # With shared filters the samples join the N axis. Otherwise each gets groups of its own.
        axes = dict.fromkeys("xy", 0) if shared == ["w"] else {"x": 1, "w": 0, "y": 1}
        groups = self.settings.groups * (size if "w" in axes else 1)

        def joined(shape: Shape, axis: int) -> Shape:
            return (*shape[:axis], size * shape[axis], *shape[axis + 1 :])

        roles = dict(zip(names, batch.given))
        for role, x in zip(names, batch.inputs):
            if role in axes:
                roles[role] = reshape(
                    move_axes(x, 0, 1, axes[role]), joined(x.shape[1:], axes[role])
                )
        axis, settings = axes[names[-1]], replace(self.settings, groups=groups)
        result = _convolve(self.direction, settings, roles, joined(self.shape, axis), self.choice)
        apart = reshape(result, (*self.shape[:axis], size, *self.shape[axis:]))
        return move_axes(apart, axis, 1, 0)

    def readable_inputs(self, *inputs: Node) -> Sequence[Node]:
        return [packed(x, channels_last(x.ndim)) for x in inputs]

    def layout(self, node: Node) -> TensorDescriptor:
        return dense(node.shape, node.dtype, channels_last(node.ndim))

    @property
    def wanted(self) -> str | Chooser | None:
        wanted: str | Chooser | None = getattr(self.choice, self.direction.name.lower())
        return wanted

    @property
    def channel_axis(self) -> int:
        return 1

    def call(self, layouts: Sequence[TensorDescriptor]) -> Convolution:
        order = channels_last(len(self.shape))
        roles = {role: dense(x.shape, x.dtype, order) for role, x in self._roles(layouts).items()}
        activation = self.epilogue and ActivationDescriptor(self.epilogue)
        return Convolution(self.direction, self.settings, **roles, activation=activation)

    def requested(
        self, layouts: Sequence[TensorDescriptor], handler: Handler, request: AlgorithmRequest
    ) -> Operation:
        return handler.cudnn.convolution(self.call(layouts), request)

    def multiplications(self, layouts: Sequence[TensorDescriptor]) -> int:
        roles = self._roles(layouts)
        return roles["y"].size * roles["w"].size // roles["w"].shape[0]

    def bias_axis(self, node: Node) -> int | None:
        return 1 if self.direction is Direction.FORWARD else None

    def epilogues(self, handler: Handler) -> Sequence[ActivationMode]:
        return handler.cudnn.epilogues

    def _roles(self, layouts: Sequence[TensorDescriptor]) -> dict[str, TensorDescriptor]:
        return dict(zip(self.direction.value, (*layouts[:2], layouts[-1])))


def _convolve(
    direction: Direction,
    settings: ConvolutionDescriptor,
    roles: dict[str, Node],
    shape: Shape,
    choice: AlgorithmChoice = NO_CHOICE,
) -> Node:
    a, b = (roles[role] for role in direction.value[:2])
    if not (a.size and b.size):
        return zeros(shape, a.dtype)
    return Convolve(direction, settings, shape, choice=choice)(a, b)


def convolution(x: Node, w: Node, settings: ConvolutionDescriptor) -> Node:
    shape = settings.output_shape(x.shape, w.shape)
    return _convolve(Direction.FORWARD, settings.per_axis(x.ndim - 2), {"x": x, "w": w}, shape)


def transposed_convolution(y: Node, w: Node, settings: ConvolutionDescriptor, shape: Shape) -> Node:
    """The adjoint of a convolution of an input of `shape`."""
    settings = settings.per_axis(y.ndim - 2)
    return _convolve(Direction.BACKWARD_DATA, settings, {"y": y, "w": w}, shape)
