"""Sizes that follow from the data, running out of memory, and SIGTERM."""

import signal
from contextlib import redirect_stderr
from io import StringIO

import numpy as np
import pytest

import cudnnwrap as cw
import layers
from layers.cli import runs
from tests.layers.cli.commands import command
from tests.layers.data.picture_files import write
from tests.reliability.children import cap_memory, in_child


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def weights_in(net):
    return sum(weight.size for weight in net.parameters())


@pytest.mark.parametrize("shape", [(3, 512, 512), (1, 224, 224), (3, 4, 8192), (3, 8192, 8192)])
def test_cnn_stays_small_for_large_pictures(cpu, shape):
    assert weights_in(layers.models.cnn(shape, 2)) < 600_000


@pytest.mark.long
def test_cnn_pools_any_size(h):
    assert layers.models.cnn((1, 130, 141), 2)(cw.zeros((2, 1, 130, 141))).shape == (2, 2)


@pytest.mark.long
def test_a_run_on_large_pictures_is_small(tmp_path):
    write(tmp_path / "data", "a", "b", count=10, size=(512, 512))
    assert command("train --data data --epochs 1 --out run") == 0
    assert (tmp_path / "run/model.safetensors").stat().st_size < 8 << 20
    assert layers.load("run/model.safetensors")["batch_size"] == 8
    assert command("predict run data/a/0.png") == command("inspect run data/a/0.png") == 0


@pytest.mark.parametrize("pool", [False, True])
def test_a_stored_cnn_loads_whole(cpu, tmp_path, pool):
    net = layers.models.cnn((1, 132, 132), 2, dropout=0.25, pool=pool)
    extra = {"options": {"model": "cnn"}, "shape": [1, 132, 132], "classes": ["a", "b"]}
    layers.save("model.safetensors", net, extra=extra | {"preprocessing": {}})
    assert net[9].weight.shape == (128, 64 * (8 if pool else 33) ** 2)
    assert np.array_equal(
        runs.TrainedRun.open(tmp_path).net[9].weight.numpy(), net[9].weight.numpy()
    )


def test_five_ids_are_five_classes():
    ids = [3, 70, 999, 52_000, 1_000_000]
    np.savez("set.npz", x=np.zeros((10, 8, 8), np.uint8), y=ids * 2)
    assert command("train --data set.npz --epochs 1 --out run") == 0
    assert command("train --resume run --epochs 2") == 0
    assert layers.load("run/model.safetensors")["classes"] == list(map(str, ids))


def test_running_out_of_memory_gets_one_line(tmp_path):
    write(tmp_path / "data", "a", "b")

    def capped():
        cap_memory(1 << 30)
        with redirect_stderr(printed := StringIO()):
            return command("train --data data --size 8192"), printed.getvalue()

    status, printed = in_child(capped)
    assert status == 1 and printed.count("\n") == 1
    assert "8192 x 8192" in printed and "--size" in printed


def test_any_other_allocation_that_fails_gets_one_line(monkeypatch, capsys):
    monkeypatch.setattr(runs, "build", lambda *_: np.empty(1 << 60, np.uint8))
    assert command("train") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "1.00 EiB" in line and "--batch-size" in line


def test_sigterm_says_how_to_go_on(tmp_path, monkeypatch, capsys):
    write(tmp_path / "data", "a", "b", mode="L")
    with monkeypatch.context() as patch:
        advance = layers.training.progress.Progress.advance
        patch.setattr(
            layers.training.progress.Progress,
            "advance",
            lambda *arguments: signal.raise_signal(signal.SIGTERM) or advance(*arguments),
        )
        assert command("train --data data --epochs 1 --out run") == 143
    assert "To go on: cudnnwrap train --resume run" in capsys.readouterr().err
    assert command("train --resume run") == 0
