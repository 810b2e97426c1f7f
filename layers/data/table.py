"""The rows and columns of a CSV file of pictures' names. It refuses to guess which is which."""

import csv
import io
import json
import re
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from layers.data.errors import DataError, require_readable_size
from layers.data.picture_names import PictureFinder, has_picture_suffix
from layers.data.raw import listed
from layers.data.splits import role_of, snake_case

Columns = Sequence[str | int]

_DELIMITERS = ",;\t|"
_SAMPLED_ROWS = 200
"""The first rows, from which the delimiter and the column of names are found."""
# Headings, in snake case.
_FILE_HEADING = re.compile(r"(.*_)?(file(name|path)?|image|img|picture|photo|path|name|id)s?(_.*)?")
_LABEL_HEADINGS = (
    re.compile(r"labels?"),
    re.compile(r"(.*_)?(label|class|classe|category|target|species|breed|diagnosi|y)s?(_.*)?"),
)
"""The first that any column has decides."""
_SPLIT_HEADING = re.compile(r"split|subset|partition")
_HOW_TO_CHOOSE = "keep only the names and the labels, or choose them with columns=(FILE, LABEL)"


class _Row(NamedTuple):
    number: int
    """As a spreadsheet shows it: from 1, with blank rows counted."""
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


class Table:
    """A table's rows of data, and its heading, which has no cells if there is none."""

    def __init__(self, path: Path, encoding: str | None, finder: PictureFinder) -> None:
        self.path, rows = path, _rows(path, _text(path, encoding), finder)
        sample, self._width = rows[:_SAMPLED_ROWS], max(len(row.cells) for row in rows)
        found = [
            {cell for row in sample if finder.find(cell := row.cell(column))}
            for column in range(self._width)
        ]
        if not any(found):
            raise DataError(
                f"{path} names no picture that is in {finder.folder} or one of its subfolders: "
                f"row {sample[-1].number} has {listed(sample[-1].cells, 5)}; write the names as "
                "they lead from there, with any leading zeros, or give root="
            )
        self._with_names = _columns_with_names(found)
        first = next(
            n
            for n, row in enumerate(sample)
            if any(row.cell(x) in found[x] for x in self._with_names)
        )
        # Of the rows above the first picture that is found, some may name one that is missing.
        first = next((n for n in range(first) if self._is_data(rows[n], sample[first:])), first)
        self.heading, self.rows = _heading_among(rows[:first]), rows[first:]

    def _is_data(self, row: _Row, below: list[_Row]) -> bool:
        """Whether a row that names no picture that exists is still no heading or title."""
        names = [row.cell(column) for column in self._with_names]
        has_a_label = any(x and x == y.cell(n) for y in below for n, x in enumerate(row.cells))
        has_an_id = any(row.cells[1:]) and any(re.fullmatch(r"\S*\d\S*", x) for x in names)
        return has_a_label or has_an_id or any(map(has_picture_suffix, names))

    def columns(self, given: Columns | None) -> tuple[int, int]:
        """The column of the pictures' names, and that of the labels."""
        if given is not None:
            if not isinstance(given, tuple | list) or len(given) != 2 or given[0] == given[1]:
                raise DataError(f"columns must be two headings or indices; got {given!r}")
            return self._column(given[0]), self._column(given[1])
        names = self._with_names
        if len(names) > 1:
            names = self._headed(_FILE_HEADING, names) or names
        if len(names) > 1:
            raise DataError(
                f"in {self.path}, {self._shown(names)} could each name the pictures; "
                f"{_HOW_TO_CHOOSE}"
            )
        others = [n for n in range(self._width) if n != names[0] and not self._is_filler(n)]
        if len(others) > 1:
            others = [n for n in others if not self._has_splits(n)] or others
        labels = next(filter(None, (self._headed(x, others) for x in _LABEL_HEADINGS)), others)
        if not labels:
            raise DataError(f"{self.path} has no labels beside the names in {self._shown(names)}")
        if len(labels) > 1:
            raise DataError(
                f"in {self.path}, {self._shown(labels)} could each hold the labels; head one "
                f'"label", {_HOW_TO_CHOOSE}{self._row_out_of_line()}'
            )
        if all(has_picture_suffix(row.cell(labels[0])) for row in self.rows):
            raise DataError(
                f"in {self.path}, {self._shown(labels)} names pictures, and not classes; for "
                "masks, use layers.data.load_masks"
            )
        return names[0], labels[0]

    def require_whole(self, files: int, labels: int) -> None:
        """Refuse rows whose cells have run together or apart."""
        width = len(self.heading.cells)
        for row in self.rows:
            place = f"{self.path}, row {row.number}"
            if any("\n" in x or "\r" in x for x in (row.cell(files), row.cell(labels))):
                raise DataError(f"{place}: a name or label has a line break; close any open quote")
            if width > max(files, labels) and any(row.cells[width:]):
                raise DataError(
                    f"{place}: there are more cells than headings, {listed(row.cells)}; put quotes "
                    "around a text that has the delimiter in it"
                )

    def split_names(self, files: int, labels: int) -> list[str]:
        """For each row, its split: from a column of those, or the first folder of its name."""
        columns = [
            n for n in range(self._width) if n not in (files, labels) and self._has_splits(n)
        ]
        if len(columns) > 1:
            raise DataError(f"in {self.path}, {self._shown(columns)} both name splits; keep one")
        if columns:
            return [row.cell(columns[0]) for row in self.rows]
        paths = (row.cell(files).replace("\\", "/").split("/")[:-1] for row in self.rows)
        names = [next(filter(role_of, folders), "") for folders in paths]
        # A folder named train may be a class of trains, or hold all pictures.
        roles = set(map(role_of, set(names)))
        return (
            names
            if "train" in roles and None not in roles and len(roles) > 1
            else [""] * len(names)
        )

    def _column(self, name: str | int) -> int:
        if isinstance(name, int) and 0 <= name < self._width:
            return name
        if isinstance(name, str) and self.heading.cells.count(name) == 1:
            return self.heading.cells.index(name)
        raise DataError(
            f"columns: {self.path} has no single column {name!r}; it has "
            f"{self._shown(range(self._width))}, and indices count from 0"
        )

    def _headed(self, pattern: re.Pattern[str], columns: Sequence[int]) -> list[int]:
        return [n for n in columns if pattern.fullmatch(snake_case(self.heading.cell(n)))]

    def _is_filler(self, column: int) -> bool:
        """Whether a column is empty, or has the row numbers that pandas writes with no heading."""
        cells = [row.cell(column) for row in self.rows]
        is_unnamed = self.heading.cells and re.fullmatch(
            r"(Unnamed: \d+)?", self.heading.cell(column)
        )
        is_numbering = all(map(str.isdecimal, cells)) and len(set(cells)) == len(cells)
        return not any(cells) or bool(is_unnamed and is_numbering)

    def _has_splits(self, column: int) -> bool:
        values = {row.cell(column) for row in self.rows} - {""}
        return bool(
            self._headed(_SPLIT_HEADING, [column]) or (values and all(map(role_of, values)))
        )

    def _shown(self, columns: Sequence[int]) -> str:
        names = [repr(self.heading.cell(n) or n) for n in columns]
        return f"column{'s' if len(names) > 1 else ''} {', '.join(names[:20])}"

    def _row_out_of_line(self) -> str:
        """For a message, the first row that has more cells than another."""
        least = min(len(row.cells) for row in (*self.rows, self.heading) if row.cells)
        for row in self.rows:
            if any(row.cells[least:]):
                return f"; row {row.number} has more cells than others, so a text may lack quotes"
        return ""


def _columns_with_names(found: Sequence[set[str]]) -> list[int]:
    """Those that name about the most pictures, given the names that were found in each."""
    # Row numbers and labels may look like names too, if the pictures are 0.png, 1.png, ...
    merits = [(any(map(has_picture_suffix, names)), len(names)) for names in found]
    has_suffix, most = max(merits)
    return [n for n, merit in enumerate(merits) if merit[0] == has_suffix and merit[1] > 0.8 * most]


def _heading_among(rows: Sequence[_Row]) -> _Row:
    """Among titles and notes, the heading is the last row, or the last with a word for labels."""
    headings = [row for row in rows if any(row.cells[1:])] or [_Row(0, [])]
    return max(
        reversed(headings),
        key=lambda row: any(_LABEL_HEADINGS[-1].fullmatch(snake_case(x)) for x in row.cells),
    )


def _text(path: Path, encoding: str | None) -> str:
    require_readable_size(path, path.stat().st_size)
    remedy = 'save it as "CSV UTF-8", or give its encoding=, such as "cp1252"'
    try:
        content = path.read_bytes()
        text = content.decode(encoding or json.detect_encoding(content))  # UTF-8, -16 or -32
    except UnicodeDecodeError as error:
        line = len((error.object[: error.start] + b".").splitlines())
        raise DataError(
            f"{path}, row {line}: this is not {error.encoding} text; {remedy}"
        ) from None
    except (LookupError, TypeError):
        raise DataError(f'encoding must be a name such as "cp1252"; got {encoding!r}') from None
    if "\0" in text:
        raise DataError(f"{path} has null characters, so it is not text as it was read; {remedy}")
    return text.removeprefix("\ufeff")


def _rows(path: Path, text: str, finder: PictureFinder) -> list[_Row]:
    """The rows that are not blank, split at the delimiter that sets pictures' names apart."""

    def split(delimiter: str, count: int | None) -> list[_Row]:
        lines = io.StringIO(text, newline="")
        records = csv.reader(
            lines, delimiter=delimiter, skipinitialspace=True, strict=count is None
        )
        rows, number = [], 0
        try:
            for number, record in enumerate(islice(records, count), 1):
                if any(cells := [cell.strip() for cell in record]):
                    rows.append(_Row(number, cells))
        except csv.Error as error:
            if count is None:
                raise DataError(
                    f"{path}, row {number + 1}: {error}; put a text wholly in quotes, and "
                    "double any quote in it"
                ) from None
        return rows

    def merit(delimiter: str) -> tuple[int, int]:
        rows = [row for row in split(delimiter, _SAMPLED_ROWS) if len(row.cells) > 1]
        return sum(any(map(finder.find, row.cells)) for row in rows), len(rows)

    rows = split(max(_DELIMITERS, key=merit), None)
    if not any(len(row.cells) > 1 for row in rows):
        raise DataError(
            f"{path} has {'one column' if rows else 'no rows'}; each row needs a picture's name "
            "and its label, with a comma, a semicolon or a tab between them"
        )
    return rows
