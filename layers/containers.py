"""Layers made of other layers."""

from collections.abc import Iterator
from typing import Any, Self

import cudnnwrap as cw
from layers.layer import Layer


class Sequential(Layer):
    """Applies its layers in order. They are its attributes "0", "1", ..."""

    def __init__(self, *layers: Layer) -> None:
        for layer in layers:
            self.append(layer)

    def append(self, layer: Layer) -> Self:
        self._put(len(self), layer)
        return self

    def forward(self, x: Any) -> Any:
        for layer in self:
            x = layer(x)
        return x

    def __iter__(self) -> Iterator[Layer]:
        return iter([layer for name, layer in vars(self).items() if name.isdigit()])

    def __len__(self) -> int:
        return sum(name.isdigit() for name in vars(self))

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return Sequential(*list(self)[index])
        return getattr(self, str(self._position(index)))

    def __setitem__(self, index: int, layer: Layer) -> None:
        self._put(self._position(index), layer)

    def _position(self, index: int) -> int:
        if not -len(self) <= cw.arguments.integer(index, "the index") < len(self):
            raise cw.BadIndexError(f"index {index} is out of range for {len(self)} layers")
        return index % len(self)

    def _put(self, position: int, layer: Layer) -> None:
        if not isinstance(layer, Layer):
            raise cw.ArgumentTypeError(f"Sequential holds instances of Layer; got {layer!r}")
        setattr(self, str(position), layer)
