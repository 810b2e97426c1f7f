"""Compiled loops and reductions, also at great lengths."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cudnnwrap as cw
from cudnnwrap.cpu.llvm import machine
from tests.cpu.llvm.compare import check, needs_llvm
from tests.reference import sample

pytestmark = needs_llvm


@settings(max_examples=10)
@given(st.data())
def test_any_reduction(any_processor, data):
    shape = data.draw(
        st.lists(st.sampled_from([2, 5, 64, 70, 1100, 70_001]), min_size=1, max_size=3).filter(
            lambda x: np.prod(x) < 1e6
        )
    )
    order = data.draw(st.permutations(range(len(shape))))
    axes = tuple(data.draw(st.sets(st.sampled_from(order), min_size=1)))

    def function(x):
        x = x.transpose(*order)
        return (x * x).sum(axes), x.max(axes), x.var(axes), x - x.min(axes, keepdims=True)

    check(function, sample(shape, np.float32), tolerance=1e-5)


@pytest.mark.parametrize("shape", [(1, 3_000_001, 1, 1), (1, 500_000, 3, 1)])
def test_a_softmax_over_millions_adds_up_to_one(cpu, shape):
    x = cw.TensorDescriptor(shape)
    values, y = cpu.buffer(0.01 * sample(shape, np.float32), x), cpu.allocate(x.nbytes)
    cpu.cudnn.softmax_forward(x)(values, y)
    np.testing.assert_allclose(y.read(x).sum(1, np.float64), 1, rtol=3e-6)


def test_a_new_alpha_needs_no_new_routine(cpu, monkeypatch):
    sources, compile = set(), machine.Machine.compile
    layout, values = cw.TensorDescriptor((40_000,)), sample((40_000,), np.float32)
    scale, x = cpu.cublas.scal(layout), cpu.buffer(values, layout)
    scale(x, alpha=-1)  # the pool has its routines now
    monkeypatch.setattr(
        machine.Machine, "compile", lambda self, *given: sources.add(given) or compile(self, *given)
    )
    values = -values
    for alpha in 0.1, -0.7, 3.0, 1e-3:
        scale(x, alpha=alpha)
        values *= np.float32(alpha)
    np.testing.assert_array_equal(x.read(layout), values)
    assert len(sources) == 1


def test_interpolation_loses_no_gradient_where_float32_cannot_count_the_elements(cpu):
    def resized(x):
        return cw.interpolate(x, 25_000_000, mode="linear")

    y, backward = cw.vjp(resized, cw.ones((1, 1, 9_000_000)))
    total = backward(cw.ones(y.shape))[0].numpy().sum(dtype=np.float64)
    np.testing.assert_allclose(total, y.size, rtol=1e-7)


def test_large_arguments_are_used_in_place_and_results_stay_the_callers(cpu):
    f = cw.jit(lambda x, y: [(x + y)[1:], (x * y).T])
    tensors = [cw.tensor(sample((600, 600), np.float32, n)) for n in range(4)]
    results = [f(x, x.numpy()) for x in tensors]
    for x, (twice, square) in zip(tensors, results):
        np.testing.assert_array_equal(twice.numpy(), 2 * x.numpy()[1:])
        np.testing.assert_array_equal(square.numpy(), x.numpy().T ** 2)
    assert f.plan._avoids_copies
