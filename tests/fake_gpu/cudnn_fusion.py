"""What may follow a forward convolution in a graph: a bias, and then perhaps a ReLU."""

from dataclasses import dataclass

import numpy as np

from tests.fake_gpu import cudnn_graph as graph
from tests.fake_gpu.cudnn_graph import Attribute, Descriptor, Kind
from tests.fake_gpu.ledger import require
from tests.fake_gpu.numerics import widen

_ADD, _RELU = 0, 100  # cudnnPointwiseMode_t
_RELU_OPTIONS = {3, 4, 5}  # the two clips, and the slope


@dataclass(frozen=True)
class Fusion:
    bias: Descriptor
    output: Descriptor
    between: list[Descriptor]
    """The virtual tensors: one before the sum, and one more if a ReLU follows."""
    scales: tuple[float, float]

    def apply(self, values: np.ndarray, bias: np.ndarray, keeps_nan: bool) -> np.ndarray:
        before_sum, *before_relu = self.between
        values = self.scales[0] * _stored(values, before_sum) + self.scales[1] * widen(bias)
        if before_relu:
            values = (np.maximum if keeps_nan else np.fmax)(_stored(values, *before_relu), 0)
        return values


def read(y: Descriptor, operations: list[Descriptor]) -> Fusion:
    """The operations after the convolution that gives `y`, which may come in any order."""
    pointwise = all(operation.kind == Kind.POINTWISE_OPERATION for operation in operations)
    _known(pointwise)
    by_mode = {
        operation.one(Attribute.POINTWISE).one(Attribute.POINTWISE_MODE): operation
        for operation in operations
    }
    _known(len(by_mode) == len(operations) and set(by_mode) in ({_ADD}, {_ADD, _RELU}))
    add = by_mode[_ADD]
    _known(_same(add.one(Attribute.POINTWISE_X), y))
    bias, output, between = add.one(Attribute.POINTWISE_B), add.one(Attribute.POINTWISE_Y), [y]
    if relu := by_mode.get(_RELU):
        _known(_same(relu.one(Attribute.POINTWISE_X), output))
        _known(not _RELU_OPTIONS & set(relu.one(Attribute.POINTWISE).values))
        _known(_scales(relu)[0] == 1)
        output, between = relu.one(Attribute.POINTWISE_Y), [y, output]
    _known(all(map(_virtual, between)) and not _virtual(bias) and not _virtual(output))

    # The real library finalizes a graph whose bias has the wrong length.
    shape, given = y.values[Attribute.DIMENSIONS], bias.values[Attribute.DIMENSIONS]
    wanted = [1, shape[1], *[1] * len(shape[2:])]
    require(given == wanted, graph.BAD_PARAM, f"the bias is {given}, not {wanted}")
    kept = all(tensor.values[Attribute.DIMENSIONS] == shape for tensor in (*between, output))
    require(kept, graph.BAD_PARAM, "a pointwise operation changes the shape")
    return Fusion(bias, output, between, _scales(add))


def _known(condition: object) -> None:
    text = "the fake GPU fuses only a convolution, a bias and a ReLU, with virtual tensors between"
    require(condition, graph.NOT_SUPPORTED, text)


def _same(first: Descriptor, second: Descriptor) -> bool:
    return first.one(Attribute.UID) == second.one(Attribute.UID)


def _virtual(tensor: Descriptor) -> bool:
    return tensor.values.get(Attribute.IS_VIRTUAL, [b"\0"]) != [b"\0"]


def _scales(operation: Descriptor) -> tuple[float, float]:
    attributes = Attribute.POINTWISE_ALPHA1, Attribute.POINTWISE_ALPHA2
    return tuple(operation.values.get(attribute, [1.0])[0] for attribute in attributes)


def _stored(values: np.ndarray, tensor: Descriptor) -> np.ndarray:
    """An engine may round to a virtual tensor's type."""
    return widen(values.astype(graph.DTYPES[tensor.one(Attribute.DATA_TYPE)]))
