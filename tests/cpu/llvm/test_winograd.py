"""Winograd's convolutions."""

import functools

import numpy as np
import pytest

import cudnnwrap as cw
from cudnnwrap.cpu.llvm.winograd import Winograd
from tests.cpu.llvm.compare import all_directions, check, needs_llvm
from tests.cpu.llvm.operations import check_convolution, compiled_sources
from tests.reference import sample

pytestmark = needs_llvm


@pytest.mark.parametrize(
    ("x", "filters", "padding"),
    [
        ((3, 64, 21, 18), 48, 1),
        ((2, 96, 15, 30), 128, 0),
        ((40, 128, 2, 2), 128, 1),
        ((9, 32, 14, 14), 64, 2),
        ((1, 96, 13, 14), 256, 1),
        ((30, 32, 20, 20), 96, 1),
    ],
)
@pytest.mark.parametrize("special", [None, np.nan, np.inf])
def test_winograd_is_within_1e_5_and_keeps_nan_and_infinity_in_their_place(
    x, filters, padding, special
):
    x, w = sample(x, np.float32), sample((filters, x[1], 3, 3), np.float32, 1)
    x[0, 5, 1, 1] = special or 0
    check(
        all_directions(cw.conv2d, padding=padding), x, w, tolerance=1e-5, method="compiled Winograd"
    )


def test_winograd_on_other_processors(any_processor):
    for shape in (9, 32, 20, 20), (1, 256, 14, 14):
        x, w = sample(shape, np.float32), sample((shape[1], shape[1], 3, 3), np.float32, 1)
        check(
            all_directions(cw.conv2d, padding=1), x, w, tolerance=1e-5, method="compiled Winograd"
        )


@pytest.mark.parametrize("side", [2, 4])
def test_images_and_channels_of_all_sizes_share_their_code(side, monkeypatch):
    sources, rng = compiled_sources(monkeypatch), np.random.default_rng(0)
    # The direct convolution that takes over after a NaN must not hide one that is read by mistake.
    monkeypatch.setattr("cudnnwrap.cpu.llvm.winograd.NativeConvolution", None)
    with cw.Handler("cpu"):
        for largest in [6, 12, 40] * 6:
            channels, filters = (64 * rng.integers(1, 3, 2)).tolist()
            x = (int(rng.integers(1, 3)), channels, *rng.integers(3, largest, 2).tolist())
            settings = cw.ConvolutionDescriptor(rng.integers(0, 3, (2, 2)).tolist())
            make = functools.partial(Winograd, side=side)
            check_convolution(make, settings, x, (filters, channels, 3, 3), rng, tolerance=1e-5)
    assert len(sources) <= 10  # six routines for x and y, and four for w
