"""The command removes and replaces only what its run wrote."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

from layers.files.outputs import MANIFEST
from tests.layers.cli.commands import command, epochs_in

PICTURE = "maps/a/000-12-30.png"
SHEET = Path("run/maps/000-12-30.png/000-0-Conv2d.png")


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def pictures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    for name in "ab":
        Path("maps", name).mkdir(parents=True)
        for number in range(5):
            pixels = rng.integers(0, 256, (8, 8), np.uint8)
            Image.fromarray(pixels).save(f"maps/{name}/000-12-3{number}.png")


@pytest.fixture
def run():
    assert command("train --data maps --epochs 1 --out run") == 0
    assert command(f"inspect run {PICTURE}") == 0
    return Path("run")


def test_pictures_named_like_feature_maps_stay():
    before = files("maps")
    for line in (
        "train --data maps --epochs 1 --out .",
        f"inspect . {PICTURE}",
        "train --resume . --epochs 2",
        "train --data maps --epochs 1 --out . --overwrite",
    ):
        assert command(line) == 0
        assert files("maps") == before


@pytest.mark.parametrize("how", ["--resume run", "--data maps --out run --overwrite"])
def test_changed_and_added_files_stay(run, how, capsys):
    (run / "metrics.json").write_text("my notes")
    (run / "filters.png").rename("mine.png")
    (run / "filters.png").symlink_to("../mine.png")
    copy = shutil.copy(SHEET, SHEET.with_name("000-0-Copy.png"))
    SHEET.write_bytes(b"retouched")
    kept = {x: x.read_bytes() for x in (run / "metrics.json", run / "filters.png", SHEET, copy)}
    assert command(f"train {how} --epochs 2") == 0
    assert set(SHEET.parent.iterdir()) == {SHEET, copy}
    assert epochs_in("run/metrics-2.json") == 2 and "metrics-2.json" in capsys.readouterr().err
    assert command(f"inspect run {PICTURE}") == 0
    assert {path: path.read_bytes() for path in kept} == kept


@pytest.mark.long
def test_inspect_replaces_only_its_own_runs_sheets(run):
    assert command("train --data maps --epochs 1 --out other --seed 1") == 0
    assert command(f"inspect run {PICTURE} --out sheets") == 0
    first = files("sheets")
    assert command("inspect run maps/b/000-12-30.png --out sheets") == 0
    second = files("sheets")
    assert second.keys() == first.keys() and second != first
    assert command(f"inspect other {PICTURE} --out sheets") == 0
    assert second.items() < files("sheets").items()


def test_overwrite_spares_weights_from_elsewhere(run, capsys):
    Path("download").mkdir()
    safetensors.numpy.save_file({"w": np.ones(2)}, "download/model.safetensors")
    Path("link").mkdir()
    Path("link/model.safetensors").symlink_to("../run/model.safetensors")
    before = files(".")
    for out, words in [("download", "not written by"), ("link", "is a link")]:
        assert command(f"train --data maps --out {out} --overwrite") == 1
        assert words in capsys.readouterr().err
    assert files(".") == before


@pytest.mark.long
def test_a_moved_run_still_knows_its_files(run):
    run.rename("moved")
    assert command("train --resume moved --epochs 2") == 0
    assert epochs_in("moved/metrics.json") == 2 and not files("moved/maps")


@pytest.mark.parametrize("manifest", [None, "[1]"])
def test_a_run_without_a_sound_manifest_goes_on(run, manifest):
    for path in run.rglob(MANIFEST):
        path.unlink() if manifest is None else path.write_text(manifest)
    Image.new("RGB", (9, 9)).save(run / "filters.png")
    kept = {path: path.read_bytes() for path in (SHEET, run / "filters.png")}
    assert command("train --resume run --epochs 2") == command(f"inspect run {PICTURE}") == 0
    assert {path: path.read_bytes() for path in kept} == kept
    assert [path.name for path in run.glob("*-2.*")] == ["filters-2.png"]
    assert epochs_in("run/metrics.json") == 2
