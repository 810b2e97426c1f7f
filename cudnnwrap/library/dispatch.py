"""Finds the implementations of a call by its type.

An implementation is a method marked with `@implements(SomeCall)`. It takes the call, and yields
the operations with which it can do it, the best first; for a case that it lacks, it yields nothing.
Operations are taken only as they are needed, since making one can mean compiling it.
"""

import functools
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, TypeVar

from cudnnwrap.library.calls.call import CallSpec
from cudnnwrap.library.operation import Operation

Implementation = TypeVar("Implementation", bound=Callable[[Any, Any], Iterator[Operation]])


def implements(*kinds: type) -> Callable[[Implementation], Implementation]:
    """Mark a method as an implementation of these types of call, and of their subclasses."""

    def mark(method: Implementation) -> Implementation:
        vars(method)["implements"] = kinds
        return method

    return mark


def implementations(provider: object, call: CallSpec) -> Iterator[Operation]:
    """What the provider's methods offer for a call: a subclass's before those that it inherits."""
    owner: type = type(provider)
    kind: type = type(call)
    for name in _method_names(owner, kind):
        yield from getattr(provider, name)(call)


@functools.cache
def _method_names(owner: type, kind: type) -> tuple[str, ...]:
    names = (
        name
        for base in owner.__mro__
        for name, member in vars(base).items()
        if isinstance(member, FunctionType) and issubclass(kind, vars(member).get("implements", ()))
    )
    return tuple(dict.fromkeys(names))
