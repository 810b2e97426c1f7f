"""Reads a data set from a CSV file with the name and the label of a picture in each row."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from layers.data.errors import DataError, note_left_out
from layers.data.picture_names import PictureFinder
from layers.data.raw import RawData, RawSplit, first_and_count, listed
from layers.data.scanning import normalized_name
from layers.data.splits import SplitNames, rows_of_splits
from layers.data.table import Columns, Table

SUFFIXES = ".csv", ".tsv", ".txt"
_MOST_FRACTIONS = 10
"""More different labels such as 0.37, in most rows, are taken for measurements."""


class TableOptions(NamedTuple):
    """The options of `load` that only a table has."""

    columns: Columns | None = None
    root: Path | None = None
    encoding: str | None = None


class _Entry(NamedTuple):
    place: str
    """The file and the row, for messages."""
    picture: str
    label: str
    split: str


def read(
    path: Path, classes: Sequence[str] | None, splits: SplitNames | None, options: TableOptions
) -> RawData:
    """The paths and labels of the pictures that a table lists."""
    if options.root is not None and not options.root.is_dir():
        raise DataError(f"root={options.root} is not a folder")
    finder = PictureFinder(options.root or path.parent, in_subfolders=options.root is None)
    table = Table(path, options.encoding, finder)
    files, labels = table.columns(options.columns)
    table.require_whole(files, labels)
    places = [f"{path}, row {row.number}" for row in table.rows]
    pictures = finder.paths([row.cell(files) for row in table.rows], places, path)
    texts = [normalized_name(row.cell(labels)) for row in table.rows]
    entries = _without_repeats(
        [*map(_Entry, places, pictures, texts, table.split_names(files, labels))]
    )
    labelled = {entry.split for entry in entries if entry.label}
    rows = rows_of_splits(path, [entry.split for entry in entries], splits, repr, labelled)
    chosen = [[entries[row] for row in split] for split in rows]
    for entry in (entry for split in chosen for entry in split):
        if not entry.label:
            raise DataError(f"{entry.place}: the label is empty; add one, or delete the row")
    if classes is None:
        classes = _classes_of(chosen[0], path)
    numbers = {normalized_name(name): number for number, name in enumerate(classes)}
    if not any(entry.label in numbers for entry in chosen[0]):  # `classes` may name 0, 1, 2, ...
        numbers = {str(number): number for number in range(len(classes))}

    def label_of(entry: _Entry) -> int:
        if entry.label not in numbers:
            raise DataError(
                f"{entry.place}: the label {entry.label!r} is not among the classes "
                f"{listed(classes)}; correct it, or list all classes with classes="
            )
        return numbers[entry.label]

    train, *test = (
        RawSplit(np.array([x.picture for x in split], object), np.array([*map(label_of, split)]))
        for split in chosen
    )
    return RawData(train, test[0] if test else None, classes, from_names=True)


def _without_repeats(entries: list[_Entry]) -> list[_Entry]:
    """The first entry of each picture. A repeated one could end up in both sets."""
    first: dict[str, _Entry] = {}
    repeats = []
    for entry in entries:
        earlier = first.setdefault(entry.picture, entry)
        for what in ("label", "split"):
            if (now := getattr(entry, what)) != (before := getattr(earlier, what)):
                raise DataError(
                    f"{entry.place}: {entry.picture} has the {what} {now!r}, and {before!r} in "
                    f"{earlier.place}; a picture has one {what}, so delete one of the rows"
                )
        if earlier is not entry:
            repeats.append(entry.place)
    if repeats:
        note_left_out(first_and_count(repeats), "an earlier row is the same")
    return list(first.values())


def _classes_of(entries: list[_Entry], path: Path) -> list[str]:
    """The different labels, sorted by name, or by value if all are whole numbers."""
    first: dict[str, _Entry] = {}
    for entry in entries:
        # Single letters are exempt, since a and A are two classes of handwriting.
        loose = unicodedata.normalize("NFKC", entry.label).casefold().rstrip(".").split()
        earlier = first.setdefault(" ".join(loose) if entry.label[1:] else entry.label, entry)
        if earlier.label != entry.label:
            raise DataError(
                f"{entry.place}: the label {entry.label!r} is nearly {earlier.label!r} of "
                f"{earlier.place}; spell them alike or, if they are two, list all with classes="
            )
    classes = sorted(entry.label for entry in first.values())
    if len(classes) < 2:
        raise DataError(f"all pictures to train on in {path} have the label {classes[0]!r}")
    fractions = [x for x in classes if re.fullmatch(r"-?\d+[.,]\d+", x)]
    if len(fractions) > max(len(entries) / 2, _MOST_FRACTIONS):
        raise DataError(
            f"the labels in {path}, such as {fractions[0]}, seem to be measurements; if they are "
            "classes, list them with classes="
        )
    return sorted(classes, key=int) if all(re.fullmatch(r"-?\d+", x) for x in classes) else classes
