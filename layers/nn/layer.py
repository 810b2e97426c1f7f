"""Layer: the base of every network, and of every part of one."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self

import cudnnwrap as cw
from layers.state import Stateful

listener: ContextVar[Callable[["Layer", Any], None] | None] = ContextVar("listener", default=None)
"""Hears of each layer's output."""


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

    __slots__ = ("_holds_containers", "_last_seen")  # no part of its attributes

    _holds_containers: bool
    _last_seen: tuple[Any, ...]
    _never_half: tuple[str, ...] = ()
    training = True
    frozen = False
    _buffers: tuple[str, ...] = ()

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        layer = super().__new__(cls)
        object.__setattr__(layer, "_holds_containers", False)
        object.__setattr__(layer, "_last_seen", ())
        return layer

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """What a subclass computes. Call the layer itself rather than this."""
        raise NotImplementedError(f"{type(self).__name__} has no forward method")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._holds_containers:  # whose items can be replaced without our hearing of it
            self._own()
        earlier = None
        if self._buffers and cw.undo.is_enabled():  # a skipped step must leave them as they are
            earlier = cw.undo.values([getattr(self, name, None) for name in self._buffers])
        try:
            output = self.forward(*args, **kwargs)
        except cw.ShapeError as error:
            self._locate(error)
            raise
        if earlier:
            output = cw.undo.note(output, earlier)
        if listen := listener.get():
            listen(self, output)
        return output

    def _locate(self, error: cw.ShapeError) -> None:
        """Names the innermost layer. Each layer around it knows a longer name, and has its turn."""
        culprit, cause = vars(error).setdefault("_origin", (self, str(error)))
        name = next((name for name, layer in self.named_layers() if layer is culprit), "")
        kind = f"{type(culprit).__name__}({culprit.settings()})"
        error.args = (f"in layer {name}, {kind}: {cause}" if name else f"in {kind}: {cause}",)

    def register_buffer(self, name: str, value: Any) -> None:
        """Keep `value` as a variable that is saved and not trained."""
        self._buffers = (*self._buffers, name)
        setattr(self, name, None if value is None else cw.Variable(value, requires_grad=False))

    def __setattr__(self, name: str, value: Any) -> None:
        before = vars(self).get(name)
        if isinstance(before, cw.Variable) and not isinstance(value, cw.Variable | None):
            if name not in self._buffers:
                raise cw.ArgumentTypeError(
                    f"{name} is a parameter; write to it with assign(), or set a new Variable"
                )
            before.assign(value)
            return
        super().__setattr__(name, value)
        if before is not value and (any(_members(name, value)) or any(_members(name, before))):
            self._own()

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        self._own()

    def _own(self) -> list[tuple[str, Any]]:
        """Its own layers and variables. Those that have gone since the last look are retired."""
        own = [member for name, value in vars(self).items() for member in _members(name, value)]
        before, now = self._last_seen, tuple(member for _, member in own)
        if list(map(id, before)) != list(map(id, now)):
            object.__setattr__(self, "_last_seen", now)
            object.__setattr__(self, "_holds_containers", any("." in name for name, _ in own))
            ids_before, ids_now = set(map(id, before)), set(map(id, now))
            if gone := _variables_in([x for x in before if id(x) not in ids_now]):
                for variable in gone - _variables_in(self):
                    variable.retired = True
            for variable in _variables_in([x for x in now if id(x) not in ids_before]):
                variable.retired = False
        return own

    def _walk(
        self, prefix: str = "", above: tuple["Layer", ...] = ()
    ) -> Iterator[tuple[str, Any, bool]]:
        """Each layer and variable by name, and whether it is a parameter. Own ones come first."""
        yield prefix[:-1], self, False
        own = self._own()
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
        """Those of the layers within too, frozen or not, each once. It is a list."""
        return [variable for _, variable in self.named_parameters()]

    def variables(self) -> Mapping[str, cw.Variable]:
        return {name: x for name, x, _ in self._walk() if isinstance(x, cw.Variable)}

    def zero_grad(self) -> None:
        """Sets the gradient of each parameter to None."""
        for parameter in self.parameters():
            parameter.grad = None

    def train(self, mode: bool = True) -> Self:
        """Sets `training` here and in the layers within, and returns this layer."""
        for _, layer in self.named_layers():
            layer.training = mode
        return self

    def eval(self) -> Self:
        """`train(False)`: no dropout, and running statistics. Gradients are still recorded."""
        return self.train(False)

    def freeze(self, within: bool = True) -> Self:
        """Hold weights and running statistics still: its own, and by default those `within` it."""
        return self._set_frozen(True, within)

    def unfreeze(self, within: bool = True) -> Self:
        """Undoes `freeze`. A parameter that needed no gradient before it still needs none."""
        return self._set_frozen(False, within)

    def _set_frozen(self, frozen: bool, within: bool) -> Self:
        """A parameter that several layers share follows the latest call on any of them."""
        for _, layer in self.named_layers() if within else [("", self)]:
            layer.frozen = frozen
            for _, member in layer._own():
                if isinstance(member, cw.Variable):
                    member.frozen = frozen
        return self

    def astype(self, dtype: Any) -> Self:
        """Replace each float variable by one of `dtype`. Make the trainer afterwards."""
        dtype = cw.DataType.of(dtype)
        if not dtype.is_float:
            raise cw.ArgumentTypeError(f"a layer is cast to a floating-point type; got {dtype}")
        wanted = {
            member: dtype.widened if name in layer._never_half else dtype
            for _, layer in self.named_layers()
            for name, member in layer._own()
            if isinstance(member, cw.Variable) and member.dtype.is_float
        }
        cast = {old: old.copy(new) for old, new in wanted.items() if new is not old.dtype}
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


def require_network(net: object) -> None:
    if not isinstance(net, Layer):
        raise cw.ArgumentTypeError(
            f"the network comes first, and is an instance of Layer; got {type(net).__name__}"
        )


@contextmanager
def evaluating(net: Layer) -> Iterator[None]:
    """Evaluation mode and no gradients, after which each layer has its own mode again."""
    modes = [(layer, layer.training) for _, layer in net.named_layers()]
    net.eval()
    try:
        with cw.no_grad():
            yield
    finally:
        for layer, training in modes:
            layer.training = training
