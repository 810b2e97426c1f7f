"""The command resumes runs of the first release."""

import numpy as np
import pytest
from PIL import Image

import cudnnwrap as cw
from layers.cli import runs
from tests.layers.cli.commands import command, epochs_in
from tests.layers.data.picture_files import write
from tests.layers.training.first_release import as_first_release


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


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
        old, new = (runs.TrainedRun.open(tmp_path / name).batch_of(path) for name in ("old", "new"))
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
