"""From a picture to a network's input."""

import json

import numpy as np
import pytest
from PIL import Image

from layers.data import load, preprocess
from tests.layers.data.picture_files import everything, write

RED = np.array([255, 0, 0])


def as_bytes(picture, **options):
    return np.rint(preprocess(picture, **options) * 255)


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


def test_preprocessing_gives_what_the_batches_hold(tmp_path):
    write(write(tmp_path, "train/a", "test/a", size=(13, 7), mode="P"), "train/b", mode="L")
    train, test = load(tmp_path, size=(5, 6))
    options = json.loads(json.dumps(train.preprocessing))
    assert options == test.preprocessing and options["size"] == [5, 6]
    np.testing.assert_array_equal(everything(load(tmp_path, **options)[1]), everything(test))
    with Image.open(path := tmp_path / "test/a/3.png") as opened:
        for one in (preprocess(path, **options), train.preprocess(opened)):
            np.testing.assert_array_equal(one, everything(test)[3], strict=True)
