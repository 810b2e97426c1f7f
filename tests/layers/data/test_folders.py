"""Folders of pictures: their classes, their test set and the files that count."""

import shutil
import unicodedata

import numpy as np
import pytest
from PIL import Image

from layers.data import DataError, images, load
from tests.layers.data.picture_files import write


def test_the_split_is_seeded_and_stratified(tmp_path):
    for name, count in [("many", 20), ("one", 1), ("two", 2)]:
        write(tmp_path, name, count=count, size=(count, 8))
    train, test = load(tmp_path)
    assert np.bincount(train.labels).tolist() == [16, 1, 1]
    assert np.bincount(test.labels).tolist() == [4, 0, 1]
    assert len({image.tobytes() for data in (train, test) for image in data.images}) == 23
    assert np.array_equal(load(tmp_path)[1].images, test.images)
    assert not np.array_equal(load(tmp_path, seed=1)[1].images, test.images)


@pytest.mark.parametrize(
    ("train", "test"),
    [("train", "test"), ("Train", "VAL"), ("training_set", "valid"), ("seg_train", "seg_test")],
)
def test_labels_stay_when_the_test_folder_lacks_a_class(tmp_path, train, test):
    write(tmp_path, f"{train}/a", f"{train}/b", f"{train}/c", f"{test}/c", count=2)
    training, testing = load(tmp_path)
    assert training.classes == testing.classes == ["a", "b", "c"]
    assert (len(training), testing.labels.tolist()) == (6, [2, 2])


@pytest.mark.parametrize(
    ("folders", "classes", "tested"),
    [
        (["car", "train"], ["car", "train"], [0, 1]),
        (["train/a", "train/b"], ["a", "b"], [0, 1]),
        (["a/2019/may", "b"], ["a", "b"], [0, 1]),
        (["train/a", "train/b", "test/a", "val/b"], ["a", "b"], [0] * 5),
        (["train/a", "train/b", "test", "val/b"], ["a", "b"], [1] * 5),
    ],
)
def test_arrangements_of_folders(tmp_path, folders, classes, tested):
    train, test = load(write(tmp_path, *folders))
    assert (train.classes, test.labels.tolist()) == (classes, tested)


@pytest.mark.parametrize(
    ("folders", "words"),
    [
        (["."], "no data set"),
        (["wrapper/a", "wrapper/b"], "wrapper, which would be the only class"),
        (["train", "test"], "no train/ with one subfolder"),
        (["test/a", "val/a"], "no train/"),
        (["train/a", "train/b", "test"], "pictures in test/ beside train/"),
        (["train/a", "training/a"], "same split"),
        (["train/a", "train/b", "test/B"], "'B', which are not among 'a', 'b'"),
    ],
)
def test_an_unclear_arrangement_is_explained(tmp_path, folders, words):
    with pytest.raises(DataError, match=words):
        load(write(tmp_path, *folders, count=2))


def test_given_classes_set_the_labels(tmp_path):
    write(tmp_path, "a", "b")
    assert load(tmp_path, classes=["b", "absent", "a"])[1].labels.tolist() == [2, 0]
    with pytest.raises(DataError, match="'b', which are not among"):
        load(tmp_path, classes=["a", "c"])


def test_stray_files_and_names_in_other_alphabets(tmp_path):
    write(tmp_path, "train/café", "train/猫", unicodedata.normalize("NFD", "test/café"))
    clean = load(tmp_path)[0]
    (tmp_path / "train/猫/4.png").rename(tmp_path / "train/猫/кот 1.PNG")
    write(tmp_path, "__MACOSX/train/猫", "train/.ipynb_checkpoints", "train/猫/@eaDir", count=1)
    (tmp_path / "train/notes").mkdir()
    for name in [".DS_Store", "notes/todo.txt", "猫/._0.png", "猫/Thumbs.db", "猫/README"]:
        (tmp_path / "train" / name).write_text("no picture")
    shutil.copy(tmp_path / "train/猫/0.png", tmp_path / "cover.png")
    train, test = load(tmp_path)
    assert train.classes == ["café", "猫"] and test.labels.tolist() == [0] * 5
    np.testing.assert_array_equal(train.images, clean.images)


def test_pictures_without_a_suffix_count_and_a_runs_do_not(tmp_path):
    write(tmp_path, "a", "b", "runs/1", "runs/1/maps")
    (tmp_path / "runs/1/model.safetensors").touch()
    (tmp_path / "a/0.png").rename(tmp_path / "a/4f2a")
    (tmp_path / "a/1.png").rename(tmp_path / "a/2024.05.17")
    (tmp_path / "a/NOTES").write_text("P1 is the first batch")
    shutil.copy(tmp_path / "a/2.png", tmp_path / "a/2.png.bak")
    assert np.bincount(np.concatenate([x.labels for x in load(tmp_path)])).tolist() == [5, 5]


def test_one_colour_picture_among_many_grey_keeps_its_colour(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "_SAMPLE_COUNT", 1)
    write(tmp_path, "train/a", "train/b", "test/a", mode="L")
    Image.new("RGB", (8, 8), "red").save(tmp_path / "train/b/4.png")
    assert load(tmp_path)[0].images[-1, :, 0, 0].tolist() == [255, 0, 0]


def test_links_are_followed_but_not_in_circles(tmp_path):
    root = write(tmp_path / "data", "a")
    (root / "b").symlink_to(write(tmp_path, "elsewhere") / "elsewhere")
    assert load(root)[0].classes == ["a", "b"]
    (root / "a/up").symlink_to(root)
    with pytest.raises(DataError, match="up is a link"):
        load(root)


@pytest.mark.parametrize("damage", [lambda data: data[:80], lambda data: b"", lambda _: b"<html>"])
def test_a_broken_picture_is_named(tmp_path, damage):
    path = write(tmp_path, "a", "b") / "b/3.png"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(DataError, match=r"b/3\.png"):
        load(tmp_path)
