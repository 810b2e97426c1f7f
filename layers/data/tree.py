"""Finds the picture files under a folder."""

import os
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image, UnidentifiedImageError

from layers.data.errors import DataError, reading
from layers.files.outputs import CHECKPOINT, recorded_in

# Some need a Pillow plugin. They are listed so that they raise, and do not go missing unseen.
_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".gif", ".bmp", ".tif", ".tiff", ".webp", ".tga"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".avif", ".heic", ".heif", ".jxl"),
)
_ORIGINALS = (
    *(".apng", ".dds", ".dib", ".j2k", ".jpf", ".jpx", ".mpo", ".pcx", ".pfm", ".psd", ".qoi"),
    *(".sgi", ".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".rw2"),
    *(".dcm", ".dicom", ".exr", ".fits", ".nii", ".nii.gz", ".svg"),
)
"""These often lie beside a picture of the same name that was made from them, and else count."""
_UNMISTAKABLE = "JPEG", "PNG", "GIF", "WEBP", "TIFF"  # others can begin as a text might
_SYSTEM_FOLDERS = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information"}
_UNRECORDED_SHEETS = "filters.png", "predictions.png", "maps/*/[0-9][0-9][0-9]-*-[A-Z]*.png"
"""What a run of the first release, which kept no record, wrote beside its checkpoint."""


@dataclass
class Folder:
    """A folder with the pictures directly in it, and those of its subfolders that lead to some."""

    path: Path
    real: Path
    """With links resolved."""
    has_checkpoint: bool = False
    pictures: list[str] = field(default_factory=list)
    subfolders: list["Folder"] = field(default_factory=list)
    pictureless: list[str] = field(default_factory=list)
    """The names of the other subfolders, but for runs."""

    @property
    def name(self) -> str:
        return composed(self.path.name)

    def walk(self) -> Iterator["Folder"]:
        yield self
        for folder in self.subfolders:
            yield from folder.walk()

    def all_pictures(self) -> list[str]:
        """At any depth, sorted by name at each."""
        if not self.subfolders:
            return self.pictures
        groups = [(composed(os.path.basename(path)), [path]) for path in self.pictures]
        groups += [(folder.name, folder.all_pictures()) for folder in self.subfolders]
        return [path for _, paths in sorted(groups) for path in paths]


def scan(path: Path, above: tuple[Path, ...] = (), outputs: frozenset[str] = frozenset()) -> Folder:
    """Leaves out what runs have written.

    Args:
        path: the folder.
        above: the real paths of the folders that lead to it.
        outputs: the files of the runs in those.
    """
    folder = Folder(path.absolute(), path.resolve())
    if folder.real in above:
        raise DataError(f"{path} is a link to {folder.real}, which contains it")
    found, originals = entries(path), []
    folder.has_checkpoint = any(entry.name == CHECKPOINT for entry in found)
    if folder.has_checkpoint:
        if above and path.parent.name == "runs" and path.name.isdigit():  # made by `train`
            return folder
        sheets = (sheet for pattern in _UNRECORDED_SHEETS for sheet in folder.path.glob(pattern))
        outputs |= {*map(str, (*recorded_in(folder.path), *sheets))}
    for entry in found:
        if entry.is_dir():
            inner = scan(Path(entry.path), (*above, folder.real), outputs)
            if inner.pictures or inner.subfolders:
                folder.subfolders.append(inner)
            elif not inner.has_checkpoint and entry.name != "runs":
                folder.pictureless.append(entry.name)
        elif entry.name.lower().endswith(_SUFFIXES) or _is_bare_picture(entry):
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
    """In the same order on every system, without what systems and editors leave behind."""
    with reading(folder), os.scandir(folder.absolute()) as found:
        kept = [e for e in found if e.name[0] != "." and e.name.lower() not in _SYSTEM_FOLDERS]
    for entry in kept:
        if entry.is_symlink() and not os.path.exists(entry):
            raise DataError(f"{entry.path} is a link to {os.readlink(entry)}, which does not exist")
    return sorted(kept, key=lambda entry: composed(entry.name))


def composed(name: str) -> str:
    """macOS writes é as two characters, and other systems as one."""
    return unicodedata.normalize("NFC", name)


def _is_bare_picture(entry: os.DirEntry[str]) -> bool:
    """Downloads often have names such as 4f2a, 2024.05.17 or a.jpg?w=640, and so does a README."""
    suffix = os.path.splitext(entry.name)[1].lower()
    is_unknown = not suffix or suffix[1:].isdigit() or suffix.startswith(_SUFFIXES)
    if not is_unknown or not entry.is_file():
        return False
    with reading(Path(entry.path)), suppress(UnidentifiedImageError):
        Image.open(entry.path, formats=_UNMISTAKABLE).close()
        return True
    return False
