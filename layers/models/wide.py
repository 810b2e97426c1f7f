"""Wide residual networks for small pictures (Zagoruyko and Komodakis, 2016)."""

import cudnnwrap as cw
from layers.models.imagenet import he_convolution
from layers.nn.activation import ReLU
from layers.nn.containers import Residual, Sequential
from layers.nn.dropout import Dropout
from layers.nn.layer import Layer
from layers.nn.linear import Linear
from layers.nn.normalization import BatchNorm2d
from layers.nn.pooling import AdaptiveAvgPool2d
from layers.nn.shaping import Flatten


def wide_resnet(
    num_classes: int = 10,
    in_channels: int = 3,
    *,
    depth: int = 28,
    width: int = 10,
    dropout: float = 0.0,
) -> Sequential:
    """WRN-`depth`-`width`."""
    blocks, rest = divmod(cw.arguments.integer(depth, "depth", least=10) - 4, 6)
    if rest:
        raise cw.ArgumentError(f"depth must be 6 n + 4, such as 16, 28 or 40; got {depth}")
    net, before = Sequential(he_convolution(in_channels, 16, 3)), 16
    for stage in range(3):
        after = cw.arguments.integer(width, "width", least=1) * 16 << stage
        for position in range(blocks):
            net.append(_block(before, after, 2 if stage and not position else 1, dropout))
            before = after
    head = AdaptiveAvgPool2d(1), Flatten(), Linear(before, num_classes)
    return Sequential(*net, BatchNorm2d(before), ReLU(), *head)


def _block(before: int, after: int, stride: int, dropout: float) -> Layer:
    entry = BatchNorm2d(before), ReLU()
    body = (
        *(he_convolution(before, after, 3, stride), BatchNorm2d(after), ReLU()),
        *(Dropout(dropout), he_convolution(after, after, 3)),
    )
    if before == after:
        return Residual(*entry, *body)
    return Sequential(*entry, Residual(*body, shortcut=he_convolution(before, after, 1, stride)))
