"""What this thread's ops do at the moment: keep a tape, cast down, or only be recorded."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from cudnnwrap.core.enums import DataType
from cudnnwrap.core.errors import ArgumentError


class _Modes(threading.local):
    shared_batch: Any = None
    """Within `World.sync_batch_norm`."""
    gradients = True
    autocast: DataType | None = None
    recording: Any = None
    transforming = False
    """Within the function that `grad` or one of its kin differentiates."""


modes = _Modes()


@contextmanager
def setting(name: str, value: object) -> Iterator[None]:
    previous = getattr(modes, name)
    setattr(modes, name, value)
    try:
        yield
    finally:
        setattr(modes, name, previous)


def no_grad() -> AbstractContextManager[None]:
    """Within this block, ops keep nothing for a later `backward()`."""
    return setting("gradients", False)


def autocast(dtype: DataType | None = DataType.BFLOAT16) -> AbstractContextManager[None]:
    """Within this block, float32 convolutions and matrix products run in `dtype`.

    Weights and their gradients stay float32, as do statistics and losses. None turns it off.
    """
    if dtype is not None and not DataType.require(dtype, "dtype").is_half:
        raise ArgumentError(f"autocast takes DataType.BFLOAT16, FLOAT16 or None; got {dtype!r}")
    return setting("autocast", dtype)


def autocast_dtype() -> DataType | None:
    """The type of the `autocast` block that this thread is in, if any."""
    return modes.autocast
