"""Follows the user's functions as they run, and guards whatever they could have read.

At a function's entry it walks from the function's globals, closure and arguments along the names
in its code. It may guard too much, which costs a recording; an alias cannot make it guard too
little. Objects that no such walk has reached were made during the call, and need no guard.
"""

import functools
import gc
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import CodeType, FrameType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from cudnnwrap.core.collector import collector_paused
from cudnnwrap.core.descriptors import Array
from cudnnwrap.core.expr.scalar import in_order
from cudnnwrap.tensor.jit.guards import PLAIN, Guard, Guards, same, same_array, same_items
from cudnnwrap.tensor.jit.usage import (
    Usage,
    is_users_file,
    is_users_frame,
    is_users_module,
    usage_of,
)
from cudnnwrap.tensor.tensor import Tensor
from cudnnwrap.tensor.variable import Variable
from cudnnwrap.tensor.watched import Watched

_MISSING = object()
_NOTHING_NAMED = Usage((), frozenset(), frozenset(), False, False)
_COLLECTIONS = (list, deque, set, bytearray)

Reached = Iterator[tuple[Any, str]]


def owner_of(array: Array) -> int:
    """The id of the object that holds an array's memory, which its views share."""
    holder: Any = array
    while getattr(holder, "base", None) is not None:
        holder = holder.base
    return id(holder)


def _entries(mapping: Any) -> list[Any]:
    return [*mapping, *mapping.values()]


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


class Observer:
    def __init__(self) -> None:
        self.guards = Guards()
        self.arrays: dict[int, Array] = {}
        """The arrays that the function closed over, by id."""
        self._known: dict[int, tuple[Any, str]] = {}
        self._walked: set[tuple[int, Usage]] = set()
        self._guarded: set[tuple[int, object]] = set()
        self._closures: set[CodeType] = set()

    @contextmanager
    def following(self) -> Iterator[None]:
        previous: Any = sys.getprofile()
        with collector_paused():  # or its callbacks would seem to be part of the function
            sys.setprofile(self._on_event)
            try:
                yield
            finally:
                sys.setprofile(None)
                if hasattr(previous, "enable"):  # cProfile, which is no plain function
                    previous.enable()
                else:
                    sys.setprofile(previous)

    def _on_event(self, frame: FrameType, event: str, result: Any) -> None:
        if event == "call":
            if is_users_frame(frame):
                self._enter(frame)
        elif event == "return" and id(result) in self._known:
            caller = frame.f_back
            if caller and is_users_frame(caller):
                self.walk(*self._known[id(result)], usage_of(caller.f_code))

    def _enter(self, frame: FrameType) -> None:
        code, scope = frame.f_code, frame.f_globals
        usage = usage_of(code)
        for name in usage.globals:
            if name in scope:
                self.walk(
                    self._guard(scope, name, name, partial(scope.get, name, _MISSING)), name, usage
                )
        values = list(frame.f_locals.values())
        if set(code.co_freevars) - {"__class__"} and code not in self._closures:
            # A frame does not show its cells, and no walk has met the function that has them.
            self._closures.add(code)
            for function in gc.get_referrers(code):
                if isinstance(function, FunctionType) and function.__code__ is code:
                    cells = zip(code.co_freevars, function.__closure__ or ())
                    if all(_contents(c) is frame.f_locals.get(n, _MISSING) for n, c in cells):
                        self.walk(function, function.__name__)
        self._closures.update(inner for inner in code.co_consts if isinstance(inner, CodeType))
        fresh_containers = (tuple, list, dict)  # such as *args, which may hold known objects
        for value in in_order(
            values,
            lambda x: (
                gc.get_referents(x)
                if type(x) in fresh_containers and id(x) not in self._known
                else ()
            ),
        ):
            if id(value) in self._known:
                self.walk(*self._known[id(value)], usage)

    def walk(self, root: Any, path: str, usage: Usage = _NOTHING_NAMED) -> None:
        """Guard what code with this usage can reach from `root`."""
        pending = [(root, path)]
        while pending:
            value, path = pending.pop()
            if isinstance(value, PLAIN) or (id(value), usage) in self._walked:
                continue
            self._walked.add((id(value), usage))
            _, path = self._known.setdefault(id(value), (value, path))
            pending += self._reached(value, path, usage)

    def variable(self, variable: Variable, path: str) -> None:
        for name in ("requires_grad", "retired"):
            self._guard(
                variable, name, f"{path}.{name}", partial(getattr, variable, name), watched=True
            )

    def _guard(
        self,
        owner: Any,
        key: object,
        path: str,
        read: Callable[[], Any],
        same: Callable[[Any, Any], bool] = same,
        watched: bool = False,
    ) -> Any:
        """Only the first sight counts: the function may change the value later."""
        value = read()
        if (id(owner), key) not in self._guarded:
            self._guarded.add((id(owner), key))
            expected = value.copy() if same is same_array else value
            (self.guards.watched if watched else self.guards.always).append(
                Guard(path, read, expected, same)
            )
        return value

    def _reached(self, value: Any, path: str, usage: Usage) -> Reached:
        if isinstance(value, Variable):
            self.variable(value, path)
        elif isinstance(value, np.ndarray):
            self.arrays[id(value)] = value
            self._guard(value, None, path, partial(np.asarray, value), same_array)
        elif isinstance(value, FunctionType):
            yield from self._closure(value)
        elif isinstance(value, MethodType):
            yield from ((value.__self__, path), (value.__func__, path))
        elif isinstance(value, functools.partial):
            yield from ((value.func, path), (value.args, path), (value.keywords, path))
        elif not isinstance(value, Tensor):
            if isinstance(value, (tuple, dict, *_COLLECTIONS)):
                yield from self._items(value, path, usage)
            if not isinstance(value, ModuleType) or is_users_module(value.__name__):
                yield from self._attributes(value, path, usage)

    def _closure(self, function: FunctionType) -> Reached:
        code = function.__code__
        if not is_users_file(code.co_filename):
            yield getattr(function, "__wrapped__", None), function.__name__
            return
        self._closures.add(code)
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            yield self._guard(cell, None, name, partial(_contents, cell)), name
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            yield default, f"a default of {function.__name__}"

    def _items(self, container: Any, path: str, usage: Usage) -> Reached:
        items: Any = container.items() if isinstance(container, dict) else enumerate(container)
        if usage is _NOTHING_NAMED:
            pass
        elif isinstance(container, dict):
            named = [key for key in (*usage.constants, *usage.names) if key in container]
            if named and not usage.any_key:
                items = [(key, container[key]) for key in named]
                for key in named:
                    self._guard(
                        container, key, f"{path}[{key!r}]", partial(container.get, key, _MISSING)
                    )
            else:
                self._guard(container, _MISSING, path, partial(_entries, container), same_items)
        elif not isinstance(container, tuple):
            self._guard(container, _MISSING, path, partial(list, container), same_items)
        yield from (
            (item, f"{path}[{key!r}]") for key, item in items if not isinstance(item, PLAIN)
        )

    def _attributes(self, value: Any, path: str, usage: Usage) -> Reached:
        """Read without running any property, whose own code is followed when it runs."""
        own = getattr(value, "__dict__", {})
        classes = (value if isinstance(value, type) else type(value)).__mro__
        inherited = [vars(cls) for cls in classes if is_users_module(cls.__module__)]
        watched = isinstance(value, Watched)
        if "__wrapped__" in own:
            yield own["__wrapped__"], path
        if watched or (usage.any_attribute and inherited):
            self._guard(
                value,
                "__dict__",
                f"the attributes of {path}",
                partial(list, own),
                same_items,
                watched,
            )
        if watched and (id(value), _MISSING) not in self._guarded:
            self._guarded.add((id(value), _MISSING))
            for name, attribute in own.items():
                self._guard(
                    value, name, f"{path}.{name}", partial(own.get, name, _MISSING), watched=True
                )
                self.walk(attribute, f"{path}.{name}")
        everything = usage.any_attribute and not isinstance(value, (ModuleType, type))
        for name in [*usage.names, *(own if everything else ())]:
            where = f"{path}.{name}"
            holder: Any = next((scope for scope in inherited if name in scope), {})
            shared = holder.get(name, _MISSING)
            if isinstance(shared, MemberDescriptorType) and not isinstance(value, type):
                yield (
                    self._guard(value, name, where, partial(getattr, value, name, _MISSING)),
                    where,
                )
            elif name in own or not (shared is _MISSING or hasattr(type(shared), "__get__")):
                yield self._guard(value, name, where, partial(own.get, name, _MISSING)), where
                if name not in own:
                    read = partial(getattr, classes[0], name, _MISSING)
                    yield self._guard(classes[0], name, where, read), where
