"""CIFAR's binary files."""

import numpy as np
import pytest
from PIL import Image

from layers.data import DataError, load

PIXELS = np.random.default_rng(0).integers(0, 256, (10, 3, 32, 32), np.uint8)
LABELS = np.arange(10, dtype=np.uint8) % 2


def records(*labels):
    return np.column_stack([*labels, PIXELS.reshape(10, -1)]).tobytes()


@pytest.fixture
def cifar10(tmp_path):
    for name in ("data_batch_1.bin", "data_batch_2.bin", "test_batch.bin"):
        (tmp_path / name).write_bytes(records(LABELS))
    return tmp_path


def test_cifar10(cifar10):
    assert len(load(cifar10)[0].classes) == 10
    (cifar10 / "batches.meta.txt").write_bytes(b"\xef\xbb\xbfairplane\r\nautomobile\r\n\r\n")
    train, test = load(cifar10)
    assert (len(train), train.classes) == (20, ["airplane", "automobile"])
    assert np.array_equal(test.images, PIXELS) and np.array_equal(test.labels, LABELS)


def test_cifar100_has_the_fine_labels(tmp_path):
    for name in ("train.bin", "test.bin"):
        (tmp_path / name).write_bytes(records(LABELS, LABELS + 50))
    train, _ = load(tmp_path)
    assert np.array_equal(train.images, PIXELS) and np.array_equal(train.labels, LABELS + 50)
    assert len(train.classes) == 100


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("data_batch_2.bin", records(LABELS)[:-1], r"data_batch_2\.bin is damaged"),
        ("test_batch.bin", records(LABELS + 9), r"test_batch\.bin has the label 10"),
        ("data_batch_4.bin", records(LABELS), r"not data_batch_3\.bin"),
        ("batches.meta.txt", b"title\n" + b"name\n" * 10, "11 names for 10 classes"),
    ],
    ids=["short", "label", "gap", "names"],
)
def test_damaged_cifar(cifar10, name, content, words):
    (cifar10 / name).write_bytes(content)
    with pytest.raises(DataError, match=words):
        load(cifar10)


def test_cifar_pickles_are_refused(tmp_path):
    (tmp_path / "data_batch_1").touch()
    with pytest.raises(DataError, match="binary version"):
        load(tmp_path)


def test_colour_arrays_become_grey(cifar10):
    grey = Image.fromarray(PIXELS[0].transpose(1, 2, 0)).convert("L")
    np.testing.assert_array_equal(load(cifar10, channels=1)[0].images[0, 0], grey)
