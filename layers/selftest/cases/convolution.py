"""Convolutions in all three directions, with epilogues, and their algorithms."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import cudnnwrap as cw
from cudnnwrap import ActivationMode, DataType, NanPropagation, TensorFormat
from layers.selftest.case import DETERMINISTIC, FLOATS, TF32, Case, Trial
from layers.state import Array

Geometry = tuple[tuple[int, ...], tuple[int, ...], dict[str, Any]]
"""The shapes of x and w, and the arguments of the ConvolutionDescriptor."""

SMALL: Geometry = (3, 8, 9, 7), (16, 8, 3, 3), {"padding": 1}
GEOMETRIES: dict[str, Geometry] = {
    "one channel": ((2, 1, 12, 12), (8, 1, 3, 3), {"padding": 1}),
    "strided": ((2, 3, 11, 10), (4, 3, 5, 3), {"stride": (2, 3), "padding": (2, 0)}),
    "grouped dilated": ((2, 4, 9, 9), (6, 2, 3, 3), {"groups": 2, "dilation": 2}),
    "depthwise": ((2, 4, 6, 6), (4, 1, 3, 3), {"groups": 4, "padding": 1}),
    "1x1": ((2, 4, 5, 5), (3, 4, 1, 1), {}),
    "flipped": ((2, 2, 6, 6), (3, 2, 2, 3), {"mode": cw.ConvolutionMode.CONVOLUTION}),
    "uneven padding": ((2, 2, 6, 6), (3, 2, 2, 2), {"padding": ((0, 1), (2, 1))}),
    "1-D": ((2, 3, 17), (4, 3, 4), {"stride": 2, "padding": 1}),
    "3-D": ((2, 2, 4, 5, 6), (3, 2, 2, 3, 3), {"padding": 1}),
    "one large sample": ((1, 16, 70, 64), (16, 16, 3, 3), {"padding": 1}),
    "37 samples": ((37, 16, 12, 12), (24, 16, 3, 3), {"padding": 1}),
}
# With the channels of real networks, since cuDNN gives small problems other engines.
_LAYERS: dict[str, Geometry] = {
    "ResNet stem": ((2, 3, 64, 64), (64, 3, 7, 7), {"stride": 2, "padding": 3}),
    "ResNet 3x3": ((8, 64, 14, 14), (64, 64, 3, 3), {"padding": 1}),
    "ResNet 1x1": ((8, 256, 14, 14), (128, 256, 1, 1), {"stride": 2}),
    "MobileNet depthwise": ((8, 96, 14, 14), (96, 1, 3, 3), {"groups": 96, "padding": 1}),
    "1-D depthwise": ((4, 64, 100), (64, 1, 5), {"groups": 64, "padding": 2}),
}
_RESNET = _LAYERS["ResNet 3x3"]
_MEDIUM: Geometry = (8, 16, 12, 12), (16, 16, 3, 3), {"padding": 1}  # for calls that are repeated
EPILOGUES = {
    "IDENTITY": cw.ActivationDescriptor(ActivationMode.IDENTITY),
    "RELU": cw.ActivationDescriptor(ActivationMode.RELU),
    "RELU dropping NaN": cw.ActivationDescriptor(
        ActivationMode.RELU, nan=NanPropagation.NOT_PROPAGATE
    ),
    "ELU": cw.ActivationDescriptor(ActivationMode.ELU),
}
_MAX_ENGINES = 6
"""The engines checked in each direction. A GPU may list dozens, and compile each at run time."""


def _describe(t: Trial, geometry: Geometry, format: TensorFormat) -> tuple[Any, Any, Any]:
    """The descriptors of the convolution, its input and its filters."""
    x, w, settings = geometry
    filters = cw.FilterDescriptor(w, t.dtype, format)
    return cw.ConvolutionDescriptor(**settings), t.layout(x, format), filters


def _directions(t: Trial) -> list[Callable[..., cw.Operation]]:
    """The methods that prepare the forward pass and the two gradients."""
    cudnn = t.h.cudnn
    return [
        cudnn.convolution_forward,
        cudnn.convolution_backward_data,
        cudnn.convolution_backward_filter,
    ]


def _samples(t: Trial, layouts: Sequence[cw.TensorDescriptor]) -> list[Array]:
    return [t.sample(layout.shape) for layout in layouts]


def all_directions(
    t: Trial, geometry: Geometry, format: TensorFormat = TensorFormat.NHWC, timed: bool = False
) -> None:
    for prepare in _directions(t):
        operation = prepare(*_describe(t, geometry, format))
        t.call(t.h.fastest(operation) if timed else operation, *_samples(t, operation.inputs))


def scaled(t: Trial) -> None:
    """All directions with `alpha` and `beta`."""
    # A scaled call may run on another engine than the one it names. A strided problem rules out
    # Winograd's, whose error the named engine's tolerance would not cover.
    for prepare in _directions(t):
        operation = prepare(*_describe(t, GEOMETRIES["strided"], TensorFormat.NHWC))
        t.call(operation, *_samples(t, [*operation.operands.values()]), alpha=0.5, beta=-2)


def with_epilogue(
    t: Trial,
    activation: cw.ActivationDescriptor,
    geometry: Geometry = _RESNET,
    format: TensorFormat = TensorFormat.NHWC,
) -> None:
    """A convolution fused with a bias and an activation."""
    operation = t.h.cudnn.convolution_bias_activation(*_describe(t, geometry, format), activation)
    x, w, bias = (layout.shape for layout in operation.inputs)
    biases = t.sample(bias)
    if activation.nan is NanPropagation.PROPAGATE:
        biases[3] = np.nan
    t.call(operation, t.sample(x), t.sample(w, std=np.prod(w[1:]) ** -0.5), biases)


def listed_algorithms(t: Trial, format: TensorFormat) -> None:
    """Times them all, and checks the first configuration of the first few engines."""
    problem = _describe(t, SMALL, format)
    for prepare in _directions(t):
        default = prepare(*problem, workspace_limit=256 << 20)
        arrays, listed = _samples(t, default.inputs), default.algorithms(timed=True)
        t.check(f"{default.name} is timed", [a.seconds is not None for a in listed], True, 0)
        engines: dict[str, cw.Algorithm] = {}
        for algorithm in listed:
            engines.setdefault(algorithm.name.partition(" k")[0], algorithm)
        chosen = list(engines.values())[:_MAX_ENGINES]
        for number in range(_MAX_ENGINES if t.is_reference else len(chosen)):
            operation = default if t.is_reference else prepare(*problem, algorithm=chosen[number])
            t.call(operation, *arrays, label=f"{default.name} algorithm {number + 1}")


def same_bits(t: Trial) -> None:
    """A deterministic handler gives the same bits twice."""
    for prepare in _directions(t):
        operation = prepare(*_describe(t, _MEDIUM, TensorFormat.NHWC))
        arrays = _samples(t, operation.inputs)
        (first,) = t.call(operation, *arrays)
        t.check(f"{operation.name} again", t.run(operation, *arrays)[0], first, tolerance=0)


_USUAL_TYPES = DataType.FLOAT32, DataType.FLOAT16
CASES = [
    *(
        Case(f"convolution {format.name}", all_directions, dtype, geometry=SMALL, format=format)
        for dtype in FLOATS
        for format in TensorFormat
    ),
    *(Case(f"convolution {name}", all_directions, geometry=g) for name, g in GEOMETRIES.items()),
    *(
        Case(f"convolution {name}", all_directions, dtype, geometry=geometry)
        for name, geometry in _LAYERS.items()
        for dtype in _USUAL_TYPES
    ),
    Case("convolution ResNet 3x3", all_directions, DataType.BFLOAT16, geometry=_RESNET),
    Case("convolution ResNet 3x3 NCHW", all_directions, geometry=_RESNET, format=TensorFormat.NCHW),
    Case("convolution TF32", all_directions, handler=TF32, geometry=_RESNET),
    *(Case("convolution alpha beta", scaled, dtype) for dtype in FLOATS),
    *(Case("convolution deterministic", same_bits, d, DETERMINISTIC) for d in _USUAL_TYPES),
    *(
        Case("convolution fastest", all_directions, dtype, geometry=_MEDIUM, timed=True)
        for dtype in _USUAL_TYPES
    ),
    *(Case(f"convolution algorithms {f.name}", listed_algorithms, format=f) for f in TensorFormat),
    *(
        Case(f"convolution_bias {name}", with_epilogue, dtype, activation=activation)
        for name, activation in EPILOGUES.items()
        for dtype in FLOATS[:3]
    ),
    Case(
        "convolution_bias RELU NCHW",
        with_epilogue,
        activation=EPILOGUES["RELU"],
        format=TensorFormat.NCHW,
    ),
    Case(
        "convolution_bias depthwise",
        with_epilogue,
        DataType.FLOAT16,
        activation=EPILOGUES["IDENTITY"],
        geometry=_LAYERS["MobileNet depthwise"],
    ),
]
