"""How the first release read a data set, so that its runs can go on with the same pictures."""

import re
import zipfile
from collections.abc import Sequence
from pathlib import Path

from layers.data.errors import reading
from layers.data.scanning import entries, scan
from layers.data.splits import SplitNames

_SPLITS = "train(?:ing)?", "test(?:ing)?", "val(?:id|idation)?"
"""The only split names that the first release knew, in the order in which it chose them."""
_IMAGES = "(?:x|images?|imgs?|data)"


def splits_of(path: Path, classes: Sequence[str]) -> SplitNames | None:
    """The `splits` option that gives the sets which the first release read, with `classes`."""
    if path.is_file():
        return _in_archive(path)
    if not path.is_dir() or any(re.search(r"ubyte|\.bin$", x.name, re.I) for x in entries(path)):
        return None  # IDX and CIFAR files have fixed splits
    folders = scan(path).subfolders
    if not folders:
        archives = [Path(x.path) for x in entries(path) if x.name.lower().endswith(".npz")]
        return _in_archive(archives[0]) if archives else None
    if {folder.name for folder in folders} == set(classes):
        return "none"
    return [
        folder.name
        for words in _SPLITS
        for folder in folders
        if folder.subfolders
        and re.fullmatch(rf"(.*[-_ ])?{words}([-_ ]?(set|data|images))?", folder.name, re.I)
    ][:2] or None


def _in_archive(path: Path) -> SplitNames:
    """The splits that the first release chose in an .npz file."""
    with reading(path), zipfile.ZipFile(path) as file:
        keys = [name.removesuffix(".npy") for name in file.namelist()]
    train, test, validation = (
        [
            found[1] or found[2]
            for key in keys
            if (found := re.fullmatch(rf"{_IMAGES}[-_]?({x})|({x})[-_]?{_IMAGES}", key, re.I))
        ]
        for x in _SPLITS
    )
    return [*(train or [""]), *test, *validation][:2]
