"""Looking inside a network: each layer's output, and a table of shapes and parameters."""

from collections import Counter
from typing import Any

import numpy as np

import cudnnwrap as cw
from layers.nn.layer import Layer, evaluating, listener, require_network


def activations(net: Layer, x: Any) -> dict[str, Any]:
    """The output of each layer within `net`, by name, in the order of their finishing.

    A layer's second call is named "name#2". It runs in evaluation mode, and changes nothing.
    """
    return {name: output for name, _, output in _calls(net, x)}


def _calls(net: Layer, x: Any) -> list[tuple[str, Layer, Any]]:
    require_network(net)
    names: dict[Layer, list[str]] = {}
    for name, layer in net.named_layers():
        names.setdefault(layer, []).append(name or "output")
    outputs: list[tuple[Layer, Any]] = []
    state = {*net.variables().values(), *cw.random_state().values()} - {*net.parameters()}
    before = {variable: variable.numpy() for variable in state}
    token = listener.set(lambda layer, output: outputs.append((layer, output)))
    try:
        with evaluating(net):
            net(x if isinstance(x, cw.Tensor) else cw.tensor(x))
    finally:
        listener.reset(token)
        for variable, value in before.items():  # a user's layer may count or draw in any mode
            variable.assign(value)

    calls, counts = [], Counter[Layer]()
    for layer, output in outputs[:-1] or outputs:
        if layer in names:
            counts[layer] += 1
            places, count = names[layer], counts[layer]
            name = places[count - 1] if count <= len(places) else f"{places[0]}#{count}"
            calls.append((name, layer, output))
    return calls


def summary(net: Layer, x: Any) -> str:
    """A table of the layers' output shapes and parameters, for an input or a batch's shape."""
    require_network(net)
    if isinstance(x, tuple):
        dtype = next((weight.dtype for weight in net.parameters()), cw.DataType.FLOAT32)
        x = cw.zeros(x, dtype)
    rows = [("Layer", "Kind", "Output", "Parameters")]
    for name, layer, output in _calls(net, x):
        own = [weight for key, weight in layer.named_parameters() if "." not in key]
        if own or len(list(layer.named_layers())) == 1:
            shape = np.shape(output) if isinstance(output, cw.Tensor) else type(output).__name__
            rows.append((name, type(layer).__name__, str(shape), _count(own)))
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = [
        "  ".join([*map(str.ljust, row[:-1], widths), row[-1].rjust(widths[-1])]) for row in rows
    ]
    trained = [weight for weight in net.parameters() if weight.requires_grad]
    return "\n".join([*lines, f"{_count(net.parameters())} parameters, {_count(trained)} trained"])


def _count(weights: list[cw.Variable]) -> str:
    return f"{sum(weight.size for weight in weights):,}"
