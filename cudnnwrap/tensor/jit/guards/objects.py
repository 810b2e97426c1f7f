"""What there is to guard in each kind of object: arrays, functions, classes and containers."""

import abc
import enum
import gc
import re
import types
from collections import defaultdict
from contextvars import ContextVar
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from cudnnwrap.base.descriptors import Array, TensorDescriptor
from cudnnwrap.tensor import tree
from cudnnwrap.tensor.autograd import tape
from cudnnwrap.tensor.jit.guards import allowed
from cudnnwrap.tensor.jit.guards.arrays import ArrayOperands
from cudnnwrap.tensor.jit.guards.builder import GuardBuilder, Named, is_dunder
from cudnnwrap.tensor.jit.guards.guard_set import (
    ITEMS,
    KEYS,
    MISSING,
    NOT_SAME,
    UNEQUAL,
    VALUES,
    Guard,
    read,
)
from cudnnwrap.tensor.jit.guards.instructions import Accesses, OperandSite
from cudnnwrap.tensor.tensor import Tensor
from cudnnwrap.tensor.variable import Variable

ELEMENTS = "{0}.tobytes()"
_FUNCTION_KEYS = "[*{0}.__dict__]"
_LACKS_DEFAULTS = "(not {0}.__defaults__, not {0}.__kwdefaults__)"
_ARRAY_METADATA = "shape", "ndim", "size", "dtype", "__len__"
_WRAPPED_FUNCTION = {classmethod: "__func__", staticmethod: "__func__", property: "fget"}
_UNSET = object()
_SMALL_DICT = 32
"""Below this length, one guard for each item is quicker than one that copies all the items."""
_MAX_ITEMS = 100_000
"""Above this length, checking a container would cost more than a replay saves."""


class ObjectGuardBuilder(GuardBuilder):
    """Inspects each object that the code reaches, once."""

    def __init__(self) -> None:
        super().__init__()
        self._inspected: dict[int, Any] = {}
        """By id. An array is here once the code has used it other than as a direct operand."""
        self._tensor_keys: list[Tensor] = []
        """The tensors that are keys of a dict or members of a set, and so found by identity."""
        self._variables: set[int] = set()
        """The ids of those that are guarded."""
        self._function_keys: list[tuple[str, int]] = []
        """The keys of the guards on which attributes each function has."""
        self._assumptions: list[Guard] = []
        """What decided which guards to defer. A replay needs none, but a call that resumes does."""
        self._arrays = ArrayOperands()

    def _assume(self, expression: str, *operands: Any, differs: str = UNEQUAL) -> None:
        value = read(expression, *operands)
        self._assumptions.append(Guard(expression, operands, value, "", "", differs))

    def guard_variable(self, variable: Variable, name: str) -> None:
        """Guard what every op on a variable depends on. Its values are inputs of the plan."""
        if id(variable) not in self._variables:
            self._variables.add(id(variable))
            self.guard(f"{name}.requires_grad", "{0}._requires_grad", variable)

    def _guard_value(
        self, value: Any, name: str, accesses: Accesses, site: OperandSite | None
    ) -> None:
        kind, first = type(value), accesses[0] if accesses else None
        # Where the path names one item of a dict or module, the other items stay unguarded.
        if kind is dict and isinstance(first, tuple):
            item = self.guard_item(f"{name}[{first[0]!r}]", value, first[0])
            self.visit(*item, accesses[1:], site)
            return
        if kind in (ModuleType, SimpleNamespace) and first in vars(value):
            self.guard(f"the class of {name}", "type({0})", value)  # a module's can be replaced
            self.visit(*self.guard_item(f"{name}.{first}", vars(value), first), accesses[1:], site)
            return
        if kind is np.ndarray and not value.dtype.hasobject:
            self._guard_array(value, name, accesses, site)
        elif not (value is MISSING or tree.is_plain(value) or id(value) in allowed.pure()):
            self._inspect_once(value, name)
        self.use_accesses(accesses, site)

    def _guard_array(
        self, array: Array, name: str, accesses: Accesses, site: OperandSite | None
    ) -> None:
        self.guard(name, "({0}.shape, {0}.strides, {0}.dtype)", array, differs=UNEQUAL)
        if accesses and accesses[0] in _ARRAY_METADATA:
            return
        self.guard(name, ELEMENTS, array, differs=UNEQUAL)
        if site and not accesses:
            self._arrays.add(array, site)  # the guard on its elements may be dropped in the end
        elif id(array) not in self._inspected:
            self._inspected[id(array)] = array
            self.defer_attribute(name, array, "base")
            self.defer_giving_up(None, "flags", name)
            self.defer_giving_up(None, "setflags", name)

    def _inspect_once(self, value: Any, name: str) -> None:
        if id(value) in self._inspected:
            return
        self._inspected[id(value)] = value
        kind = type(value)
        is_own = allowed.package_of(kind) == "cudnnwrap"
        if kind in allowed.STATELESS or (is_own and issubclass(kind, enum.Enum | TensorDescriptor)):
            return
        if allowed.is_einops_cache(value):
            return
        if issubclass(kind, Tensor):
            self._inspect_tensor(value, name)
        elif kind is tape.TapeEntry:  # its derivative may be the user's, from `custom_op`
            self.visit((value.pullback, *value.inputs), f"the history of {name}")
        elif kind is FunctionType:
            self._inspect_function(value, name)
        elif issubclass(kind, type):
            self._inspect_class(value)
        elif (owner := allowed.owner_of_pure_method(value)) is not None:
            self.visit(owner, name, (value.__name__,))
            if value.__name__ in allowed.REFLECTIVE_ATTRIBUTES:
                self.use_all_attributes()
        elif kind.__module__.startswith("numpy.random"):  # harmless until a method is used
            for method in dir(kind):
                if not is_dunder(method):
                    self.defer_giving_up(value, method, name)
        elif all(map(allowed.has_visible_state, kind.__mro__)):
            self._inspect_instance(value, name, is_own)
        else:
            self.give_up(name if callable(value) else f"{name}, of type {kind.__name__}")

    def _inspect_tensor(self, tensor: Tensor, name: str) -> None:
        if isinstance(tensor, Variable):
            self.guard_variable(tensor, name)
            for flag in ("frozen", "retired"):
                self.defer(tensor, flag, (GuardBuilder.guard_attribute, name, tensor, f"_{flag}"))
        else:  # its values never change, but its history can be freed and its memory can move
            self.visit(*self.guard_attribute(name, tensor, "_grad_edge"))
            self.guard_attribute(name, tensor, "_content")
        self.defer_attribute(name, tensor, "name")
        if type(tensor) not in (Tensor, Variable):
            self._inspect_instance(tensor, name, is_own=False)

    def _inspect_function(self, function: FunctionType, name: str) -> None:
        code, package = function.__code__, allowed.package_of(function)
        cells = dict(zip(code.co_freevars, function.__closure__ or ()))
        if package == "cudnnwrap":  # its code is not observed, but it may wrap the user's
            for cell in cells.values():
                self.visit(read("{0}.cell_contents", cell), name)
            return
        if package in allowed.NUMPY_PACKAGES:  # the pure ones never get here
            self.give_up(name)
            return
        self._assume(_LACKS_DEFAULTS, function)
        for attribute in ("__code__", "__defaults__", "__kwdefaults__"):
            if getattr(function, attribute):
                self.defer(function, id(code), (type(self)._guard_definition, function, attribute))
        for variable, cell in cells.items():
            self.defer(function, (variable,), (type(self)._guard_cell, variable, cell))
        self.guard(f"the attributes of {name}", _FUNCTION_KEYS, function, differs=UNEQUAL)
        self._function_keys.append((_FUNCTION_KEYS, id(function)))
        self._inspect_namespace(function, name, vars(function), guards_keys=False)
        self.guard_attribute(name, function, "__qualname__")  # its repr shows this
        for attribute in allowed.DESCRIPTIVE_ATTRIBUTES:
            self.defer_attribute(name, function, attribute)

    def _guard_definition(self, function: FunctionType, attribute: str) -> Named:
        """Guard a function's code or defaults. Only the defaults hold objects to inspect."""
        value, name = self.guard_attribute(function.__name__, function, attribute)
        return MISSING if attribute == "__code__" else value, name

    def _guard_cell(self, name: str, cell: Any) -> Named:
        return self.guard(name, "{0}.cell_contents", cell), name

    def _inspect_class(self, kind: type) -> None:
        name = kind.__name__
        if allowed.is_native(kind):
            self.give_up(name)
            return
        for base in (*kind.__bases__, type(kind)):
            self.visit(base, base.__name__)
        if isinstance(kind, abc.ABCMeta):
            self.guard("the classes registered with abc", "{0}()", abc.get_cache_token)
        for attribute in ("__bases__", "__qualname__"):
            self.guard_attribute(name, kind, attribute)
        self.defer_attribute(name, kind, "__name__")
        namespace = gc.get_referents(vars(kind))[0]  # the dict is quicker to read than its proxy
        self.guard_item(f"{name}.__module__", namespace, "__module__")  # its repr shows this
        self._assume(VALUES, namespace, dict, differs=NOT_SAME)  # its methods are known by code
        self._inspect_namespace(kind, name, namespace)

    def _inspect_namespace(
        self, owner: Any, name: str, namespace: Any, guards_keys: bool = True
    ) -> None:
        """Defer a guard on each entry of the `__dict__` of an instance, class or function."""
        if guards_keys:  # a new attribute may shadow another, or one that was missing may appear
            self.guard(f"the attributes of {name}", KEYS, namespace, differs=UNEQUAL)
        is_own = isinstance(owner, type) and allowed.package_of(owner) == "cudnnwrap"
        guard_entry = type(self)._guard_own_class_entry if is_own else GuardBuilder.guard_item
        for key, value in [x for x in namespace.items() if x[0] != "__dict__"]:
            deferred = guard_entry, f"{name}.{key}", namespace, key
            self.defer(owner, key, deferred)
            # Python and NumPy call methods that no line names, such as __add__, or sum for np.sum.
            # One written in Python is guarded when its code starts, and any other at once.
            function = value
            if type(value) in _WRAPPED_FUNCTION:
                function = getattr(value, _WRAPPED_FUNCTION[type(value)])
            if type(function) is FunctionType:
                self.defer(owner, id(function.__code__), deferred)
            elif key == "__array_interface__":  # it holds only an address
                self.give_up(f"{name}.{key}")
            elif is_dunder(key) and not is_own and re.fullmatch(allowed.IMPLICIT_DUNDERS, key):
                is_method = value is None or callable(value) or hasattr(value, "__get__")
                # Python looks for these on the class, but NumPy's protocols also on the instance.
                if "array" in key or (is_method and isinstance(owner, type)):
                    self.add_deferred(deferred)

    def _guard_own_class_entry(self, name: str, namespace: Any, key: str) -> Named:
        """Guard it, but inspect only a function, which the user may have patched in."""
        value, _ = self.guard_item(name, namespace, key)
        return value if type(value) is FunctionType else MISSING, name

    def _inspect_instance(self, value: Any, name: str, is_own: bool) -> None:
        kind = type(value)
        if not allowed.is_native(kind):
            self.visit(self.guard(f"the class of {name}", "type({0})", value), kind.__name__)
        if kind.__dictoffset__ and kind not in (classmethod, staticmethod):
            namespace = self.guard(f"the attributes of {name}", "{0}.__dict__", value)
            if is_own:
                self._assume(KEYS, namespace)
                self._inspect_namespace(None, name, namespace, guards_keys=False)
                self.visit(namespace.get("__wrapped__"), name)  # it may be a jitted function
            else:
                self._inspect_namespace(value, name, namespace)
            if isinstance(value, SimpleNamespace):  # its repr and == read all attributes
                self.use_all_attributes(value)
        for base in kind.__mro__:
            # The slots of a tensor's own classes are `_inspect_tensor`'s job.
            if not allowed.is_native(base) and not issubclass(Variable, base):
                for key, member in vars(base).items():
                    if type(member) is types.MemberDescriptorType:
                        self.defer_attribute(name, value, key)
        for key in tree.tensor_fields(value):  # `tree.flatten` reads these, unobserved
            self.use(key)
        self._inspect_native_state(value, name)
        self._inspect_container(value, name)

    def _inspect_native_state(self, value: Any, name: str) -> None:
        """Inspect what an object of a built-in type holds outside its `__dict__` and items."""
        if isinstance(value, ContextVar):
            self.visit(self.guard(name, "{0}.get({1})", value, _UNSET), name)
        elif isinstance(value, defaultdict):
            self.guard_attribute(name, value, "default_factory")
        if type(value) in (classmethod, staticmethod):
            self.visit(value.__func__, name)
        elif isinstance(value, allowed.REFERRING_TYPES):
            for item in gc.get_referents(value):
                self.visit(item, name)

    def _inspect_container(self, value: Any, name: str) -> None:
        """Guard and inspect all the items, if `value` is a mutable container."""
        base: Any = next((x for x in allowed.CONTAINERS if isinstance(value, x)), None)
        if base is None:
            return
        if base.__len__(value) > _MAX_ITEMS:
            self.give_up(f"{name}, which has too many items to check")
            return
        if type(value) is dict and len(value) < _SMALL_DICT and {*map(type, value)} <= {str}:
            for key in self.guard(name, KEYS, value, differs=UNEQUAL):
                self.visit(*self.guard_item(f"{name}[{key!r}]", value, key))
            return
        members = self.guard(name, ITEMS, value, base, differs=NOT_SAME)
        if base is not list:
            self._tensor_keys += [x for x in members if type(x) is Tensor]
        items: Any = enumerate(members)
        if issubclass(base, dict):
            items = zip(members, self.guard(name, VALUES, value, base, differs=NOT_SAME))
            self.visit(members, f"a key of {name}")
        for key, item in items:
            self.visit(item, f"{name}[{key!r}]" if type(key) in (str, int) else name)
