"""What the compiler does for speed leaves every result as it was."""

import numpy as np
import pytest

import cudnnwrap as cw
import layers
from benchmarks.ours import step_of
from benchmarks.workloads import Workload, resnet
from tests.reference import sample

BF16 = cw.DataType.BFLOAT16


@pytest.mark.parametrize(
    "shape", [(2, 3), (5, 8, 3, 3), (70, 4, 9, 9), (3, 2, 300, 307), (3001, 8), (1500, 64, 2, 2)]
)
@pytest.mark.parametrize("last", [False, True])
def test_statistics_in_one_pass_survive_a_large_mean_and_an_outlier(h, shape, last):
    x = sample(shape, np.float32) + 1000
    x[(0, 0, 0, 0)[: len(shape)]] = 1e5
    mean, variance = (
        cw.Variable(np.zeros(shape[1], np.float32), requires_grad=False) for _ in "ab"
    )
    given = cw.tensor(np.moveaxis(x, 1, -1).copy()) if last else cw.tensor(x)
    given = given.transpose(0, x.ndim - 1, *range(1, x.ndim - 1)) if last else given
    step = cw.jit(lambda x: cw.batch_norm(x, mean, variance, training=True, momentum=1))
    step(given)
    axes = (0, *range(2, x.ndim))
    np.testing.assert_allclose(mean.numpy(), x.mean(axes, np.float64), rtol=1e-5)
    np.testing.assert_allclose(variance.numpy(), x.var(axes, np.float64, ddof=1), rtol=2e-4)
    assert any("sum" in label and "m2" in label for label in step.plan.steps)


@pytest.mark.parametrize("write", ["assign", "update", "jit", "buffer", "load"])
def test_folded_filters_follow_their_variables(h, write):
    net = layers.Sequential(layers.Conv2d(3, 8, 3), layers.BatchNorm2d(8), layers.ReLU()).eval()
    infer, x = cw.jit(cw.no_grad()(net)), cw.tensor(sample((2, 3, 6, 6), np.float32))
    for number, (name, variable) in enumerate(
        [
            ("0.weight", net[0].weight),
            ("0.bias", net[0].bias),
            ("1.running_var", net[1].running_var),
        ]
    ):
        for _ in range(2):
            np.testing.assert_allclose(infer(x).numpy(), net(x).numpy(), atol=1e-5)
        new = abs(sample(variable.shape, np.float32, number)) + 0.5
        if write == "buffer":
            variable._memory.write(new, variable.descriptor)
        elif write == "load":
            net.load_state_dict({name: new}, strict=False)
        elif write == "jit":
            cw.jit(lambda value, variable=variable: variable.assign(value))(new)
        else:
            variable.assign(new if write == "assign" else cw.tensor(new))
    np.testing.assert_allclose(infer(x).numpy(), net(x).numpy(), rtol=1e-5, atol=1e-5)
    assert not any("sqrt" in label for label in infer.plan.steps)


def test_kept_values_follow_writes_through_dlpack(cpu):
    w = cw.Variable(np.ones((4, 4), np.float32), requires_grad=False)
    f, x = cw.jit(lambda x: x @ (w * 2)), cw.ones((1, 4))
    assert f(x).numpy()[0, 0] == 8
    shared = np.from_dlpack(w)
    for value in (2, 3):
        shared[...] = value
        assert f(x).numpy()[0, 0] == 8 * value


def test_bfloat16_copies_are_written_by_the_update_and_follow_other_writes(h):
    def losses(wrap):
        net = layers.Linear(8, 8)
        net.load_state_dict({"weight": sample((8, 8), np.float32), "bias": np.zeros(8, np.float32)})
        trainer, x = layers.SGD(net.parameters(), lr=0.1), cw.tensor(sample((4, 8), np.float32, 1))

        @wrap
        def step(x):
            with cw.autocast(BF16):
                loss = (net(x).astype(np.float32) ** 2).mean()
            loss.backward()
            trainer.step()
            return loss

        found = [step(x).item() for _ in range(3)]
        net.weight *= 3
        return found + [step(x).item() for _ in range(2)], step

    (ours, step), (plain, _) = losses(cw.jit), losses(lambda f: f)
    assert ours == pytest.approx(plain, rel=0.02) and ours[3] > 5 * ours[2]
    assert "kernel [8, 8]: copy" not in str(step.plan)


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


@pytest.mark.parametrize(("trains", "half"), [(True, False), (False, True)])
def test_a_small_resnet_agrees_with_numpy(make_handler, trains, half):
    workload = Workload(lambda nn: resnet(nn, (2, 1), 1 + trains, 8), (3, 24, 24), 4, 4, trains)

    def results(wrap, half):
        step, batch = wrap(step_of(workload, half)), map(cw.tensor, workload.batch("cpu"))
        batch = list(batch)
        return np.array([step(*batch).numpy() for _ in range(3)], np.float32)

    with cw.Handler("cpu"):
        expected = results(lambda f: f, False)
    with make_handler():
        np.testing.assert_allclose(results(cw.jit, half), expected, atol=0.02 if half else 2e-3)


def test_a_missing_wait_between_branches_is_seen(fake_gpu, monkeypatch):
    def gradient():
        with cw.Handler("cuda"):
            w = [cw.Variable(sample((8, 8), np.float32, n)) for n in range(4)]
            f = cw.jit(lambda x: [g * 2 for g in cw.grad(chain, (1, 2, 3, 4))(x, *w)])
            f(np.ones((8, 8), np.float32))
            assert "side branch" in str(f.plan)
            return np.array([g.numpy() for g in f(sample((8, 8), np.float32))])

    def chain(x, *weights):
        for w in weights:
            x = cw.tanh(x @ w)
        return x.sum()

    right = gradient()
    monkeypatch.setattr("cudnnwrap.graph.passes.branches._overlap", lambda these, those: False)
    assert not np.allclose(gradient(), right)
