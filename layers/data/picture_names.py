"""Finds the pictures that a table names, as people write their names."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from layers.data.errors import DataError
from layers.data.scanning import PICTURE_SUFFIXES, normalized_name


class PictureFinder:
    """Looks for pictures from a folder, and from each of its subfolders if `in_subfolders`.

    A name may have backslashes, lack its suffix, or differ in case, as on Windows and macOS.
    """

    def __init__(self, folder: Path, in_subfolders: bool) -> None:
        self.folder = str(folder.absolute())
        self._listings: dict[str, dict[str, list[os.DirEntry[str]]]] = {}
        self._subfolders_with: dict[str, list[str]] = defaultdict(list)
        for entries in self._listing(self.folder).values() if in_subfolders else ():
            for entry in entries:
                if entry.name[0] != "." and os.path.isdir(entry):
                    for key in self._listing(entry.path):
                        self._subfolders_with[key].append(entry.path)

    def find(self, name: str) -> dict[str, list[str]]:
        """The files that a name could mean, by the folder from which it leads to them."""
        name = name.replace("\\", "/")
        if not (parts := [part for part in name.split("/") if part not in ("", ".")]):
            return {}
        if os.path.isabs(name):
            return {self.folder: found} if (found := self._files(os.sep, parts)) else {}
        starts = self.folder, *self._subfolders_with.get(_key(parts[0]), ())
        return {start: found for start in starts if (found := self._files(start, parts))}

    def paths(self, names: Sequence[str], places: Sequence[str], table: Path) -> list[str]:
        """The one picture of each name. `places` say where each is in the `table`, for errors."""
        found = list(map(self.find, names))
        counts: dict[str, int] = defaultdict(int)
        for start in (start for each in found for start in each):
            counts[start] += 1
        most = max(counts.values(), default=0)
        best = [start for start, count in counts.items() if count == most] or [self.folder]
        # In a competition, train/ and test/ both have a 1.png, and train.csv means the first.
        called = [x for x in counts if _key(os.path.basename(x)) in _key(table.stem)]
        best = [self.folder] if self.folder in best else called if len(called) == 1 else best
        if len(best) > 1 and most == len(names):
            raise DataError(
                f"the pictures that {table} names are both in {best[0]} and in {best[1]}; put the "
                "folder before each name, or give root="
            )
        is_unique = all(
            len(each) <= 1 for each in found
        )  # so they may be in a folder for each class
        files = [next(iter(x.values()), []) if is_unique else x.get(best[0], []) for x in found]
        for name, place, each in zip(names, places, files):
            if len(each) > 1:
                raise DataError(
                    f"{place}: {name!r} could be {each[0]} or {each[1]}; write its whole name"
                )
            if not each:
                raise DataError(
                    f"{place}: there is no picture {name!r} in {best[0]} ({files.count([]):,} of "
                    f"{len(names):,} are missing); {_remedy(name)}"
                )
        return [each[0] for each in files]

    def _files(self, folder: str, parts: Sequence[str]) -> list[str]:
        """The files at a relative path. An exact name wins over one that is only like it."""
        first, *rest = parts
        if first == ".." and rest:
            return self._files(os.path.dirname(os.path.realpath(folder)), rest)
        if rest and os.path.isdir(inner := os.path.join(folder, first)):
            return self._files(inner, rest)
        entries = self._listing(folder).get(_key(first), [])
        if rest:
            return [path for entry in entries for path in self._files(entry.path, rest)]
        entries = [entry for entry in entries if not entry.is_dir()]
        exact = [entry for entry in entries if entry.name == first]
        exact = exact or [entry for entry in entries if os.path.splitext(entry.name)[0] == first]
        return [entry.path for entry in exact or entries]

    def _listing(self, folder: str) -> dict[str, list[os.DirEntry[str]]]:
        """A folder's entries by the key of each name and, for pictures, also without the suffix."""
        if folder not in self._listings:
            listing = self._listings[folder] = defaultdict(list)
            # What cannot be listed has no picture to offer, and a name in it is reported missing.
            with suppress(OSError), os.scandir(folder) as entries:
                for entry in sorted(entries, key=lambda entry: entry.name):
                    listing[key := _key(entry.name)].append(entry)
                    if has_picture_suffix(key) and not entry.is_dir():
                        listing[os.path.splitext(key)[0]].append(entry)
        return self._listings[folder]


def has_picture_suffix(name: str) -> bool:
    return name.lower().endswith(PICTURE_SUFFIXES)


def _key(name: str) -> str:
    return normalized_name(name).casefold()


def _remedy(name: str) -> str:
    if re.fullmatch(r"[\d.,]+(e\+\d+)?", name, re.I):
        return (
            "if a spreadsheet has dropped leading zeros or rounded the name, format the column as "
            "text; or else correct or delete the row"
        )
    return (
        "correct or delete the row; names start from the table's folder or one of its subfolders, "
        "or from root="
    )
