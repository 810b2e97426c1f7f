"""What a reader finds, before it is resized and normalised."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from layers.data.errors import DataError
from layers.state import Array

_TEST_FRACTION = 0.2


class RawSplit(NamedTuple):
    """The pictures and labels of a training or a test set."""

    pictures: Array
    """uint8 or uint16 (N, C, H, W), or N paths."""
    labels: Array


class RawData(NamedTuple):
    """All that a reader found. Without a `test` set, one is split off later."""

    train: RawSplit
    test: RawSplit | None
    classes: Sequence[str] | None = None
    from_names: bool = False
    """Whether the labels were names, and are now indices into `classes`. Others may be ids."""


def split_off_test(whole: RawSplit, seed: int) -> tuple[RawSplit, RawSplit]:
    """Set a fifth of each class aside for testing. A class of two or more is on both sides."""
    order = np.random.default_rng(seed).permutation(len(whole.labels))
    order = order[np.argsort(whole.labels[order], kind="stable")]
    _, starts, counts = np.unique(whole.labels[order], return_index=True, return_counts=True)
    tested = np.zeros(len(order), bool)
    for start, count in zip(starts[counts > 1], counts[counts > 1]):
        tested[order[start : start + max(round(count * _TEST_FRACTION), 1)]] = True
    if not tested.any():
        raise DataError("no class has two pictures, so none can be set aside for testing")
    train, test = (RawSplit(whole.pictures[side], whole.labels[side]) for side in (~tested, tested))
    return train, test


def labels_of_names(names: Sequence[str], classes: Sequence[str], where: object) -> Array:
    """Each name's index in `classes`. `where` names the data in an error."""
    indices = {name: index for index, name in enumerate(classes)}
    if unknown := sorted(set(names) - indices.keys()):
        raise DataError(
            f"{where} has the classes {listed(unknown)}, which are not among {listed(classes)}"
        )
    return np.array([indices[name] for name in names], np.int64)


def renumber_ids(
    labels: Sequence[Array], classes: Sequence[str] | None
) -> tuple[Sequence[Array], Sequence[str] | None]:
    """Number labels from 0 if they are ids, such as 7, 310 and 1000000; also return the classes.

    Labels are ids if most numbers up to the highest are unused. `classes` may list the ids, in
    rising order. Other labels and their classes are returned as they are.
    """
    ids = used = np.unique(np.concatenate(labels)).tolist()
    if classes is not None:
        ids = [int(name) for name in classes if name.isdecimal()]
        if len(ids) < len(classes) or ids != sorted({*ids, *used}):
            return labels, classes
    if ids[0] < 0 or ids[-1] < 2 * len(ids):
        return labels, classes
    return [np.searchsorted(ids, some) for some in labels], classes or list(map(str, ids))


def listed(names: Sequence[str], limit: int = 20) -> str:
    """The first few names, for a message."""
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(map(repr, names[:limit])) + more


def first_and_count(paths: Sequence[str], more: str = "more") -> str:
    """For a message, such as "a.png and 12 more"."""
    return paths[0] + (f" and {len(paths) - 1:,} {more}" if len(paths) > 1 else "")
