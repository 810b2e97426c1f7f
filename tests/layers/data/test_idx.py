"""IDX files, and the sample that comes in them."""

import gzip
import struct

import numpy as np
import pytest

import layers
from layers.data import DataError
from tests.layers.data.idx_files import encode

IMAGES = "train-images-idx3-ubyte"


def test_the_sample():
    train, test = layers.data.sample()
    assert (train.images.shape, test.images.shape) == ((4000, 1, 28, 28), (1000, 1, 28, 28))
    assert [train.classes[label] for label in train.labels[:2]] == ["Ankle boot", "T-shirt/top"]
    ((images, _),) = train.batches(4000)
    assert (images.mean(), images.std()) == pytest.approx((0, 1), abs=1e-4)
    assert (test.mean, test.std) == (train.mean, train.std)


@pytest.mark.parametrize(
    ("names", "pack"),
    [
        ([f"{IMAGES}.gz"], gzip.compress),
        ([f"{IMAGES}.gz"], bytes),
        ([IMAGES], gzip.compress),
        (["train-images.idx3-ubyte"], bytes),
        ([f"emnist-digits-{IMAGES}".upper()], bytes),
        ([IMAGES, f"{IMAGES}.gz", f"._{IMAGES}"], bytes),
    ],
)
def test_files_as_people_have_them(folder, names, pack):
    clean, data = layers.data.load(folder)[0], (folder / IMAGES).read_bytes()
    (folder / IMAGES).unlink()
    for name in names:
        (folder / name).write_bytes(pack(data))
    np.testing.assert_array_equal(layers.data.load(str(folder))[0].images, clean.images)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: data[:-1], "holds only 3,839"),
        (lambda data: data + b"x", "holds more"),
        (lambda data: data[:9], "damaged"),
        (lambda data: b"", "no IDX file"),
        (lambda data: b"<html>", "no IDX file"),
        (lambda data: gzip.compress(data)[:-20], "damaged"),
        (lambda data: data[:4] + struct.pack(">I", 2**32 - 1) + data[8:], "8 GiB"),
        (lambda data: encode(np.zeros((59, 8, 8), np.uint8)), r"\(59, 8, 8\).*\(60,\)"),
    ],
)
def test_a_damaged_file_is_named(folder, damage, words):
    (folder / IMAGES).write_bytes(damage((folder / IMAGES).read_bytes()))
    with pytest.raises(DataError, match=f"{IMAGES}.*{words}"):
        layers.data.load(folder)


def test_a_wrong_folder_is_explained(folder):
    (folder / f"other-{IMAGES}").touch()
    (folder / "empty").mkdir()
    for path, words in [
        (folder, "several sets"),
        (folder / "empty", f"expected {IMAGES}"),
        (folder / "absent", "does not exist"),
        (folder / IMAGES, "is a file"),
    ]:
        with pytest.raises(DataError, match=words):
            layers.data.load(path)
