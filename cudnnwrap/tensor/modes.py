"""What this thread's ops do at the moment: keep a tape, cast down, or only be recorded."""

import functools
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from cudnnwrap.base.enums import DataType
from cudnnwrap.base.errors import ArgumentError

P = ParamSpec("P")
R = TypeVar("R")


class _Modes(threading.local):
    shared_batch: Any = None
    """Within `World.sync_batch_norm`."""
    gradients = True
    autocast: DataType | None = None
    tracer: Any = None
    transforming = False
    """Within the function that `grad` or one of its kin differentiates."""


modes = _Modes()


class setting:
    """Sets one of the modes for a block, or as a decorator for each call.

    It is no generator, since `jit` would have to follow and guard the code of `contextlib`.
    """

    def __init__(self, name: str, value: object) -> None:
        self._name, self._value = name, value
        self._previous: list[object] = []

    def __enter__(self) -> None:
        self._previous.append(getattr(modes, self._name))
        modes.__dict__[self._name] = self._value  # no call, after which Ctrl-C could come

    def __exit__(self, *error: object) -> None:
        modes.__dict__[self._name] = self._previous[-1]
        del self._previous[-1]

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        name, value = self._name, self._value

        @functools.wraps(function)
        def within(*args: P.args, **kwargs: P.kwargs) -> R:
            previous = getattr(modes, name)
            try:  # not `with`, since Ctrl-C may come as `__exit__` starts
                modes.__dict__[name] = value
                return function(*args, **kwargs)
            finally:
                modes.__dict__[name] = previous

        return within


def no_grad() -> setting:
    """Within this block, ops keep nothing for a later `backward()`."""
    return setting("gradients", False)


def autocast(dtype: DataType | None = DataType.BFLOAT16) -> setting:
    """Within this block, float32 convolutions and matrix products run in `dtype`.

    Weights and their gradients stay float32, as do statistics and losses. None turns it off.
    """
    if dtype is not None and not DataType.require(dtype, "dtype").is_half:
        raise ArgumentError(f"autocast takes DataType.BFLOAT16, FLOAT16 or None; got {dtype!r}")
    return setting("autocast", dtype)


def autocast_dtype() -> DataType | None:
    """The type of the `autocast` block that this thread is in, if any."""
    return modes.autocast
