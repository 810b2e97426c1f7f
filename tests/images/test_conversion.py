import numpy as np
import pytest
from PIL import Image

import cudnnwrap as cw

MAGENTA = 255, 0, 255


@pytest.mark.parametrize(("channels", "mode"), [(1, "L"), (3, "RGB"), (4, "RGBA")])
def test_a_picture_comes_back_as_it_was(h, channels, mode):
    pixels = np.random.default_rng(0).integers(0, 256, (5, 7, channels), np.uint8).squeeze()
    tensor = cw.from_image(Image.fromarray(pixels))
    assert tensor.shape == (channels, 5, 7) and tensor.dtype is cw.DataType.FLOAT32
    picture = cw.to_image(tensor, value_range=(0, 1))
    assert picture.mode == mode
    np.testing.assert_array_equal(picture, pixels)


def test_stretching_and_grids():
    assert np.asarray(cw.to_image([[-2, 0, 8, np.inf]])).tolist() == [[0, 51, 255, 255]]
    assert cw.to_image(np.zeros((32, 1, 3, 3))).size == (23, 23)
    assert cw.to_image(np.zeros((2, 5, 3, 3))).size == (19, 7)
    assert cw.to_image(np.zeros((6, 3, 4))).size == (14, 7)


def test_false_colour_shows_sign_and_size_on_one_scale():
    (weak,), (strong,) = cw.to_images(np.array([[[[-1, 0, 1]]], [[[-4, 0, 4]]]]))
    (blue, white, red), (deep_blue, _, deep_red) = (
        np.asarray(weak, int)[0],
        np.asarray(strong, int)[0],
    )
    assert white.tolist() == [255] * 3 and blue[2] > blue[0] and red[0] > red[2]
    assert deep_blue.sum() < blue.sum() and deep_red.sum() < red.sum()


def test_flat_pictures_and_nan():
    values = np.zeros((1, 1, 1, 2))
    assert cw.to_image(values).getpixel((0, 0)) == 0
    assert cw.to_images(values)[0][0].getpixel((0, 0)) == (255, 255, 255)
    values[..., 1] = np.nan
    for picture in (cw.to_image(values), cw.to_images(values)[0][0]):
        assert picture.getpixel((1, 0)) == MAGENTA != picture.getpixel((0, 0))


def test_files_as_people_save_them(cpu, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (4, 2)).save(tmp_path / "turned.jpg", exif=exif)
    assert cw.from_image(tmp_path / "turned.jpg").shape == (3, 4, 2)
    Image.fromarray(np.array([[0, 32768, 65535]], np.uint16)).save(tmp_path / "deep.png")
    assert cw.from_image(tmp_path / "deep.png").numpy().ravel() == pytest.approx(
        [0, 0.5, 1], abs=1e-4
    )
    for mode in ("P", "CMYK", "YCbCr"):
        red = cw.from_image(Image.new("RGB", (1, 1), "red").convert(mode))
        assert red.numpy().ravel() == pytest.approx([1, 0, 0], abs=0.02)
    (tmp_path / "broken.png").write_bytes(b"no picture")
    with pytest.raises(cw.Error, match=r"broken\.png"):
        cw.from_image(tmp_path / "broken.png")
