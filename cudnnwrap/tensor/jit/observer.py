"""Follows the user's functions as they run, so that whatever they could read gets a guard.

At a function's entry, its globals, closure and arguments are walked. Objects that no walk has
reached were made during the call, and need no guard.
"""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType, FunctionType
from typing import Any

import numpy as np

from cudnnwrap.core.collector import collector_paused
from cudnnwrap.core.descriptors import Array
from cudnnwrap.core.expr.scalar import in_order
from cudnnwrap.tensor.jit.guards import same_array
from cudnnwrap.tensor.jit.reach import MISSING, Reach, cell_contents
from cudnnwrap.tensor.jit.usage import Usage, is_library, is_users_frame, usage_of

_BLIND_BUILTINS = {"len", "isinstance", "range", "super", "getattr", "hasattr"}
"""They see no element of an array."""


def owner_of(array: Array) -> int:
    """The id of the object that holds an array's memory, which its views share."""
    holder: Any = array
    while getattr(holder, "base", None) is not None:
        holder = holder.base
    return id(holder)


def _names_library(name: str, scope: dict[str, Any]) -> bool:
    return is_library(scope[name]) if name in scope else name not in _BLIND_BUILTINS


class Observer(Reach):
    def __init__(self) -> None:
        super().__init__()
        self._array_method_ran = False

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

    def trust_arrays(self) -> None:
        """Drop the guards on the values of arrays, if no element can have become a number."""
        fewest_axes = min((array.ndim for array in self.arrays.values()), default=0)
        if not self._array_method_ran and not any(
            usage.inspects_arrays
            or usage in self.calling_libraries
            or fewest_axes <= usage.multiplies_matrices
            for usage in self.array_users
        ):
            self.guards.always = [g for g in self.guards.always if g.same is not same_array]

    def _on_event(self, frame: FrameType, event: str, result: Any) -> None:
        if event == "call":
            if is_users_frame(frame):
                self._enter(frame)
        elif event == "c_call":
            if isinstance(getattr(result, "__self__", None), np.ndarray) and is_users_frame(frame):
                self._array_method_ran = True
        elif event == "return" and (id(result) in self.known or isinstance(result, np.ndarray)):
            caller = frame.f_back
            if caller and is_users_frame(caller):
                self._hand_over([result], usage_of(caller.f_code))

    def _enter(self, frame: FrameType) -> None:
        code, scope = frame.f_code, frame.f_globals
        usage = usage_of(code)
        if any(_names_library(name, scope) for name in usage.globals):
            self.calling_libraries.add(usage)
        for name in usage.globals:
            if name in scope:
                self.walk(self.item(scope, name, name), name, usage)
        for name in usage.imports:
            self.walk(sys.modules.get(name), name, usage)
        if set(code.co_freevars) - {"__class__"} and code not in self.closures:
            self._find_closure(frame)
        self.closures.update(inner for inner in code.co_consts if isinstance(inner, CodeType))
        self._hand_over(list(frame.f_locals.values()), usage)

    def _find_closure(self, frame: FrameType) -> None:
        """A frame does not show its cells, and no walk has met the function that has them."""
        code = frame.f_code
        self.closures.add(code)
        for function in gc.get_referrers(code):
            if isinstance(function, FunctionType) and function.__code__ is code:
                cells = zip(code.co_freevars, function.__closure__ or ())
                if all(cell_contents(c) is frame.f_locals.get(name, MISSING) for name, c in cells):
                    self.walk(function, function.__name__)

    def _hand_over(self, values: list[Any], usage: Usage) -> None:
        def contents(value: Any) -> Any:  # of a container made in the call, such as *args
            fresh = type(value) in (tuple, list, dict) and id(value) not in self.known
            return gc.get_referents(value) if fresh else ()

        for value in in_order(values, contents):
            if id(value) in self.known:
                self.walk(*self.known[id(value)], usage)
            elif isinstance(value, np.ndarray):  # perhaps made from a guarded one
                self.array_users.add(usage)
