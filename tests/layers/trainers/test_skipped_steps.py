"""A step that loss scaling skips leaves nothing behind but the scale and its own count."""

import numpy as np
import pytest

import cudnnwrap as cw
import layers
from tests.both_ways import both_ways, plain
from tests.reference import sample

FLOAT16 = cw.DataType.FLOAT16
X = sample((4, 2), np.float32)


class Counting(layers.Layer):
    def __init__(self):
        self.register_buffer("calls", 0)
        self.register_buffer("mask", np.ones(3, np.float32))

    def forward(self, x):
        self.calls += 1
        return x * self.mask


def network():
    first = layers.BatchNorm1d(2, affine=False)  # no gradient goes through this one
    return layers.Sequential(first, layers.Linear(2, 3), layers.BatchNorm1d(3), Counting())


def changed_by(action, *parts):
    before = [{name: x.numpy() for name, x in part.variables().items()} for part in parts]
    action()
    return {
        name
        for part, old in zip(parts, before)
        for name, x in part.variables().items()
        if not np.array_equal(x.numpy(), old[name])
    }


SKIP = {"loss_scale.scale", "loss_scale.skipped"}


@both_ways
def test_an_overflow_before_batch_norm(h, run):
    net = layers.Sequential(layers.Linear(2, 3), layers.BatchNorm1d(3))
    trainer = layers.SGD(net.parameters())

    @run
    def step(x):
        with cw.autocast(FLOAT16):
            trainer.backward(net(x).astype(np.float32).mean())
        trainer.step()

    assert changed_by(lambda: step(X * 1e6), net, trainer) == SKIP
    assert np.isfinite(net.eval()(X).detach().numpy()).all()


@pytest.mark.parametrize(
    ("whole", "half"),
    [(plain, plain), (cw.jit, plain), (plain, cw.jit)],
    ids=["plain", "jitted", "jitted backward"],
)
@pytest.mark.filterwarnings("ignore:jit")  # a jitted backward alone changes its trainer
def test_an_overflow_in_the_gradients_takes_back_every_forward_pass(cpu, whole, half):
    net = network()
    trainer = layers.Adam(net.parameters(), loss_scaling=True)
    backward = half(lambda factor: trainer.backward((net(X) * net(X + 1)).mean() * factor))

    @whole
    def step(factor):
        backward(cw.ones(()))
        backward(factor)
        trainer.step()

    for calls in (4, 8):
        assert changed_by(lambda: step(cw.tensor(1.0)), net) >= {"0.running_var", "2.running_mean"}
        net[2].running_mean.assign(calls)
        assert changed_by(lambda: step(cw.tensor(np.inf)), net) == set()
        assert net[3].calls.item() == net[0].num_batches_tracked.item() == calls
    assert net[3].mask.backup is None


@both_ways
def test_the_function_batch_norm(cpu, run):
    weight = cw.Variable(np.ones(2, np.float16))
    running = [cw.Variable(np.ones(2, np.float32), requires_grad=False) for _ in range(2)]
    trainer = layers.SGD([weight])

    def forward(x):
        return cw.batch_norm(x, *running, weight, training=True)

    run(lambda x: (trainer.backward(forward(x).sum() * 1000), trainer.step()))(X.astype("f2"))
    with cw.no_grad():
        run(forward)(np.full((4, 2), np.inf, np.float16))
    assert trainer.loss_scale.skipped.item() == 1
    assert [x.tolist() for x in running] == [[1, 1]] * 2


def fitted(bright):
    """An image of 255 overflows in the first layer."""
    images = np.uint8([255] * bright + [0, 1] * 4)[:8].reshape(8, 1, 1, 1)
    data = layers.data.Dataset(images, np.arange(8) % 2, mean=0, std=1 / 255)
    net = layers.Sequential(layers.Flatten(), layers.Linear(1, 2), layers.BatchNorm1d(2))
    net[1].weight.assign(1000)
    trainer = layers.SGD(net.parameters())
    trainer.loss_scale.scale.assign(1)
    with cw.autocast(FLOAT16):
        return net, trainer, layers.fit(net, trainer, data, 2, 2, progress=False)


def test_fit_goes_on_after_an_overflow_but_not_after_many(cpu):
    net, trainer, history = fitted(bright=1)
    assert (trainer.loss_scale.skipped.item(), net[2].num_batches_tracked.item()) == (2, 6)
    assert np.isfinite([*history.loss, *net[2].running_var.tolist()]).all()
    with pytest.raises(layers.DivergedError, match="the loss became nan"):
        fitted(bright=8)
