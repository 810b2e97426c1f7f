"""Tells when an object is really gone, which `__del__` and weak references to it do not.

The garbage collector runs all finalizers of a dead cycle first, in any order, and one of them may
still use another object of the cycle, or revive it.
"""

from collections.abc import Callable

import numpy as np

sentinel: Callable[[], object] = np.empty(0).view
"""Makes an object for an owner to hold, whose weak references fire only once that owner is gone.

It is an array because the collector does not track those, so it never counts as part of a cycle.
"""
