"""Objects whose changes a jitted function notices at no cost."""

import itertools
from typing import Any

_counter = itertools.count(1)


class Watched:
    """Setting or deleting an attribute of any Watched object bumps one counter.

    While that stands still, a jitted call need not look at any of them.
    """

    changes = 0

    @staticmethod
    def changed() -> None:
        """Makes jitted functions check the attributes that they read again, at their next call."""
        Watched.changes = next(_counter)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        Watched.changed()

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        Watched.changed()
