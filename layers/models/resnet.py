"""Residual networks (He and others, 2016), with the state names of timm and torchvision."""

from collections.abc import Sequence

import cudnnwrap as cw
from layers.models.imagenet import imagenet_preprocessing, kaiming_conv
from layers.nn.containers import Sequential
from layers.nn.layer import Layer, TensorLike
from layers.nn.linear import Linear
from layers.nn.normalization import BatchNorm2d
from layers.nn.pooling import MaxPool2d


class ResNetBlock(Layer):
    """Convolutions with batch norm and ReLU, to which the input is added.

    They are two of 3 x 3 or, in a bottleneck, one of 3 x 3 between two of 1 x 1. Where the shape
    changes, the input passes through `downsample`.
    """

    def __init__(self, in_channels: int, width: int, stride: int, bottleneck: bool) -> None:
        self.channels = 4 * width if bottleneck else width
        # Each convolution's input channels, output channels, kernel size and stride.
        if bottleneck:
            shapes = [
                (in_channels, width, 1, 1),
                (width, width, 3, stride),
                (width, self.channels, 1, 1),
            ]
        else:
            shapes = [(in_channels, width, 3, stride), (width, width, 3, 1)]
        self.depth = len(shapes)
        for number, shape in enumerate(shapes, 1):
            setattr(self, f"conv{number}", kaiming_conv(*shape))
            setattr(self, f"bn{number}", BatchNorm2d(shape[1]))
        self.downsample: Layer | None = None
        if stride > 1 or in_channels != self.channels:
            self.downsample = Sequential(
                kaiming_conv(in_channels, self.channels, 1, stride), BatchNorm2d(self.channels)
            )

    def forward(self, x: cw.Tensor) -> cw.Tensor:
        y = x
        for number in range(1, self.depth + 1):
            conv, norm = getattr(self, f"conv{number}"), getattr(self, f"bn{number}")
            y = norm(conv(y if number == 1 else cw.relu(y)))
        return cw.relu(y + (x if self.downsample is None else self.downsample(x)))


class ResNet(Layer):
    """A residual network for ImageNet (He and others, 2016), with random weights.

    It maps images (N, in_channels, H, W) to logits (N, num_classes). The state has the names of
    timm and torchvision, so `layers.load` reads their safetensors files.

    Args:
        blocks: the number of blocks in each of the four stages.
        bottleneck: whether a block is three convolutions, of 1 x 1, 3 x 3 and 1 x 1, with four
            times the channels in its output; otherwise it is two of 3 x 3.
        num_classes: the number of outputs.
        in_channels: the number of channels of the images.

    Attributes:
        conv1: the first convolution, of 7 x 7, which `bn1` and `maxpool` follow.
        layer1: the first stage, which `layer2`, `layer3` and `layer4` follow.
        fc: the head, a `Linear` on the mean of each feature map.
        preprocessing: the arguments for `layers.data.load` that ImageNet weights expect.
    """

    def __init__(
        self, blocks: Sequence[int], bottleneck: bool, num_classes: int = 1000, in_channels: int = 3
    ) -> None:
        self.preprocessing = imagenet_preprocessing()
        self.conv1, self.bn1 = kaiming_conv(in_channels, 64, 7, stride=2), BatchNorm2d(64)
        self.maxpool = MaxPool2d(3, stride=2, padding=1)
        channels, stages = 64, []
        for number, count in enumerate(blocks):
            stage = Sequential()
            for position in range(count):
                stride = 2 if number > 0 and position == 0 else 1
                block = ResNetBlock(channels, 64 * 2**number, stride, bottleneck)
                stage.append(block)
                channels = block.channels
            stages.append(stage)
        self.layer1, self.layer2, self.layer3, self.layer4 = stages
        self.fc = Linear(channels, num_classes)

    def forward(self, x: TensorLike) -> cw.Tensor:
        y = self.maxpool(cw.relu(self.bn1(self.conv1(x))))
        y = self.layer4(self.layer3(self.layer2(self.layer1(y))))
        return self.fc(y.mean(axis=(2, 3)))


def resnet18(num_classes: int = 1000, in_channels: int = 3) -> ResNet:
    """ResNet-18: a `ResNet` of (2, 2, 2, 2) basic blocks, with random weights.

    It has 11.7 million parameters by default.

    Args:
        num_classes: the number of outputs.
        in_channels: the number of channels of the images.
    """
    return ResNet((2, 2, 2, 2), False, num_classes, in_channels)


def resnet34(num_classes: int = 1000, in_channels: int = 3) -> ResNet:
    """ResNet-34: a `ResNet` of (3, 4, 6, 3) basic blocks, with random weights.

    It has 21.8 million parameters by default.

    Args:
        num_classes: the number of outputs.
        in_channels: the number of channels of the images.
    """
    return ResNet((3, 4, 6, 3), False, num_classes, in_channels)


def resnet50(num_classes: int = 1000, in_channels: int = 3) -> ResNet:
    """ResNet-50: a `ResNet` of (3, 4, 6, 3) bottleneck blocks, with random weights.

    It has 25.6 million parameters by default. As in torchvision, a bottleneck strides in its 3 x 3
    convolution.

    Args:
        num_classes: the number of outputs.
        in_channels: the number of channels of the images.
    """
    return ResNet((3, 4, 6, 3), True, num_classes, in_channels)
