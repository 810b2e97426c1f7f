"""The arrays of an .npz archive."""

import numpy as np
import pytest

from layers.data import DataError, errors, load

PIXELS = np.random.default_rng(0).integers(0, 256, (10, 3, 32, 32), np.uint8)
LAST = PIXELS.transpose(0, 2, 3, 1)
LABELS = np.arange(10, dtype=np.uint8) % 2


@pytest.fixture
def archive(tmp_path):
    def save(**arrays):
        np.savez(tmp_path / "set.npz", **arrays)
        return tmp_path / "set.npz"

    return save


@pytest.mark.parametrize(
    ("names", "images", "labels"),
    [
        ("x_train y_train x_test y_test", LAST, LABELS[:, None]),
        ("X_train Y_train X_val Y_val", PIXELS, np.eye(2)[LABELS]),
        ("train_images train_labels test_images test_labels", LAST / 255, LABELS.astype(float)),
        ("trainX trainY testX testY", LAST.astype(np.float32), np.array(["a", "b"])[LABELS]),
        ("train_data train_targets valid_data valid_targets", LAST.astype(int), LABELS == 1),
    ],
)
def test_npz_as_people_have_it(archive, names, images, labels):
    path = archive(**dict(zip(names.split(), [images, labels, images[1:], labels[1:]])))
    train, test = load(path)
    assert np.array_equal(train.images, PIXELS) and np.array_equal(test.labels, LABELS[1:])


def test_npz_without_a_test_set(archive):
    train, test = load(archive(images=PIXELS[:, 0], labels=LABELS, classes=["no", "yes"]).parent)
    assert (train.images.shape, test.labels.tolist()) == ((8, 1, 32, 32), [0, 1])
    assert train.classes == ["no", "yes"]


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"a": LAST, "b": LABELS}, r"\['a', 'b'\]; expected x_train"),
        ({"x": LAST}, "no labels for x"),
        ({"x": LAST, "images": LAST, "y": LABELS}, "mean the same"),
        ({"x": LAST, "y": LABELS.astype(object)}, "set.npz.*allow_pickle"),
        ({"x": LAST, "y": LABELS[1:]}, "10 images, and y 9"),
        ({"x": LAST, "y": LABELS / 2}, "whole number"),
        ({"x": LAST, "y": LABELS - 1.0}, "label -1"),
        ({"x": LAST, "y": np.arange(10)}, "no class has two"),
        ({"x": LAST / 127 - 1, "y": LABELS}, "values from -1"),
        ({"x": LAST * np.nan, "y": LABELS}, "values from nan"),
        ({"x": LAST[:, :3], "y": LABELS}, "first or last"),
        ({"x": LAST.reshape(10, -1), "y": LABELS}, r"\(10, 3072\)"),
        ({"x": LAST, "y": LABELS, "x_test": LAST[:, :9], "y_test": LABELS}, "give size="),
    ],
)
def test_an_unclear_npz_is_explained(archive, arrays, words):
    with pytest.raises(DataError, match=words):
        load(archive(**arrays))


def test_a_damaged_or_huge_npz_is_named(archive, monkeypatch):
    path = archive(x=LAST, y=LABELS)
    monkeypatch.setattr(errors, "MAX_FILE_BYTES", 1000)
    with pytest.raises(DataError, match=r"set\.npz holds .* limit"):
        load(path)
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(DataError, match=r"set\.npz is damaged"):
        load(path)
