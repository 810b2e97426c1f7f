"""Pads the channels of convolutions with zeros, to the multiple that tensor cores take."""

from collections.abc import Callable, Sequence

from cudnnwrap.base.descriptors import channels_last, dense
from cudnnwrap.base.enums import DataType
from cudnnwrap.graph.node import Node, ancestry
from cudnnwrap.graph.ops.convolution import Convolve
from cudnnwrap.graph.ops.layout import Copy, packed
from cudnnwrap.graph.ops.reduction import broadcast_to
from cudnnwrap.graph.ops.slicing import replace_slice, take_slice
from cudnnwrap.graph.passes.rewriting import rewrite
from cudnnwrap.graph.passes.simplify import simplify

_BYTES = 16
_CHANNEL_AXES = {"x": (1,), "w": (0, 1), "y": (1,), "bias": (0,)}


def pad_channels(roots: Sequence[Node], types: frozenset[DataType]) -> list[Node]:
    """`types` run on tensor cores. The padding is written by the kernel that makes an operand."""

    def shapes(node: Node) -> list[tuple[int, ...]] | None:
        if not isinstance(node.op, Convolve) or node.dtype not in types:
            return None
        *given, made = node.op.direction.value
        named = zip([made, *given, "bias"], (node, *node.inputs))
        step = _BYTES // node.dtype.itemsize
        padded = [
            tuple(n + -n % step * (axis in _CHANNEL_AXES[name]) for axis, n in enumerate(x.shape))
            for name, x in named
        ]
        fits = padded == [x.shape for x in (node, *node.inputs)]
        return None if fits or node.op.settings.groups > 1 else padded

    def widen(node: Node, new: Callable[[Node], Node]) -> Node | None:
        if (padded := shapes(node)) is None:
            return None
        inputs = [_padded(new(x), shape) for x, shape in zip(node.inputs, padded[1:])]
        y = Node(node.op, inputs, dense(padded[0], node.dtype, channels_last(node.ndim)))
        if y.shape == node.shape:
            return y
        return Node(Copy(), [take_slice(y, tuple(map(range, node.shape)))], node.descriptor)

    if not types or not any(map(shapes, ancestry(roots))):
        return list(roots)
    return simplify(rewrite(roots, widen))


def _padded(x: Node, shape: tuple[int, ...]) -> Node:
    zeros = broadcast_to(x.constant(0, x.dtype), shape)
    return packed(replace_slice(zeros, x, tuple(map(range, x.shape))), channels_last(x.ndim))
