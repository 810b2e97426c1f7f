"""However its batches reach the step, `fit` gives the same weights."""

import threading

import numpy as np
import pytest

import cudnnwrap as cw
import layers
from layers.data import Arrays, Dataset, prefetching, uploading

RNG = np.random.default_rng(0)
IMAGES, LABELS = RNG.integers(0, 256, (22, 2, 8, 8), np.uint8), np.arange(22) % 3


def on_host(kind):
    """A subclass whose batches `fit` can only take as they are."""

    class OnHost(kind):
        def batch_maker(self, shuffle):
            make = super().batch_maker(shuffle)
            return lambda own, samples: make(own, samples)

    return OnHost


def trained(data, epochs=2, batch_size=8, first=None, **options):
    cw.seed(0)
    width = next(data.batches(1))[0].size
    net = layers.Sequential(layers.Flatten(), first or layers.Identity(), layers.Linear(width, 3))
    trainer = layers.SGD(net.parameters(), lr=0.01)
    history = layers.fit(net, trainer, data, epochs, batch_size, progress=False, **options)
    return history.loss, net[2].weight.numpy()


def take_all_for_large(monkeypatch):
    for module in prefetching, uploading:
        monkeypatch.setattr(module, "LEAST_BYTES_TO_OVERLAP", 1)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["pictures", "arrays"])
def test_each_way_gives_the_same_bits(h, monkeypatch, kind):
    def run(wrap=lambda kind: kind, **options):
        if kind == "pictures":
            data = wrap(Dataset)(IMAGES, LABELS, augment=["flip", "crop", "mixup"])
        else:  # of float64, with gaps, and in the other byte order
            inputs = np.sin(IMAGES.astype(float)).astype(">f8")[:, :, ::2]
            data, options["loss"] = wrap(Arrays)(inputs, np.cos(inputs[:, 0, 0, :3])), cw.mse_loss
        return trained(data, first=layers.LayerNorm(next(data.batches(1))[0].size), **options)

    wanted = run(on_host)
    np.testing.assert_equal(run(), wanted)
    np.testing.assert_equal(run(keep_data_on_device=False), wanted)
    take_all_for_large(monkeypatch)
    np.testing.assert_equal(run(keep_data_on_device=False), wanted)
    np.testing.assert_equal(run(on_host), wanted)
    assert not [x for x in threading.enumerate() if x.name.startswith("layers-")]


@pytest.mark.long
def test_a_callback_may_change_the_data(h):
    def run(kind):
        data = kind(IMAGES.copy(), LABELS, augment=True)
        changes = [
            lambda: data.images.__setitem__(..., data.images[::-1].copy()),
            lambda: setattr(data, "labels", data.labels[::-1]),
            lambda: setattr(data, "augment", ()),
            lambda: setattr(data, "mean", [0.1, 0.9]),
            lambda: None,
        ]
        return trained(data, 5, 11, callbacks=[lambda history: changes.pop(0)()])

    np.testing.assert_equal(run(Dataset), run(on_host(Dataset)))


def test_a_subclass_makes_its_own_batches(cpu):
    class Blank(Dataset):
        def batches(self, *arguments, **options):
            return super().batches(*arguments, **options).map(lambda xy: (0 * xy[0], xy[1]))

    assert not layers.predict(layers.Flatten(), Blank(IMAGES, LABELS)).any()
    weights = [trained(Blank(IMAGES, LABELS), epochs, 22)[1] for epochs in (1, 2)]
    np.testing.assert_array_equal(*weights)


@pytest.mark.long_on_fake_gpu
def test_predict_sees_what_preprocess_gives(h):
    data = Dataset(IMAGES, LABELS, augment=True)
    np.testing.assert_array_equal(
        layers.predict(layers.Identity(), data), next(data.batches(22))[0]
    )


def calls_of_last_epoch(fake_gpu, steps, **options):
    counts = []
    data = Dataset(np.resize(IMAGES, (2 * steps, 2, 8, 8)), np.arange(2 * steps) % 3, augment=True)
    with cw.Handler("cuda"):
        trained(data, 3, 2, callbacks=[lambda _: counts.append(fake_gpu.calls.copy())], **options)
    return counts[-1] - counts[-2]


@pytest.mark.long
@pytest.mark.parametrize(("stays", "uploads"), [(True, 0), (False, 3)])
def test_the_driver_calls_of_a_step(fake_gpu, monkeypatch, stays, uploads):
    monkeypatch.setattr(layers.training.progress, "_SECONDS_BETWEEN_READS", np.inf)
    few, more = (calls_of_last_epoch(fake_gpu, n, keep_data_on_device=stays) for n in (30, 40))
    each = {name: count / 10 for name, count in (more - few).items()}
    assert each.pop("cuMemcpyHtoDAsync", 0) == uploads
    assert each == {"cuGraphLaunch": 1, "cuCtxSetCurrent": 1 + uploads}


class Wide(layers.Layer):
    """Needs much memory in one mode, and none in the other."""

    def __init__(self, rows, in_training):
        super().__init__()
        self.rows, self.in_training = rows, in_training

    def forward(self, x):
        if self.training != self.in_training:
            return x
        wide = x[:, None] * cw.ones((self.rows, 1))
        return (wide @ cw.eye(x.shape[1]))[:, 0]


@pytest.mark.long
@pytest.mark.parametrize("needed_by", ["the step", "validation", "a callback"])
def test_data_on_the_gpu_gives_way(fake_gpu, monkeypatch, needed_by):
    inputs = np.random.default_rng(0).standard_normal((4096, 128), np.float32)
    data, held = Arrays(inputs, np.arange(4096) % 3), []
    release = layers.training.feeder.Feeder.release

    def noting(feeder):
        held.append(feeder._resident is not None)
        release(feeder)

    def run(limit, **options):
        with cw.Handler("cuda", memory_limit=limit) as h:
            if needed_by == "validation":
                options["validation"] = Arrays(inputs[:512], data.targets[:512])
            if needed_by == "a callback":
                options["callbacks"] = [lambda _: h.allocate(5 << 20)]
            first = Wide(24, in_training=needed_by != "validation")
            return trained(data, 2, 512, first, **options), h.memory_stats().peak

    wanted, peak = run(None, keep_data_on_device=False)
    monkeypatch.setattr(layers.training.feeder.Feeder, "release", noting)
    np.testing.assert_equal(run(peak + inputs.nbytes // 4)[0], wanted)
    assert any(held)


@pytest.mark.long
def test_the_data_leaves_the_gpu_when_fit_returns(fake_gpu):
    data = Arrays(np.ones((4096, 128), np.float32), np.arange(4096) % 3)
    with cw.Handler("cuda") as h:
        trained(data, 1, 256)
        assert h.memory_stats().in_use < data.inputs.nbytes < h.memory_stats().peak


@pytest.mark.long_on_fake_gpu
def test_a_metric_may_write_to_the_data(h):
    def run(kind):
        data = kind(IMAGES.astype(np.float32) / 255, LABELS)

        def blanking(outputs, targets):
            data.inputs[...] = 0
            return outputs.mean()

        validation = Arrays(data.inputs.copy(), LABELS)
        return trained(data, 2, 22, validation=validation, metrics={"mean": blanking})

    np.testing.assert_equal(run(Arrays), run(on_host(Arrays)))


@pytest.mark.long_on_fake_gpu
def test_a_hook_may_write_to_the_data(h):
    def run(kind):
        data = kind(IMAGES.astype(np.float32) / 255, LABELS)

        def blanking(layer, inputs, output):
            if len(output) == 3:  # the validation's batch
                data.inputs[...] = 0

        (first := layers.Identity()).register_forward_hook(blanking)
        validation = Arrays(data.inputs[:3].copy(), LABELS[:3])
        return trained(data, 2, 22, first, validation=validation)

    np.testing.assert_equal(run(Arrays), run(on_host(Arrays)))


@pytest.mark.long
def test_what_is_left_of_a_generator_is_not_taken_for_the_validation(fake_gpu):
    inputs, sizes = IMAGES.astype(np.float32), [1, 1 << 60, 1, 1]

    def greedy(outputs, targets):
        cw.current_handler().allocate(sizes.pop(0))
        return outputs.mean()

    validation = ((inputs, LABELS) for _ in range(4))
    with cw.Handler("cuda"), pytest.raises(cw.OutOfMemoryError):
        trained(Arrays(inputs, LABELS), 1, 22, validation=validation, metrics={"mean": greedy})
