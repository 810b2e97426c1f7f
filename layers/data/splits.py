"""Which of a data set's folders or arrays are for training, and which for testing."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from layers.data.errors import DataError, note_left_out

SplitNames = str | Sequence[str]
"""The names of the training split and of any test split, or "none"."""

HOW_TO_NAME_SPLITS = "name the splits with splits=(TRAIN, TEST), or --splits TRAIN TEST"
_ROLES = {
    "train": "train(ing)?",
    "test": "test(ing)?",
    "val": "val(id|idation)?",
    "dev": "dev(el|elopment)?|eval(uation)?|hold_?out|held_?out",
}
"""The words for each role of a split. The first after "train" that the data has is its test set."""
_SUFFIX = r"(_?(sets?|data|images?|imgs?|pictures|photos|files|folder|dir|split|v?\d+(?!\d)))*_?"
"""What may follow the word for a role, as in train_set or val2017."""


def checked_splits(splits: SplitNames | None) -> SplitNames | None:
    """The `splits` option as None, "none" or a list of one or two names."""
    if splits is None:
        return None
    names: list[Any] = list(splits) if isinstance(splits, list | tuple) else [splits]
    if not all(isinstance(x, str) for x in names) or not 1 <= len(set(names)) == len(names) <= 2:
        raise DataError(f'splits must be "none", or one or two different names; got {splits!r}')
    return "none" if names == ["none"] else names


def snake_case(name: str) -> str:
    """The name in lower case with underscores: "TrainSet (1)" gives "train_set_1_"."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", name).lower()


def role_of(name: str) -> str | None:
    """The role in a split's name: "train" for seg_train or train2017, None for train_station."""
    words = snake_case(name)
    roles = (role for role, x in _ROLES.items() if re.fullmatch(rf"(.*_)?({x}){_SUFFIX}", words))
    return next(roles, None)


def choose(path: Path, roles: Mapping[str, str | None], show: Callable[[str], str]) -> list[str]:
    """The training split and any test split. Only `val` beside `test` may go unused.

    Args:
        path: the data set.
        roles: the role of each split, by its name. One is "train".
        show: gives a split's name as a message has it.
    """
    names: dict[str, str] = {}
    for name, role in roles.items():
        if role and names.setdefault(role, name) != name:
            raise DataError(
                f"in {path}, {show(names[role])} and {show(name)} name the same split; "
                f"{HOW_TO_NAME_SPLITS}"
            )
    chosen = [names[role] for role in _ROLES if role in names][:2]
    if others := [name for name, role in roles.items() if name not in chosen and role != "val"]:
        raise DataError(
            f"{path} has pictures in {', '.join(map(show, others))} beside "
            f"{' and '.join(map(show, chosen))}, which would be left out; {HOW_TO_NAME_SPLITS}"
        )
    if "val" in names and names["val"] not in chosen:
        why = f"{show(chosen[1])} is the test set; to choose another, {HOW_TO_NAME_SPLITS}"
        note_left_out(f"{show(names['val'])} in {path}", why)
    return chosen


def rows_of_splits(
    path: Path,
    names: Sequence[str],
    splits: SplitNames | None,
    show: Callable[[str], str],
    labelled: Collection[str],
) -> list[list[int]]:
    """The rows of the training split and of any test split; or all rows, if there are no splits.

    Args:
        path: the data set.
        names: for each row, what may be the name of its split.
        splits: that option, checked.
        show: gives a split's name as a message has it.
        labelled: the names of which some row has a target.
    """
    roles = {name: role_of(name) for name in dict.fromkeys(names)}
    if splits == "none" or (splits is None and not any(roles.values())):
        return [list(range(len(names)))]
    usable = [name for name in roles if name in labelled]
    if splits is None:
        if "train" not in map(roles.get, usable):
            raise DataError(
                f"{path} has {show(next(name for name in roles if roles[name]))}, but nothing to "
                f'train on; {HOW_TO_NAME_SPLITS}; splits="none" takes all as one set'
            )
        for name in [name for name in roles if name not in usable and roles[name]]:
            note_left_out(f"{show(name)} in {path}", "it has no targets")
            del roles[name]
        splits = choose(path, roles, show)
    splits = [name.rstrip("/") for name in splits]
    if missing := [name for name in splits if name not in usable]:
        others = ", ".join(show(name) for name in usable[:20] if name.strip("."))
        raise DataError(
            f"{path} has no split {show(missing[0])}, {f'only {others}' if others else 'nor any'}"
        )
    return [[row for row, name in enumerate(names) if name == split] for split in splits]
