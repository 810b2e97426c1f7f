"""Checks of data-parallel training. Each rank also trains alone, on the whole batch, to compare."""

import signal
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cudnnwrap as cw
import layers
from tests.layers.training.regression import TwoWays

CLASS_WEIGHTS = np.array([1.0, 5.0, 0.0])


def network(seed):
    cw.seed(seed)
    parts = layers.Conv2d(2, 3, 3), layers.Tanh(), layers.Flatten(), layers.Linear(12, 3)
    return layers.Sequential(*parts).astype(np.float64)


def pictures(count):
    rng = np.random.default_rng(count)
    return layers.data.Dataset(
        rng.integers(0, 256, (count, 2, 4, 4), np.uint8), np.arange(count) % 3, augment="flip"
    )


def arrays(*objects):
    return [x.numpy() for each in objects for x in each.variables().values()]


def assert_same_everywhere(world, value):
    first, *others = world.all_gather_objects(value)
    np.testing.assert_equal(others, [first] * len(others))


def assert_as_alone(world, together, alone):
    assert_same_everywhere(world, together)
    for ours, theirs in zip(together, alone, strict=True):
        assert_allclose(ours, theirs, rtol=1e-9, atol=1e-12)


def own_loop(world, wrap):
    """Even and uneven shares, ranks with no sample, and ranks whose samples all weigh nothing."""
    rng = np.random.default_rng(0)
    batches = [[0, 1, 2, 0, 1, 1], [1, 0, 1, 2, 2], [1]]
    batches = [(rng.standard_normal((len(y), 2, 4, 4)), np.array(y)) for y in batches * 2]
    net, lone = network(world.rank), network(0)
    adams = [layers.AdamW(x.parameters(), lr=0.01, clip_norm=0.5) for x in (net, lone)]
    trainer = layers.DataParallel(adams[0], world, bucket_bytes=400)

    @wrap
    def step(images, labels):
        if not len(labels):
            return trainer.step(weight=0)
        cw.cross_entropy(net(images), labels, CLASS_WEIGHTS).backward()
        return trainer.step(weight=cw.take(CLASS_WEIGHTS, labels).sum())

    for images, labels in batches:
        own = world.share(len(labels))
        step(images[own], labels[own])
        cw.cross_entropy(lone(images), labels, CLASS_WEIGHTS).backward()
        adams[1].step()
    assert_as_alone(world, arrays(net, trainer), arrays(lone, adams[1]))
    assert not np.allclose(arrays(net)[0], arrays(network(0))[0])
    return step


def check_plain_steps(world, folder):
    own_loop(world, lambda step: step)


def check_jitted_steps(world, folder):
    steps = own_loop(world, cw.jit).plan.steps
    assert steps.count("all_reduce") == 1 + 2  # the weights, then buckets of 336 and 432 bytes


def check_parameters_that_some_ranks_leave_out(world, folder):
    """Only rank 0 uses the first, and none the last, which must then not even decay."""
    for accumulate in (1, 2):
        sides = [[cw.Variable(np.array(1.0 + n)) for n in range(3)] for _ in range(2)]
        ours, alone = (layers.AdamW(x, lr=0.1, accumulate=accumulate) for x in sides)
        ours = layers.DataParallel(ours, world)
        for _ in range(4):
            (a, b, _), (c, d, _) = sides
            (b**2 if world.rank else b**2 + a**3).backward()
            (d**2 + c**3 / world.size).backward()
            ours.step()
            alone.step()
        together, apart = ([x.numpy() for x in side] for side in sides)
        assert_as_alone(world, together + arrays(ours), apart + arrays(alone))
        assert together[2] == 3


def check_loss_scale_stays_in_step(world, folder):
    """The last rank computes nothing, and must skip what the others skip."""
    w = cw.Variable([1.0, 2.0])
    trainer = layers.DataParallel(layers.SGD([w], lr=0.5, loss_scaling=True), world)
    works = world.rank == 0 or world.rank < world.size - 1
    for factor in (np.inf, 1.0):
        if works:
            trainer.backward((w * (1.0 if world.rank else factor)).sum())
        trainer.step(weight=int(works))
    assert_array_equal(w.numpy(), [0.5, 1.5])
    assert (int(trainer.loss_scale.skipped), int(trainer.loss_scale.scale)) == (1, 2**14)
    assert_same_everywhere(world, arrays(trainer))


def fitted(world, epochs=2, seed=0, count=14, **options):
    """Batches of 6, 6 and 2. Each rank starts from weights of its own."""
    net = network(seed + (world.rank if world else 0))
    adam = layers.Adam(net.parameters())
    trainer = layers.DataParallel(adam, world) if world else adam

    def loss(outputs, labels):
        penalty = 0.01 * cw.square(net[0].weight).sum()
        return cw.cross_entropy(outputs, labels, CLASS_WEIGHTS + 0.1, ignore_index=0) + penalty

    options |= {"schedule": layers.OneCycleLR(trainer, 0.05, 9), "loss": loss, "progress": False}
    history = layers.fit(net, trainer, pictures(count), epochs, 6, pictures(7), **options)
    return [*arrays(net, trainer), np.array(history.loss), np.array(history.accuracy)]


def check_fit(world, folder):
    assert_as_alone(world, fitted(world), fitted(None))


def check_mixed_masks(world, folder):
    """The last batch leaves a rank without samples."""
    images = pictures(10).images.repeat(2, 2).repeat(2, 3)
    data = layers.data.MaskDataset(images, images[:, 0] % 3, augment=["flip", "crop", "mixup"])

    def trained(wrap):
        cw.seed(0)
        net = layers.Conv2d(2, 3, 1).astype(np.float64)
        layers.fit(net, wrap(layers.SGD(net.parameters(), lr=0.1)), data, 1, 8, progress=False)
        return arrays(net)

    assert_as_alone(world, trained(lambda x: layers.DataParallel(x, world)), trained(lambda x: x))


def check_stopping_and_resuming(world, folder):
    """From one process to all, which one rank's SIGTERM stops, and back to one."""
    path, is_last = folder / "run.safetensors", world.rank == world.size - 1
    if not world.rank:
        fitted(None, 1, checkpoint=path)
    world.barrier()
    advance = layers.training.progress.Progress.advance

    def interrupt(*arguments):
        if is_last:
            signal.raise_signal(signal.SIGTERM)
        advance(*arguments)

    with (
        mock.patch.object(layers.training.progress.Progress, "advance", interrupt),
        mock.patch.object(layers.training.checkpoints, "save", wraps=layers.save) as save,
        pytest.raises(layers.Terminated, match="143"),
    ):
        fitted(world, 3, seed=7, checkpoint=path, resume=True)
    assert layers.load(path)["epoch"]["batches"] == 1 and save.call_count == (world.rank == 0)
    stopped = fitted(world, 3, seed=8, checkpoint=path, resume=True, callbacks=[lambda _: is_last])
    assert len(stopped[-1]) == 2
    if not world.rank:
        for ours, theirs in zip(fitted(None, 3, 9, checkpoint=path, resume=True), fitted(None, 3)):
            assert_allclose(ours, theirs, rtol=1e-9, atol=1e-12)


def check_running_statistics_and_small_batches(world, folder):
    """Unsynchronised, no rank gets a lone sample of the last three, which it would refuse."""
    parts = layers.Flatten(), layers.Linear(32, 3), layers.BatchNorm1d(3), layers.Dropout()
    net = layers.Sequential(*parts)
    trainer = layers.DataParallel(layers.SGD(net.parameters(), lr=0.1), world)
    options = {"progress": False, "sync_batch_norm": False}
    layers.fit(net, trainer, pictures(2 * world.size + 3), 1, 2 * world.size, **options)
    assert_same_everywhere(world, [*arrays(net), int(cw.random_state()["counter"])])
    assert net[2].running_mean.numpy().all()


def normalised_network():
    cw.seed(0)
    return layers.Sequential(
        *(layers.Conv2d(2, 3, 3, bias=False), layers.BatchNorm2d(3), layers.Tanh()),
        *(layers.Flatten(), layers.Linear(12, 3, bias=False)),
        layers.BatchNorm1d(3, track_running_stats=False),
    ).astype(np.float64)


def check_fit_with_batch_norm(world, folder):
    """Batches of 7 and 2 leave shares uneven and ranks empty. One of 2 gives them lone samples."""

    def trained(world, count, batch_size, jit):
        net = normalised_network()
        sgd = layers.SGD(net.parameters(), lr=0.1, momentum=0.5)
        trainer = layers.DataParallel(sgd, world) if world else sgd
        data = pictures(count), 1, batch_size, pictures(7)
        history = layers.fit(net, trainer, *data, progress=False, jit=jit)
        return [*arrays(net, trainer), np.array(history.loss), np.array(history.accuracy)]

    for case in [(9, 7, True), (4, 2, False)]:
        assert_as_alone(world, trained(world, *case), trained(None, *case))


def check_batch_norm_in_an_own_loop(world, folder):
    net, lone = normalised_network(), normalised_network()
    sgds = [layers.SGD(x.parameters(), lr=0.1) for x in (net, lone)]
    trainer = layers.DataParallel(sgds[0], world)
    images, labels = np.random.default_rng(0).standard_normal((5, 2, 4, 4)), np.arange(5) % 2

    @cw.jit
    def step(images, labels):
        weight = cw.take(CLASS_WEIGHTS, labels).sum()
        with world.sync_batch_norm(weight):
            outputs = net(images)
        cw.cross_entropy(outputs, labels, CLASS_WEIGHTS).backward()
        trainer.step(weight)

    own = world.share(5)
    step(images[own], labels[own])
    cw.cross_entropy(lone(images), labels, CLASS_WEIGHTS).backward()
    sgds[1].step()
    assert_as_alone(world, arrays(net), arrays(lone))
    steps, norms = step.plan.steps, 2 if world.size > 1 else 0
    assert (steps.count("all_gather"), steps.count("all_reduce")) == (norms, norms + 2)


def check_mistakes_raise_on_all_ranks(world, folder):
    with pytest.raises(layers.CheckpointError, match="is a folder"):
        fitted(world, checkpoint=folder, resume=False)
    if world.size > 1:
        with pytest.raises(cw.ArgumentError, match=r"same arguments, data.* on rank 1"):
            fitted(world, count=14 + world.rank)


def check_any_data(world, folder):
    """Batches of 4, 4 and 2, with two inputs and two targets, of each kind of data."""
    rng = np.random.default_rng(0)
    x, kinds, y = rng.standard_normal((10, 3)), np.arange(10) % 2, rng.standard_normal((10, 1))
    arrays_ = layers.data.Arrays({"x": x, "kind": kinds}, (y, kinds > 0))
    samples = [({"x": x[n], "kind": kinds[n]}, (y[n], kinds[n] > 0)) for n in range(10)]

    def loss(outputs, targets):
        errors = cw.where(targets[1][:, None], outputs["value"] - targets[0], outputs["kind"])
        return (errors**2).sum() / (targets[1].sum() + 1)

    def run(world, data):
        cw.seed(0)
        net = TwoWays().astype(np.float64)
        adam, ema = layers.Adam(net.parameters(), lr=0.1), layers.EMA(net, 0.5)
        trainer = layers.DataParallel(adam, world) if world else adam
        options = {
            "metrics": {"mean": lambda outputs, _: outputs["value"].mean()},
            "schedule": layers.LambdaLR(trainer, lambda n: 1 if n < 2 else 0.5),
            "callbacks": [layers.KeepBest()],
        }
        history = layers.fit(
            net, trainer, data, 2, 4, data, loss=loss, ema=ema, progress=False, **options
        )
        del history.seconds[:]
        return [*arrays(net, trainer, ema), *map(np.array, history.columns().values())]

    batches = list(arrays_.batches(4))
    for data in arrays_, layers.data.Samples(samples), layers.data.Loader(batches):
        assert_as_alone(world, run(world, data), run(None, data))
    if world.size > 1:
        with pytest.raises(cw.ArgumentError, match="no DistributedSampler"):
            run(world, layers.data.Loader(batches[world.rank % 2 :][:2]))
        with pytest.raises(cw.ArgumentError, match="no DistributedSampler"):
            different = layers.data.Arrays(y, y + world.rank)
            layers.evaluate(layers.Identity(), different, loss=cw.mse_loss, world=world)


def check_a_step_that_is_not_finite_stops_all(world, folder):
    net = layers.Sequential(
        layers.Linear(1, 1, bias=False), layers.Lambda(lambda x: x**2), layers.Lambda(cw.sqrt)
    )
    trainer = layers.DataParallel(layers.SGD(net.parameters()), world)
    before, x = arrays(net), np.float32([[1], [1], [1], [0]])
    with pytest.raises(layers.DivergedError, match="the gradient of sqrt, in layer 2"):
        layers.fit(net, trainer, layers.data.Arrays(x, x + 1), loss=cw.mse_loss, progress=False)
    np.testing.assert_equal(arrays(net), before)


def check_validation_fails_in_two_ways(world, folder):
    """Where the data is on a GPU, all ranks validate again if one has run out of memory."""

    def fit(errors):
        def failing_once(outputs, targets):
            if error := errors.pop(world.rank, None):
                raise error
            return outputs.mean()

        net, data = network(0), layers.data.Arrays(np.ones((8, 2, 4, 4)), np.arange(8) % 3)
        trainer = layers.DataParallel(layers.SGD(net.parameters()), world)
        metrics = {"mean": failing_once}
        return layers.fit(net, trainer, data, 2, 4, data, metrics=metrics, progress=False)

    is_gpu = cw.current_handler().info.asynchronous
    with pytest.raises(KeyError if is_gpu else (KeyError, MemoryError)):
        fit({0: MemoryError(), 1: KeyError()} if world.size > 1 else {0: KeyError()})
    assert world.all_gather_objects(world.rank) == list(range(world.size))
    if is_gpu:
        assert fit({0: MemoryError()}).metrics == fit({}).metrics
