import gzip
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import layers
from layers.data import DataError, Dataset
from tests.layers.data.idx_files import encode, write_folder

IMAGES = "train-images-idx3-ubyte"


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path)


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


@given(count=st.integers(1, 40), size=st.integers(1, 12))
def test_batches_hold_every_sample_once(count, size):
    data = Dataset(np.zeros((count, 1, 1, 1), np.uint8), np.arange(count))
    batches = [labels for _, labels in data.batches(size, np.random.default_rng(0))]
    assert sorted(np.concatenate(batches)) == list(range(count))
    assert len(batches) == data.batch_count(size)
    assert all(min(2, size, count) <= len(batch) <= size + (size > 1) for batch in batches)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"size": 0}, "size must be"),
        ({"size": (3, 8, 8)}, "size must be"),
        ({"size": 10**6}, "to 8192"),
        ({"channels": 2}, "1, 3 or 4"),
        ({"mean": [0.1, 0.2, 0.3]}, "each channel of 1"),
        ({"mean": 127.5}, "by 255"),
        ({"std": 0}, "above 0"),
        ({"augment": "rotate"}, "flip"),
        ({"classes": ["a", "b"]}, "label 2"),
        ({"classes": "abc"}, "list of names"),
    ],
)
def test_a_bad_option_is_explained(folder, options, words):
    with pytest.raises(DataError, match=words):
        layers.data.load(folder, **options)


def shuffled(data, size, skip=0):
    return list(data.batches(size, np.random.default_rng(3), skip))


@pytest.mark.parametrize("augment", [False, True, "flip", ["crop"]])
@pytest.mark.parametrize("skip", [0, 2, 4])
def test_skipping_leaves_the_other_batches_as_they_were(folder, augment, skip):
    train, _ = layers.data.load(folder, augment=augment)
    np.testing.assert_equal(shuffled(train, 16, skip), shuffled(train, 16)[skip:])


def test_only_shuffled_training_batches_are_augmented(folder):
    plain, augmented = layers.data.load(folder), layers.data.load(folder, augment=True)
    assert not np.array_equal(shuffled(augmented[0], 60)[0][0], shuffled(plain[0], 60)[0][0])
    np.testing.assert_equal(list(augmented[0].batches(60)), list(plain[0].batches(60)))
    np.testing.assert_equal(shuffled(augmented[1], 60), shuffled(plain[1], 60))
    order = np.random.default_rng(3).permutation(60)
    np.testing.assert_equal(shuffled(plain[0], 60)[0][0], next(plain[0].batches(60))[0][order])


@pytest.mark.parametrize("augment", ["flip", "crop", True])
def test_augmentation_mirrors_and_shifts(augment):
    images = np.zeros((500, 1, 8, 16), np.uint8)
    images[:, 0, 3, 4] = 255
    ((batch, _),) = shuffled(Dataset(images, [0] * 500, mean=0, std=1, augment=augment), 500)
    rows, columns = ([3], [4]) if augment == "flip" else (range(2, 5), range(2, 7))
    columns = [*columns, *(15 - column for column in columns if augment != "crop")]
    _, _, *places = np.nonzero(batch)
    assert set(zip(*places)) == {(row, column) for row in rows for column in columns}
    assert len(places[0]) == 500
