"""Faults that libraries of this kind have had: on every device, plain and jitted."""

import gc
import subprocess
import sys
import types

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

import cudnnwrap as cw
import layers
from tests.reference import sample
from tests.steps import training_step


@pytest.fixture(params=["plain", "jitted"])
def run(request, h):
    return cw.jit if request.param == "jitted" else lambda function: function


def with_gradient(run, function, array):
    x = cw.Variable(np.asarray(array, np.float32))

    def both():
        y = function(x)
        (y * np.arange(1, y.size + 1, dtype=np.float32).reshape(y.shape)).sum().backward()
        return y

    return run(both)().numpy(), x.grad.numpy()


def test_ties(run):
    _, gradient = with_gradient(run, lambda x: cw.max_pool2d(x, 2), np.ones((1, 1, 2, 2)))
    assert gradient.ravel().tolist() == [1, 0, 0, 0]


def test_edge_windows(run):
    x = -np.arange(25).reshape(1, 1, 5, 5)
    y, _ = with_gradient(run, lambda x: cw.max_pool2d(x, 2, 2, 1, ceil_mode=True), x)
    assert (-y[0, 0]).tolist() == [[0, 1, 3], [5, 6, 8], [15, 16, 18]]


def test_too_few_values(run):
    norm = layers.BatchNorm2d(3)
    with pytest.raises(ValueError, match="more than one value"):
        run(norm)(np.ones((1, 3, 1, 1), np.float32))
    assert not norm.running_mean.numpy().any() and norm.num_batches_tracked.item() == 0


def test_cancellation(run):
    y, gradient = with_gradient(
        run, layers.BatchNorm2d(1), np.reshape([99999, 100001], (2, 1, 1, 1))
    )
    assert y.ravel() == pytest.approx([-1, 1], abs=1e-4) and np.isfinite(gradient).all()


def test_masked_logits(run):
    loss, gradient = with_gradient(run, lambda x: cw.cross_entropy(x, [0]), [[0, -np.inf, 0]])
    assert loss == pytest.approx(np.log(2)) and gradient[0] == pytest.approx([-0.5, 0, 0.5])


def stepper(run, net, trainer):
    return run(training_step(net, trainer))


@pytest.mark.parametrize("bad", [3, -1])
def test_bad_index(run, bad):
    net, x = layers.Linear(2, 3), np.ones((2, 2), np.float32)
    step, before = stepper(run, net, layers.Adam(net.parameters())), net.weight.numpy()
    for _ in range(2):
        with pytest.raises(IndexError, match=f"label {bad} is out of range for 3 classes"):
            step(x, np.array([0, bad]))
        with pytest.raises(IndexError, match=f"label {bad} "):
            step(x, cw.tensor([0, bad])).item()
    np.testing.assert_array_equal(net.weight.numpy(), before)
    assert np.isfinite(step(x, cw.tensor([0, 2])).item())
    assert (net.weight.numpy() != before).all()


def test_a_bad_label_leaves_no_gradient_to_step_on(run):
    w = cw.Variable(np.zeros((1, 3), np.float32))

    @run
    def learn(labels):
        loss = cw.cross_entropy(w, labels)
        loss.backward()
        return loss

    with pytest.raises(IndexError, match="label 3"):
        learn(cw.tensor([3])).item()
    layers.Adam([w]).step()
    assert not w.numpy().any()


def test_silent_broadcast(run):
    with pytest.raises(ValueError, match=r"\(2, 1\).*\(2,\)"):
        run(cw.mse_loss)(np.ones((2, 1)), np.ones(2))


def test_changed_after_use(run):
    w = cw.Variable(3.0)

    @run
    def change_then_differentiate():
        y = w * w
        w.assign(5.0)
        y.backward()

    change_then_differentiate()
    assert (w.grad.item(), w.item()) == (6, 5)


def test_reused_outputs(run):
    total = run(lambda x: x.sum())
    assert [y.item() for y in [total(cw.tensor([n])) for n in (1.0, 2.0, 3.0)]] == [1, 2, 3]


def test_frozen_state(h):
    weights = []
    for run in (lambda function: function, cw.jit):
        cw.seed(0)
        net = layers.Linear(4, 3)
        trainer = layers.Adam(net.parameters(), lr=0.01)
        step, plans = stepper(run, net, trainer), set()
        for number in range(5):
            trainer.lr = 0.01 if number < 2 else 0.3
            step(sample((2, 4), np.float32, number), np.array([0, 2]))
            plans.add(getattr(step, "plan", None))
        weights.append(net.weight.numpy())
        assert len(plans) == 1
    np.testing.assert_allclose(*weights, atol=1e-6)


def test_frozen_randomness(run):
    drop = run(cw.dropout)
    assert len({drop(np.ones(64, np.float32)).numpy().tobytes() for _ in range(4)}) == 4


def test_strided_input(run, tmp_path):
    whole, double = np.arange(6, dtype=np.float32).reshape(2, 3), run(lambda x: cw.tensor(x) * 2)
    for array in (whole[::-1, ::-1], np.asfortranarray(whole), np.broadcast_to(whole[0], (2, 3))):
        np.testing.assert_array_equal(double(array).numpy(), array * 2)
        saved, loaded = layers.Linear(3, 2, bias=False), layers.Linear(3, 2, bias=False)
        saved.load_state_dict({"weight": array})
        layers.save(tmp_path / "net", saved)
        layers.load(tmp_path / "net", loaded)
        np.testing.assert_array_equal(loaded.weight.numpy(), array)


def test_half_precision(run):
    w = cw.Variable(np.ones(1, np.float16))
    step = run(layers.Adam([w]).step)
    for gradient in (0.001, 0):
        w.grad = [gradient]
        step()
    assert 0.99 < w.item() < 1


def test_changed_setting(run):
    cfg = types.SimpleNamespace(scale=2.0)
    scaled = run(lambda x: x * cfg.scale)
    assert [scaled(cw.tensor(1.0)).item() for _ in range(5)] == [2] * 5
    cfg.scale = 3.0
    assert scaled(cw.tensor(1.0)).item() == 3


@pytest.mark.parametrize("together", [False, True])
def test_two_trainers(run, together):
    generator, critic = cw.Variable(2.0), cw.Variable(3.0)
    forger, judge = layers.Adam([generator]), layers.Adam([critic])

    def forge():
        (generator * critic).backward()
        forger.step()

    def criticise():
        (critic * critic).backward()

    with pytest.raises(cw.StateError, match=r"zero_grad\(\).*inputs="):
        for part in [lambda: (forge(), criticise())] if together else [forge, criticise]:
            run(part)()
    if critic.grad is None:  # a failed recording leaves nothing behind
        run(forge)()
    judge.zero_grad()
    run(criticise)()
    assert critic.grad.item() == 6


def test_one_left_over(h):
    images = np.zeros((129, 1, 1, 1), np.uint8)
    images[77] = 129
    data = layers.data.Dataset(images, np.arange(129) % 2, mean=0, std=1 / 255)
    net = layers.Sequential(
        layers.BatchNorm2d(1, momentum=1), layers.Flatten(), layers.Linear(1, 2)
    )
    layers.fit(net, layers.Adam(net.parameters()), data, batch_size=128, progress=False)
    assert net[0].running_mean.item() == pytest.approx(1)


def resumable(steps, jitted, load=None, save=None):
    net = layers.Sequential(layers.Linear(4, 8), layers.Dropout(), layers.Linear(8, 3))
    trainer = layers.Adam(net.parameters())
    schedule = layers.OneCycleLR(trainer, 0.1, total_steps=6)
    step = stepper(cw.jit if jitted else lambda function: function, net, trainer)
    if load:
        layers.load(load, net, trainer, schedule)
    for number in steps:
        step(sample((2, 4), np.float32, number), np.array([0, 2]))
        schedule.step()
    layers.save(save, net, trainer, schedule)


@pytest.mark.parametrize("jitted", [False, True])
def test_resume(make_handler, device, jitted, tmp_path):
    unbroken, half, resumed = (str(tmp_path / name) for name in "abc")
    for steps, path in ((range(4), unbroken), (range(2), half)):
        with make_handler():
            resumable(steps, jitted, save=path)
    program = f"""
import contextlib, cudnnwrap as cw, tests.fake_gpu
from tests.layers.test_known_faults import resumable
hook = tests.fake_gpu.FakeGPU().installed() if {device == "fake_gpu"} else contextlib.nullcontext()
with hook, cw.Handler({"cpu" if device == "cpu" else "cuda"!r}, seed=99):
    resumable(range(2, 4), {jitted}, {half!r}, {resumed!r})
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    expected, actual = map(safetensors.numpy.load_file, (unbroken, resumed))
    np.testing.assert_equal(actual, expected)


@pytest.mark.parametrize("kind", [np.array, cw.Variable])
def test_stale_device_copy(run, kind):
    x = np.ones((1, 2), np.float32)
    w = kind(x)
    passed, closed_over = run(cw.linear), run(lambda x: cw.linear(x, w))
    for value in range(1, 7):
        w[:] = value
        assert passed(x, w).item() == closed_over(x).item() == 2 * value


def test_odd_counts(run):
    values = run(cw.normal)(3).numpy()
    assert values.shape == (3,) and np.isfinite(values).all()


def test_odd_counts_from_curand(h):
    three = cw.TensorDescriptor((3,))
    values = h.buffer([np.nan] * 3, three)
    h.curand.normal(three)(values)
    assert np.isfinite(values.read(three)).all()


def test_orientation(run, tmp_path):
    exif, upper = Image.Exif(), run(lambda x: x[0, :2].mean())
    exif[0x0112] = 6
    left_is_white = Image.fromarray(np.uint8([[255, 255, 0, 0]] * 2))
    left_is_white.save(tmp_path / "turned.jpg", exif=exif, quality=100)
    for read in (cw.from_image, layers.data.preprocess):
        picture = read(tmp_path / "turned.jpg")
        assert picture.shape == (1, 4, 2) and upper(picture).item() > 0.95


def test_image_modes(run, tmp_path):
    Image.fromarray(np.uint16([[0, 32768, 65535]])).save(tmp_path / "deep.png")
    for read in (cw.from_image, layers.data.preprocess):
        values = run(cw.ravel)(read(tmp_path / "deep.png"))
        assert values.tolist() == pytest.approx([0, 0.5, 1], abs=1 / 255)


def test_flat_images(run):
    times_zero = run(lambda x: x * 0)
    for draw in (cw.to_image, lambda x: cw.to_images(x)[0][0]):
        flat, with_nan = (
            np.asarray(draw(times_zero(cw.tensor([[1, last]]))).convert("RGB"))[0].tolist()
            for last in (1.0, np.nan)
        )
        assert flat[0] == flat[1] == with_nan[0] != with_nan[1] == [255, 0, 255]


def test_cycles(run, h):
    net = layers.Sequential(layers.Linear(4, 8), layers.ReLU(), layers.Linear(8, 3))
    step, in_use = stepper(run, net, layers.Adam(net.parameters())), []
    gc.disable()
    try:
        for _ in range(100):
            step(np.ones((2, 4), np.float32), np.array([0, 2]))
            in_use.append(h.memory_stats().in_use)
    finally:
        gc.enable()
    assert len(set(in_use[2:])) == 1
