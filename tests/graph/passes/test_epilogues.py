"""A bias and an activation move into the product before them."""

from types import SimpleNamespace

import numpy as np
import pytest

import cudnnwrap as cw
from cudnnwrap.graph.ops.matmul import matmul
from cudnnwrap.graph.passes.epilogues import fuse_epilogues
from cudnnwrap.ir.formulas.activation import activation
from tests.graph.graphs import an_input, laid_out, op_names
from tests.reference import sample


def layer():
    biased = matmul(an_input(5, 3), an_input(3, 4)) + an_input(4)
    return biased, activation(biased, cw.ActivationMode.RELU)


MODES = cw.ActivationMode.IDENTITY, cw.ActivationMode.RELU
HANDLER = SimpleNamespace(cublas=SimpleNamespace(epilogues=MODES))


def test_both_move_if_the_result_is_stored():
    assert op_names(fuse_epilogues(laid_out(layer()[1]), HANDLER)) == ["matmul: bias relu"]


def test_an_activation_stays_if_its_input_is_needed_too():
    names = op_names(fuse_epilogues(laid_out(*layer()), HANDLER))
    assert names[0] == "matmul: bias" and len(names) > 1


def test_nothing_moves_if_a_kernel_reads_the_result_anyway():
    assert op_names(fuse_epilogues(laid_out(layer()[1] * 2), HANDLER))[:2] == ["matmul", "add"]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("activation", [lambda y: y, cw.relu, lambda y: cw.gelu(y, "tanh")])
def test_epilogues_and_padded_channels_keep_values_and_nan(h, dtype, activation):
    def both(x, w, b):
        return activation(cw.conv2d(x, w, b)), activation(
            cw.linear(x[:, :, 0, 0], w[:, :, 0, 0], b)
        )

    arrays = [sample(shape, dtype) for shape in ((2, 3, 5, 5), (5, 3, 3, 3), (5,))]
    arrays[0][0, 0, 0, 0] = np.nan
    ours = [y.numpy() for y in cw.jit(both)(*arrays)]
    with cw.Handler("cpu"):
        for y, exact in zip(ours, both(*(cw.tensor(x.astype(np.float64)) for x in arrays))):
            np.testing.assert_allclose(y, exact.numpy(), atol=1e-5 if dtype is np.float32 else 0.02)
