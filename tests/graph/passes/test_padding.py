"""Padding to 16 bytes for tensor cores. test_epilogues.py checks the values of convolutions."""

import numpy as np
import pytest

import cudnnwrap as cw
from cudnnwrap.graph.node import ancestry
from cudnnwrap.graph.op_kinds import LibraryCall
from cudnnwrap.graph.ops.convolution import convolution
from cudnnwrap.graph.ops.matmul import matmul
from cudnnwrap.graph.passes import padding
from cudnnwrap.graph.passes.padding import pad_channels, pad_matrices
from tests.graph.graphs import an_input, laid_out
from tests.reference import sample

BF16 = cw.DataType.BFLOAT16


def operand_shapes(channels, filters, groups=1, types=frozenset([BF16])):
    x = an_input(2, channels, 5, 5, dtype=BF16)
    w = an_input(filters, channels // groups, 3, 3, dtype=BF16)
    roots = laid_out(convolution(x, w, cw.ConvolutionDescriptor(groups=groups)))
    (y,) = pad_channels(roots, types)
    assert y.descriptor == roots[0].descriptor
    (call,) = [node for node in ancestry([y]) if isinstance(node.op, LibraryCall)]
    return [node.shape[:2] for node in (*call.inputs, call)]


def test_channels_and_filters_are_rounded_up():
    assert operand_shapes(3, 10) == [(2, 8), (16, 8), (2, 16)]


def test_groups_and_other_types_are_left_alone():
    assert operand_shapes(6, 6, groups=2) == [(2, 6), (6, 3), (2, 6)]
    assert operand_shapes(3, 10, types=frozenset()) == [(2, 3), (10, 3), (2, 10)]


def product_shapes(rows, depth, columns, orders=(None, None)):
    a, b = (
        an_input(*s, dtype=BF16, order=o) for s, o in zip(((rows, depth), (depth, columns)), orders)
    )
    roots = laid_out(matmul(a, b))
    (y,) = pad_matrices(roots, frozenset([BF16]))
    assert y.descriptor == roots[0].descriptor
    (call,) = [node for node in ancestry([y]) if isinstance(node.op, LibraryCall)]
    return (*call.inputs[0].shape, call.shape[1])


def test_only_the_contiguous_axes_of_a_matrix_product_are_rounded_up():
    assert product_shapes(1001, 1002, 1003) == (1001, 1008, 1008)
    assert product_shapes(1001, 1002, 1003, ((1, 0), None)) == (1008, 1002, 1008)
    assert product_shapes(1001, 1002, 1003, ((1, 0), (1, 0))) == (1008, 1008, 1008)


@pytest.mark.parametrize("extents", [(1, 768, 50257), (65536, 4096, 10), (300, 300, 300)])
def test_thin_and_small_matrix_products_are_left_alone(extents):
    assert product_shapes(*extents) == extents


@pytest.mark.long_on_fake_gpu
@pytest.mark.parametrize("width", [16, 13])
def test_a_padded_classifier_has_the_same_gradients(h, width, monkeypatch):
    monkeypatch.setattr(padding, "_LEAST_EXTENT", 1)
    monkeypatch.setattr(padding, "_LEAST_MULTIPLICATIONS", 1)
    arrays = [sample(shape, np.float32) for shape in ((3, 5, width), (21, width), (21,))]

    def gradients(*operands):
        def loss(x, w, b):
            return cw.cross_entropy(cw.linear(x, w, b).reshape(15, 21), np.arange(15))

        return cw.grad(loss, argnums=(0, 1, 2))(*operands)

    with h:
        halves = [cw.tensor(x).astype(BF16) for x in arrays]
        expected = gradients(*(x.astype(cw.DataType.FLOAT32) for x in halves))
        step = cw.jit(gradients)
        for found, wanted in zip(step(*halves), expected):
            np.testing.assert_allclose(
                found.astype(wanted.dtype).numpy(), wanted.numpy(), atol=0.02
            )
        assert ("kernel [15, 3]: copy" in str(step.plan)) == (BF16 in h.info.tensor_cores)
