"""Finds the mask of each picture by its name, and the splits that they are in."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from layers.data.errors import DataError, note_left_out
from layers.data.raw import first_and_count
from layers.data.scanning import normalized_name, scan
from layers.data.splits import SplitNames, rows_of_splits, snake_case

_MASK_WORD = re.compile(
    r"(mask|label|annotation|ann|gt|ground|truth|groundtruth|seg|segmentation|target|trimap)s?"
)
_PICTURE_WORD = re.compile(
    r"(image|img|picture|photo|frame|input|original|rgb|sat|jpe?g|png|tiff?)s?"
)
_HOW_TO_PAIR = (
    'if the names end differently, as 7_left.jpg and 7_ids.png do, give endings=("_left", "_ids")'
)


class _File(NamedTuple):
    path: str
    parts: tuple[str, ...]
    """The folders from the given one down, and the name without its suffix or ending."""


def find_pairs(
    pictures_folder: Path,
    masks_folder: Path,
    endings: Sequence[str] | None,
    splits: SplitNames | None,
    skip_unpaired: bool,
) -> list[list[tuple[str, str]]]:
    """The paths of each picture and its mask, in the training split and in any test split."""
    pictures, masks = _pictures_and_masks(pictures_folder, masks_folder, endings)
    keys: list[Callable[[_File], object]] = [lambda x: x.parts, lambda x: _plain(x.parts)]
    if any(all(len(file.parts) == 1 for file in files) for files in (pictures, masks)):
        keys.append(lambda x: _plain(x.parts[-1:]))  # only one of the two has subfolders
    groups = max((_grouped(pictures, masks, key) for key in keys), key=_pair_count)

    # A split that has no masks at all is usual: the test set of a competition.
    tops = [_top_folder(some + others) for some, others in groups]
    labelled = {top for top, (some, others) in zip(tops, groups) if some and others}
    if not labelled:
        raise DataError(
            f"no picture has a mask of the same name: the first picture is {pictures[0].path}, and "
            f"the first mask {masks[0].path}; {_HOW_TO_PAIR}"
        )
    chosen = rows_of_splits(pictures_folder, tops, splits, "{}/".format, labelled)
    return [_pairs([groups[row] for row in rows], skip_unpaired) for rows in chosen]


_Group = tuple[list[_File], list[_File]]
"""The pictures and the masks that have one name."""


def _pictures_and_masks(
    pictures_folder: Path, masks_folder: Path, endings: Sequence[str] | None
) -> _Group:
    """The two kinds of file. The folders may be one, or one may be inside the other."""
    if endings is not None and (
        not isinstance(endings, tuple | list) or [type(x) for x in endings] != [str, str]
    ):
        raise DataError(f'endings must be two texts, such as ("", "_mask"); got {endings!r}')
    picture_ending, mask_ending = endings or ("", "")
    pictures, masks = _files(pictures_folder, picture_ending), _files(masks_folder, mask_ending)
    outer, inner = pictures_folder.resolve(), masks_folder.resolve()

    def without(files: list[_File], folder: Path, others: list[_File], own: Path) -> list[_File]:
        taken = {os.path.relpath(file.path, own) for file in others}
        start = folder / os.path.relpath(own.resolve(), folder.resolve())
        return [file for file in files if os.path.relpath(file.path, start) not in taken]

    if outer == inner and picture_ending == mask_ending:
        masks = [x for x in masks if any(map(_MASK_WORD.fullmatch, _words(" ".join(x.parts))))]
    if (outer == inner and len(picture_ending) > len(mask_ending)) or inner in outer.parents:
        masks = without(masks, masks_folder, pictures, pictures_folder)
    elif inner.is_relative_to(outer):
        pictures = without(pictures, pictures_folder, masks, masks_folder)
    if not pictures or not masks:
        raise DataError(
            f"the pictures and the masks in {pictures_folder} cannot be told apart; give a folder "
            f"for each or, {_HOW_TO_PAIR}"
        )
    return pictures, masks


def _files(folder: Path, ending: str) -> list[_File]:
    """The picture files under `folder` whose names have that ending, before or with the suffix."""
    if not folder.is_dir():
        raise DataError(f"{folder} {'is not a folder' if folder.exists() else 'does not exist'}")
    files, start = [], len(os.path.join(folder.absolute(), ""))
    for path in scan(folder).all_pictures():
        name = normalized_name(path[start:])
        stem = name if ending and name.endswith(ending) else os.path.splitext(name)[0]
        if stem.endswith(ending):
            files.append(_File(path, tuple(stem.removesuffix(ending).split(os.sep))))
    if not files:
        raise DataError(f"{folder} holds no pictures" + (ending and f" that end in {ending!r}"))
    return files


def _words(name: str) -> list[str]:
    """The words and numbers of a name, in lower case: "Img07_GT" gives img, 07 and gt."""
    return re.findall(r"[^\W\d_]+|\d+", snake_case(name))


def _plain(parts: Sequence[str]) -> tuple[tuple[str, ...], ...]:
    """The words of each part, but for those that only say whether a file is a picture or a mask."""
    kept = (
        tuple(
            x for x in _words(part) if not (_MASK_WORD.fullmatch(x) or _PICTURE_WORD.fullmatch(x))
        )
        for part in parts
    )
    return tuple(filter(None, kept))


def _top_folder(files: list[_File]) -> str:
    """The first folder that says more than "images" or "masks", which may be a split."""
    for part in (part for file in files for part in file.parts[:-1]):
        if words := _plain([part]):
            return part if [*words[0]] == _words(part) else "_".join(words[0])
    return "."


def _grouped(
    pictures: list[_File], masks: list[_File], key: Callable[[_File], object]
) -> list[_Group]:
    groups: dict[object, _Group] = defaultdict(lambda: ([], []))
    for side, files in enumerate((pictures, masks)):
        for file in files:
            groups[key(file)][side].append(file)
    return list(groups.values())


def _pair_count(groups: list[_Group]) -> tuple[int, int]:
    """How many names have both kinds of file, and how many have one of each."""
    counts = [len(pictures) * len(masks) for pictures, masks in groups]
    return len(counts) - counts.count(0), counts.count(1)


def _pairs(groups: list[_Group], skip_unpaired: bool) -> list[tuple[str, str]]:
    """One picture and one mask from each group."""
    for pictures, masks in groups:
        if len(pictures) * len(masks) > 1:
            many, one = (masks, pictures) if len(masks) > 1 else (pictures, masks)
            raise DataError(
                f"{many[0].path} and {many[1].path} both go with {one[0].path}; keep one, or "
                'choose by how their names end, as with endings=(".jpg", "_mask.png")'
            )
    for side, lacking in enumerate(("mask", "picture")):
        if alone := [file.path for group in groups if not group[1 - side] for file in group[side]]:
            some = first_and_count(alone)
            if not skip_unpaired:
                raise DataError(
                    f"there is no {lacking} for {some}; add what is missing, or leave such files "
                    f"out with skip_unpaired=True; {_HOW_TO_PAIR}"
                )
            note_left_out(some, f"no {lacking} has that name")
    return [(pictures[0].path, masks[0].path) for pictures, masks in groups if pictures and masks]
