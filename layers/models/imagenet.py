"""What the networks for ImageNet share."""

from typing import Any

from layers.init import kaiming_normal_
from layers.nn.convolution import Conv2d


def imagenet_preprocessing() -> dict[str, Any]:
    """The arguments for `layers.data.load` that weights trained on ImageNet expect."""
    return {"size": 224, "channels": 3, "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


def he_convolution(
    before: int, after: int, size: int, stride: int = 1, bias: bool = False
) -> Conv2d:
    """Padded to keep the size, but for the stride."""
    layer = Conv2d(before, after, size, stride, padding=size // 2, bias=bias)
    kaiming_normal_(layer.weight, mode="fan_out")
    if layer.bias is not None:
        layer.bias.assign(0)
    return layer
