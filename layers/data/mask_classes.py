"""Decides which value or colour of a set's masks is which class, and refuses to guess."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import cudnnwrap as cw
from layers.data.dataset import class_names
from layers.data.errors import DataError
from layers.data.finishing import IGNORED
from layers.data.mask_files import GREY, MaskFile, read_mask, require_exact
from layers.data.raw import listed, renumber_ids
from layers.state import Array

MaskValue = int | str | tuple[int, int, int]
"""A grey value or palette index; or a colour, as (red, green, blue) or "#rrggbb"."""
MaskClasses = Sequence[str] | Mapping[Any, str]
Ignore = MaskValue | list[MaskValue] | None

_MOST_CLASSES = 4096
_LOW_IDS = 64
"""Ids below this are too dark to have been chosen for the eye, so 255 beside them is no class."""
_HOW_TO_LIST = "say which is which with classes={value: name} and ignore="


class MaskSummary(NamedTuple):
    """What one file holds."""

    path: str
    size: tuple[int, int]
    values: list[int]
    colours: list[int]
    """The colour in which each value is shown."""
    is_colour: bool
    has_palette: bool


@dataclass
class MaskCoding:
    """The names of the classes, and the label of each value."""

    classes: list[str]
    labels: dict[int, int]
    by_colour: bool = False
    threshold: int | None = None

    def decode(self, mask: MaskFile, values: Array, path: str) -> Array:
        """The labels for an array of the values of `mask`."""
        if self.threshold is not None:
            return mask.brightness(values) >= self.threshold
        values = mask.colours(values) if self.by_colour else values
        known, labels = np.array(sorted(self.labels.items())).T
        places = np.searchsorted(known, values).clip(max=len(known) - 1)
        if (known[places] != values).any():
            raise DataError(f"{path} has changed since the data was loaded; load it again")
        result: Array = labels[places]
        return result


class MaskOptions:
    """The options `classes`, `ignore` and `threshold` of `load_masks`, checked."""

    def __init__(self, classes: MaskClasses | None, ignore: Ignore, threshold: int | None) -> None:
        self._names = None if classes is None else class_names(classes)  # type: ignore[arg-type]
        is_list = classes is not None and not isinstance(classes, Mapping)
        if is_list and all(re.fullmatch(r"\d+|#[\da-f]{6}", name) for name in self._names or ()):
            # These are the names that a data set gets by default, so they are its values.
            classes = {int(x) if x.isdecimal() else x: x for x in self._names or ()}
        self._guesses_ignored = isinstance(ignore, str) and ignore == "auto"
        ignored = [] if self._guesses_ignored or ignore is None else ignore
        self._ignored = [
            _parsed(x, "ignore") for x in (ignored if isinstance(ignored, list) else [ignored])
        ]
        self._listed: dict[tuple[int, bool], str] | None = None
        if isinstance(classes, Mapping):
            self._listed = {_parsed(x, "a key of classes"): str(classes[x]) for x in classes}
            self._names = list(dict.fromkeys(self._listed.values()))
        if self._names is not None and len(self._names) < 2:
            raise DataError(f"classes needs two or more, with the background; got {classes!r}")
        self._threshold = threshold
        if threshold is not None:
            self._threshold = cw.arguments.integer(threshold, "threshold", least=1, below=65536)
            if self._ignored or (self._names is not None and len(self._names) != 2):
                raise DataError("threshold makes two classes, and cannot be used with ignore")

    def summarize(self, path: str) -> MaskSummary:
        """Read one mask, and check that its values can be classes."""
        mask = read_mask(path)
        values = mask.distinct()
        if self._threshold is None:
            require_exact(mask, values, path, may_guess=self._listed is None)
            colours = mask.colours(values)
        else:
            values = colours = np.unique(mask.brightness(values) >= self._threshold).astype(int)
        height, width = mask.values.shape
        kind = mask.is_colour, mask.palette is not None
        return MaskSummary(path, (width, height), values.tolist(), colours.tolist(), *kind)

    def coding(self, masks: Sequence[MaskSummary]) -> MaskCoding:
        """How to read these masks."""
        if self._threshold is not None:
            return self._coding_by_threshold(masks)
        given = [*(self._listed or ()), *self._ignored]
        by_colour = any(x.is_colour for x in masks) or any(is_colour for _, is_colour in given)
        if not by_colour:
            _require_one_palette(masks)

        def key(value: int, is_colour: bool) -> int:
            return value * GREY if by_colour and not is_colour else value

        # Each value, with the first file that has it.
        found = {
            x: mask.path
            for mask in masks[::-1]
            for x in (mask.colours if by_colour else mask.values)
        }
        ignored, names, labels = {key(*value) for value in self._ignored}, self._names, {}
        if self._listed is not None and names:
            labels = {key(*value): names.index(name) for value, name in self._listed.items()}
        may_ignore_white = self._guesses_ignored and not by_colour and _white(found) not in labels
        if may_ignore_white and self._ignores_white(found, masks):
            ignored = {_white(found)}
        if by_colour and any(x % GREY for x in ignored) and not any(x % GREY for x in found):
            raise DataError("ignore has a colour, and the masks are grey; give a list of values")
        if not (labels and names):
            names, labels = self._classes_in_order(found, ignored, by_colour, masks[0].path)
        labels |= dict.fromkeys(ignored, IGNORED)
        if unknown := sorted(found.keys() - labels.keys()):
            shown = _shown(unknown, by_colour)
            raise DataError(
                f"{found[unknown[0]]} has the value {shown[0]}, which is not among "
                f"classes; add {listed(shown)} to classes or to ignore"
            )
        return MaskCoding(names, labels, by_colour)

    def _coding_by_threshold(self, masks: Sequence[MaskSummary]) -> MaskCoding:
        if len({value for mask in masks for value in mask.values}) < 2:
            raise DataError(
                f"all pixels of {masks[0].path} and the other masks are on one side of "
                f"threshold={self._threshold}; choose another"
            )
        return MaskCoding(self._names or ["0", "1"], {}, threshold=self._threshold)

    def _classes_in_order(
        self, found: Mapping[int, str], ignored: set[int], by_colour: bool, first_mask: str
    ) -> tuple[list[str], dict[int, int]]:
        """The names, and each value's label, where `classes` does not say which value is which."""
        names, values = self._names, sorted(found.keys() - ignored)
        if not (1 if names else 2) <= len(values) <= _MOST_CLASSES:
            count = "fewer than two" if len(values) < 2 else f"{len(values):,}"
            raise DataError(
                f"{first_mask} and the other masks would make {count} classes, with the "
                f"values {listed(_shown(sorted(found), by_colour))}; {_HOW_TO_LIST}"
            )
        values = _values_of_classes(values, names, by_colour)
        shown = _shown(values, by_colour)
        if names and len(values) != len(names):
            raise DataError(
                f"classes has {len(names)} names, and the masks have {len(values)} values, "
                f"{listed(shown)}, the last in {found[values[-1]]}; {_HOW_TO_LIST}"
            )
        return names or shown, {value: label for label, value in enumerate(values)}

    def _ignores_white(self, found: Mapping[int, str], masks: Sequence[MaskSummary]) -> bool:
        """Whether 255, or 65535 in 16 bits, marks pixels to ignore, rather than a class."""
        white = _white(found)
        others = sorted(found.keys() - {white})
        if white not in found or others in ([], [0]):
            return False
        if others == [0, 1] and not any({1, white} <= {*mask.values} for mask in masks):
            raise DataError(
                f"{found[1]} has the value 1 and {found[white]} has {white}, and no mask has both; "
                f'if they mean the same, give classes={{0: "background", 1: "object", {white}: '
                f'"object"}}; if {white} marks pixels to leave out, give ignore={white}'
            )
        if others[-1] < max(2 * len(others), _LOW_IDS, len(self._names or ())):
            return len(self._names or ()) <= white
        if self._names is not None:
            return len(self._names) != len(found)
        if others[0] == 0 and np.ptp(np.diff([*others, white])) <= len(others):  # as 0, 128, 255
            return False
        raise DataError(
            f"the masks have the values {listed([*map(str, sorted(found))])}, so {white} in "
            f"{found[white]} could be a class or mark pixels to leave out; give ignore=None or "
            f"ignore={white}; for soft edges around one object, give threshold={white // 2 + 1}"
        )


def _shown(values: Sequence[int], by_colour: bool) -> list[str]:
    return [f"#{value:06x}" if by_colour else str(value) for value in values]


def _white(values: Mapping[int, str]) -> int:
    return 255 if max(values) <= 255 else 65535


def _values_of_classes(values: list[int], names: list[str] | None, by_colour: bool) -> list[int]:
    """The value of each class: 0, 1, 2 and so on, unless the `values` are ids or colours."""
    if by_colour:
        return values
    if names:
        return list(range(len(names))) if values[-1] < len(names) else values
    _, ids = renumber_ids([np.array(values)], None)
    return values if ids else list(range(values[-1] + 1))


def _require_one_palette(masks: Sequence[MaskSummary]) -> None:
    """Refuse indices that differ from file to file, as tools that shrink files leave them."""
    greys = {value: mask.path for mask in masks if not mask.has_palette for value in mask.values}
    first: dict[int, tuple[int, str]] = {}
    for mask in (mask for mask in masks if mask.has_palette):
        for index, colour in zip(mask.values, mask.colours):
            earlier, other = first.setdefault(index, (colour, mask.path))
            grey, tint = divmod(colour, GREY)
            if earlier != colour:
                clash = f"#{earlier:06x} in {other}"
            elif not tint and grey != index and grey in greys:
                clash = f"that colour has the value {grey} in {greys[grey]}"
            else:
                continue
            raise DataError(
                f"index {index} is #{colour:06x} in {mask.path}, and {clash}, so indices are not "
                'classes; to go by colour, give classes={"#000000": "background", ...}'
            )


def _parsed(value: Any, what: str) -> tuple[int, bool]:
    """A `MaskValue` as one integer, and whether that is a colour."""
    if isinstance(value, str) and re.fullmatch(r"#[\da-fA-F]{6}", value):
        return int(value[1:], 16), True
    if isinstance(value, tuple) and len(value) == 3:
        return int.from_bytes(cw.arguments.integer(x, what, 0, 256) for x in value), True
    if isinstance(value, int | np.integer):
        return cw.arguments.integer(value, what, 0, 65536), False
    raise DataError(
        f'{what} must be a value in the masks, such as 255, (255, 0, 0) or "#ff0000"; got {value!r}'
    )
