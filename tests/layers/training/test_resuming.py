"""A run resumes only on the data that it began with."""

import numpy as np
import pytest

import layers
from layers.data import Dataset, images
from layers.training import resuming
from tests.layers.data.picture_files import write
from tests.layers.training.first_release import as_first_release
from tests.layers.training.small_run import run


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_run_does_not_resume_on_other_labels(cpu, data, tmp_path):
    run(data, checkpoint=tmp_path / "run", callbacks=[lambda _: True])
    data[0].labels[0] += 1
    with pytest.raises(layers.StateMismatchError, match="labels_checksum"):
        run(data, checkpoint=tmp_path / "run", resume=True)


def test_a_run_does_not_resume_on_other_pictures(cpu, data, tmp_path):
    run(data, checkpoint=tmp_path / "run", callbacks=[lambda _: True])
    data[0].images = data[0].images.copy()
    data[0].images[-1, 0, 0, 0] ^= 1
    with pytest.raises(layers.StateMismatchError, match="pictures_checksum"):
        run(data, checkpoint=tmp_path / "run", resume=True)


def fit(train, **options):
    net = layers.Sequential(layers.Flatten(), layers.Linear(train.images[0].size, 2))
    options |= {"checkpoint": "model.safetensors", "progress": False}
    return layers.fit(net, layers.SGD(net.parameters(), lr=0.1), train, **options)


@pytest.mark.parametrize("source", ["files", "array"])
def test_resuming_compares_every_streamed_picture(cpu, tmp_path, monkeypatch, source):
    monkeypatch.setattr(images, "MAX_BYTES_IN_MEMORY", 0)
    monkeypatch.setattr(images, "_SAMPLE_COUNT", 1)
    data = write(tmp_path / "data", "a", "b", count=3)
    if source == "array":
        np.savez(data := "set.npz", x=np.zeros((6, 8, 8, 3), np.uint8), y=[0, 1] * 3)
    train, _ = layers.data.load(data, size=4)
    fit(train)
    for number, picture in enumerate(sources := train.images.sources):
        before = np.copy(picture) if source == "array" else picture
        sources[number] = 1 if source == "array" else sources[number - 1]
        with pytest.raises(layers.StateMismatchError, match="pictures_checksum"):
            fit(train, resume=True)
        sources[number] = before
    assert len(fit(train, epochs=2, resume=True).loss) == 2


def test_the_checksum_sees_one_pixel_in_516_mib():
    train = Dataset(np.zeros((516, 1, 1024, 1024), np.uint8), [0] * 516, mean=0, std=1)
    before = train.checksum()
    train.images[np.setdiff1d(range(516), images.sample_indices(516))[-1], 0, 5, 5] = 1
    assert train.checksum() != before


def test_a_checksum_of_the_first_release_is_of_a_sample(cpu, monkeypatch):
    monkeypatch.setattr(resuming, "_FIRST_RELEASE_SUMMED_BYTES", 0)
    pixels = np.arange(1200).astype(np.uint8).reshape(300, 1, 2, 2)
    fit(train := Dataset(pixels, [0, 1] * 150))
    as_first_release("model.safetensors", pictures_checksum=1099256738)
    assert len(fit(train, epochs=2, resume=True).loss) == 2
