"""Code that takes its sizes as arguments, at each vector width and on random sizes."""

from functools import partial

import numpy as np
import pytest

import cudnnwrap as cw
from cudnnwrap.cpu import kernels
from tests.cpu.llvm.compare import needs_llvm
from tests.cpu.test_kernels import MORE, check_both_forms
from tests.reference import sample

pytestmark = needs_llvm


@pytest.fixture(autouse=True)
def compile_small_calls(monkeypatch):
    monkeypatch.setattr(kernels, "_WORTH_COMPILING", 0)


def random_shapes(count):
    """Extents from 1 to 148, most of them near the width of a vector."""
    extents = np.exp(np.random.default_rng(0).uniform(0, 5, (count, 2)))
    return [tuple(shape) for shape in extents.astype(int).tolist()]


@pytest.mark.long
@pytest.mark.parametrize("name", ["rows", "columns", "transposed"])
def test_generic_kernels_have_the_bits_of_exact_ones(monkeypatch, any_processor, name):
    check_both_forms(monkeypatch, MORE[name], [length for length, _ in random_shapes(12)])


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_running_sums(cpu, any_processor, dtype):
    for shape in random_shapes(20):
        x = (sample(shape, np.float32) * 9).round().astype(dtype)  # whole numbers add exactly
        for axis in 0, 1:
            np.testing.assert_array_equal(cw.cumsum(x, axis).numpy(), x.cumsum(axis))


def test_scatter(cpu, any_processor):
    for count, width in random_shapes(20):
        rows, table = np.arange(count) * 7 % 5, np.zeros((5, width), np.float32)
        cotangent = (sample((count, width), np.float32) * 9).round()
        (gradient,) = cw.vjp(partial(cw.embedding, rows), table)[1](cotangent)
        np.add.at(table, rows, cotangent)
        np.testing.assert_array_equal(gradient.numpy(), table)
