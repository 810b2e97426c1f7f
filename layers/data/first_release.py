"""How the first release read a data set, so that its runs can go on with the same pictures."""

import re
import zipfile
from collections.abc import Sequence
from pathlib import Path

from layers.data.errors import reading
from layers.data.splits import Splits
from layers.data.tree import entries, scan

_SPLITS = "train(?:ing)?", "test(?:ing)?", "val(?:id|idation)?"
_IMAGES = "(?:x|images?|imgs?|data)"


def splits_of(path: Path, classes: Sequence[str]) -> Splits | None:
    """The `splits` that give the sets of a run with these `classes`. It knew fewer split names."""
    if path.is_file():
        return _in_archive(path)
    if not path.is_dir() or any(re.search(r"ubyte|\.bin$", x.name, re.I) for x in entries(path)):
        return None
    if not (folders := scan(path).subfolders):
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


def _in_archive(path: Path) -> Splits:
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
