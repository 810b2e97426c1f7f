"""Each call sees the current values of its inputs, and leaves earlier results alone."""

import types

import numpy as np
import pytest

import cudnnwrap as cw
from tests.both_ways import both_ways


@both_ways
def test_backward_uses_the_value_that_the_forward_pass_read(h, run):
    w = cw.Variable(3.0)

    @run
    def change_then_differentiate():
        y = w * w
        w.assign(5.0)
        y.backward()

    change_then_differentiate()
    assert (w.grad.item(), w.item()) == (6, 5)


@both_ways
def test_a_later_call_does_not_overwrite_a_result(h, run):
    total = run(lambda x: x.sum())
    assert [y.item() for y in [total(cw.tensor([n])) for n in (1.0, 2.0, 3.0)]] == [1, 2, 3]


@both_ways
def test_dropout_draws_anew_at_each_call(h, run):
    drop = run(cw.dropout)
    assert len({drop(np.ones(64, np.float32)).numpy().tobytes() for _ in range(4)}) == 4


@both_ways
def test_a_changed_python_attribute_is_seen(h, run):
    cfg = types.SimpleNamespace(scale=2.0)
    scaled = run(lambda x: x * cfg.scale)
    assert [scaled(cw.tensor(1.0)).item() for _ in range(5)] == [2] * 5
    cfg.scale = 3.0
    assert scaled(cw.tensor(1.0)).item() == 3


@both_ways
@pytest.mark.parametrize("kind", [np.array, cw.Variable])
def test_a_write_to_an_array_or_variable_is_seen(h, run, kind):
    x = np.ones((1, 2), np.float32)
    w = kind(x)
    passed, closed_over = run(cw.linear), run(lambda x: cw.linear(x, w))
    for value in range(1, 7):
        w[:] = value
        assert passed(x, w).item() == closed_over(x).item() == 2 * value
