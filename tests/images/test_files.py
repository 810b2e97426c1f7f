"""Orientation, metadata and depth, in files as cameras and instruments write them."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, features

import cudnnwrap as cw

STORED = np.array([[10, 20, 30], [40, 50, 60]], np.uint8)
UPRIGHT = {
    **{1: STORED, 2: STORED[:, ::-1], 3: STORED[::-1, ::-1], 4: STORED[::-1], 5: STORED.T},
    **{6: [[40, 10], [50, 20], [60, 30]], 7: STORED[::-1, ::-1].T, 8: STORED.T[::-1]},
}
LEVELS = np.arange(4096).reshape(64, 64)


def directory(entries, order="<"):
    """A TIFF header and directory. Each entry is one number, or a text of up to 3 letters."""
    fields = [
        struct.pack(f"{order}HHI4s", tag, 2, len(value) + 1, value)
        if isinstance(value, bytes)
        else struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0)
        for tag, value in sorted(entries.items())
    ]
    start = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIH", 42, 8, len(fields))
    return start + b"".join(fields) + bytes(4)


def tiff(dtype, compressed=False, photometric=1, planar=1):
    pixels = (LEVELS / 65535 if "f" in dtype else LEVELS).astype(dtype)
    pixels = np.dstack([pixels] * 3).astype(dtype) if photometric == 2 else pixels
    data = zlib.compress(pixels.tobytes()) if compressed else pixels.tobytes()
    entries = {256: 64, 257: 64, 258: 8 * pixels.itemsize, 259: 8 if compressed else 1}
    entries |= {262: photometric, 273: 256, 277: pixels.size // LEVELS.size, 278: 64}
    entries |= {279: len(data), 284: planar, 339: "uif".index(pixels.dtype.kind) + 1}
    return directory(entries, dtype[0]).ljust(256, b"\0") + data


def png(colour_type, channels):
    rows = b"".join(b"\0" + row.repeat(channels).astype(">u2").tobytes() for row in LEVELS)
    header = struct.pack(">2I5B", 64, 64, 16, colour_type, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(f">I{len(chunk)}sI", len(chunk) - 4, chunk, zlib.crc32(chunk))
        for chunk in (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND")
    )


def saved(picture, kind, **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def deep_jpeg2000():
    data = bytearray(saved(Image.new("RGB", (64, 64)), "JPEG2000", no_jp2=True))
    data[42:51:3] = [15] * 3  # each component's depth
    return data


@pytest.fixture
def file(tmp_path):
    def write(content):
        (tmp_path / "picture").write_bytes(content)
        return tmp_path / "picture"

    return write


@pytest.mark.parametrize(
    ("kind", "mode", "options"),
    [
        *(("TIFF", mode, {}) for mode in ("L", "P", "RGB", "RGBA", "CMYK")),
        ("TIFF", "L", {"compression": "tiff_lzw"}),
        ("PNG", "L", {}),
        ("WEBP", "RGB", {"lossless": True}),
    ],
)
def test_every_orientation(file, kind, mode, options):
    for orientation, upright in UPRIGHT.items():
        (exif := Image.Exif())[0x0112] = orientation
        path = file(saved(Image.fromarray(STORED).convert(mode), kind, exif=exif, **options))
        with Image.open(path) as opened:
            for source in (path, opened, cw.open_image(path)):
                np.testing.assert_array_equal(cw.open_image(source).convert("L"), upright)


@pytest.mark.parametrize("odd", [{0x011A: b"72", 0x0128: 2}, {0x0128: b"in"}, {0x010F: 7}])
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_odd_metadata_does_not_cost_the_picture(file, kind, odd):
    exif = b"Exif\0\0" + directory({0x0112: 6, **odd})
    assert cw.open_image(file(saved(Image.new("RGB", (4, 2)), kind, exif=exif))).size == (2, 4)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_unreadable_metadata_leaves_the_picture_as_stored(file, kind):
    content = saved(Image.new("RGB", (4, 2)), kind, exif=b"Exif\0\0no directory")
    assert cw.open_image(file(content)).size == (4, 2)


DEEP_GREY = {
    "PNG": png(0, 1),
    "PGM": b"P5 64 64 65535 " + LEVELS.astype(">u2").tobytes(),
    "JPEG 2000": saved(Image.fromarray(LEVELS.astype(np.uint16)), "JPEG2000"),
    **{dtype: tiff(dtype) for dtype in ("<u2", ">u2", "<i2", ">i2", "<u4", ">i4", "<f4", ">f4")},
    **{f"{dtype} deflated": tiff(dtype, True) for dtype in ("<u2", ">u2", "<i2", "<i4", "<f4")},
}


@pytest.mark.parametrize("name", DEEP_GREY)
def test_deep_grey_keeps_every_level(cpu, file, name):
    path = file(DEEP_GREY[name])
    np.testing.assert_array_equal(np.rint(cw.from_image(path).numpy()[0] * 65535), LEVELS)
    np.testing.assert_array_equal(cw.open_image(path, depth=8), np.rint(LEVELS / 257))


DEEP_COLOUR = {
    "PNG of mode RGB": png(2, 3),
    "PNG of mode RGBA": png(6, 4),
    "PNG of mode (RGBA|LA)": png(4, 2),
    "TIFF of mode RGB": tiff("<u2", photometric=2),
    "PPM of mode RGB": b"P6 64 64 65535 " + LEVELS.repeat(3).astype(">u2").tobytes(),
    "SGI of mode L": saved(Image.new("L", (64, 64)), "SGI", bpc=2),
    "JPEG2000 of mode RGB": deep_jpeg2000(),
}


@pytest.mark.parametrize("name", DEEP_COLOUR)
def test_bits_are_dropped_only_when_asked(file, name):
    with pytest.raises(cw.ArgumentError, match=f"{name} with more than 8 bits.*depth=8"):
        cw.open_image(file(DEEP_COLOUR[name]))
    assert cw.open_image(file(DEEP_COLOUR[name]), depth=8).size == (64, 64)


@pytest.mark.parametrize("kind", ["JPEG2000", "PPM", "SGI", "BMP"])
def test_8_bit_colour_is_not_taken_for_deep(file, kind):
    assert cw.open_image(file(saved(Image.new("RGB", (4, 2)), kind))).mode == "RGB"


@pytest.mark.skipif("avif" not in features.get_supported(), reason="this Pillow has no AVIF")
def test_a_10_bit_avif_is_a_picture_like_any_other(file):
    data = bytearray(saved(Image.new("RGB", (4, 2)), "AVIF"))
    data[data.find(b"av1C") + 6] |= 0x40
    depths = data.find(b"pixi") + 9
    data[depths : depths + 3] = [10] * 3
    assert cw.open_image(file(data)).size == (4, 2)


MISREAD = {
    "signed 8-bit": tiff("<i1"),
    "16-bit WhiteIsZero": tiff("<u2", photometric=0),
    "32-bit planar": tiff(">f4", planar=2),
    "compressed big-endian 16-bit signed": tiff(">i2", True),
    "compressed big-endian 32-bit float": tiff(">f4", True),
}


@pytest.mark.parametrize("name", MISREAD)
def test_a_mode_that_pillow_misreads_is_refused_by_name(file, name):
    with pytest.raises(cw.ArgumentError, match=f"misreads {name} TIFF"):
        cw.open_image(file(MISREAD[name]))
