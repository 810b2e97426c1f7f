"""The shape that a folder's pictures get, and streaming."""

import threading

import numpy as np
import pytest

from layers.data import DataError, images, load, prefetch
from tests.layers.data.picture_files import write


@pytest.fixture
def streamed(monkeypatch):
    monkeypatch.setattr(images, "MAX_BYTES_IN_MEMORY", 0)


@pytest.fixture
def decoded(monkeypatch):
    paths, decode = [], images.decode
    monkeypatch.setattr(images, "decode", lambda path: paths.append(path) or decode(path))
    return paths


@pytest.mark.parametrize(
    ("first", "second", "shape"),
    [
        ({"size": (6, 9), "mode": "L"}, {"size": (6, 9), "mode": "1"}, (1, 6, 9)),
        ({"size": (6, 9), "mode": "L"}, {"size": (20, 10)}, (3, 8, 8)),
        ({"size": (140, 600)}, {"size": (140, 600)}, (3, 128, 128)),
    ],
)
def test_the_shape_suits_the_pictures(tmp_path, first, second, shape):
    write(write(tmp_path, "a", count=2, **first), "b", count=2, **second)
    assert [data.images.shape[1:] for data in load(tmp_path)] == [shape, shape]


def test_streamed_images_equal_those_in_memory(tmp_path, request, monkeypatch):
    monkeypatch.chdir(write(tmp_path, "a", "b"))
    held = load(".", augment=True)[0]
    request.getfixturevalue("streamed")
    lazy = load(".", augment=True)[0]
    monkeypatch.chdir(tmp_path / "a")
    assert not isinstance(lazy.images, np.ndarray) and lazy.images.shape == held.images.shape
    for index in (0, -1, np.int64(2), slice(1, 7, 2), slice(0), np.array([5, 0, 5])):
        np.testing.assert_array_equal(lazy.images[index], held.images[index], strict=True)
    np.testing.assert_array_equal(list(lazy.images), held.images)
    one, other = (next(data.batches(8, np.random.default_rng(0)))[0] for data in (held, lazy))
    np.testing.assert_array_equal(one, other)


def test_streaming_decodes_only_what_it_needs(tmp_path, streamed, decoded, monkeypatch):
    monkeypatch.setattr(images, "_SAMPLE_COUNT", 3)
    train, _ = load(write(tmp_path, "a", "b", count=10), size=4, channels=3)
    assert len(decoded) == 3
    assert len(list(train.batches(4, np.random.default_rng(0), skip=3))) == 1
    assert len(decoded) == 3 + 4


def test_a_picture_that_breaks_later_is_named(tmp_path, streamed, cpu):
    train, _ = load(write(tmp_path, "train/a", "train/b", "test/a"))
    (tmp_path / "train/b/2.png").unlink()
    before = set(threading.enumerate())
    with pytest.raises(DataError, match=r"b/2\.png"):
        list(prefetch(train.batches(2), cpu))
    assert set(threading.enumerate()) <= before
