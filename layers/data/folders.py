"""Finds the splits and the classes in a folder of pictures, and refuses to guess."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from itertools import permutations, product
from pathlib import Path

import numpy as np

from layers.data.errors import DataError, note_left_out
from layers.data.raw import RawData, RawSplit, first_and_count, labels_of_names
from layers.data.scanning import Folder, normalized_name, scan
from layers.data.splits import HOW_TO_NAME_SPLITS, SplitNames, choose, role_of, snake_case

_IF_CLASSES = 'if the folders are classes, say so with splits="none", or --splits none'
_IF_ONE_CLASS = "if it is a class, rename it, or list all classes with classes="
# Folder names, in snake case, of a segmentation set's pictures, of its masks, and of pictures that
# have no labels.
_INPUTS = re.compile(r"(.*_)?((jpeg)?images?|imgs?|inputs?|originals?|rgb|frames|photos)[_\d]*")
_TARGETS = re.compile(
    r"(?:.*_)?(mask|label|annotation|ann|target|gt|ground_?truth|seg|segmentation|trimap|depth)"
    r"s?(_.*|\d*)"
)
_UNLABELLED = re.compile(r"(.*_)?(pred(ict(ions?)?)?|inference|unlabell?ed)(_.*|\d*)")
_MAX_PAIRED_FOLDERS = 8
"""Masks are looked for only among this few folders. Among more, gas_mask is just a class."""
_MASK_SUFFIX = re.compile(r"[-_. ](mask|seg|segmentation|gt)[-_\d]*(?=\.\w+$)", re.I)
"""The end of a mask's file name, as in 12_mask.png."""


def read(path: Path, classes: Sequence[str] | None, splits: SplitNames | None) -> RawData | None:
    """The paths and labels of the pictures under `path`, or None if no subfolder has any."""
    root = scan(path)
    if not root.subfolders:
        return None
    given = {normalized_name(name) for name in classes or ()}
    top_names = {folder.name for folder in root.subfolders}
    top_are_classes = splits == "none" or (splits is None and top_names <= given)
    if top_are_classes:
        chosen = [root]
    elif splits is None:
        chosen = _recognised_splits(root)
    else:
        chosen = _named_splits(root, splits)
    for split in chosen:
        if not top_are_classes and not {folder.name for folder in split.subfolders} <= given:
            _require_no_masks_among(
                split.subfolders, _IF_CLASSES if split is root else _IF_ONE_CLASS
            )
        if splits is None:
            _require_few_loose(split.pictures, split)
            _require_no_run_as_class(split)
        # A caller that gives both, as a resumed run does, has said exactly what to read.
        if splits is None or classes is None:
            _require_no_masks_in_classes(split)
    _require_each_once(chosen)
    if names := chosen[0].pictureless:
        note_left_out(f"{'/, '.join(names)}/ in {chosen[0].path}", "no pictures, so no class")
    if classes is None:
        classes = sorted({folder.name for folder in chosen[0].subfolders})
        if len(classes) < 2:
            raise DataError(
                f"all pictures to train on are under {chosen[0].subfolders[0].path}, which would "
                "be the only class; give the folder that has one subfolder for each class, or a "
                ".csv file of names and labels"
            )
    train, *test = (_read_split(split, classes) for split in chosen)
    return RawData(train, test[0] if test else None, classes, from_names=True)


def _named_splits(root: Folder, names: SplitNames) -> list[Folder]:
    """The folders of the splits with these names."""
    folders = {folder.name: folder for folder in root.subfolders if folder.subfolders}
    names = [normalized_name(name.rstrip("/")) for name in names]
    if missing := [name for name in names if name not in folders]:
        raise DataError(f"{root.path} has no {missing[0]}/ with one subfolder for each class")
    return [folders[name] for name in names]


def _recognised_splits(root: Folder) -> list[Folder]:
    """The folders of the training and any test split, by their names; or else `root` alone.

    A folder named train is a split only if it has subfolders: it may be a class of trains.
    """
    roles = {folder.name: role_of(folder.name) for folder in root.subfolders}
    nested = [folder.name for folder in root.subfolders if folder.subfolders]
    held_out = [name for name, role in roles.items() if role not in (None, "train")]
    if not any(roles[name] == "train" for name in nested):
        if held_out and ("train" in roles.values() or set(held_out) & set(nested)):
            raise DataError(
                f"{root.path} has {held_out[0]}/, but no train/ with one subfolder for each class; "
                f"{HOW_TO_NAME_SPLITS}; {_IF_CLASSES}"
            )
        _require_no_masks_among(root.subfolders, _IF_CLASSES)  # first, for its clearer message
        _require_different_subfolders(root)
        _require_no_splits_in_names(root)
        return [root]
    # A folder without subfolders is no split, whatever its name.
    loose = list(root.pictures)
    if set(held_out) & set(nested):
        for folder in root.subfolders:
            if folder.name in nested:
                continue
            if roles.pop(folder.name) not in (None, "train") or _is_unlabelled(folder):
                note_left_out(folder.path, "it has no subfolders, so its pictures have no labels")
            else:
                loose += folder.pictures
    roles = {name: role if name in nested else None for name, role in roles.items()}
    try:
        names = choose(root.path, roles, "{}/".format)
    except DataError as error:
        raise DataError(f"{error}; {_IF_CLASSES}") from None
    chosen = _named_splits(root, names)
    _require_few_loose(loose, chosen[0])
    return chosen


def _require_different_subfolders(root: Folder) -> None:
    """Refuse a/{cat,dog} beside b/{cat,dog}, which looks just like {cat,dog}/{in,out}."""
    counts = Counter(x.name.lower() for folder in root.subfolders for x in folder.subfolders)
    shared = sorted(name for name, count in counts.items() if count > 1)
    holders = [x for x in root.subfolders if any(y.name.lower() in shared for y in x.subfolders)]
    # One shared name is usual (cat/images, dog/images). It is suspect only if a folder has other
    # subfolders too, as when a test split lacks all classes but one.
    if len(shared) > 1 or any(len(x.subfolders) > 1 and not x.pictures for x in holders):
        raise DataError(
            f"in {root.path}, {holders[0].name}/ and {holders[1].name}/ hold the same subfolders "
            f"({', '.join(shared[:3])}), so they could be splits or classes; {HOW_TO_NAME_SPLITS}; "
            f"{_IF_CLASSES}"
        )
    names = {folder.name for folder in root.subfolders}
    for folder in root.subfolders:
        repeated = sorted(names & {x.name for x in folder.subfolders})
        if len(repeated) > 1:
            raise DataError(
                f"{folder.path} holds {repeated[0]}/ and {repeated[1]}/, like the folder above it, "
                f"so it could be a copy or a split; move it away or, {_IF_CLASSES}"
            )


def _require_no_splits_in_names(root: Folder) -> None:
    """Refuse classes that differ only in the word for a split: train_cat and test_cat."""
    names = {snake_case(folder.name): folder.name for folder in root.subfolders}
    for (words, name), other in product(names.items(), ("test", "val", "validation")):
        twin = re.sub(r"(?<![a-z])train(ing)?(?![a-z])", other, words)
        if twin != words and twin in names:
            raise DataError(
                f"in {root.path}, {name}/ and {names[twin]}/ seem to be splits; arrange them as "
                f"train/CLASS and test/CLASS or, {_IF_CLASSES}"
            )


def _require_no_masks_in_classes(split: Folder) -> None:
    """Refuse folders of masks within a class, and x_mask.png beside x.png."""
    for folder in (inner for top in split.subfolders for inner in top.walk()):
        _require_no_masks_among(folder.subfolders, "move it away")
        if marked := list(filter(_MASK_SUFFIX.search, folder.pictures)):
            stems = {os.path.splitext(path)[0] for path in folder.pictures}
            for path in marked:
                if os.path.splitext(_MASK_SUFFIX.sub("", path))[0] in stems:
                    raise DataError(
                        f"{path} seems to be another picture's mask; move masks away or, for "
                        "segmentation, use layers.data.load_masks"
                    )


def _require_few_loose(loose: Sequence[str], split: Folder) -> None:
    """Leave out a few pictures that are in no class, such as a cover; refuse a class's worth."""
    if not loose:
        return
    some = first_and_count(loose, "more pictures")
    if len(loose) >= max(min(len(folder.all_pictures()) for folder in split.subfolders), 2):
        raise DataError(
            f"{some} are in no class folder; move them into one or, to leave them out, "
            f"{HOW_TO_NAME_SPLITS}; {_IF_CLASSES}"
        )
    note_left_out(some, "not in a class folder")


def _require_no_run_as_class(split: Folder) -> None:
    """Refuse a small class with a checkpoint in it, which is more likely a run with its plots."""
    for top in split.subfolders:
        if runs := [folder for folder in top.walk() if folder.has_checkpoint]:
            others = [len(x.all_pictures()) for x in split.subfolders if x is not top]
            if 2 * len(top.all_pictures()) < min(others, default=0):
                raise DataError(
                    f"{runs[0].path} holds a checkpoint and a few pictures, so it could be a run "
                    "or a class; move the run, or the checkpoint, out of the data"
                )


def _require_no_masks_among(folders: Sequence[Folder], remedy: str) -> None:
    """Refuse folders of which one seems to hold the masks of another's pictures."""
    if len(folders) > _MAX_PAIRED_FOLDERS:
        return
    for one, other in permutations(folders, 2):
        if _are_paired(one, other):
            raise DataError(
                f"{other.path} seems to hold the masks or targets of the pictures in {one.name}/, "
                f"and only pictures with one class each can be read; {remedy}; for segmentation, "
                "use layers.data.load_masks"
            )


def _is_unlabelled(folder: Folder) -> bool:
    return bool(_UNLABELLED.fullmatch(snake_case(folder.name)))


def _is_input(folder: Folder) -> bool:
    return bool(_INPUTS.fullmatch(snake_case(folder.name)))


def _are_paired(inputs: Folder, targets: Folder) -> bool:
    """Whether `targets` seems to hold a mask for each picture in `inputs`.

    Classes often have the same file names too, so a folder's name has to hint at it as well.
    """
    target = _TARGETS.fullmatch(snake_case(targets.name))
    if target and target[1] in inputs.name.lower():  # such as with_mask and without_mask
        return False
    if target and _is_input(inputs):
        return True
    if not target and (snake_case(inputs.name) not in ("images", "imgs") or _is_input(targets)):
        return False
    first, second = (
        {Path(_MASK_SUFFIX.sub("", path)).stem for path in folder.all_pictures()}
        for folder in (inputs, targets)
    )
    return 2 * len(first & second) > max(len(first), len(second))


def _require_each_once(splits: Sequence[Folder]) -> None:
    """Refuse links that would give pictures two labels, or put them in both sets."""
    seen: dict[Path, Path] = {}
    for folder in (x for split in splits for top in split.subfolders for x in top.walk()):
        first = seen.setdefault(folder.real, folder.path)
        if first != folder.path:
            raise DataError(f"{first} and {folder.path} are one folder, through a link; keep one")


def _read_split(split: Folder, classes: Sequence[str]) -> RawSplit:
    """The paths of a split's pictures, each labelled by the top folder that it is in."""
    names = [folder.name for folder in split.subfolders]
    labels = labels_of_names(names, [normalized_name(str(name)) for name in classes], split.path)
    groups = [folder.all_pictures() for folder in split.subfolders]
    paths = np.array([path for group in groups for path in group], object)
    return RawSplit(paths, labels.repeat([len(group) for group in groups]))
