"""No folder, link, split or array is silently dropped or given a wrong label."""

import numpy as np
import pytest

from layers.data import DataError, load
from tests.layers.data.npz_files import LABELS, PIXELS, archive
from tests.layers.data.picture_files import write


def nested(root, *parents, inner=("cat", "dog")):
    return write(root, *(f"{parent}/{name}" for parent in parents for name in inner), count=2)


def sizes(sets):
    return [len(data) for data in sets]


@pytest.mark.parametrize(
    ("train", "test"),
    [
        *(("train_dataset", "test_dataset"), ("train2017", "val2017"), ("TrainSet", "DevSet")),
        *(("Training Data", "Evaluation Data"), ("train (1)", "holdout"), ("a.train", "a.test")),
        ("petsTrainImages256", "petsTestImages256"),
    ],
)
def test_splits_are_not_taken_for_classes(tmp_path, train, test):
    sets = load(write(nested(tmp_path, train), f"{test}/dog", count=3))
    assert sets[0].classes == ["cat", "dog"] and sets[1].labels.tolist() == [1, 1, 1]


@pytest.mark.parametrize("names", [("cat", "dog"), ("train_station", "test_tube")])
def test_folders_with_the_same_subfolders_need_an_option(tmp_path, names):
    nested(tmp_path, *names, inner=("indoor", "outdoor"))
    with pytest.raises(DataError, match=r'same subfolders.*--splits TRAIN TEST.*splits="none"'):
        load(tmp_path)
    for options in ({"splits": "none"}, {"classes": sorted(names)}):
        assert load(tmp_path, **options)[0].classes == sorted(names)
    train, test = load(tmp_path, splits=names)
    assert train.classes == ["indoor", "outdoor"] and sizes([train, test]) == [4, 4]
    assert sizes(load(tmp_path, splits=names[0])) == [2, 2]


@pytest.mark.parametrize(
    "folders",
    [
        ["cat/images", "dog/images"],
        ["bullet_train", "test_tube"],
        ["with_mask", "without_mask"],
        ["mask", "no_mask"],
        ["drawings", "photos"],
    ],
)
def test_plain_classes_stay_classes(tmp_path, folders):
    assert load(write(tmp_path, *folders))[0].classes == [x.split("/")[0] for x in folders]


@pytest.mark.parametrize(
    ("folders", "words"),
    [
        ("images masks", "masks seems to hold the masks"),
        ("JPEGImages SegmentationClass", "masks or targets"),
        ("scans ground_truth", "masks or targets"),
        ("images outlines", "masks or targets"),
        ("images/train images/val labels/train labels/val", "masks or targets"),
        ("train/images train/masks test/images test/masks", "masks or targets"),
        ("ill/images ill/masks well", "masks or targets"),
        ("train/a train/b test/a extra/a", "extra/ beside train/ and test/"),
        ("train/a train/b test/a dev/a", "dev/ beside train/ and test/"),
        ("train/a train/b test/a c", "in no class folder"),
        ("train train/a train/b test/a", "in no class folder"),
        ("a b .", "in no class folder"),
        ("train2017 val2017", "no train/ with one subfolder"),
        ("first/a first/b second/a", "same subfolders"),
        ("cat/train cat/test dog/train dog/test", "same subfolders"),
        ("daisy rose flowers/daisy flowers/rose", "a copy or a split"),
        ("trainA trainB testA testB", "trainA/ and testA/ seem to be splits"),
        ("training_cat training_dog val_cat", "seem to be splits"),
        ("train_part/a train_part/b test_part/c", "seem to be splits"),
        ("train/face train/mask test/face", "if it is a class, rename it"),
    ],
)
def test_what_would_be_dropped_or_mislabelled_is_an_error(tmp_path, folders, words):
    with pytest.raises(DataError, match=words):
        load(write(tmp_path, *folders.split(), count=2))


def test_a_mask_beside_its_picture(tmp_path):
    (write(tmp_path, "a", "b") / "a/1.png").rename(tmp_path / "a/0_mask.png")
    with pytest.raises(DataError, match=r"0_mask\.png seems to be"):
        load(tmp_path)


def test_val_beside_test_is_reported_and_can_be_chosen(tmp_path, caplog):
    write(nested(tmp_path, "train", "test"), "val/dog", count=3)
    assert sizes(load(tmp_path)) == [4, 4] and "Left out val/" in caplog.text
    assert sizes(load(tmp_path, splits=("train", "val"))) == [4, 3]


@pytest.mark.parametrize("name", ["seg_pred", "images to predict", "Unlabeled"])
def test_pictures_that_are_named_as_unlabelled_are_reported(tmp_path, caplog, name):
    assert sizes(load(write(nested(tmp_path, "train", "test"), name))) == [4, 4]
    assert f"{name}: it has no subfolders" in caplog.text


@pytest.mark.parametrize("splits", [[], ["a", "a"], ["a", "b", "c"], 3, ["absent"]])
def test_bad_splits(tmp_path, splits):
    with pytest.raises(DataError, match=r"splits must be|no absent/"):
        load(nested(tmp_path, "a", "b"), splits=splits)


@pytest.mark.parametrize("place", ["b", "b/more"])
def test_a_checkpoint_hides_only_its_runs_pictures(tmp_path, place):
    folder = write(tmp_path, "a", place) / place
    (folder / "model.safetensors").touch()
    (folder / "maps/0.png").mkdir(parents=True)
    for name in ("filters.png", "predictions.png", "maps/0.png/000-0-Conv2d.png"):
        (folder / name).touch()
    assert sizes(load(tmp_path)) == [8, 2]


def test_a_runs_plot_is_no_class(tmp_path):
    (write(write(tmp_path, "a", "b"), "trial", count=1) / "trial/model.safetensors").touch()
    with pytest.raises(DataError, match="a run or a class"):
        load(tmp_path)


@pytest.mark.parametrize("link", ["test", "train/bird", "train/cat/more", "train/cat/9.png"])
def test_a_dangling_link_is_named(tmp_path, link):
    (nested(tmp_path, "train") / link).symlink_to("unmounted")
    with pytest.raises(DataError, match=f"{link} is a link to unmounted"):
        load(tmp_path)


@pytest.mark.parametrize(("link", "target"), [("test", "train"), ("train/cat/more", "train/dog")])
def test_links_do_not_count_pictures_twice(tmp_path, link, target):
    (nested(tmp_path, "train") / link).symlink_to(tmp_path / target)
    with pytest.raises(DataError, match="one folder, through a link"):
        load(tmp_path)


def test_what_is_no_class_is_reported(tmp_path, caplog):
    archive(write(tmp_path, "a", "b"), "x y")
    (tmp_path / "empty").mkdir()
    (tmp_path / "a/0.png").rename(tmp_path / "cover.png")
    assert load(tmp_path)[0].classes == ["a", "b"]
    assert all(name in caplog.text for name in ("set.npz", "empty/", "cover.png"))


def test_rare_suffixes(tmp_path):
    write(tmp_path, "a", "b")
    (tmp_path / "a/0.png").rename(tmp_path / "a/0.png?w=640")
    (tmp_path / "a/1.CR2").touch()
    assert sizes(load(tmp_path)) == [8, 2]
    (tmp_path / "c").mkdir()
    (tmp_path / "c/scan.dcm").write_text("no plugin reads this")
    with pytest.raises(DataError, match=r"scan\.dcm"):
        load(tmp_path)


@pytest.mark.parametrize(
    "names",
    ["x_train y_train x_dev y_dev", "trainX trainY evalX evalY", "x y x_holdout y_holdout"],
)
def test_an_npz_split_is_used(tmp_path, names):
    assert sizes(load(archive(tmp_path, names))) == [10, 10]


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ("x_test y_test x_dev y_dev", "x_dev beside x_train and x_test"),
        ("x_extra y_extra", "has x_extra"),
        ("x_train2 y_train2", "same split"),
        ("x y", "pictures in x beside"),
        ("Xnew", "has Xnew"),
        ("y_test", "no images for y_test"),
    ],
)
def test_an_npz_split_is_not_left_out(tmp_path, more, words):
    path = archive(tmp_path, f"x_train y_train {more}")
    with pytest.raises(DataError, match=words):
        load(path)
    assert sizes(load(path, splits="train")) == [8, 2]


def test_other_arrays_do_no_harm(tmp_path):
    others = {"mean_image": PIXELS[:1], "ids": LABELS, "notes": np.array([{}]), "labels": ["a"]}
    assert sizes(load(archive(tmp_path, "x_train y_train", **others))) == [8, 2]
