"""Looking inside a network: its layers' outputs, and gradients by those."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

import cudnnwrap as cw
from layers.data import trees
from layers.nn.inputs import unpacked
from layers.nn.layer import Layer, evaluating, require_network

R = TypeVar("R")


def activations(net: Layer, x: Any = None, *more: Any, **keywords: Any) -> dict[str, Any]:
    """Runs a network, and returns the output of each layer within it.

    It runs in evaluation mode without gradients, and changes nothing.

    Args:
        net: the network.
        x: its input, a batch. A tuple of batches is its positional arguments, and a dict its
            keywords. So a `forward` that takes one tuple or dict is given `(x,)`.
        *more, **keywords: its further arguments.

    Returns:
        The outputs by the layers' dotted names, in the order in which the layers finished. A
        layer's second call is named "name#2". A network that calls no other layer gives its own, as
        "output".

    Example:
        >>> net = layers.Sequential(layers.Linear(4, 8), layers.Linear(8, 3))
        >>> {name: y.shape for name, y in layers.activations(net, cw.ones((2, 4))).items()}
        {'0': (2, 8), '1': (2, 3)}
    """
    return {
        name: output for name, _, output in layer_outputs(net, positional_inputs(x, more), keywords)
    }


def activation_gradient(
    net: Layer,
    layer: Layer | str,
    score: Callable[[Any], cw.Tensor],
    /,
    *inputs: Any,
    **keywords: Any,
) -> tuple[cw.Tensor, cw.Tensor]:
    """Runs a network, and returns an inner layer's output with the gradient of a score by it.

    It runs in evaluation mode, also on a frozen network, and changes nothing: no `grad` either.

    Args:
        net: the network.
        layer: a layer within it, or its name as in `activations`. It must give one float tensor.
        score: from the network's output to a tensor, whose sum is differentiated.
        *inputs, **keywords: the network's arguments, as for `activations`.

    Example:
        >>> net = layers.Sequential(layers.Linear(4, 8), layers.Linear(8, 3)).freeze()
        >>> y, slope = layers.activation_gradient(net, "0", lambda z: z[:, 2], cw.ones((1, 4)))
        >>> np.allclose(slope.numpy(), net[1].weight[2].numpy())
        True
    """
    require_network(net)
    if not (isinstance(layer, str) or any(x is layer for _, x in net.named_layers())):
        raise cw.ArgumentError(f"{layer!r:.80} is neither a layer of this network, nor a name")
    found = layer_gradients(net, layer, score, inputs, keywords)
    return next(iter(found.values())).checked()


class LayerGradient(NamedTuple):
    """The gradient by the output of one call of a layer, or why there is none."""

    name: str
    shape: tuple[int, ...]
    values: tuple[cw.Tensor, cw.Tensor] | None
    """The output and the gradient."""
    runs_within: str = ""
    """What keeps gradients from the layer, if anything does."""

    def checked(self) -> tuple[cw.Tensor, cw.Tensor]:
        if self.runs_within:
            raise cw.StateError(
                f"there is no gradient by layer {self.name}, since it runs within "
                f"{self.runs_within}; run it outside, or choose another layer"
            )
        if self.values is None:
            raise cw.ArgumentError(
                f"no gradient of the score reaches layer {self.name}: its output is not used for "
                "the score, or only through detach() or cw.no_grad(); choose another layer"
            )
        return self.values


def layer_gradients(
    net: Layer,
    layer: Layer | str | None,
    score: Callable[[Any], cw.Tensor],
    inputs: Sequence[Any],
    keywords: dict[str, Any],
) -> dict[str, LayerGradient]:
    """As `activation_gradient`. With None for `layer`, of each that gives (N, C, H, W)."""
    args, keywords = _arguments(inputs, keywords)
    called: list[str] = []
    watched: dict[str, cw.Tensor] = {}
    reached: set[str] = set()

    def watch(name: str, each: Layer, output: Any) -> Any:
        called.append(name)
        if layer is None:
            if not (isinstance(output, cw.Tensor) and output.ndim == 4 and output.dtype.is_float):
                return output
        elif watched or layer not in (name, each):
            return output
        if not isinstance(output, cw.Tensor):
            raise cw.ArgumentTypeError(
                f"layer {name} gives a {type(output).__name__}; choose one that gives a tensor"
            )

        def note_gradient(gradient: cw.Tensor, *values: cw.Tensor) -> cw.Tensor:
            reached.add(name)
            return gradient

        watched[name] = cw.watch(output)
        identity: Callable[[cw.Tensor], cw.Tensor] = cw.custom_op(lambda x: x, note_gradient)
        return identity(watched[name])

    def differentiate() -> dict[str, LayerGradient]:
        result = net(*args, **keywords)
        if layer is not None and not watched:
            which = f"named {layer!r}" if isinstance(layer, str) else "that is the given one"
            raise cw.ArgumentError(f"no layer {which} ran; there are {', '.join(called)}")
        obstacles = {name: _obstacle(y) for name, y in watched.items()}
        usable = {name: y for name, y in watched.items() if not obstacles[name]}
        slopes = dict(zip(usable, cw.gradients(score(result), list(usable.values()))))
        values = {x: (usable[x].detach(), slopes[x].detach()) for x in usable if x in reached}
        return {
            x: LayerGradient(x, y.shape, values.get(x), obstacles[x]) for x, y in watched.items()
        }

    return _observed(net, watch, differentiate)


def _obstacle(watched: cw.Tensor) -> str:
    try:
        cw.gradients((), [watched])
    except cw.ArgumentTypeError:
        return "cw.no_grad()"
    except cw.StateError:
        return "cw.checkpoint, vmap, scan or cond"
    return ""


class CallNames:
    """Names each call of a network's layers. A shared layer has the name under its caller."""

    def __init__(self, net: Layer) -> None:
        self.layers: dict[Layer, list[str]] = {}
        for name, layer in net.named_layers():
            self.layers.setdefault(layer, []).append(name)

    def of(self, layer: Layer, path: str) -> str:
        """`path` is that of the call's scope, which may start outside the network."""
        names = self.layers[layer]
        return max((x for x in names if f".{path}".endswith(f".{x}")), key=len, default=names[0])


def layer_outputs(
    net: Layer, inputs: Sequence[Any], keywords: dict[str, Any]
) -> list[tuple[str, Layer, Any]]:
    """The name, layer and output of each call of a layer in one forward pass."""
    require_network(net)
    args, keywords = _arguments(inputs, keywords)
    calls: list[Any] = []
    _observed(net, lambda *call: calls.append(call), cw.no_grad()(lambda: net(*args, **keywords)))
    # The network itself finishes last. It is listed only if it called no other layer.
    return calls[:-1] or calls


def _observed(net: Layer, hook: Callable[[str, Layer, Any], Any], run: Callable[[], R]) -> R:
    """Calls `run` in evaluation mode, and then undoes its writes to buffers and its random draws.

    Meanwhile `hook` is given the name, layer and output of each call, and may replace the output.
    """
    names, counts = CallNames(net), Counter[str]()

    def named_hook(layer: Layer, args: Any, output: Any) -> Any:
        name = names.of(layer, cw.named_scope.current_path()) or "output"
        counts[name] += 1
        return hook(f"{name}#{counts[name]}" if counts[name] > 1 else name, layer, output)

    state = {*net.variables().values(), *cw.random_state().values()} - {*net.parameters()}
    before = {variable: variable.detach() for variable in state}
    handles = [layer.register_forward_hook(named_hook) for layer in names.layers]
    results: list[R] = []
    try:
        with evaluating(net), cw.named_scope(""):
            # Within a transform, ops keep their history, and a jitted `forward` runs its Python.
            cw.vjp(lambda: results.append(run()) or ())  # type: ignore[func-returns-value]
    finally:
        for handle in handles:
            handle.remove()
        for variable, value in before.items():  # a user's layer may write even in eval mode
            variable.assign(value)
    return results[0]


def _arguments(inputs: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """The network's positional and keyword arguments, with arrays as tensors."""
    if len(inputs) == 1 and not isinstance(x := inputs[0], dict | cw.Tensor):
        leaves = (leaf for _, leaf in trees.named_leaves(x, ""))
        if not (
            isinstance(x, tuple) and any(isinstance(y, cw.Tensor | np.ndarray) for y in leaves)
        ):
            inputs = [cw.tensor(x)]
    return trees.mapped(_as_tensor, unpacked(inputs, keywords))


def _as_tensor(x: Any) -> Any:
    return cw.tensor(x) if isinstance(x, np.ndarray) else x


def positional_inputs(x: Any, more: tuple[Any, ...]) -> tuple[Any, ...]:
    """The positional inputs, of which there are none if all came by keyword."""
    return () if x is None and not more else (x, *more)
