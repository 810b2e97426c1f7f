"""Layer: the base of every network, and of every part of one."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import cudnnwrap as cw
from layers.state import Stateful


def _members(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The layers and variables in an attribute, which may be a list, tuple or dict of them."""
    if isinstance(value, (Layer, cw.Variable)):
        yield name, value
    elif isinstance(value, (list, tuple, dict)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _members(f"{name}.{key}", item)


def _variables_in(value: Any) -> set[cw.Variable]:
    found: set[cw.Variable] = set()
    for _, member in _members("", value):
        found.update(member.variables().values() if isinstance(member, Layer) else [member])
    return found


def _mapped(value: Any, change: Callable[[cw.Variable], cw.Variable]) -> Any:
    if isinstance(value, cw.Variable):
        return change(value)
    if not any(isinstance(member, cw.Variable) for _, member in _members("", value)):
        return value
    if isinstance(value, dict):
        return {key: _mapped(item, change) for key, item in value.items()}
    return type(value)([_mapped(item, change) for item in value])


class Layer(Stateful):
    """Subclass this and write `forward`.

    Attributes that are layers or float Variables, or lists or dicts of these, are its parts and
    parameters. State that is not trained goes through `register_buffer`.
    """

    training = True
    frozen = False
    _buffers: tuple[str, ...] = ()
    _held_still: tuple[str, ...] = ()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no forward method")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def register_buffer(self, name: str, value: Any) -> None:
        """Keep `value` as a variable that is saved and not trained."""
        self._buffers = (*self._buffers, name)
        setattr(self, name, None if value is None else cw.Variable(value, requires_grad=False))

    def __setattr__(self, name: str, value: Any) -> None:
        before = vars(self).get(name)
        super().__setattr__(name, value)
        if before is not value:
            self._retire(before)
            for variable in _variables_in(value):
                variable.retired = False

    def __delattr__(self, name: str) -> None:
        before = vars(self).get(name)
        super().__delattr__(name)
        self._retire(before)

    def _retire(self, value: Any) -> None:
        if dropped := _variables_in(value):
            for variable in dropped - _variables_in(self):
                variable.retired = True

    def _own(self) -> Iterator[tuple[str, Any]]:
        for name, value in list(vars(self).items()):
            yield from _members(name, value)

    def _walk(
        self, prefix: str = "", above: tuple["Layer", ...] = ()
    ) -> Iterator[tuple[str, Any, bool]]:
        """Each layer and variable by name, and whether it is a parameter. Own ones come first."""
        yield prefix[:-1], self, False
        own = list(self._own())
        for name, member in own:
            if isinstance(member, cw.Variable):
                yield prefix + name, member, member.dtype.is_float and name not in self._buffers
        for name, member in own:
            if isinstance(member, Layer) and member not in (*above, self):
                yield from member._walk(f"{prefix}{name}.", (*above, self))

    def named_layers(self) -> Iterator[tuple[str, "Layer"]]:
        """This layer, named "", and all layers within it."""
        return ((name, x) for name, x, _ in self._walk() if isinstance(x, Layer))

    def named_parameters(self) -> Iterator[tuple[str, cw.Variable]]:
        """A parameter that several layers share comes once."""
        first: dict[cw.Variable, str] = {}
        for name, variable, is_parameter in self._walk():
            if is_parameter:
                first.setdefault(variable, name)
        return ((name, variable) for variable, name in first.items())

    def parameters(self) -> list[cw.Variable]:
        return [variable for _, variable in self.named_parameters()]

    def variables(self) -> Mapping[str, cw.Variable]:
        return {name: x for name, x, _ in self._walk() if isinstance(x, cw.Variable)}

    def zero_grad(self) -> None:
        for parameter in self.parameters():
            parameter.grad = None

    def train(self, mode: bool = True) -> Self:
        for _, layer in self.named_layers():
            layer.training = mode
        return self

    def eval(self) -> Self:
        return self.train(False)

    def freeze(self) -> Self:
        """Hold weights and running statistics still until `unfreeze`."""
        for _, layer in self.named_layers():
            moving = {
                n: x for n, x in layer._own() if isinstance(x, cw.Variable) and x.requires_grad
            }
            layer.frozen, layer._held_still = True, (*layer._held_still, *moving)
            for variable in moving.values():
                variable.requires_grad, variable.grad = False, None
        return self

    def unfreeze(self) -> Self:
        for _, layer in self.named_layers():
            for name, member in layer._own():
                if name in layer._held_still:
                    member.requires_grad = True
            layer.frozen, layer._held_still = False, ()
        return self

    def astype(self, dtype: Any) -> Self:
        """Replace each float variable by one of `dtype`. Make the trainer afterwards."""
        dtype = cw.DataType.of(dtype)
        if not dtype.is_float:
            raise cw.ArgumentTypeError(f"a layer is cast to a floating-point type; got {dtype}")
        cast = {
            old: cw.Variable(old, dtype, old.requires_grad)
            for old in self.variables().values()
            if old.dtype.is_float and old.dtype is not dtype
        }
        for _, layer in list(self.named_layers()):
            for name, value in list(vars(layer).items()):
                setattr(layer, name, _mapped(value, lambda old: cast.get(old, old)))
        return self

    def settings(self) -> str:
        """What `repr` shows in the brackets."""
        return ""

    def __repr__(self) -> str:
        parts = [f"\n{name}: {part!r}" for name, part in self._own() if isinstance(part, Layer)]
        inner = "".join(parts).replace("\n", "\n  ") + "\n" * bool(parts)
        return f"{type(self).__name__}({self.settings()}{inner})"
