"""What there is to guard in each kind of object: arrays, functions, classes and containers."""

import abc
import enum
import gc
import re
import types
from collections import defaultdict
from contextvars import ContextVar
from functools import partial
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from cudnnwrap.base.descriptors import TensorDescriptor
from cudnnwrap.tensor import tree
from cudnnwrap.tensor.autograd import tape
from cudnnwrap.tensor.jit.guards import allowed
from cudnnwrap.tensor.jit.guards.builder import GuardBuilder, is_special
from cudnnwrap.tensor.jit.guards.bytecode import Site, Steps
from cudnnwrap.tensor.jit.guards.guard_set import (
    ITEMS,
    KEYS,
    MISSING,
    NOT_SAME,
    UNEQUAL,
    VALUES,
    read,
)
from cudnnwrap.tensor.tensor import Tensor
from cudnnwrap.tensor.variable import Variable

ELEMENTS = "{0}.tobytes()"
FUNCTION_KEYS = "[*{0}.__dict__]"
_LAYOUT = "shape", "ndim", "size", "dtype", "__len__"
_WRAPPERS = {classmethod: "__func__", staticmethod: "__func__", property: "fget"}
"""Where each keeps its function."""
_UNSET = object()
_FEW_ITEMS, _MOST_ITEMS = 32, 100_000
_IMMUTABLE, _ON_HEAP = 1 << 8, 1 << 9  # the flags of a type
_METHODS_IN_C = (
    *(types.BuiltinMethodType, types.MethodWrapperType),
    *(types.MethodDescriptorType, types.WrapperDescriptorType),
)


def package_of(value: Any) -> str:
    module = value.__globals__.get("__name__") if type(value) is FunctionType else value.__module__
    return str(module).partition(".")[0]


class Objects(GuardBuilder):
    def __init__(self) -> None:
        super().__init__()
        self.seen: dict[int, Any] = {}
        """By id, the objects that have been inspected."""
        self.tensor_keys: list[Any] = []
        """The tensors that are keys of a dict or members of a set."""
        self.operands = defaultdict[int, set[Site]](set)
        """For each array by id, the calls and operators that it goes straight into."""

    def variable(self, variable: Variable, name: str) -> None:
        self.guard(f"{name}.requires_grad", "{0}._requires_grad", variable)

    def _follow(self, value: Any, name: str, steps: Steps, site: Site | None) -> None:
        kind, step = type(value), steps[0] if steps else None
        if kind is dict and isinstance(step, tuple):
            self.follow(*self.item(f"{name}[{step[0]!r}]", value, step[0]), steps[1:], site)
        elif kind in (ModuleType, SimpleNamespace) and step in vars(value):
            self.guard(f"the class of {name}", "type({0})", value)  # a module's can be replaced
            self.follow(*self.item(f"{name}.{step}", vars(value), step), steps[1:], site)
        elif kind is np.ndarray and not value.dtype.hasobject:
            self.guard(name, "({0}.shape, {0}.strides, {0}.dtype)", value, differs=UNEQUAL)
            if step not in _LAYOUT:
                self.guard(name, ELEMENTS, value, differs=UNEQUAL)
                if site and not steps:
                    self.operands[id(value)].add(site)
                elif id(value) not in self.seen:
                    self.seen[id(value)] = value
                    self.defer(value, "base", partial(self.attribute, name, value, "base"))
                    for flags in ("flags", "setflags"):
                        self.defer(None, flags, partial(self._refuse, f"{name}.{flags}"))
            self.use_each(steps, site)
        else:
            is_known = value is MISSING or tree.is_plain(value) or id(value) in allowed.pure()
            if not is_known and id(value) not in self.seen:
                self.seen[id(value)] = value
                self._inspect(value, name)
            self.use_each(steps, site)

    def _inspect(self, value: Any, name: str) -> None:
        kind = type(value)
        is_own = package_of(kind) == "cudnnwrap"
        if kind in allowed.STATELESS or (is_own and issubclass(kind, enum.Enum | TensorDescriptor)):
            return
        if issubclass(kind, Tensor):
            self._inspect_tensor(value, name)
        elif kind is tape.TapeEntry:
            self.follow((value.pull, *value.inputs), f"the history of {name}")
        elif kind is FunctionType:
            self._inspect_function(value, name)
        elif issubclass(kind, type):
            self._inspect_class(value)
        elif kind in _METHODS_IN_C and (owner := _pure_owner(value)) is not None:
            self.follow(owner, name, (value.__name__,))
            if value.__name__ in allowed.REFLECTIVE_ATTRIBUTES:
                self.use_all()
        elif kind.__module__.startswith("numpy.random"):  # harmless until a method is named
            for method in (x for x in dir(kind) if not is_special(x)):
                self.defer(value, method, partial(self._refuse, f"{name}.{method}"))
        elif all(map(_is_transparent, kind.__mro__)):
            self._inspect_instance(value, name, is_own)
        else:
            self.give_up(name if callable(value) else f"{name}, of type {kind.__name__}")

    def _refuse(self, name: str) -> tuple[Any, str]:
        self.give_up(name)
        return MISSING, name

    def _inspect_tensor(self, tensor: Any, name: str) -> None:
        if isinstance(tensor, Variable):
            self.variable(tensor, name)
            for flag in ("frozen", "retired"):
                self.defer(tensor, flag, partial(self.attribute, name, tensor, f"_{flag}"))
        else:
            self.follow(*self.attribute(name, tensor, "_grad_edge"))
            self.attribute(name, tensor, "_content")
        self.defer(tensor, "name", partial(self.attribute, name, tensor, "name"))
        if type(tensor) not in (Tensor, Variable):
            self._inspect_instance(tensor, name, is_own=False)

    def _inspect_function(self, function: FunctionType, name: str) -> None:
        code, package = function.__code__, package_of(function)
        cells = dict(zip(code.co_freevars, function.__closure__ or ()))
        if package == "cudnnwrap":  # its code is not followed, but it may hold the user's
            for cell in cells.values():
                self.follow(read("{0}.cell_contents", cell), name)
        elif package in ("numpy", "ml_dtypes"):
            self.give_up(name)
        else:
            for attribute in ("__code__", "__defaults__", "__kwdefaults__"):
                if getattr(function, attribute):
                    self.defer(function, id(code), partial(self._of_function, function, attribute))
            for variable, cell in cells.items():
                self.defer(function, (variable,), partial(self._cell, variable, cell))
            self.guard(f"the attributes of {name}", FUNCTION_KEYS, function, differs=UNEQUAL)
            self._inspect_namespace(function, name, vars(function), guards_keys=False)
            self.attribute(name, function, "__qualname__")  # which its repr shows
            for label in allowed.LABELS:
                self.defer(function, label, partial(self.attribute, name, function, label))

    def _of_function(self, function: FunctionType, attribute: str) -> tuple[Any, str]:
        value, name = self.attribute(function.__name__, function, attribute)
        return MISSING if attribute == "__code__" else value, name

    def _cell(self, name: str, cell: Any) -> tuple[Any, str]:
        return self.guard(name, "{0}.cell_contents", cell), name

    def _inspect_class(self, kind: type) -> None:
        name = kind.__name__
        if _is_native(kind):
            return self.give_up(name)
        for base in (*kind.__bases__, type(kind)):
            self.follow(base, base.__name__)
        if isinstance(kind, abc.ABCMeta):
            self.guard("the classes registered with abc", "{0}()", abc.get_cache_token)
        for attribute in ("__bases__", "__qualname__", "__module__"):  # its repr shows the last two
            self.attribute(name, kind, attribute)
        self.defer(kind, "__name__", partial(self.attribute, name, kind, "__name__"))
        scope = gc.get_referents(vars(kind))[0]  # the dict itself is quicker to read than its proxy
        return self._inspect_namespace(kind, name, scope)

    def _inspect_namespace(
        self, owner: Any, name: str, scope: Any, guards_keys: bool = True
    ) -> None:
        if guards_keys:  # a new attribute may hide another, or end an AttributeError
            self.guard(f"the attributes of {name}", KEYS, scope, differs=UNEQUAL)
        is_own = isinstance(owner, type) and package_of(owner) == "cudnnwrap"
        for key, value in [x for x in scope.items() if x[0] != "__dict__"]:
            lazy = partial(self._of_own_class if is_own else self.item, f"{name}.{key}", scope, key)
            self.defer(owner, key, lazy)
            # Python and NumPy call methods that no line names, such as __add__, or sum for np.sum.
            function = getattr(value, _WRAPPERS[type(value)]) if type(value) in _WRAPPERS else value
            if type(function) is FunctionType:
                self.defer(owner, id(function.__code__), lazy)
            elif key == "__array_interface__":  # which holds only an address
                self.give_up(f"{name}.{key}")
            elif is_special(key) and not is_own and re.fullmatch(allowed.IMPLICIT, key):
                is_method = value is None or callable(value) or hasattr(value, "__get__")
                if "array" in key or (is_method and isinstance(owner, type)):
                    self.follow(*lazy())

    def _of_own_class(self, name: str, scope: Any, key: str) -> tuple[Any, str]:
        """Only a function is followed, since the user may have put it there."""
        value, _ = self.item(name, scope, key)
        return value if type(value) is FunctionType else MISSING, name

    def _inspect_instance(self, value: Any, name: str, is_own: bool) -> None:
        kind = type(value)
        if not _is_native(kind):
            self.follow(self.guard(f"the class of {name}", "type({0})", value), kind.__name__)
        if kind.__dictoffset__ and kind not in (classmethod, staticmethod):
            scope = self.guard(f"the attributes of {name}", "{0}.__dict__", value)
            self._inspect_namespace(None if is_own else value, name, scope, guards_keys=not is_own)
            if isinstance(value, SimpleNamespace):  # its repr and == read all attributes
                self.use_all(value)
            if is_own:  # it may be a jitted function
                self.follow(scope.get("__wrapped__"), name)
        for base in kind.__mro__:
            is_hidden = _is_native(base) or issubclass(Variable, base)
            for key, member in () if is_hidden else vars(base).items():
                if type(member) is types.MemberDescriptorType:
                    self.defer(value, key, partial(self.attribute, name, value, key))
        for key in tree.tensor_fields(value):  # which our own code reads
            self.use(key)
        self._inspect_contents(value, name)

    def _inspect_contents(self, value: Any, name: str) -> None:
        if isinstance(value, ContextVar):
            self.follow(self.guard(name, "{0}.get({1})", value, _UNSET), name)
        elif isinstance(value, defaultdict):
            self.attribute(name, value, "default_factory")
        if type(value) in (classmethod, staticmethod):
            self.follow(value.__func__, name)
        elif isinstance(value, allowed.FROZEN):
            for item in gc.get_referents(value):
                self.follow(item, name)
        base: Any = next((x for x in allowed.CONTAINERS if isinstance(value, x)), None)
        if base and base.__len__(value) > _MOST_ITEMS:
            self.give_up(f"{name}, which has too many items to check")
        elif type(value) is dict and len(value) < _FEW_ITEMS and {*map(type, value)} <= {str}:
            for key in self.guard(name, KEYS, value, differs=UNEQUAL):  # which is quicker
                self.follow(*self.item(f"{name}[{key!r}]", value, key))
        elif base:
            items = keys = self.guard(name, ITEMS, value, base, differs=NOT_SAME)
            if issubclass(base, dict):
                items = self.guard(name, VALUES, value, base, differs=NOT_SAME)
                self.follow(keys, f"a key of {name}")
            self.tensor_keys += [x for x in keys if type(x) is Tensor and base is not list]
            for key, item in zip(keys if items is not keys else range(len(keys)), items):
                self.follow(item, f"{name}[{key!r}]" if type(key) in (str, int) else name)


def _pure_owner(method: Any) -> Any:
    """The object or class of a method that is written in C, if the guards see all its state."""
    kind = getattr(method, "__objclass__", None) or type(method.__self__)
    is_pure = kind is np.ndarray or (kind in allowed.BASES and kind not in (ModuleType, type))
    return getattr(method, "__self__", kind) if is_pure else None


def _is_transparent(kind: type) -> bool:
    """Whether the guards see what its methods read. NumPy's code is not followed."""
    if package_of(kind) == "numpy":
        return "index_tricks" in kind.__module__  # np.r_, np.mgrid and the like hold nothing
    return kind in allowed.BASES or not _is_native(kind)


def _is_native(kind: type) -> bool:
    """Any other class that is written in C shows it by its methods."""
    return kind.__flags__ & (_IMMUTABLE | _ON_HEAP) != _ON_HEAP
