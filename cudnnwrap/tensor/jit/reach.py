"""Walks from an object along the names in a function's code, and guards what it meets.

It may guard too much, which costs a recording; an alias cannot make it guard too little.
"""

import array
from collections import UserList, deque
from collections.abc import Callable, Iterator, Mapping, MappingView
from functools import partial
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np

from cudnnwrap.core.descriptors import Array
from cudnnwrap.tensor.jit.guards import PLAIN, Guard, Guards, same, same_array, same_items
from cudnnwrap.tensor.jit.usage import (
    NOTHING_NAMED,
    Usage,
    is_library,
    is_users_file,
    is_users_module,
)
from cudnnwrap.tensor.tensor import Tensor
from cudnnwrap.tensor.variable import Variable
from cudnnwrap.tensor.watched import Watched

MISSING = object()
_DICTS = (dict, MappingProxyType)
_COLLECTIONS = (*_DICTS, tuple, list, deque, set, bytearray, array.array, UserList, MappingView)

Reached = Iterator[tuple[Any, str]]


def cell_contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def _entries(mapping: Any) -> list[Any]:
    return [*mapping, *mapping.values()]


class Reach:
    def __init__(self) -> None:
        self.guards = Guards()
        self.known: dict[int, tuple[Any, str]] = {}
        """By id, each object that has been met, and how the code names it."""
        self.arrays: dict[int, Array] = {}
        self.array_users: set[Usage] = set()
        self.calling_libraries: set[Usage] = set()
        self.closures: set[CodeType] = set()
        """The code of the functions whose cells are guarded."""
        self._walked: set[tuple[int, Usage]] = set()
        self._guarded: set[tuple[int, object]] = set()

    def walk(self, root: Any, path: str, usage: Usage = NOTHING_NAMED) -> None:
        """Guard what code with this usage can reach from `root`."""
        pending = [(root, path)]
        while pending:
            value, path = pending.pop()
            if isinstance(value, PLAIN) or (id(value), usage) in self._walked:
                continue
            self._walked.add((id(value), usage))
            _, path = self.known.setdefault(id(value), (value, path))
            pending += self._reached(value, path, usage)

    def item(self, mapping: Any, key: object, path: str) -> Any:
        return self._guard(mapping, key, path, partial(mapping.get, key, MISSING))

    def variable(self, variable: Variable, path: str) -> None:
        for name in ("requires_grad", "retired"):
            self._attribute(variable, name, path, watched=True)

    def _attribute(self, owner: Any, name: str, path: str, watched: bool = False) -> Any:
        read = partial(getattr, owner, name, MISSING)
        return self._guard(owner, name, f"{path}.{name}", read, watched=watched)

    def _guard(
        self,
        owner: Any,
        key: object,
        path: str,
        read: Callable[[], Any],
        same: Callable[[Any, Any], bool] = same,
        watched: bool = False,
        write: Callable[[Any], None] | None = None,
    ) -> Any:
        """Only the first sight counts: the function may change the value later."""
        value = read()
        if (id(owner), key) not in self._guarded:
            self._guarded.add((id(owner), key))
            guard = Guard(path, read, value.copy() if same is same_array else value, same, write)
            (self.guards.watched if watched else self.guards.always).append(guard)
        return value

    def _reached(self, value: Any, path: str, usage: Usage) -> Reached:
        if (callable(value) or isinstance(value, ModuleType)) and is_library(value):
            self.calling_libraries.add(usage)
        if isinstance(value, Variable):
            self.variable(value, path)
        elif isinstance(value, np.ndarray):
            self.arrays[id(value)] = value
            self.array_users.add(usage)
            self._attribute(value, "shape", path)
            self._guard(value, None, path, partial(np.asarray, value), same_array)
        elif isinstance(value, FunctionType):
            yield from self._closure(value)
            if vars(value):
                yield from self._attributes(value, path, usage)
        elif isinstance(value, (MethodType, BuiltinMethodType)):
            yield from ((value.__self__, path), (getattr(value, "__func__", None), path))
        elif isinstance(value, partial):
            yield from ((value.func, path), (value.args, path), (value.keywords, path))
        elif not isinstance(value, Tensor):
            if isinstance(value, _COLLECTIONS):
                yield from self._items(value, path, usage)
            if not isinstance(value, ModuleType) or is_users_module(value.__name__):
                yield from self._attributes(value, path, usage)

    def _closure(self, function: FunctionType) -> Reached:
        code = function.__code__
        if not is_users_file(code.co_filename):
            yield getattr(function, "__wrapped__", None), function.__name__
            return
        self.closures.add(code)
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            yield self._guard(cell, None, name, partial(cell_contents, cell)), name
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            yield default, f"a default of {function.__name__}"

    def _items(self, container: Any, path: str, usage: Usage) -> Reached:
        is_dict = isinstance(container, _DICTS)
        named = [key for key in (*usage.constants, *usage.names) if is_dict and key in container]
        if named and not usage.any_key:
            absent = [key for key in usage.constants if type(key) is str and key not in container]
            for key in (*named, *absent):
                yield self.item(container, key, f"{path}[{key!r}]"), f"{path}[{key!r}]"
            return
        if usage is not NOTHING_NAMED and not isinstance(container, tuple):
            read = partial(_entries if is_dict else list, container)
            self._guard(container, MISSING, path, read, same_items)
        for key, item in container.items() if is_dict else enumerate(container):
            if not isinstance(item, PLAIN):
                yield item, f"{path}[{key!r}]"

    def _attributes(self, value: Any, path: str, usage: Usage) -> Reached:
        """Read without running any property, whose own code is followed when it runs."""
        own, watched = getattr(value, "__dict__", {}), isinstance(value, Watched)
        kind = value if isinstance(value, type) else type(value)
        inherited = [vars(cls) for cls in kind.__mro__ if is_users_module(cls.__module__)]
        if inherited:
            self.known.setdefault(id(kind), (kind, kind.__name__))

        def own_attribute(name: str) -> tuple[Any, str]:
            read, write = partial(own.get, name, MISSING), partial(setattr, value, name)
            where = f"{path}.{name}"
            return self._guard(
                value, name, where, read, same, watched, write if watched else None
            ), where

        if "__wrapped__" in own:
            yield own["__wrapped__"], path
        if watched and (id(value), "__dict__") not in self._guarded:
            names: Callable[[], list[str]] = partial(list, own)
            self._guard(value, "__dict__", f"the attributes of {path}", names, same_items, watched)
            for name in names():
                self.walk(*own_attribute(name))
        elif usage.any_attribute:
            self._guard(
                value, "__dict__", f"the attributes of {path}", partial(list, own), same_items
            )

        everything = usage.any_attribute or isinstance(value, Mapping)
        for name in [
            *usage.names,
            *(own if everything and not isinstance(value, ModuleType | type) else ()),
        ]:
            shared = next((scope[name] for scope in inherited if name in scope), MISSING)
            if name in own:
                yield own_attribute(name)
            elif isinstance(shared, MemberDescriptorType) and value is not kind:
                yield self._attribute(value, name, path, watched), f"{path}.{name}"
            elif isinstance(shared, FunctionType):
                self._attribute(kind, name, path)
            elif shared is not MISSING and not hasattr(type(shared), "__get__"):
                own_attribute(name)  # which would hide the class's
                yield self._attribute(kind, name, path), f"{path}.{name}"
