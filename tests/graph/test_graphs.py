"""Placeholders, plans and their passes."""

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


def test_passes_remove_dead_and_repeated_work_and_fold_constants(cpu):
    table = cw.tensor(np.eye(3, dtype=np.float32))

    @cw.jit
    def function(x):
        cw.sin(x) @ table
        weights = cw.exp(table @ table) * cw.log(cw.full((), np.e) ** 2)
        return cw.tanh(x) @ weights + cw.tanh(x) @ weights

    assert_close(function(ARRAY), 4 * np.tanh(ARRAY) @ np.exp(np.eye(3)))
    assert function.plan.steps == ["kernel [4, 3]: tanh", "matmul", "kernel [4, 3]: add"]


def test_a_plan_prints_profiles_and_draws_itself(h, tmp_path):
    w = cw.Variable(ARRAY, name='the "w"')

    @cw.jit
    def step(x):
        w.assign(w + cw.exp(x @ w.T).sum())

    step(ARRAY)
    plan, before = step.plan, w.numpy()
    for words in (
        "matmul",
        "exp sum",
        "in place",
        'float32[4, 3], 48 bytes, the "w"',
        "bytes, x",
        "temporary at",
    ):
        assert words in str(plan)
    assert f"peak memory {plan.peak_memory:,} bytes" in str(plan)
    assert [timing.step for timing in plan.profile() if timing.seconds >= 0] == plan.steps
    np.testing.assert_array_equal(w.numpy(), before)
    dot = plan.to_dot(tmp_path / "plan.dot")
    assert dot == (tmp_path / "plan.dot").read_text() and dot.startswith("digraph")
    assert dot.count("shape=box") == 3 and '\\"w\\"' in dot and 'step1 -> "%2"' in dot


def test_defaults_for_a_block_or_for_good(h):
    p, runs, sizes = cw.placeholder((4, 3)), [], []
    y = cw.exp(cw.sin(p) + p)

    def evaluator(plan):
        runs.append(len(plan.steps))
        plan.run_steps()

    def allocator(handler, nbytes):
        sizes.append(nbytes)
        return handler.allocate(nbytes + 100)

    with cw.defaults(evaluator=evaluator, argument_allocator=allocator):
        with cw.defaults(compiler=cw.Compiler(fuse=False)):
            unfused = cw.evaluate(y, {p: ARRAY})
        assert_close(unfused, cw.evaluate(y, {p: ARRAY}))
    cw.evaluate(y, {p: ARRAY})
    assert (runs, sizes) == ([3, 1], [48, 48])
    for_good = cw.defaults(variable_allocator=allocator)
    with for_good:
        assert cw.Variable([1.0]).assign([2.0]).item() == 2 and sizes[-1] == 4
    with pytest.raises(TypeError, match="linker"):
        cw.defaults(linker=print)
    with pytest.raises(cw.ArgumentTypeError, match="a function for evaluator; got 3"):
        cw.defaults(evaluator=3)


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


def test_kernels_that_depend_on_each_other_keep_their_order(h):
    variables = [cw.Variable(np.full(n, n, np.float32)) for n in range(1, 5)]

    @cw.jit
    def shift():
        for variable, last in zip(variables, [x[-1] for x in variables[1:]]):
            variable.assign(last)

    shift()
    assert [x.numpy().tolist() for x in variables] == [[2], [3, 3], [4] * 3, [4] * 4]
    assert len(shift.plan.steps) == 3


def test_more_kernels_than_one_launch_has_room_for(h):
    variables = [cw.Variable(np.full(n, n, np.float32)) for n in range(1, 180)]
    scale = cw.jit(lambda factor: [variable.assign(variable * factor) for variable in variables])
    scale(cw.tensor(2.0))
    assert [x.numpy().tolist() for x in variables] == [[2 * n] * n for n in range(1, 180)]
    assert len(scale.plan.steps) == (2 if h.info.cuda_c else 179)
