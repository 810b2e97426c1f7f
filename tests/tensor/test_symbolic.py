"""Placeholders, `cw.compile` and `cw.evaluate`."""

import numpy as np
import pytest

import cudnnwrap as cw
from tests.reference import assert_close, sample

ARRAY = sample((4, 3), np.float32)


def test_placeholders_run_nothing_until_asked(h):
    p = cw.placeholder((4, 3), name="p")
    y = cw.tanh(p).sum()
    (g,) = cw.gradients(y, [p])
    (second,) = cw.gradients(g, [p], cotangents=np.ones((4, 3)))
    assert h.memory_stats().peak < 2048 and "symbolic, shape (4, 3)" in repr(g)
    tanh = np.tanh(ARRAY.astype(np.float64))
    expected = tanh.sum(), 1 - tanh**2, -2 * tanh * (1 - tanh**2)
    plan = cw.compile([y, g, second])
    feeds = [ARRAY.astype(np.float64), cw.tensor(ARRAY.T).T, ARRAY.tolist()]
    for results in [cw.evaluate([y, g, second], {p: ARRAY}), *(plan({p: x}) for x in feeds)]:
        for actual, wanted in zip(results, expected, strict=True):
            assert_close(actual, wanted)


def test_a_plan_follows_its_variables(cpu):
    p, w, mask = cw.placeholder(3), cw.Variable(ARRAY), cw.Variable(1.0, requires_grad=False)
    hidden = p @ w.T * mask
    y = (hidden + w.detach()[:, 0]).sum()
    plan = cw.compile({"y": y, "gradients": cw.gradients(y, [w, hidden])})
    w *= 2
    mask.assign(3)
    result = plan({p: [1, 1, 1]})
    assert_close(result["y"], 6 * ARRAY.sum() + ARRAY[:, 0].sum())
    assert [g.numpy().mean() for g in result["gradients"]] == [3, 1] and w.grad is None


SCALED = cw.custom_op(lambda x, w: x * cw.exp(w), lambda g, y, x, w: (g * cw.exp(w), g * y))


@pytest.mark.parametrize(
    ("function", "trains"),
    [
        (lambda p, w: p @ w.T[::-1], False),
        (lambda p, w: cw.group_norm(p[..., None], 1, w[0]), False),
        (SCALED, False),
        (lambda p, w: p * SCALED(w, w), True),
        (lambda p, w: cw.grad(lambda v: (v * v * p).sum())(w), True),
    ],
)
def test_a_plan_follows_variables_through_views_custom_ops_and_transforms(cpu, function, trains):
    p, w = cw.placeholder((4, 3)), cw.Variable(ARRAY, requires_grad=trains)
    plan = cw.compile(function(p, w))
    w += 1
    assert_close(plan({p: ARRAY}), function(cw.tensor(ARRAY), w).numpy())


@pytest.mark.parametrize("write", [lambda w: w.assign(-ARRAY), cw.jit(lambda w: w.assign(-w))])
@pytest.mark.parametrize(
    ("function", "trains"),
    [
        (lambda w: w > 0, True),
        (lambda w: (w.T * cw.Variable(2.0) > 0).T * w, True),
        (lambda w: w * 2, False),
        (lambda w: SCALED(w, w), False),
    ],
)
def test_a_plan_raises_once_a_constant_from_a_variable_is_stale(cpu, function, trains, write):
    p, w = cw.placeholder((4, 3)), cw.Variable(ARRAY, requires_grad=trains, name="w")
    other, expected = cw.Variable(1.0), ARRAY * function(w).numpy()
    plan, fixed = cw.compile(p * function(w) * other), cw.compile(p * function(w).detach())
    other.assign(2)
    assert_close(plan({p: ARRAY}), 2 * expected)
    write(w)
    with pytest.raises(cw.StateError, match=r"'w', which has changed.*cw\.jit.*detach"):
        plan({p: ARRAY})
    assert_close(fixed({p: ARRAY}), expected)


def test_random_values_are_constants_of_a_plan(cpu):
    p, noise = cw.placeholder(3), cw.normal(3)
    plan = cw.compile(p + noise)
    cw.normal(3)
    assert plan({p: [0, 0, 0]}).tolist() == noise.tolist()


def test_a_sum_over_many_writes_remembers_only_some(cpu):
    w, total = cw.Variable(0), cw.tensor(0)
    for _ in range(300):
        total = w.assign(1) + total
    assert len(total._versions) <= 256
    with pytest.raises(cw.StateError, match="has changed"):
        cw.evaluate(total)


def test_mistakes_are_named(cpu):
    p, v = cw.placeholder(3, name="p"), cw.Variable(np.ones(3, np.float32))
    for action, words in [
        ((p + 1).numpy, "depends on a placeholder"),
        (lambda: p + cw.ones(2), "do not broadcast"),
        (lambda: p.sum().backward(), "cw.gradients"),
        (lambda: v.assign(p), "cw.jit"),
        (lambda: cw.dropout(p), "cw.jit"),
        (lambda: cw.evaluate(p * 2), "no value was given for .*name='p'"),
        (lambda: cw.evaluate(p * 2, {p: [1, 2]}), r"was given shape \(2,\)"),
        (lambda: cw.evaluate(p * 2, {p: cw.arange(3)}), "tensor of int64"),
        (lambda: cw.evaluate(p * 2, {v: 1}), "keys are placeholders"),
        (lambda: cw.compile([1]), "take a tensor"),
    ]:
        with pytest.raises(cw.Error, match=words):
            action()
