"""Labels that are numbers: when they keep their values, and when they are ids."""

import numpy as np
import pytest

from layers.data import DataError, Dataset, load
from tests.layers.data.npz_files import LABELS, PIXELS, archive
from tests.layers.data.picture_files import write


def test_names_for_each_image_are_no_classes(tmp_path):
    with pytest.raises(DataError, match="a name for each image"):
        load(archive(tmp_path, "x y", label_names=["b"] * 5 + ["a"] * 5))


@pytest.mark.parametrize(
    "ids", [[3, 70, 999, 52_000, 1_000_000], [10, 20, 30, 40, 50], [0, 1, 2, 3, 2**62]]
)
def test_sparse_labels_are_ids(tmp_path, ids):
    labels = np.array(ids * 2)
    train, test = load(archive(tmp_path, "x x_test", y=labels, y_test=labels[::-1]))
    assert train.classes == list(map(str, ids)) and test.labels.tolist() == [4, 3, 2, 1, 0] * 2
    some = archive(tmp_path, "x", y=[ids[1], ids[3]] * 5)
    assert load(some, classes=train.classes)[1].labels.tolist() == [1, 3]


def test_labels_keep_their_numbers_if_most_are_used_or_classes_are_given(tmp_path):
    assert load(archive(tmp_path, "x", y=LABELS + 1))[1].labels.tolist() == [1, 2]
    path = archive(tmp_path, "x", y=LABELS * 500)
    assert load(path, classes=range(1000))[1].labels.tolist() == [0, 500]


@pytest.mark.parametrize("classes", [["1", "2", "3"], ["1", "2", "300"]])
def test_classes_that_are_named_by_numbers_keep_their_labels(tmp_path, classes):
    folders = write(tmp_path / "some", *classes[1:])
    for path in (folders, archive(tmp_path, "x", y=classes[1:] * 5)):
        assert load(path, classes=classes)[1].labels.tolist() == [1, 2]


def test_labels_index_names_that_are_dense_numbers(tmp_path):
    path = archive(tmp_path, "x", y=LABELS + 1, classes=["1", "2", "3"])
    assert load(path)[1].labels.tolist() == [1, 2]


def test_a_dataset_makes_no_million_classes():
    with pytest.raises(DataError, match="2 different labels go up to 1,000,000"):
        Dataset(PIXELS[:, None], LABELS * 1_000_000)
