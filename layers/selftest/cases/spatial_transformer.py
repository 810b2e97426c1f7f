"""The spatial transformer's grid and sampler."""

from collections.abc import Sequence

import numpy as np

import cudnnwrap as cw
from cudnnwrap import DataType, TensorFormat
from layers.selftest.case import DETERMINISTIC, Case, Trial
from layers.state import Array

_SHAPE, _SIZE = (4, 6, 9, 17), (40, 36)  # with a y that is large enough for the CPU to compile


def _sampler(
    t: Trial, transformer: cw.SpatialTransformerDescriptor, x: cw.TensorDescriptor, grid: Array
) -> None:
    forward = t.h.cudnn.spatial_tf_sampler_forward(transformer, x)
    backward = t.h.cudnn.spatial_tf_sampler_backward(transformer, x)
    values, dy = t.sample(x.shape), t.sample(forward.output.shape)
    t.call(forward, values, grid)
    t.call(backward, values, grid, dy)
    t.call(forward, values, grid, dy, label="scaled", alpha=2, beta=-1)
    before = t.sample(x.shape, std=4), t.sample(grid.shape, std=20)
    t.call(backward, values, grid, dy, *before, label="scaled", alpha=-2, beta=0.5)


def transformer(
    t: Trial,
    shape: Sequence[int] = _SHAPE,
    size: Sequence[int] = _SIZE,
    format: TensorFormat = TensorFormat.NCHW,
    align_corners: bool = True,
) -> None:
    settings, cudnn = cw.SpatialTransformerDescriptor(size, align_corners), t.h.cudnn
    theta = t.layout((shape[0], len(size), len(size) + 1))
    (grid,) = t.call(
        cudnn.spatial_tf_grid_generator_forward(settings, theta), t.sample(theta.shape)
    )
    t.call(cudnn.spatial_tf_grid_generator_backward(settings, theta), t.sample(grid.shape))
    # Odd multiples of 1 / 128 miss the pixels' centres, where the grid's gradient jumps.
    points = np.random.default_rng(0).integers(-80, 80, grid.shape) / 64 + 1 / 128
    _sampler(t, settings, t.layout(shape, format), t.rounded(points))


def later_shape(t: Trial) -> None:
    """The kernels of a handler's second shape take their sizes as arguments."""
    settings, x = cw.SpatialTransformerDescriptor((3, 5), False), t.layout((2, 3, 4, 6))
    t.h.cudnn.spatial_tf_sampler_forward(settings, x)
    t.h.cudnn.spatial_tf_sampler_backward(settings, x)
    transformer(t, align_corners=False)


def _grid_of(coordinates: Sequence[float]) -> Array:
    return np.random.default_rng(0).choice(coordinates, (_SHAPE[0], *_SIZE, 2))


def edges(t: Trial) -> None:
    """Points on pixels, on the border, a pixel beyond it, and too far off for an integer."""
    grid = _grid_of([-1e12, -1.25, -1.125, -1, 0, 0.25, 1, 1.0625, 1.125, 1.25, 3e9])
    _sampler(t, cw.SpatialTransformerDescriptor(_SIZE), t.layout(_SHAPE), t.rounded(grid))


def nan_points(t: Trial) -> None:
    settings, x = cw.SpatialTransformerDescriptor(_SIZE), t.layout(_SHAPE)
    t.call(
        t.h.cudnn.spatial_tf_sampler_forward(settings, x),
        t.sample(_SHAPE),
        _grid_of([0.25, np.nan]),
    )


CASES = [
    Case("spatial_tf NCHW", transformer),
    Case("spatial_tf NCHW", transformer, DataType.FLOAT64),
    Case("spatial_tf NCHW", transformer, DataType.FLOAT16),
    Case("spatial_tf NHWC", transformer, DataType.BFLOAT16, format=TensorFormat.NHWC),
    Case("spatial_tf unaligned corners", transformer, align_corners=False),
    Case("spatial_tf later shape", later_shape),
    Case("spatial_tf volumes", transformer, shape=(2, 4, 5, 3, 9), size=(16, 15, 18)),
    Case("spatial_tf 1,024 channels", transformer, shape=(2, 1024, 3, 5), size=(5, 4)),
    Case("spatial_tf deterministic", transformer, handler=DETERMINISTIC),
    Case("spatial_tf edges", edges),
    Case("spatial_tf NaN", nan_points),
]
