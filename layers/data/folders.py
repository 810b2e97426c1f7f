"""Tells the splits and the classes in a folder of pictures, and refuses to guess."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from itertools import permutations, product
from pathlib import Path

import numpy as np

from layers.data.errors import DataError, note_left_out
from layers.data.parts import Part, Parts, numbered
from layers.data.splits import NAME_THEM, Splits, choose, role_of, words_in
from layers.data.tree import Folder, composed, scan

_IF_CLASSES = 'if the folders are classes, say so with splits="none", or --splits none'
_IF_INNER = "if it is a class, rename it, or list all classes with classes="
_INPUTS = re.compile(r"(.*_)?((jpeg)?images?|imgs?|inputs?|originals?|rgb|frames|photos)[_\d]*")
_TARGETS = re.compile(
    r"(?:.*_)?(mask|label|annotation|ann|target|gt|ground_?truth|seg|segmentation|trimap|depth)"
    r"s?(_.*|\d*)"
)
_UNLABELLED = re.compile(r"(.*_)?(pred(ict(ions?)?)?|inference|unlabell?ed)(_.*|\d*)")
_MOST_PAIRED_FOLDERS = 8
"""Among more, one named gas_mask or photos is just another class."""
_MASK_MARK = re.compile(r"[-_. ](mask|seg|segmentation|gt)[-_\d]*(?=\.\w+$)", re.I)


def read(path: Path, classes: Sequence[str] | None, splits: Splits | None) -> Parts | None:
    """None where no subfolder has a picture."""
    if not (root := scan(path)).subfolders:
        return None
    given = {composed(name) for name in classes or ()}
    is_told = splits == "none" or (splits is None and {x.name for x in root.subfolders} <= given)
    if is_told:
        chosen = [root]
    else:
        chosen = _recognised_splits(root) if splits is None else _named_splits(root, splits)
    for split in chosen:
        if not is_told and not {folder.name for folder in split.subfolders} <= given:
            _require_no_masks_among(split.subfolders, _IF_CLASSES if split is root else _IF_INNER)
        if splits is None:
            _require_few_loose(split.pictures, split)
            _require_no_run_as_class(split)
        if splits is None or classes is None:  # with both, as on resuming, nothing is left open
            _require_no_masks_in_classes(split)
    _require_each_once(chosen)
    if names := chosen[0].pictureless:
        note_left_out(f"{'/, '.join(names)}/ in {chosen[0].path}", "no pictures, so no class")
    if classes is None:
        classes = sorted({folder.name for folder in chosen[0].subfolders})
        if len(classes) < 2:
            raise DataError(
                f"all pictures to train on are under {chosen[0].subfolders[0].path}, which would "
                "be the only class; give the folder that has one subfolder for each class"
            )
    train, *test = (_part(split, classes) for split in chosen)
    return Parts(train, test[0] if test else None, classes, from_names=True)


def _named_splits(root: Folder, names: Splits) -> list[Folder]:
    folders = {folder.name: folder for folder in root.subfolders if folder.subfolders}
    names = [composed(name.rstrip("/")) for name in names]
    if missing := [name for name in names if name not in folders]:
        raise DataError(f"{root.path} has no {missing[0]}/ with one subfolder for each class")
    return [folders[name] for name in names]


def _recognised_splits(root: Folder) -> list[Folder]:
    """The folders that hold the classes. One that is named train may well hold trains."""
    roles = {folder.name: role_of(folder.name) for folder in root.subfolders}
    nested = [folder.name for folder in root.subfolders if folder.subfolders]
    held_out = [name for name, role in roles.items() if role not in (None, "train")]
    if not any(roles[name] == "train" for name in nested):
        if held_out and ("train" in roles.values() or set(held_out) & set(nested)):
            raise DataError(
                f"{root.path} has {held_out[0]}/, but no train/ with one subfolder for each class; "
                f"{NAME_THEM}; {_IF_CLASSES}"
            )
        _require_no_masks_among(root.subfolders, _IF_CLASSES)  # it has the more telling message
        _require_different_subfolders(root)
        _require_no_split_twins(root)
        return [root]
    # A folder without subfolders is no split, whatever its name.
    loose = list(root.pictures)
    for folder in root.subfolders if set(held_out) & set(nested) else ():
        if folder.name not in nested:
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
    """a/{cat,dog} beside b/{cat,dog} looks just like cat/{in,out} beside dog/{in,out}."""
    counts = Counter(x.name.lower() for folder in root.subfolders for x in folder.subfolders)
    shared = sorted(name for name, count in counts.items() if count > 1)
    holders = [x for x in root.subfolders if any(y.name.lower() in shared for y in x.subfolders)]
    # One name, such as images, is no list of classes, unless a split lacks the others.
    if len(shared) > 1 or any(len(x.subfolders) > 1 and not x.pictures for x in holders):
        raise DataError(
            f"in {root.path}, {holders[0].name}/ and {holders[1].name}/ hold the same subfolders "
            f"({', '.join(shared[:3])}), so they could be splits or classes; {NAME_THEM}; "
            f"{_IF_CLASSES}"
        )
    names = {folder.name for folder in root.subfolders}
    for folder in root.subfolders:
        if len(repeated := sorted(names & {x.name for x in folder.subfolders})) > 1:
            raise DataError(
                f"{folder.path} holds {repeated[0]}/ and {repeated[1]}/, like the folder above it, "
                f"so it could be a copy or a split; move it away or, {_IF_CLASSES}"
            )


def _require_no_split_twins(root: Folder) -> None:
    """Names that differ only in the word for a split, such as train_cat and test_cat."""
    names = {words_in(folder.name): folder.name for folder in root.subfolders}
    for (words, name), other in product(names.items(), ("test", "val", "validation")):
        twin = re.sub(r"(?<![a-z])train(ing)?(?![a-z])", other, words)
        if twin != words and twin in names:
            raise DataError(
                f"in {root.path}, {name}/ and {names[twin]}/ seem to be splits; arrange them as "
                f"train/CLASS and test/CLASS or, {_IF_CLASSES}"
            )


def _require_no_masks_in_classes(split: Folder) -> None:
    for folder in (inner for top in split.subfolders for inner in top.walk()):
        _require_no_masks_among(folder.subfolders, "move it away")
        if marked := list(filter(_MASK_MARK.search, folder.pictures)):
            stems = {os.path.splitext(path)[0] for path in folder.pictures}
            for path in marked:
                if os.path.splitext(_MASK_MARK.sub("", path))[0] in stems:
                    raise DataError(f"{path} seems to be another picture's mask; move masks away")


def _require_few_loose(loose: Sequence[str], split: Folder) -> None:
    """A cover picture is common. As many as a class has are data that lacks its label."""
    if not loose:
        return
    some = loose[0] + (f" and {len(loose) - 1:,} more pictures" if len(loose) > 1 else "")
    if len(loose) >= max(min(len(folder.all_pictures()) for folder in split.subfolders), 2):
        raise DataError(
            f"{some} are in no class folder; move them into one or, to leave them out, "
            f"{NAME_THEM}; {_IF_CLASSES}"
        )
    note_left_out(some, "not in a class folder")


def _require_no_run_as_class(split: Folder) -> None:
    """A few pictures beside a checkpoint are more likely a run's plots than a class."""
    for top in split.subfolders:
        if runs := [folder for folder in top.walk() if folder.has_checkpoint]:
            others = [len(x.all_pictures()) for x in split.subfolders if x is not top]
            if 2 * len(top.all_pictures()) < min(others, default=0):
                raise DataError(
                    f"{runs[0].path} holds a checkpoint and a few pictures, so it could be a run "
                    "or a class; move the run, or the checkpoint, out of the data"
                )


def _require_no_masks_among(folders: Sequence[Folder], remedy: str) -> None:
    """Classes often have the same file names too, so a folder's name has to hint at pairs."""
    for one, other in permutations(folders, 2) if len(folders) <= _MOST_PAIRED_FOLDERS else ():
        if _are_paired(one, other):
            raise DataError(
                f"{other.path} seems to hold the masks or targets of the pictures in {one.name}/, "
                f"and only pictures with one class each can be read; {remedy}"
            )


def _is_unlabelled(folder: Folder) -> bool:
    return bool(_UNLABELLED.fullmatch(words_in(folder.name)))


def _is_input(folder: Folder) -> bool:
    return bool(_INPUTS.fullmatch(words_in(folder.name)))


def _are_paired(inputs: Folder, targets: Folder) -> bool:
    target = _TARGETS.fullmatch(words_in(targets.name))
    if target and target[1] in inputs.name.lower():  # such as with_mask and without_mask
        return False
    if target and _is_input(inputs):
        return True
    if not target and (words_in(inputs.name) not in ("images", "imgs") or _is_input(targets)):
        return False
    first, second = (
        {Path(_MASK_MARK.sub("", path)).stem for path in folder.all_pictures()}
        for folder in (inputs, targets)
    )
    return 2 * len(first & second) > max(len(first), len(second))


def _require_each_once(splits: Sequence[Folder]) -> None:
    """Links could give pictures two labels, or put them in both sets."""
    seen: dict[Path, Path] = {}
    for folder in (x for split in splits for top in split.subfolders for x in top.walk()):
        if (first := seen.setdefault(folder.real, folder.path)) != folder.path:
            raise DataError(f"{first} and {folder.path} are one folder, through a link; keep one")


def _part(split: Folder, classes: Sequence[str]) -> Part:
    names = [folder.name for folder in split.subfolders]
    labels = numbered(names, [composed(str(name)) for name in classes], split.path)
    groups = [folder.all_pictures() for folder in split.subfolders]
    paths = np.array([path for group in groups for path in group], object)
    return Part(paths, labels.repeat([len(group) for group in groups]))
