"""Residual networks (He et al., 2016), with the state names of timm and torchvision."""

from collections.abc import Sequence
from typing import Any

import cudnnwrap as cw
from layers.models.imagenet import he_convolution, imagenet_preprocessing
from layers.nn.containers import Sequential
from layers.nn.layer import Layer
from layers.nn.linear import Linear
from layers.nn.normalization import BatchNorm2d
from layers.nn.pooling import MaxPool2d


class Block(Layer):
    """Two 3 x 3 convolutions or, as a bottleneck, one between two of 1 x 1."""

    def __init__(self, before: int, width: int, stride: int, bottleneck: bool) -> None:
        self.channels = 4 * width if bottleneck else width
        shapes = (
            [(before, width, 1, 1), (width, width, 3, stride), (width, self.channels, 1, 1)]
            if bottleneck
            else [(before, width, 3, stride), (width, width, 3, 1)]
        )
        self.depth = len(shapes)
        for number, shape in enumerate(shapes, 1):
            setattr(self, f"conv{number}", he_convolution(*shape))
            setattr(self, f"bn{number}", BatchNorm2d(shape[1]))
        self.downsample: Layer | None = None
        if stride > 1 or before != self.channels:
            self.downsample = Sequential(
                he_convolution(before, self.channels, 1, stride), BatchNorm2d(self.channels)
            )

    def forward(self, x: Any) -> cw.Tensor:
        y = x
        for number in range(1, self.depth + 1):
            conv, norm = getattr(self, f"conv{number}"), getattr(self, f"bn{number}")
            y = norm(conv(y if number == 1 else cw.relu(y)))
        return cw.relu(y + (x if self.downsample is None else self.downsample(x)))


class ResNet(Layer):
    """`blocks` counts the blocks of each of the four stages. The head is `fc`."""

    def __init__(
        self, blocks: Sequence[int], bottleneck: bool, num_classes: int = 1000, in_channels: int = 3
    ) -> None:
        self.preprocessing = imagenet_preprocessing()
        self.conv1, self.bn1 = he_convolution(in_channels, 64, 7, stride=2), BatchNorm2d(64)
        self.maxpool = MaxPool2d(3, stride=2, padding=1)
        channels, stages = 64, []
        for number, count in enumerate(blocks):
            stages.append(stage := Sequential())
            for position in range(count):
                stride = 2 if number and not position else 1
                stage.append(block := Block(channels, 64 << number, stride, bottleneck))
                channels = block.channels
        self.layer1, self.layer2, self.layer3, self.layer4 = stages
        self.fc = Linear(channels, num_classes)

    def forward(self, x: Any) -> Any:
        x = self.maxpool(cw.relu(self.bn1(self.conv1(x))))
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(x.mean(axis=(2, 3)))


def resnet18(num_classes: int = 1000, in_channels: int = 3) -> ResNet:
    """Basic blocks (2, 2, 2, 2), with random weights under torchvision's names."""
    return ResNet((2, 2, 2, 2), False, num_classes, in_channels)


def resnet34(num_classes: int = 1000, in_channels: int = 3) -> ResNet:
    """Basic blocks (3, 4, 6, 3), with random weights under torchvision's names."""
    return ResNet((3, 4, 6, 3), False, num_classes, in_channels)


def resnet50(num_classes: int = 1000, in_channels: int = 3) -> ResNet:
    """Bottlenecks (3, 4, 6, 3), which stride in the 3 x 3 convolution. Weights are random."""
    return ResNet((3, 4, 6, 3), True, num_classes, in_channels)
