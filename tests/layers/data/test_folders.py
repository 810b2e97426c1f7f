import json
import shutil
import threading
import unicodedata

import numpy as np
import pytest
from PIL import Image

from layers.data import DataError, images, load, prefetch, preprocess

RED = np.array([255, 0, 0])


def write(root, *folders, count=5, size=(8, 8), mode="RGB"):
    rng = np.random.default_rng(0)
    for folder in folders:
        (root / folder).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            pixels = rng.integers(0, 256, (*size, 3), np.uint8)
            Image.fromarray(pixels).convert(mode).save(root / folder / f"{number}.png")
    return root


def everything(data):
    return next(data.batches(len(data)))[0]


def as_bytes(picture, **options):
    return np.rint(preprocess(picture, **options) * 255)


@pytest.fixture
def streamed(monkeypatch):
    monkeypatch.setattr(images, "HELD_BYTES", 0)


@pytest.fixture
def decoded(monkeypatch):
    paths, decode = [], images.decode
    monkeypatch.setattr(images, "decode", lambda path: paths.append(path) or decode(path))
    return paths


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
def test_layouts(tmp_path, folders, classes, tested):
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
def test_an_unclear_layout_is_explained(tmp_path, folders, words):
    with pytest.raises(DataError, match=words):
        load(write(tmp_path, *folders, count=2))


def test_given_classes_set_the_labels(tmp_path):
    write(tmp_path, "a", "b")
    assert load(tmp_path, classes=["b", "absent", "a"])[1].labels.tolist() == [2, 0]
    with pytest.raises(DataError, match="'b', which are not among"):
        load(tmp_path, classes=["a", "c"])


def test_strays_and_other_scripts(tmp_path):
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
    assert load(tmp_path)[0].images[-1, :, 0, 0].tolist() == RED.tolist()


def test_links_are_followed_but_not_in_circles(tmp_path):
    root = write(tmp_path / "data", "a")
    (root / "b").symlink_to(write(tmp_path, "elsewhere") / "elsewhere")
    assert load(root)[0].classes == ["a", "b"]
    (root / "a/up").symlink_to(root)
    with pytest.raises(DataError, match="up is a link"):
        load(root)


@pytest.mark.parametrize(
    ("mode", "name"),
    [("P", "x.gif"), ("RGBA", "x.png"), ("CMYK", "x.JPG"), ("RGB", "x.webp"), ("CMYK", "x.tiff")],
)
def test_colour_modes(tmp_path, mode, name):
    Image.new("RGB", (9, 6), "red").convert(mode).save(tmp_path / name)
    assert np.abs(as_bytes(tmp_path / name, size=4).T - RED).max() <= 2


def test_depth_and_transparency(tmp_path):
    Image.fromarray(np.array([[0, 32768, 65535]], np.uint16)).save(tmp_path / "deep.png")
    assert as_bytes(tmp_path / "deep.png", channels=3).tolist() == [[[0, 128, 255]]] * 3
    assert as_bytes(Image.fromarray(np.array([[True, False]]))).tolist() == [[[255, 0]]]
    for mode in ("RGBA", "LA"):
        assert as_bytes(Image.new(mode, (1, 1)), channels=1).tolist() == [[[255]]]
    assert as_bytes(Image.new("RGBA", (1, 1), (1, 2, 3, 4)), channels=4).ravel().tolist() == [
        1,
        2,
        3,
        4,
    ]


def test_pictures_are_turned_and_cut_to_their_centre(tmp_path):
    exif, pixels = Image.Exif(), np.arange(8, dtype=np.uint8).reshape(2, 4)
    exif[0x0112] = 6
    Image.fromarray(pixels).save(tmp_path / "turned.png", exif=exif)
    assert np.array_equal(as_bytes(tmp_path / "turned.png")[0], np.rot90(pixels, -1))
    assert np.array_equal(as_bytes(Image.fromarray(pixels), size=2)[0], pixels[:, 1:3])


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


def test_preprocessing_gives_what_the_batches_hold(tmp_path):
    write(write(tmp_path, "train/a", "test/a", size=(13, 7), mode="P"), "train/b", mode="L")
    train, test = load(tmp_path, size=(5, 6))
    options = json.loads(json.dumps(train.preprocessing))
    assert options == test.preprocessing and options["size"] == [5, 6]
    np.testing.assert_array_equal(everything(load(tmp_path, **options)[1]), everything(test))
    with Image.open(path := tmp_path / "test/a/3.png") as opened:
        for one in (preprocess(path, **options), train.preprocess(opened)):
            np.testing.assert_array_equal(one, everything(test)[3], strict=True)


@pytest.mark.parametrize("damage", [lambda data: data[:80], lambda data: b"", lambda _: b"<html>"])
def test_a_broken_picture_is_named(tmp_path, damage):
    path = write(tmp_path, "a", "b") / "b/3.png"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(DataError, match=r"b/3\.png"):
        load(tmp_path)


def test_streamed_equals_held(tmp_path, request, monkeypatch):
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
