"""The mask of a ReLU is stored as bits where that saves the gradient a tensor."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import cudnnwrap as cw
from cudnnwrap.graph import compile
from cudnnwrap.graph.ops.matmul import matmul
from cudnnwrap.graph.passes.masks import pack_masks
from cudnnwrap.ir.expr.operand import apply, where
from tests.graph.graphs import an_input, laid_out, op_names
from tests.reference import sample


def packs(columns=64, has_shortcut=True, rows=512, cheap_functions=True):
    x, shortcut, g = (an_input(rows, columns, dtype=cw.DataType.BFLOAT16) for _ in range(3))
    wide = x.astype(cw.DataType.FLOAT32)
    value = apply("_at_least", wide + shortcut if has_shortcut else wide, 0)
    y = matmul(value.astype(x.dtype), an_input(columns, 8, dtype=x.dtype))
    sums = (where(value <= 0, 0, g) * wide).reduce("sum", (0,))
    info = replace(cw.current_handler().info, cheap_functions=cheap_functions)
    return "left_shift" in op_names(pack_masks(laid_out(y, sums), info))


def test_a_mask_is_packed_only_if_it_needs_a_tensor_that_nothing_else_does():
    assert packs()
    assert not packs(has_shortcut=False)


def test_odd_rows_small_tensors_and_the_cpu_keep_their_masks():
    assert not (packs(columns=60) or packs(rows=8) or packs(cheap_functions=False))


@pytest.mark.long_on_fake_gpu
@pytest.mark.parametrize("dtype", [cw.DataType.FLOAT32, cw.DataType.BFLOAT16])
def test_a_residual_block_has_the_same_bits_either_way(h, dtype):
    x = sample((4, 24, 14, 14), np.float32)
    x[0, :3, 0, 0] = 0.0, np.nan, np.inf

    def loss(x, w):
        y = cw.relu(cw.conv2d(x, w))
        return (cw.conv2d(cw.relu(cw.conv2d(y, w) + y), w) ** 2).sum()

    def gradient():
        step = cw.jit(cw.grad(loss))
        operands = (cw.tensor(v).astype(dtype) for v in (x, sample((24, 24, 1, 1), np.float32)))
        return step(*operands).astype(cw.DataType.FLOAT32).numpy(), "left_shift" in str(step.plan)

    with h:
        found, has_bits = gradient()
        with mock.patch.object(compile, "pack_masks", lambda roots, info: roots):
            loss = lambda x, w, same=loss: same(x, w)  # noqa: E731
            expected, had_bits = gradient()
    assert (has_bits, had_bits) == (h.info.cheap_functions, False)
    np.testing.assert_array_equal(found, expected)
