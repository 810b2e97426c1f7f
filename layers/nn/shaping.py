"""Layers that change the shape or the size, and have no parameters."""

from typing import Any

import cudnnwrap as cw
from layers.nn.layer import Layer


class Flatten(Layer):
    """Makes one axis of those from `start_dim` to `end_dim`, in N, C, H, W order."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, x: Any) -> cw.Tensor:
        tensor = x if isinstance(x, cw.Tensor) else cw.tensor(x)
        shape = tensor.shape
        start, end = (dim + len(shape) * (dim < 0) for dim in (self.start_dim, self.end_dim))
        if not 0 <= start <= end < len(shape):
            raise cw.ShapeError(
                f"Flatten: shape {shape} has no axes {self.start_dim} to {self.end_dim}"
            )
        return tensor.reshape(*shape[:start], cw.volume(shape[start : end + 1]), *shape[end + 1 :])


class Reshape(Layer):
    """Gives each sample `shape`, in which one extent may be -1. The batch axis stays."""

    def __init__(self, *shape: cw.arguments.Ints) -> None:
        self.shape = cw.arguments.integers(shape[0] if len(shape) == 1 else shape, "shape", -1)

    def forward(self, x: Any) -> cw.Tensor:
        return cw.reshape(x, (len(x), *self.shape))

    def settings(self) -> str:
        return ", ".join(map(str, self.shape))


class Upsample(Layer):
    """Resizes (N, C, ...) to `size` or by `scale_factor`, as `cw.interpolate` does."""

    def __init__(
        self,
        size: Any = None,
        scale_factor: Any = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
    ) -> None:
        self.size, self.scale_factor = size, scale_factor
        self.mode, self.align_corners = mode, align_corners

    def forward(self, x: Any) -> cw.Tensor:
        return cw.interpolate(x, self.size, self.scale_factor, self.mode, self.align_corners)


class PixelShuffle(Layer):
    """From (..., C * r * r, H, W) to (..., C, H * r, W * r), where r is `upscale_factor`."""

    def __init__(self, upscale_factor: int) -> None:
        self.upscale_factor = upscale_factor

    def forward(self, x: Any) -> cw.Tensor:
        return cw.pixel_shuffle(x, self.upscale_factor)


class Identity(Layer):
    """Returns its input. It can take the place of a layer, such as a network's head."""

    def forward(self, x: Any) -> Any:
        return x
