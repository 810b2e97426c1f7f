"""`DataParallel` in a world of one process. Jobs of several ranks are in tests/ranks."""

import numpy as np
import pytest

import cudnnwrap as cw
import layers

world = cw.distributed.init()


def test_the_wrapper_is_its_trainer(cpu):
    net = layers.Linear(2, 2)
    trainer = layers.DataParallel(adam := layers.Adam(net.parameters()), world)
    trainer.lr, trainer.clip_norm = 0.5, 2
    assert (adam.lr, adam.clip_norm) == (0.5, 2) and trainer.variables() == adam.variables()
    net.astype(np.float64)
    with pytest.raises(cw.StateError, match="has been replaced"):
        trainer.step()


def test_a_network_may_give_several_outputs(cpu):
    class Heads(layers.Linear):
        def forward(self, x):
            y = super().forward(x.reshape(len(x), -1))
            return {"scores": (y, y.T if self.transposes else y), "extra": (y**2).mean()}

    def trained(wrap, transposes=False):
        cw.seed(0)
        net, data = (
            Heads(4, 2),
            layers.data.Dataset(np.eye(4, dtype="u1").reshape(4, 1, 2, 2), [0, 1] * 2),
        )
        net.transposes = transposes

        def loss(y, labels):
            return cw.cross_entropy(sum(y["scores"]), labels) + y["extra"]

        layers.fit(net, wrap(layers.SGD(net.parameters(), lr=1)), data, loss=loss, progress=False)
        return net.weight.numpy()

    def parallel(trainer):
        return layers.DataParallel(trainer, world)

    np.testing.assert_allclose(trained(parallel), trained(lambda trainer: trainer), rtol=1e-5)
    with pytest.raises(cw.ShapeError, match="a row for each sample"):
        trained(parallel, transposes=True)


def test_mistakes_are_named(cpu):
    sgd = layers.SGD([cw.Variable(1.0)])
    trainer = layers.DataParallel(sgd, world)
    for call, words in [
        (lambda: layers.DataParallel(trainer, world), "wraps a plain trainer"),
        (lambda: layers.DataParallel(sgd, 2), "cw.distributed.init"),
        (lambda: trainer.step(weight=-1), "weight must be"),
        (lambda: trainer.step(weight=cw.ones(2)), "one number"),
    ]:
        with pytest.raises(cw.Error, match=words):
            call()
