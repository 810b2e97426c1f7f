"""Locks that survive `fork`: a child must not wait for a thread that only the parent has."""

import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

from cudnnwrap.base.errors import StateError

_owners = weakref.WeakKeyDictionary[object, str]()
"""Objects with a lock, and the name of the attribute that holds it."""


def in_forked_child(action: Callable[[], object]) -> None:
    """Has `action` run in each child of this process, right after the fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)


def process_lock() -> "threading.RLock":
    """Return a lock that a forked child resets, for steps that a fork cannot leave half done."""
    lock: Any = threading.RLock()

    def free() -> None:
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()  # as the standard library does with its own

    in_forked_child(free)
    return lock  # type: ignore[no-any-return]


def refuse_if_held_at_fork(owner: object, lock: str) -> None:
    """If another thread holds the attribute `lock` at a fork, the child's `with` on it raises.

    What the lock protects is then half changed, so the child cannot simply take it over.
    """
    _owners[owner] = lock


class _PoisonedLock:
    """Replaces a lock that another thread held at the fork; entering it raises."""

    def __enter__(self) -> NoReturn:
        raise StateError(
            "another thread was using this handler or jitted function when the process was forked; "
            "make a new one in the child, or start the process with 'spawn'"
        )

    def __exit__(self, *error: object) -> None: ...


def _after_fork() -> None:
    for owner, name in list(_owners.items()):
        lock = getattr(owner, name)
        if not isinstance(lock, _PoisonedLock) and lock.acquire(blocking=False):
            lock.release()
        else:
            setattr(owner, name, _PoisonedLock())
    if sys.version_info < (3, 12):
        _unlock_cached_properties()


def _unlock_cached_properties() -> None:
    """Reset the lock that each `cached_property` has, up to Python 3.11, for all its instances."""
    modules = [x for name, x in list(sys.modules.items()) if name.startswith("cudnnwrap.")]
    classes = {x for module in modules for x in vars(module).values() if isinstance(x, type)}
    members: list[Any] = [member for cls in classes for member in vars(cls).values()]
    for member in members:
        if isinstance(member, functools.cached_property):
            vars(member)["lock"] = threading.RLock()


in_forked_child(_after_fork)
