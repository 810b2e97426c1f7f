"""Callbacks, signals and resuming."""

import signal
import subprocess
import sys

import numpy as np
import pytest

import cudnnwrap as cw
import layers
from tests.layers.data.idx_files import write_folder
from tests.layers.nn.test_layers import state_of


@pytest.fixture
def data(tmp_path):
    return layers.data.load(write_folder(tmp_path / "data"), augment=True)


def run(data, seed=0, batch_size=16, **options):
    cw.seed(seed)
    net = layers.Sequential(
        *(layers.Conv2d(1, 2, 3), layers.BatchNorm2d(2), layers.Dropout(), layers.Flatten()),
        layers.Linear(72, 3),
    )
    trainer = layers.Adam(net.parameters())
    options = {"schedule": layers.OneCycleLR(trainer, 0.01, 50), "progress": False, **options}
    return net, layers.fit(net, trainer, data[0], 3, batch_size, data[1], **options)


@pytest.mark.parametrize(("steps", "name"), [(1, "SIGINT"), (4, "SIGTERM"), (6, "SIGINT")])
def test_a_stopped_run_resumes_as_if_unbroken(h, data, tmp_path, monkeypatch, steps, name):
    unbroken, whole = run(data)
    advance, count = layers.training.progress.Progress.advance, iter(range(1, 100))

    def interrupt(*arguments):
        if next(count) == steps:
            signal.raise_signal(signal.Signals[name])
        advance(*arguments)

    monkeypatch.setattr(layers.training.progress.Progress, "advance", interrupt)
    with pytest.raises(KeyboardInterrupt):
        run(data, checkpoint=tmp_path / "run")
    assert layers.load(tmp_path / "run")["epoch"]["batches"] > 0
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    resumed, history = run(data, seed=1, checkpoint=tmp_path / "run", resume=True)
    np.testing.assert_equal(state_of(resumed), state_of(unbroken))
    assert (history.loss, history.accuracy) == (whole.loss, whole.accuracy)


STOPPED = """
import multiprocessing, signal, sys, time
import numpy as np
import cudnnwrap as cw, layers

def stop(history):
    fork = multiprocessing.get_context("fork")
    ready = fork.Event()
    child = fork.Process(target=lambda: (ready.set(), time.sleep(60)))
    child.start(), ready.wait(), child.terminate(), child.join()
    print(child.exitcode)
    for _ in range(2):
        signal.raise_signal(signal.Signals[sys.argv[2]])

signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
with cw.Handler("cpu"):
    net = layers.Sequential(layers.Flatten(), layers.Linear(1, 2))
    data = layers.data.Dataset(np.uint8([0, 9]).reshape(2, 1, 1, 1), [0, 1])
    options = {"callbacks": [stop], "checkpoint": sys.argv[1], "progress": False, "jit": False}
    layers.fit(net, layers.SGD(net.parameters()), data, 9, **options)
"""


@pytest.mark.parametrize(
    ("name", "status"), [("SIGTERM", 143), pytest.param("SIGHUP", 129, marks=pytest.mark.long)]
)
def test_a_terminated_script_saves_and_exits_quietly(tmp_path, name, status):
    command = [sys.executable, "-Wignore", "-c", STOPPED, tmp_path / "run", name]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout, done.stderr) == (status, "-15\n", "")
    assert len(layers.load(tmp_path / "run")["history"]["loss"]) == 1


def test_the_programs_own_handler_stays(cpu, data):
    seen = []
    before = signal.signal(signal.SIGTERM, lambda number, frame: seen.append(number))
    try:
        run(data, callbacks=[lambda _: signal.raise_signal(signal.SIGTERM)])
    finally:
        signal.signal(signal.SIGTERM, before)
    assert seen == [signal.SIGTERM] * 3


def test_without_jit_tensors_can_be_read_and_the_result_is_the_same(cpu, data, monkeypatch):
    jitted, expected = run(data)
    forward, sizes = layers.Flatten.forward, []

    def reading(layer, x):
        sizes.append(len(x.detach().numpy()))
        return forward(layer, x)

    monkeypatch.setattr(layers.Flatten, "forward", reading)
    plain, history = run(data, jit=False)
    assert sum(sizes) == 3 * (len(data[0]) + len(data[1]))
    assert history.loss == pytest.approx(expected.loss, rel=1e-4)
    np.testing.assert_allclose(plain[4].weight.numpy(), jitted[4].weight.numpy(), atol=1e-4)


def test_a_callback_stops_the_run_and_its_checkpoint_is_guarded(cpu, data, tmp_path):
    path = tmp_path / "run"
    _, history = run(data, checkpoint=path, callbacks=[lambda h: h, lambda h: len(h.loss) == 2])
    assert len(history.loss) == 2 and layers.load(path)["preprocessing"] == data[0].preprocessing
    saved = path.read_bytes()
    for options, words in [
        ({}, "resume=True to go on"),
        ({"resume": True, "batch_size": 8}, "batch_size was 16, and is 8"),
        ({"resume": True, "schedule": None}, "scheduled was True"),
        ({"loss": "mse"}, "loss must be a function"),
        ({"callbacks": print}, "a list of functions"),
        ({"resume": False, "extra": {"x": object()}}, "JSON"),
        ({"resume": False, "loss": lambda y, _: y.sum() / 0}, "the loss became"),
    ]:
        with pytest.raises(cw.Error, match=words):
            run(data, checkpoint=path, **options)
    assert path.read_bytes() == saved
    assert run(data, checkpoint=path, resume=True)[1].loss[:2] == history.loss


def test_a_run_does_not_resume_on_other_labels(cpu, data, tmp_path):
    run(data, checkpoint=tmp_path / "run", callbacks=[lambda _: True])
    data[0].labels[0] += 1
    with pytest.raises(layers.StateMismatchError, match="labels_checksum"):
        run(data, checkpoint=tmp_path / "run", resume=True)


def test_a_run_does_not_resume_on_other_pictures(cpu, data, tmp_path):
    run(data, checkpoint=tmp_path / "run", callbacks=[lambda _: True])
    data[0].images = data[0].images.copy()
    data[0].images[-1, 0, 0, 0] ^= 1
    with pytest.raises(layers.StateMismatchError, match="pictures_checksum"):
        run(data, checkpoint=tmp_path / "run", resume=True)


def test_a_last_update_that_is_not_finite_raises(cpu, data):
    net = layers.Sequential(layers.Flatten(), layers.Linear(64, 3))
    with pytest.raises(cw.Error, match=r"1\.weight is not finite"):
        layers.fit(
            net, layers.SGD(net.parameters()), data[0], loss=lambda y, _: (y * 0).sum() ** 0.5
        )


def test_a_failed_validation_keeps_the_epoch(cpu, data, tmp_path):
    wrong = layers.data.Dataset(data[1].images, data[1].labels + 3)
    with pytest.raises(cw.ShapeError):
        run((data[0], wrong), checkpoint=tmp_path / "run")
    assert layers.load(tmp_path / "run")["epoch"]["samples"] == len(data[0])
    assert run(data, checkpoint=tmp_path / "run", resume=True)[1].loss == run(data)[1].loss


def test_accuracies_stand_at_their_epochs(cpu, data, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    run((data[0], None), checkpoint="~/run", callbacks=[lambda _: True])
    history = run(data, checkpoint="~/run", resume=True)[1]
    assert np.isnan(history.accuracy).tolist() == [True, False, False]
    assert (tmp_path / "run").exists()


def test_parts_that_do_not_belong_together_are_refused(cpu, data, tmp_path):
    lacking = layers.data.Dataset(data[1].images, data[1].labels % 2, ["0", "2"])
    with pytest.raises(cw.ArgumentError, match="'2' has label 2 in train and 1 in validation"):
        run((data[0], lacking))
    with pytest.raises(cw.ArgumentError, match="schedule made from this trainer"):
        run(data, schedule=layers.StepLR(layers.SGD([cw.Variable(1.0)]), 1))
    with pytest.raises(layers.CheckpointError, match="is a folder"):
        run(data, checkpoint=tmp_path, resume=False)


def test_a_history_plots_itself(tmp_path):
    pytest.importorskip("matplotlib")
    figure = layers.History([3, 2], [0.5, 0.75]).plot(tmp_path / "history.png")
    assert [list(axes.lines[0].get_ydata()) for axes in figure.axes] == [[3, 2], [0.5, 0.75]]
    assert (tmp_path / "history.png").read_bytes().startswith(b"\x89PNG")
