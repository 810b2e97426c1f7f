"""Taps move into the channels of a convolution with very few, which changes no value."""

import numpy as np
import pytest

import cudnnwrap as cw
from cudnnwrap.graph import compile
from cudnnwrap.graph.node import ancestry
from cudnnwrap.graph.op_kinds import LibraryCall
from cudnnwrap.graph.ops.convolution import convolution
from cudnnwrap.graph.passes.few_channels import fold_taps
from tests.graph.graphs import an_input, laid_out

BF16, F64 = cw.DataType.BFLOAT16, cw.DataType.FLOAT64


def filter_shape(channels, taps, types=frozenset([BF16]), **settings):
    """Of the filters that the library is given."""
    x = an_input(2, channels, 16, 16, dtype=BF16)
    w = an_input(12, channels // settings.get("groups", 1), taps, taps, dtype=BF16)
    roots = laid_out(convolution(x, w, cw.ConvolutionDescriptor(**settings)))
    (y,) = fold_taps(roots, types)
    assert y.descriptor == roots[0].descriptor
    (call,) = [node for node in ancestry([y]) if isinstance(node.op, LibraryCall)]
    return call.inputs[1].shape[1:]


def test_a_small_filter_becomes_1x1():
    assert filter_shape(3, 3, padding=1) == (48, 1, 1)
    assert filter_shape(1, 5) == (40, 1, 1)


def test_a_stride_moves_into_the_channels():
    assert filter_shape(3, 7, stride=2, padding=3) == (16, 4, 4)
    assert filter_shape(3, 4, stride=4) == (64, 1, 1)
    assert filter_shape(3, 8, stride=8) == (256, 1, 1)


def test_others_are_left_alone():
    assert filter_shape(8, 3) == (8, 3, 3)
    assert filter_shape(3, 7) == (3, 7, 7)
    assert filter_shape(3, 3, dilation=2) == (3, 3, 3)
    assert filter_shape(3, 3, groups=3) == (1, 3, 3)
    assert filter_shape(3, 3, types=frozenset()) == (3, 3, 3)


@pytest.mark.parametrize(
    ("sizes", "channels", "taps", "stride", "padding"),
    [
        ((9, 8), 3, (3, 3), 1, 1),
        ((9, 8), 1, (5, 3), (2, 1), (0, 2)),
        ((15, 18), 3, (7, 7), 2, 3),
        ((14, 13), 4, (5, 6), (3, 2), (1, 0)),
        ((13, 12), 3, (4, 4), 4, 0),
        ((17, 15), 3, (8, 7), (8, 7), 1),
        ((90,), 1, (77,), 5, 4),
        ((6, 7, 8), 2, (3, 3, 3), 2, 1),
    ],
)
def test_values_and_gradients(cpu, monkeypatch, sizes, channels, taps, stride, padding):
    rng = np.random.default_rng(0)
    x, w, b = (rng.normal(size=s) for s in ((2, channels, *sizes), (5, channels, *taps), (5,)))
    convolve = getattr(cw, f"conv{len(sizes)}d")

    def step(x, w, b):
        def loss(x, w):
            return cw.sin(convolve(x, w, b, stride, padding)).sum()

        return convolve(x, w, b, stride, padding), *cw.grad(loss, (0, 1))(x, w)

    expected = [y.numpy() for y in cw.jit(step)(x, w, b)]
    monkeypatch.setattr(compile, "fold_taps", lambda roots, _: fold_taps(roots, {F64}))
    folded = cw.jit(step)
    for result, wanted in zip(folded(x, w, b), expected, strict=True):
        np.testing.assert_allclose(result.numpy(), wanted, rtol=1e-10, atol=1e-10)
    calls = [x for x in folded.plan.program.steps if x.label.startswith("convolution_forward")]
    assert calls and all(call.reads[1].descriptor.shape[1] > channels for call in calls)
