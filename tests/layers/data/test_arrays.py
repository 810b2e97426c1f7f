import numpy as np
import pytest
from PIL import Image

from layers.data import DataError, errors, load
from tests.layers.data.idx_files import write_folder

PIXELS = np.random.default_rng(0).integers(0, 256, (10, 3, 32, 32), np.uint8)
LAST = PIXELS.transpose(0, 2, 3, 1)
LABELS = np.arange(10, dtype=np.uint8) % 2


def records(*labels):
    return np.column_stack([*labels, PIXELS.reshape(10, -1)]).tobytes()


@pytest.fixture
def cifar10(tmp_path):
    for name in ("data_batch_1.bin", "data_batch_2.bin", "test_batch.bin"):
        (tmp_path / name).write_bytes(records(LABELS))
    return tmp_path


@pytest.fixture
def archive(tmp_path):
    def save(**arrays):
        np.savez(tmp_path / "set.npz", **arrays)
        return tmp_path / "set.npz"

    return save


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
    monkeypatch.setattr(errors, "LARGEST_BYTES", 1000)
    with pytest.raises(DataError, match=r"set\.npz holds .* limit"):
        load(path)
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(DataError, match=r"set\.npz is damaged"):
        load(path)


@pytest.mark.parametrize(
    "options", [{"channels": 3}, {"size": 12, "channels": 3}, {"size": (4, 6)}]
)
def test_grey_arrays_are_converted_like_pictures(tmp_path, options):
    original = load(write_folder(tmp_path))[0].images[5, 0]
    train, _ = load(tmp_path, **options)
    ((batch, _),) = train.batches(60)
    assert batch.shape[1] == options.get("channels", 1) and batch.flags.c_contiguous
    np.testing.assert_array_equal(batch[5], train.preprocess(Image.fromarray(original)))


def test_colour_arrays_become_grey(cifar10):
    grey = Image.fromarray(LAST[0]).convert("L")
    np.testing.assert_array_equal(load(cifar10, channels=1)[0].images[0, 0], grey)
