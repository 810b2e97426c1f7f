"""Images that are rotated by EXIF, have 16 bits, or have no contrast."""

import numpy as np
import pytest
from PIL import Image

import cudnnwrap as cw
import layers
from tests.both_ways import both_ways


@both_ways
def test_exif_orientation_is_applied(h, run, tmp_path):
    exif, upper = Image.Exif(), run(lambda x: x[0, :2].mean())
    exif[0x0112] = 6
    left_is_white = Image.fromarray(np.uint8([[255, 255, 0, 0]] * 2))
    left_is_white.save(tmp_path / "turned.jpg", exif=exif, quality=100)
    for read in (cw.from_image, layers.data.preprocess):
        picture = read(tmp_path / "turned.jpg")
        assert picture.shape == (1, 4, 2) and upper(picture).item() > 0.95


@both_ways
def test_sixteen_bits_are_scaled_to_one(h, run, tmp_path):
    Image.fromarray(np.uint16([[0, 32768, 65535]])).save(tmp_path / "deep.png")
    for read in (cw.from_image, layers.data.preprocess):
        values = run(cw.ravel)(read(tmp_path / "deep.png"))
        assert values.tolist() == pytest.approx([0, 0.5, 1], abs=1 / 255)


@both_ways
def test_a_constant_tensor_and_a_nan_are_drawn(h, run):
    times_zero = run(lambda x: x * 0)
    for draw in (cw.to_image, lambda x: cw.to_images(x)[0][0]):
        flat, with_nan = (
            np.asarray(draw(times_zero(cw.tensor([[1, last]]))).convert("RGB"))[0].tolist()
            for last in (1.0, np.nan)
        )
        assert flat[0] == flat[1] == with_nan[0] != with_nan[1] == [255, 0, 255]
