"""Finds the pictures in a folder with one subfolder for each class."""

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image, UnidentifiedImageError

from layers.data.errors import DataError, reading
from layers.data.parts import Part, Parts, numbered

# Some need a Pillow plugin. They are listed so that they raise, and do not go missing unseen.
_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".gif", ".bmp", ".tif", ".tiff", ".webp", ".tga"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".avif", ".heic", ".heif", ".jxl"),
)
_UNMISTAKABLE = "JPEG", "PNG", "GIF", "WEBP", "TIFF"  # others can begin as a text might
_SYSTEM_FOLDERS = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information"}
_TRAIN, _TEST, _VALIDATION = "train(ing)?", "test(ing)?", "val(id|idation)?"

Listing = dict[Path, list[str]]
"""The pictures anywhere under each subfolder that has some."""


def read(root: Path, classes: Sequence[str] | None) -> Parts | None:
    """None where no subfolder has a picture."""
    if not (found := _listing(root)):
        return None
    train, test = _splits(root, found)
    if classes is None:
        classes = sorted({_composed(folder.name) for folder in train})
        if len(classes) < 2:
            raise DataError(
                f"all pictures to train on are under {next(iter(train))}, which would be the only "
                "class; give the folder that has one subfolder for each class"
            )
    return Parts(_part(train, classes), _part(test, classes) if test else None, classes)


def _splits(root: Path, found: Listing) -> tuple[Listing, Listing]:
    """The class folders for training and for testing. One named train may well hold trains."""
    named = [
        [folder for folder in found if _is_named(folder, words)]
        for words in (_TRAIN, _TEST, _VALIDATION)
    ]
    train, test, validation = (_classes_under(folders) for folders in named)
    held_out = named[1] + named[2]
    if not train:
        if test or validation or (named[0] and held_out):
            raise DataError(
                f"{root} has {held_out[0].name}/, but no train/ with one subfolder for each class"
            )
        return found, {}
    if not (test or validation) and len(found) > 1:
        training = next(iter(train)).parent
        others = ", ".join(f"{folder.name}/" for folder in found if folder != training)
        raise DataError(
            f"{root} has pictures in {others} beside {training.name}/, but no test/ or val/ with "
            f"one subfolder for each class; give {training} to have a test set split off it"
        )
    return train, test or validation


def _is_named(folder: Path, words: str) -> bool:
    return bool(re.fullmatch(rf"(.*[-_ ])?{words}([-_ ]?(set|data|images))?", folder.name, re.I))


def _classes_under(folders: list[Path]) -> Listing:
    listings = {folder: listing for folder in folders if (listing := _listing(folder))}
    if len(listings) > 1:
        raise DataError(f"{' and '.join(map(str, listings))} name the same split; keep one")
    return next(iter(listings.values()), {})


def _part(listing: Listing, classes: Sequence[str]) -> Part:
    folders = sorted(listing, key=lambda folder: _composed(folder.name))
    names = [_composed(folder.name) for folder in folders]
    labels = numbered(names, [_composed(str(name)) for name in classes], folders[0].parent)
    paths = np.array([path for folder in folders for path in listing[folder]], object)
    return Part(paths, labels.repeat([len(listing[folder]) for folder in folders]))


def _composed(name: str) -> str:
    """macOS writes é as two characters, and other systems as one."""
    return unicodedata.normalize("NFC", name)


def _listing(parent: Path) -> Listing:
    folders = [Path(entry.path) for entry in _entries(parent) if entry.is_dir()]
    found = {folder: list(_pictures(folder, (parent.resolve(),))) for folder in folders}
    return {folder: paths for folder, paths in found.items() if paths}


def _pictures(folder: Path, above: tuple[Path, ...]) -> Iterator[str]:
    if (real := folder.resolve()) in above:
        raise DataError(f"{folder} is a link to {real}, which contains it")
    if (folder / "model.safetensors").exists():  # the pictures that a run wrote are no class
        return
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _pictures(Path(entry.path), (*above, real))
        elif entry.name.lower().endswith(_SUFFIXES) or _is_bare_picture(entry):
            yield entry.path


def _is_bare_picture(entry: os.DirEntry[str]) -> bool:
    """Downloads often have names such as 4f2a or 2024.05.17, and so does a README."""
    if re.search(r"\.\d*[^.\d][^.]*$", entry.name) or not entry.is_file():
        return False
    with reading(Path(entry.path)), suppress(UnidentifiedImageError):
        Image.open(entry.path, formats=_UNMISTAKABLE).close()
        return True
    return False


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    """In the same order on every system, without what systems and editors leave behind."""
    with reading(folder), os.scandir(folder.absolute()) as entries:
        kept = [e for e in entries if e.name[0] != "." and e.name.lower() not in _SYSTEM_FOLDERS]
    return sorted(kept, key=lambda entry: _composed(entry.name))
