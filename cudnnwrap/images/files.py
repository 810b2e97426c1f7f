"""Opens pictures with Pillow, upright and in a plain mode, and refuses what it would misread."""

import os
import re
import struct
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from cudnnwrap.base.errors import ArgumentError, ArgumentTypeError

_DECODING_ERRORS = (
    *(OSError, EOFError, RuntimeError, SyntaxError, TypeError, ValueError),
    *(AttributeError, LookupError, struct.error, Image.DecompressionBombError),
)
"""Each of Pillow's decoders has its own way to report damage."""
_EXECUTABLE_FORMATS = "EPS", "IPTC"
"""Pillow hands EPS to Ghostscript, and IPTC may wrap any format."""
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""By EXIF orientation."""
_ORIENTATION_KEYS = "exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp"
"""The entries of `Image.info` that can hold an orientation, which must not be applied twice."""
_DEEP_JPEG2000 = re.compile(rb"\xff\x4f\xff\x51.{38}[\x08-\x25\x88-\xa5]", re.DOTALL)
"""A SIZ marker whose Ssiz is above 8 bits. Pillow does not tell this format's depth."""
_HEADER_BYTES = 1 << 16
"""How much of a JPEG 2000 file is searched for that marker."""
_TIFF_SIGNED, _TIFF_WHITE_IS_ZERO, _TIFF_PLANAR, _TIFF_UNCOMPRESSED = 2, 0, 2, 1


def open_image(
    image: Image.Image | str | os.PathLike[str], *, depth: int | None = None
) -> Image.Image:
    """Return a picture as a decoded PIL image, turned as its EXIF data says. It needs no handler.

    The mode is L, RGB, RGBA where there is transparency, or F (0 to 1) for grey of over 8 bits.

    Args:
        image: a PIL image or a path.
        depth: 8 reduces a deeper picture to 8 bits a channel. Without it, deeper colour is refused,
            since Pillow would drop its lower bits.

    Raises:
        ArgumentError: the file is missing, damaged or too large, or Pillow would misread it.

    Example:
        >>> cw.to_image(np.zeros((3, 2, 4))).save("black.png")
        >>> picture = cw.open_image("black.png")
        >>> picture.mode, picture.size
        ('RGB', (4, 2))
    """
    if not isinstance(image, (Image.Image, str, os.PathLike)):
        raise ArgumentTypeError(f"a picture must be a PIL image or a path; got {type(image)}")
    if depth not in (None, 8):
        raise ArgumentError(f"open_image: depth must be 8 or None; got {depth!r}")
    try:
        if isinstance(image, Image.Image):
            return _in_plain_mode(_decoded(image, depth), depth)
        with Image.open(image) as opened:
            if opened.format in _EXECUTABLE_FORMATS:
                raise ValueError(f"it is {opened.format}, which could run a program; convert it")
            return _in_plain_mode(_decoded(opened, depth), depth)
    except (MemoryError, *_DECODING_ERRORS) as error:
        name = getattr(image, "filename", "") or image
        reason = "it does not fit in memory" if isinstance(error, MemoryError) else error
        raise ArgumentError(f"cannot read the picture {name}: {reason}") from error


def _decoded(image: Any, depth: int | None) -> Image.Image:
    """Load the pixels, and return an upright copy."""
    if getattr(image, "tile", None):  # a file that is not yet loaded
        if mode := _misread_mode(image):
            raise ValueError(f"Pillow misreads {mode}; save it as PNG or as a plain unsigned TIFF")
        if depth is None and _loses_bits(image):
            raise ValueError(
                f"it is {image.format} of mode {image.mode} with more than 8 bits a channel (such "
                "as 16-bit colour), of which Pillow reads only the upper 8; save it as 16-bit "
                "grey, or accept the loss with depth=8 (--depth 8)"
            )
        # Given a name, Pillow maps the file into memory, with the wrong width for a turned TIFF.
        name, image.filename = image.filename, ""
        try:
            image.load()
        finally:
            image.filename = name
    # Not `exif_transpose`, which writes all EXIF data anew, and fails at any odd entry.
    try:
        transpose = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation))
    except (SyntaxError, ValueError, struct.error):  # viewers too show it as it is stored
        transpose = None
    if transpose is None:
        copy: Image.Image = image.copy()
        return copy
    upright: Image.Image = image.transpose(transpose)
    for key in _ORIENTATION_KEYS:
        upright.info.pop(key, None)
    return upright


def _is_deep(image: Image.Image) -> bool:
    """Whether Pillow holds it as grey of more than 8 bits."""
    return image.mode == "F" or image.mode.startswith("I")


def _misread_mode(image: Any) -> str | None:
    """The name of the file's mode, if Pillow would give wrong values for it."""
    if image.format == "FITS" and _is_deep(image):
        return "FITS of more than 8 bits"
    if image.format != "TIFF":
        return None
    tag, tags = ExifTags.Base, image.tag_v2
    bits = max(tags.get(tag.BitsPerSample, [1]))
    is_compressed = tags.get(tag.Compression, _TIFF_UNCOMPRESSED) != _TIFF_UNCOMPRESSED
    if bits == 8 and _TIFF_SIGNED in tags.get(tag.SampleFormat, ()):
        return "signed 8-bit TIFF"
    if bits > 8 and tags.get(tag.PhotometricInterpretation) == _TIFF_WHITE_IS_ZERO:
        return f"{bits}-bit WhiteIsZero TIFF"
    if bits > 8 and tags.get(tag.PlanarConfiguration) == _TIFF_PLANAR and not is_compressed:
        return f"{bits}-bit planar TIFF"
    if image.mode in ("I", "F") and tags.prefix == b"MM" and is_compressed:
        return f"compressed big-endian {bits}-bit {'float' if image.mode == 'F' else 'signed'} TIFF"
    return None


def _loses_bits(image: Any) -> bool:
    """Whether the file has more than 8 bits a channel, and Pillow's mode for it has not."""
    if _is_deep(image):
        return False
    decoder, _, _, arguments = image.tile[0]
    match image.format:
        case "JPEG2000":
            image.fp.seek(0)
            return bool(_DEEP_JPEG2000.search(image.fp.read(_HEADER_BYTES)))
        case "PNG":
            return ";16" in str(arguments)
        case "SGI":
            return bool(decoder == "SGI16" or (decoder == "sgi_rle" and arguments[-1] == 2))
        case "TIFF":
            return bool(max(image.tag_v2.get(ExifTags.Base.BitsPerSample, [1])) > 8)
        case "PPM":
            return bool(decoder != "raw" and image.mode != "1" and arguments[-1] > 255)
    return False


def _in_plain_mode(image: Image.Image, depth: int | None) -> Image.Image:
    """Convert to mode L, RGB, RGBA or F."""
    if not _is_deep(image):
        grey = Image.getmodebase(image.mode) == "L"
        mode = "RGBA" if image.has_transparency_data else "L" if grey else "RGB"
        return image if image.mode == mode else image.convert(mode)
    pixels, white = np.asarray(image), 1 if image.mode == "F" else 65535
    if not 0 <= pixels.min() <= pixels.max() <= white:
        raise ArgumentError(
            f"this picture of mode {image.mode} has values outside 0 to {white}, so its scale "
            "is unknown; scale np.asarray(image) yourself"
        )
    fractions = np.divide(pixels, white, dtype=np.float32)
    return Image.fromarray(np.rint(fractions * 255).astype(np.uint8) if depth == 8 else fractions)
