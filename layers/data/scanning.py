"""Finds the picture files under a folder."""

import os
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image, UnidentifiedImageError

from layers.data.errors import DataError, reading
from layers.files.outputs import CHECKPOINT, listed_in

# Some need a Pillow plugin. They are listed so that they raise, and are not silently skipped.
PICTURE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".gif", ".bmp", ".tif", ".tiff", ".webp", ".tga"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".avif", ".heic", ".heif", ".jxl"),
)
_ORIGINALS = (
    *(".apng", ".dds", ".dib", ".j2k", ".jpf", ".jpx", ".mpo", ".pcx", ".pfm", ".psd", ".qoi"),
    *(".sgi", ".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".rw2"),
    *(".dcm", ".dicom", ".exr", ".fits", ".nii", ".nii.gz", ".svg"),
)
"""Raw and source formats. Such a file counts unless a picture of the same name is beside it."""
_FORMATS_KNOWN_BY_CONTENT = "JPEG", "PNG", "GIF", "WEBP", "TIFF"
"""Other formats have signatures so short that a text file could start with one."""
_SYSTEM_FOLDERS = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information"}
_FIRST_RELEASE_SHEETS = "filters.png", "predictions.png", "maps/*/[0-9][0-9][0-9]-*-[A-Z]*.png"
"""What a run of the first release, which kept no manifest, wrote beside its checkpoint."""


@dataclass
class Folder:
    """A folder with the pictures directly in it, and those of its subfolders that lead to some."""

    path: Path
    real: Path
    """The path with links resolved."""
    has_checkpoint: bool = False
    pictures: list[str] = field(default_factory=list)
    subfolders: list["Folder"] = field(default_factory=list)
    pictureless: list[str] = field(default_factory=list)
    """The names of the subfolders that have no pictures and are no runs."""

    @property
    def name(self) -> str:
        return normalized_name(self.path.name)

    def walk(self) -> Iterator["Folder"]:
        yield self
        for folder in self.subfolders:
            yield from folder.walk()

    def all_pictures(self) -> list[str]:
        """The pictures at any depth, sorted by name at each."""
        if not self.subfolders:
            return self.pictures
        groups = [(normalized_name(os.path.basename(path)), [path]) for path in self.pictures]
        groups += [(folder.name, folder.all_pictures()) for folder in self.subfolders]
        return [path for _, paths in sorted(groups) for path in paths]


def scan(
    path: Path, ancestors: tuple[Path, ...] = (), outputs: frozenset[str] = frozenset()
) -> Folder:
    """Find the pictures under a folder, at any depth, but for those that runs have written.

    Args:
        path: the folder.
        ancestors: the real paths of the folders that lead to it.
        outputs: the files that runs in those folders wrote.
    """
    folder = Folder(path.absolute(), path.resolve())
    if folder.real in ancestors:
        raise DataError(f"{path} is a link to {folder.real}, which contains it")
    found, originals = entries(path), []
    folder.has_checkpoint = any(entry.name == CHECKPOINT for entry in found)
    if folder.has_checkpoint:
        if ancestors and path.parent.name == "runs" and path.name.isdigit():  # made by `train`
            return folder
        sheets = (sheet for pattern in _FIRST_RELEASE_SHEETS for sheet in folder.path.glob(pattern))
        outputs |= {*map(str, (*listed_in(folder.path), *sheets))}
    for entry in found:
        if entry.is_dir():
            inner = scan(Path(entry.path), (*ancestors, folder.real), outputs)
            if inner.pictures or inner.subfolders:
                folder.subfolders.append(inner)
            elif not inner.has_checkpoint and entry.name != "runs":
                folder.pictureless.append(entry.name)
        elif entry.name.lower().endswith(PICTURE_SUFFIXES) or _is_picture_by_content(entry):
            if entry.path not in outputs:
                folder.pictures.append(entry.path)
        elif entry.name.lower().endswith(_ORIGINALS):
            originals.append(entry.path)
    if originals:
        made = {os.path.splitext(picture)[0] for picture in folder.pictures}
        folder.pictures += [
            x for x in originals if made.isdisjoint([x, os.path.splitext(x.removesuffix(".gz"))[0]])
        ]
    return folder


def entries(folder: Path) -> list[os.DirEntry[str]]:
    """A folder's entries, sorted alike on every system, without hidden and system files."""
    with reading(folder), os.scandir(folder.absolute()) as found:
        listed = [e for e in found if e.name[0] != "." and e.name.lower() not in _SYSTEM_FOLDERS]
    for entry in listed:
        if entry.is_symlink() and not os.path.exists(entry):
            raise DataError(f"{entry.path} is a link to {os.readlink(entry)}, which does not exist")
    return sorted(listed, key=lambda entry: normalized_name(entry.name))


def normalized_name(name: str) -> str:
    """The name in Unicode's NFC form. macOS writes é as two characters, and others as one."""
    return unicodedata.normalize("NFC", name)


def _is_picture_by_content(entry: os.DirEntry[str]) -> bool:
    """Whether a file without a telling suffix (4f2a, 2024.05.17, a.jpg?w=640) holds a picture."""
    suffix = os.path.splitext(entry.name)[1].lower()
    is_unknown = not suffix or suffix[1:].isdigit() or suffix.startswith(PICTURE_SUFFIXES)
    if not is_unknown or not entry.is_file():
        return False
    with reading(Path(entry.path)), suppress(UnidentifiedImageError):
        Image.open(entry.path, formats=_FORMATS_KNOWN_BY_CONTENT).close()
        return True
    return False
