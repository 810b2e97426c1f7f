"""Pictures of more than 8 bits keep their levels."""

import json

import numpy as np
import pytest
from PIL import Image

from layers.data import DataError, images, load, preprocess
from tests.layers.data.picture_files import everything, write

LEVELS = np.arange(4096, dtype=np.uint16).reshape(64, 64)


@pytest.fixture
def scans(tmp_path):
    for folder in ("train/a", "train/b", "test/a"):
        (tmp_path / folder).mkdir(parents=True)
        Image.fromarray(LEVELS).save(tmp_path / folder / "0.png")
    return tmp_path


@pytest.mark.parametrize("max_bytes", [0, 1 << 20])
@pytest.mark.parametrize(
    "options", [{}, {"size": 64, "channels": 3, "mean": [0.4] * 3, "std": [0.2] * 3}]
)
def test_all_levels_stay(scans, options, max_bytes, monkeypatch):
    monkeypatch.setattr(images, "MAX_BYTES_IN_MEMORY", max_bytes)
    train, test = load(scans, **options)
    np.testing.assert_array_equal(train.images[0][-1], LEVELS, strict=True)
    stored = json.loads(json.dumps(train.preprocessing))
    assert stored["depth"] == 16 and len(np.unique(everything(test))) == 4096
    np.testing.assert_array_equal(preprocess(scans / "test/a/0.png", **stored), everything(test)[0])


def test_preprocessing_without_a_depth_keeps_8_bits(scans):
    stored = {"size": [64, 64], "channels": 1, "mean": [0.5], "std": [0.25]}
    train, _ = load(scans, **stored)
    assert train.preprocessing == stored and len(np.unique(train.images)) == 17
    assert len(np.unique(preprocess(scans / "test/a/0.png", **stored))) == 17
    assert len(np.unique(preprocess(scans / "test/a/0.png"))) == 4096


def test_one_deep_picture_among_others(tmp_path, monkeypatch):
    write(tmp_path, "train/a", "train/b", "test/a", size=(64, 64), count=6)
    plain = load(tmp_path)[0].images
    Image.fromarray(LEVELS).save(tmp_path / "test/a/1.png")
    train, test = load(tmp_path)
    assert np.array_equal(train.images, plain * np.uint16(257)) and (test.images[1] == LEVELS).all()
    monkeypatch.setattr(images, "MAX_BYTES_IN_MEMORY", 0)
    monkeypatch.setattr(images, "_PROBE_COUNT", 1)
    with pytest.raises(DataError, match=r"1\.png has more than 8 bits.*depth=16"):
        everything(load(tmp_path)[1])


@pytest.mark.parametrize("given", [LEVELS, LEVELS.astype(">i2"), LEVELS / 65535])
def test_deep_arrays(tmp_path, given):
    x, dark = np.stack([given] * 2), np.stack([given * (LEVELS < 200)] * 2)
    np.savez(tmp_path / "set.npz", x=x, y=[0, 1], x_test=dark, y_test=[0, 1])
    train, test = load(tmp_path)
    assert (train.images == LEVELS).all() and (test.images == LEVELS * (LEVELS < 200)).all()
    assert (everything(train).mean(), everything(train).std()) == pytest.approx((0, 1), abs=1e-4)
    assert (load(tmp_path, depth=8)[0].images == np.rint(LEVELS / 257)).all()


@pytest.mark.parametrize("before", [1, 3, 4])
@pytest.mark.parametrize("after", [1, 3, 4])
def test_deep_arrays_are_converted_like_others(tmp_path, before, after):
    ramp = np.linspace(60, 200, 100).reshape(10, 10)
    x = np.stack([[ramp, ramp.T, ramp[::-1], ramp][:before]] * 4).astype(np.uint16)
    results = []
    for scale in (1, 257):
        np.savez(tmp_path / "set.npz", x=x * scale, y=[0, 1] * 2)
        results.append(load(tmp_path, size=(4, 6), channels=after)[0].images / scale)
    np.testing.assert_allclose(*results, atol=3)
