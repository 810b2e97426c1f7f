"""A table of a network's layers, with their output shapes and parameter counts."""

from collections.abc import Callable
from typing import Any

import numpy as np

import cudnnwrap as cw
from layers.nn.inspection import layer_outputs, positional_inputs
from layers.nn.layer import Layer, require_network


def summary(net: Layer, x: Any = None, *more: Any, **keywords: Any) -> str:
    """Runs a network, and returns a table of its layers' output shapes and parameter counts.

    It runs in evaluation mode without gradients, and changes nothing. Layers that only contain
    others have no row.

    Args:
        net: the network.
        x: its input, a batch; or, as a tuple of ints, the shape of a batch, for which zeros are
            used. A tuple of either is its positional arguments, and a dict its keywords.
        *more, **keywords: its further arguments, which may be shapes too.

    Example:
        >>> print(layers.summary(layers.Sequential(layers.Linear(4, 8), layers.ReLU()), (2, 4)))
        Layer  Kind    Output  Parameters
        0      Linear  (2, 8)          40
        1      ReLU    (2, 8)           0
        40 parameters, 40 trained
    """
    require_network(net)
    dtype = next((weight.dtype for weight in net.parameters()), cw.DataType.FLOAT32)
    shapes: list[Any] = []

    def zeros(shape: Any) -> cw.Tensor:
        shapes.append(shape)
        return cw.zeros(shape, dtype)

    inputs = [_shapes_as_zeros(each, zeros) for each in positional_inputs(x, more)]
    try:
        calls = layer_outputs(net, inputs, _shapes_as_zeros(keywords, zeros))
    except cw.ArgumentTypeError as error:
        if not shapes:
            raise
        raise cw.ArgumentTypeError(
            f"{error}. summary takes a shape for zeros of {dtype}; for another type, pass a "
            f'tensor, such as cw.zeros({shapes[0]}, "int64")'
        ) from error
    rows = [("Layer", "Kind", "Output", "Parameters")]
    for name, layer, output in calls:
        own = [weight for key, weight in layer.named_parameters() if "." not in key]
        if own or len(list(layer.named_layers())) == 1:
            rows.append((name, type(layer).__name__, _format_shapes(output), _format_count(own)))
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = [
        "  ".join([*map(str.ljust, row[:-1], widths), row[-1].rjust(widths[-1])]) for row in rows
    ]
    trained = [weight for weight in net.parameters() if weight.requires_grad]
    return "\n".join(
        [*lines, f"{_format_count(net.parameters())} parameters, {_format_count(trained)} trained"]
    )


def _format_shapes(output: Any) -> str:
    if isinstance(output, (tuple, list)):
        return f"[{', '.join(map(_format_shapes, output))}]"
    return str(output.shape) if isinstance(output, cw.Tensor) else type(output).__name__


def _format_count(weights: list[cw.Variable]) -> str:
    """The number of values in the weights, with thousands separated."""
    return f"{sum(weight.size for weight in weights):,}"


def _shapes_as_zeros(x: Any, zeros: Callable[[Any], cw.Tensor]) -> Any:
    if isinstance(x, dict):
        return {key: _shapes_as_zeros(item, zeros) for key, item in x.items()}
    if not isinstance(x, tuple):
        return x
    if all(isinstance(item, (int, np.integer)) for item in x):
        return zeros(x)
    return getattr(x, "_make", tuple)(_shapes_as_zeros(item, zeros) for item in x)
