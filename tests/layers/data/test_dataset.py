"""Batches: their samples, skipping and augmentation."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import layers
from layers.data import Dataset


@given(count=st.integers(1, 40), size=st.integers(1, 12))
def test_batches_hold_every_sample_once(count, size):
    data = Dataset(np.zeros((count, 1, 1, 1), np.uint8), np.arange(count))
    batches = [labels for _, labels in data.batches(size, np.random.default_rng(0))]
    assert sorted(np.concatenate(batches)) == list(range(count))
    assert len(batches) == data.batch_count(size)
    assert all(min(2, size, count) <= len(batch) <= size + (size > 1) for batch in batches)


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
