"""Looking inside a network: each layer's output, and a table of shapes and parameters."""

from collections import Counter
from typing import Any

import numpy as np

import cudnnwrap as cw
from layers.nn.layer import Layer, TensorLike, evaluating, forward_hook, require_network


def activations(net: Layer, x: TensorLike) -> dict[str, Any]:
    """Runs a network, and returns the output of each layer within it.

    It runs in evaluation mode without gradients, and changes nothing.

    Args:
        net: the network.
        x: its input, a batch.

    Returns:
        The outputs by the layers' dotted names, in the order in which the layers finished. A
        layer's second call is named "name#2". A network that calls no other layer gives its own, as
        "output".

    Example:
        >>> net = layers.Sequential(layers.Linear(4, 8), layers.Linear(8, 3))
        >>> {name: y.shape for name, y in layers.activations(net, cw.ones((2, 4))).items()}
        {'0': (2, 8), '1': (2, 3)}
    """
    return {name: output for name, _, output in _layer_outputs(net, x)}


def _layer_outputs(net: Layer, x: Any) -> list[tuple[str, Layer, Any]]:
    """The name, layer and output of each call of a layer in one forward pass."""
    require_network(net)
    names: dict[Layer, list[str]] = {}
    for name, layer in net.named_layers():
        names.setdefault(layer, []).append(name or "output")
    outputs: list[tuple[Layer, Any]] = []
    state = {*net.variables().values(), *cw.random_state().values()} - {*net.parameters()}
    before = {variable: variable.numpy() for variable in state}
    token = forward_hook.set(lambda layer, output: outputs.append((layer, output)))
    try:
        with evaluating(net):
            net(x if isinstance(x, cw.Tensor) else cw.tensor(x))
    finally:
        forward_hook.reset(token)
        for variable, value in before.items():  # a user's layer may write even in eval mode
            variable.assign(value)

    calls, counts = [], Counter[Layer]()
    # The network itself finishes last. It is listed only if it called no other layer.
    for layer, output in outputs[:-1] or outputs:
        if layer in names:
            counts[layer] += 1
            own_names, count = names[layer], counts[layer]
            # A layer that has several names takes the next of them at each call.
            name = own_names[count - 1] if count <= len(own_names) else f"{own_names[0]}#{count}"
            calls.append((name, layer, output))
    return calls


def summary(net: Layer, x: TensorLike | tuple[int, ...]) -> str:
    """Runs a network, and returns a table of its layers' output shapes and parameter counts.

    It runs in evaluation mode without gradients, and changes nothing. Layers that only contain
    others have no row.

    Args:
        net: the network.
        x: its input, a batch; or, as a tuple, the shape of a batch, for which zeros are used.

    Example:
        >>> print(layers.summary(layers.Sequential(layers.Linear(4, 8), layers.ReLU()), (2, 4)))
        Layer  Kind    Output  Parameters
        0      Linear  (2, 8)          40
        1      ReLU    (2, 8)           0
        40 parameters, 40 trained
    """
    require_network(net)
    if isinstance(x, tuple):
        dtype = next((weight.dtype for weight in net.parameters()), cw.DataType.FLOAT32)
        x = cw.zeros(x, dtype)
    rows = [("Layer", "Kind", "Output", "Parameters")]
    for name, layer, output in _layer_outputs(net, x):
        own = [weight for key, weight in layer.named_parameters() if "." not in key]
        if own or len(list(layer.named_layers())) == 1:
            shape = np.shape(output) if isinstance(output, cw.Tensor) else type(output).__name__
            rows.append((name, type(layer).__name__, str(shape), _format_count(own)))
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = [
        "  ".join([*map(str.ljust, row[:-1], widths), row[-1].rjust(widths[-1])]) for row in rows
    ]
    trained = [weight for weight in net.parameters() if weight.requires_grad]
    return "\n".join(
        [*lines, f"{_format_count(net.parameters())} parameters, {_format_count(trained)} trained"]
    )


def _format_count(weights: list[cw.Variable]) -> str:
    """The number of values in the weights, with thousands separated."""
    return f"{sum(weight.size for weight in weights):,}"
