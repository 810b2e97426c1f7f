"""`vmap` beyond the op table: axes, nesting, variables, random numbers and errors."""

import numpy as np
import pytest

import cudnnwrap as cw
import layers
from tests.both_ways import both_ways
from tests.reference import sample


@both_ways
def test_axes_and_nested_values(cpu, run):
    a, b, c = sample((2, 5)), sample((5, 3), seed=1), sample((2,), seed=2)

    def function(pair, scale, *, shift):
        outer = pair["a"][:, None] * pair["b"] * scale + shift
        return outer, {"same": pair["c"] * 2, "none": None, "number": 1}

    in_axes, out_axes = (
        ({"a": -1, "b": 0, "c": None}, None),
        (-1, {"same": None, "none": 0, "number": 0}),
    )
    mapped = run(cw.vmap(function, in_axes, out_axes))
    outer, rest = mapped({"a": a, "b": b, "c": cw.tensor(c)}, 3, shift=np.arange(5.0))
    np.testing.assert_allclose(outer.numpy(), np.einsum("ib,bj->ijb", a, b) * 3 + np.arange(5))
    assert rest["same"].tolist() == (c * 2).tolist()
    assert rest["none"] is None and rest["number"].tolist() == [1] * 5


@both_ways
def test_it_nests_with_itself_and_with_derivatives(cpu, run):
    x, y = sample((3, 4)), sample((5, 4), seed=1)
    distance = lambda a, b: ((a - b) ** 2).sum()  # noqa: E731
    pairwise = lambda f: cw.vmap(cw.vmap(f, (None, 0)), (0, None))  # noqa: E731
    differences = x[:, None] - y
    for ours, wanted in [
        (pairwise(distance), (differences**2).sum(-1)),
        (pairwise(cw.grad(distance)), 2 * differences),
        (cw.grad(lambda a, b: pairwise(distance)(a, b).sum()), 2 * differences.sum(1)),
        (pairwise(lambda a, b: cw.jvp(distance, (a, b), (a, a))[1]), np.zeros((3, 5))),
        (pairwise(cw.hessian(distance)), np.broadcast_to(2 * np.eye(4), (3, 5, 4, 4))),
    ]:
        np.testing.assert_allclose(run(ours)(x, y).numpy(), wanted, atol=1e-12)


@pytest.mark.long_on_fake_gpu
@both_ways
def test_gradients_for_each_sample_add_up_to_that_of_the_batch(h, run):
    weights = {"filters": sample((4, 2, 3, 3)), "head": sample((3, 16), seed=1)}
    images, labels = sample((5, 2, 4, 4), seed=2), np.array([0, 2, 1, 1, 0])

    def loss(weights, images, labels):
        features = cw.max_pool2d(cw.relu(cw.conv2d(images, weights["filters"], padding=1)), 2)
        logits = cw.linear(features.reshape(-1, 16), weights["head"])
        return cw.cross_entropy(logits, labels.reshape(-1), reduction="sum")

    each = run(cw.vmap(cw.grad(loss), (None, 0, 0)))(weights, images, labels)
    for name, gradient in cw.grad(loss)(weights, images[3], labels[3:4]).items():
        np.testing.assert_allclose(each[name].numpy()[3], gradient.numpy(), atol=1e-12)
    for name, gradient in cw.grad(loss)(weights, images, labels).items():
        np.testing.assert_allclose(each[name].numpy().sum(0), gradient.numpy(), atol=1e-12)


@both_ways
def test_gradients_of_variables_for_each_sample(cpu, run):
    net, xs = layers.Linear(3, 1), sample((4, 3), np.float32)
    each = cw.vmap(lambda x: cw.gradients(net(x).sum(), net.parameters()))
    of_weight, of_bias = run(each)(xs)
    assert (of_weight[:, 0].tolist(), of_bias.tolist()) == (xs.tolist(), [[1]] * 4)
    with pytest.raises(cw.StateError, match="cannot go back through an argument"):
        each(xs * net.weight)


@pytest.mark.parametrize(
    "inner",
    [
        lambda f, x: cw.checkpoint(f)(x),
        lambda f, x: cw.cond(True, f, f, x),
        lambda f, x: cw.scan(lambda carry, _: (f(carry[0]), None), (x, 0), length=1)[0],
    ],
)
def test_what_the_samples_share_stays_shared_in_an_inner_body(cpu, inner):
    count = cw.Variable(0)
    function = lambda x: (x * 2, +count.assign(count + 1))  # noqa: E731
    doubled, shared = cw.vmap(lambda x: inner(function, x), 0, (0, None))(cw.arange(3.0))
    assert (doubled.tolist(), shared.item(), count.item()) == ([0, 2, 4], 1, 1)


def test_a_layer_on_each_sample_is_one_product_each_way(cpu):
    net = layers.Linear(3, 2)
    step = cw.jit(lambda x: cw.sin(cw.vmap(net)(x)).sum().backward())
    step(np.ones((7, 3), np.float32))
    assert len(step.plan.algorithms) == 2 and step.plan.program.multiplications == 2 * 7 * 6
    slopes = np.cos(net(np.ones(3, np.float32)).numpy())
    np.testing.assert_allclose(net.weight.grad.numpy(), 7 * np.stack([slopes] * 3, 1), rtol=1e-5)


def test_each_sample_draws_its_own_numbers(h):
    def draws(x):
        return cw.vmap(cw.vmap(lambda x: cw.stack([cw.uniform(4), cw.uniform(4)]) + x))(x)

    runs = []
    for function in (draws, cw.jit(draws)):
        cw.seed(1)
        found = [function(cw.zeros((2, 3))) for _ in range(3)] + [cw.uniform(4)]
        runs.append(np.concatenate([x.numpy().ravel() for x in found]))
    assert len(set(runs[0])) == len(runs[0]) and runs[0].tolist() == runs[1].tolist()


@both_ways
def test_an_op_without_a_rule_runs_on_each_sample(h, run):
    layout = cw.TensorDescriptor((3,))
    kernel = h.kernels.elementwise(lambda a, b: (a * b, a + b), layout, layout)
    a, b = sample((4, 3), np.float32), sample((3,), np.float32, 1)
    product, total = run(cw.vmap(lambda b, a: cw.launch(kernel, a, b), (None, 0)))(b, a)
    assert (product.tolist(), total.tolist()) == ((a * b).tolist(), (a + b).tolist())


def test_an_empty_batch(cpu):
    w = cw.Variable(np.ones((2, 1, 3), np.float32))
    y = cw.vmap(lambda x: cw.conv1d(x, w).max(1))(cw.zeros((0, 1, 5)))
    y.sum().backward()
    assert y.shape == (0, 2) and not w.grad.numpy().any()


def test_a_write_is_done_once_unless_the_samples_differ(cpu):
    count = cw.Variable(0.0)
    cw.vmap(lambda x: count.assign(count + 1) * x)(cw.ones(3))
    with pytest.raises(cw.StateError, match="cannot hold a value for each sample"):
        cw.vmap(count.assign)(cw.ones(3))
    assert count.item() == 1


@pytest.mark.parametrize(
    ("function", "settings", "error", "words"),
    [
        (cw.add, [(0, 1)], cw.ShapeError, r"axis 0 of shape \(2, 3\), axis 1 of shape \(2, 3\)"),
        (cw.add, [2], cw.ShapeError, r"axis 2 in in_axes does not fit shape \(2, 3\)"),
        (cw.add, [(0,)], cw.ArgumentError, r"\(0,\) in in_axes does not fit the 2 values"),
        (cw.add, [None], cw.ArgumentError, "needs a tensor argument"),
        (cw.add, [0.5], cw.ArgumentTypeError, "in_axes"),
        (cw.add, [0, 2], cw.ShapeError, "axis 2 in out_axes"),
        (cw.add, [0, None], cw.ArgumentError, "differs between samples"),
        (lambda a, b: a if a[0] else b, [], cw.StateError, "cannot be read within vmap"),
        (lambda a, b: a.sum().backward(), [], cw.StateError, r"backward\(\)"),
        (lambda a, b: a[b[0].astype("int32") + 2], [], cw.BadIndexError, "index 3"),
    ],
)
def test_errors(cpu, function, settings, error, words):
    with pytest.raises(error, match=words):
        cw.vmap(function, *settings)(np.ones((2, 3)), np.ones((2, 3))).numpy()
