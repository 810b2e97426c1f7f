"""Layers made of other layers."""

from collections.abc import Iterable, Iterator
from typing import Any, Self

import cudnnwrap as cw
from layers.nn.layer import Layer


class LayerList(Layer):
    """Holds layers as its attributes "0", "1", ..."""

    def __init__(self, layers: Iterable[Layer] = ()) -> None:
        for layer in layers:
            self.append(layer)

    def append(self, layer: Layer) -> Self:
        """Adds a layer, named by its position, and returns this container."""
        self._put(len(self), layer)
        return self

    def __iter__(self) -> Iterator[Layer]:
        return iter([layer for name, layer in vars(self).items() if name.isdigit()])

    def __len__(self) -> int:
        return sum(name.isdigit() for name in vars(self))

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            part = LayerList(list(self)[index])
            return Sequential(*part) if isinstance(self, Sequential) else part
        return getattr(self, str(self._position(index)))

    def __setitem__(self, index: int, layer: Layer) -> None:
        self._put(self._position(index), layer)

    def _position(self, index: int) -> int:
        if not -len(self) <= cw.arguments.integer(index, "the index") < len(self):
            raise cw.BadIndexError(f"index {index} is out of range for {len(self)} layers")
        return index % len(self)

    def _put(self, position: int, layer: Layer) -> None:
        if not isinstance(layer, Layer):
            raise cw.ArgumentTypeError(
                f"{type(self).__name__} holds instances of Layer; got {layer!r}"
            )
        setattr(self, str(position), layer)


class Sequential(LayerList):
    """Applies its layers in order."""

    def __init__(self, *layers: Layer) -> None:
        super().__init__(layers)

    def forward(self, x: Any) -> Any:
        for layer in self:
            x = layer(x)
        return x


class Residual(Sequential):
    """Applies its layers in order, and adds the input, or `shortcut` of it."""

    def __init__(self, *layers: Layer, shortcut: Layer | None = None) -> None:
        super().__init__(*layers)
        self.shortcut = shortcut

    def forward(self, x: Any) -> Any:
        y, skipped = super().forward(x), x if self.shortcut is None else self.shortcut(x)
        if y.shape != skipped.shape:
            raise cw.ShapeError(
                f"its layers give shape {y.shape}, and its shortcut {skipped.shape}; "
                "give it a shortcut= that makes them equal"
            )
        return y + skipped


class Concat(LayerList):
    """Gives each of its layers the input, and joins their outputs, by default as channels."""

    def __init__(self, *layers: Layer, dim: int = 1) -> None:
        super().__init__(layers)
        self.dim = dim

    def forward(self, x: Any) -> cw.Tensor:
        return cw.concatenate([layer(x) for layer in self], self.dim)
