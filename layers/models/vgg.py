"""VGG (Simonyan and Zisserman, 2015), with the state names of torchvision."""

from collections.abc import Sequence
from typing import Any

from layers.models.imagenet import he_convolution, imagenet_preprocessing
from layers.nn.activation import ReLU
from layers.nn.containers import Sequential
from layers.nn.dropout import Dropout
from layers.nn.layer import Layer
from layers.nn.linear import Linear
from layers.nn.pooling import AdaptiveAvgPool2d, MaxPool2d
from layers.nn.shaping import Flatten


class VGG(Layer):
    """`depths` counts the convolutions of each of five stages. It needs 32 x 32 pixels or more."""

    def __init__(
        self, depths: Sequence[int], num_classes: int = 1000, in_channels: int = 3
    ) -> None:
        self.preprocessing = imagenet_preprocessing()
        self.features, before = Sequential(), in_channels
        for width, depth in zip((64, 128, 256, 512, 512), depths, strict=True):
            for _ in range(depth):
                self.features.append(he_convolution(before, width, 3, bias=True)).append(ReLU())
                before = width
            self.features.append(MaxPool2d(2))
        self.avgpool, self.flatten = AdaptiveAvgPool2d(7), Flatten()
        self.classifier = Sequential(
            *(Linear(512 * 7 * 7, 4096), ReLU(), Dropout()),
            *(Linear(4096, 4096), ReLU(), Dropout()),
            Linear(4096, num_classes),
        )

    def forward(self, x: Any) -> Any:
        return self.classifier(self.flatten(self.avgpool(self.features(x))))


def vgg16(num_classes: int = 1000, in_channels: int = 3) -> VGG:
    """13 convolutions and 3 linear layers, without batch norm. Weights are random."""
    return VGG((2, 2, 3, 3, 3), num_classes, in_channels)


def vgg19(num_classes: int = 1000, in_channels: int = 3) -> VGG:
    """16 convolutions and 3 linear layers, without batch norm. Weights are random."""
    return VGG((2, 2, 4, 4, 4), num_classes, in_channels)
