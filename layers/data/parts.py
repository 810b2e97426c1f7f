"""What a reader finds, before it is resized and normalised."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from layers.data.errors import DataError
from layers.state import Array

_TEST_SHARE = 0.2


class Part(NamedTuple):
    pictures: Array
    """uint8 or uint16 (N, C, H, W), or N paths."""
    labels: Array


class Parts(NamedTuple):
    train: Part
    test: Part | None
    classes: Sequence[str] | None = None
    from_names: bool = False
    """Whether the labels were names, and now count into `classes`. Other labels may be ids."""


def split(whole: Part, seed: int) -> tuple[Part, Part]:
    """A fifth of each class for testing. A class of two or more is on both sides."""
    order = np.random.default_rng(seed).permutation(len(whole.labels))
    order = order[np.argsort(whole.labels[order], kind="stable")]
    _, starts, counts = np.unique(whole.labels[order], return_index=True, return_counts=True)
    tested = np.zeros(len(order), bool)
    for start, count in zip(starts[counts > 1], counts[counts > 1]):
        tested[order[start : start + max(round(count * _TEST_SHARE), 1)]] = True
    if not tested.any():
        raise DataError("no class has two pictures, so none can be set aside for testing")
    train, test = (Part(whole.pictures[side], whole.labels[side]) for side in (~tested, tested))
    return train, test


def numbered(names: Sequence[str], classes: Sequence[str], where: object) -> Array:
    """Each name's place in `classes`."""
    places = {name: place for place, name in enumerate(classes)}
    if unknown := sorted(set(names) - places.keys()):
        raise DataError(
            f"{where} has the classes {_some(unknown)}, which are not among {_some(classes)}"
        )
    return np.array([places[name] for name in names], np.int64)


def numbered_ids(
    labels: Sequence[Array], classes: Sequence[str] | None
) -> tuple[Sequence[Array], Sequence[str] | None]:
    """Where labels are ids, such as 7, 310 and 1000000, each one's place among the classes.

    Ids leave most numbers up to the highest unused. `classes` may list them, in rising order.
    """
    ids = used = np.unique(np.concatenate(labels)).tolist()
    if classes is not None:
        ids = [int(name) for name in classes if name.isdecimal()]
        if len(ids) < len(classes) or ids != sorted({*ids, *used}):
            return labels, classes
    if ids[0] < 0 or ids[-1] < 2 * len(ids):
        return labels, classes
    return [np.searchsorted(ids, some) for some in labels], classes or list(map(str, ids))


def _some(names: Sequence[str], most: int = 20) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more
