"""Sizes that follow from the data, running out of memory, and runs of the first release."""

import json
import signal
from contextlib import redirect_stderr
from io import StringIO

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

import cudnnwrap as cw
import layers
from layers.cli import runs
from layers.data import Dataset, images
from layers.training import resuming
from tests.layers.cli.test_command_outputs import command, epochs_in
from tests.layers.data.test_folders import write
from tests.reliability.children import cap_memory, in_child


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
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
    assert np.array_equal(runs.Trained.open(tmp_path).net[9].weight.numpy(), net[9].weight.numpy())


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


def as_first_release(checkpoint, **changes):
    """Without the keys that were added since."""
    with safetensors.safe_open(checkpoint, "np") as file:
        metadata = file.metadata()
    extra = json.loads(metadata["cudnnwrap.extra"]) | changes
    del extra["checksum_is_whole"]
    for name in ("depth", "splits") if "options" in extra else ():
        del extra["options"][name]
    metadata["cudnnwrap.extra"] = json.dumps(extra)
    safetensors.numpy.save_file(safetensors.numpy.load_file(checkpoint), checkpoint, metadata)


@pytest.mark.long
def test_a_run_keeps_its_depth_and_classes(tmp_path):
    rng = np.random.default_rng(0)
    for path in write(tmp_path / "data", "a/x", "a/y", "b/x", "b/y", count=3).rglob("*.png"):
        Image.fromarray(rng.integers(0, 4096, (8, 8), np.uint16)).save(path)
    assert command("train --data data --splits none --epochs 1 --out old --depth 8") == 0
    as_first_release("old/model.safetensors")
    assert command("train --resume old --epochs 2") == 0 and epochs_in("old/metrics.json") == 2
    assert command("train --data data --splits none --epochs 1 --out new --weights old") == 0
    with cw.Handler("cpu"):
        old, new = (runs.Trained.open(tmp_path / name).batch_of(path) for name in ("old", "new"))
    assert len(np.unique(old)) <= 17 and len(np.unique(new)) > 60


@pytest.mark.long
@pytest.mark.parametrize("data", ["folders", "set.npz"])
def test_a_run_of_the_first_release_keeps_its_splits(tmp_path, data):
    write(tmp_path / "folders", "train/a", "train/b", "val/a", "dev/b", mode="L")
    x, y = np.zeros((10, 8, 8), np.uint8), [0, 1] * 5
    np.savez("set.npz", x_train=x, y_train=y, x_val=x, y_val=y, x_dev=x, y_dev=y)
    assert command(f"train --data {data} --splits train val --epochs 1 --out run") == 0
    as_first_release("run/model.safetensors")
    assert command("train --resume run") == 0


@pytest.mark.long
def test_a_run_of_the_first_release_goes_on_with_the_masks_that_it_had(tmp_path):
    write(tmp_path / "data", "ill/images", "well", mode="L")
    write(tmp_path / "data", "ill/more", count=1, mode="L")
    assert command("train --data data --epochs 1 --out run") == 0
    as_first_release("run/model.safetensors")
    (tmp_path / "data/ill/more").rename(tmp_path / "data/ill/masks")
    assert command("train --resume run") == 0


def fit(train, **options):
    net = layers.Sequential(layers.Flatten(), layers.Linear(train.images[0].size, 2))
    options |= {"checkpoint": "model.safetensors", "progress": False}
    return layers.fit(net, layers.SGD(net.parameters(), lr=0.1), train, **options)


@pytest.mark.parametrize("source", ["files", "array"])
def test_resuming_compares_every_streamed_picture(cpu, tmp_path, monkeypatch, source):
    monkeypatch.setattr(images, "HELD_BYTES", 0)
    monkeypatch.setattr(images, "_SAMPLE_COUNT", 1)
    data = write(tmp_path / "data", "a", "b", count=3)
    if source == "array":
        np.savez(data := "set.npz", x=np.zeros((6, 8, 8, 3), np.uint8), y=[0, 1] * 3)
    train, _ = layers.data.load(data, size=4)
    fit(train)
    for number, picture in enumerate(sources := train.images.sources):
        before = np.copy(picture) if source == "array" else picture
        sources[number] = 1 if source == "array" else sources[number - 1]
        with pytest.raises(layers.StateMismatchError, match="pictures_checksum"):
            fit(train, resume=True)
        sources[number] = before
    assert len(fit(train, epochs=2, resume=True).loss) == 2


def test_the_checksum_sees_one_pixel_in_516_mib():
    train = Dataset(np.zeros((516, 1, 1024, 1024), np.uint8), [0] * 516, mean=0, std=1)
    before = train.checksum()
    train.images[np.setdiff1d(range(516), images.sample_of(516))[-1], 0, 5, 5] = 1
    assert train.checksum() != before


def test_a_checksum_of_the_first_release_is_of_a_sample(cpu, monkeypatch):
    monkeypatch.setattr(resuming, "_FIRST_RELEASE_SUMMED_BYTES", 0)
    pixels = np.arange(1200).astype(np.uint8).reshape(300, 1, 2, 2)
    fit(train := Dataset(pixels, [0, 1] * 150))
    as_first_release("model.safetensors", pictures_checksum=1099256738)
    assert len(fit(train, epochs=2, resume=True).loss) == 2
