"""Runs the user's code under `sys.settrace`, and guards what each line can reach before it runs."""

import dataclasses
import functools
import re
import sys
import threading
from collections.abc import Callable, Iterable
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any, NamedTuple

from cudnnwrap.base.descriptors import Array
from cudnnwrap.base.errors import StateError
from cudnnwrap.runtime.ranks import current_ranks
from cudnnwrap.tensor import tree
from cudnnwrap.tensor.jit.guards import allowed
from cudnnwrap.tensor.jit.guards.builder import Line
from cudnnwrap.tensor.jit.guards.bytecode import LineSummary, summarize_lines
from cudnnwrap.tensor.jit.guards.guard_set import ITEM, MISSING, Guard, GuardSet
from cudnnwrap.tensor.jit.guards.instructions import AccessPath
from cudnnwrap.tensor.jit.guards.objects import ELEMENTS, ObjectGuardBuilder
from cudnnwrap.tensor.jit.guards.reflection import Reflection, static_value
from cudnnwrap.tensor.tensor import Tensor
from cudnnwrap.tensor.variable import Variable

_monitoring: Any = getattr(sys, "monitoring", None)
_REPR_WRAPPER = dataclasses.make_dataclass("Empty", []).__repr__.__code__
_NO_LINE = LineSummary()


def is_debugging() -> bool:
    """Whether a debugger or a coverage tool wants to see the code run."""
    return sys.gettrace() is not None or bool(
        _monitoring and _monitoring.get_tool(_monitoring.DEBUGGER_ID)
    )


@functools.lru_cache(maxsize=4096)
def _provider_of(module: str) -> str:
    """Whose code a module is: "cudnnwrap", "numpy", "stdlib" or "user"."""
    package = module.partition(".")[0]
    if package == "cudnnwrap":
        return "cudnnwrap"
    if package in allowed.NUMPY_PACKAGES:
        return "numpy"
    is_stdlib = package in sys.stdlib_module_names or package.startswith("namedtuple_")
    return "stdlib" if is_stdlib else "user"


def _users_line(frame: FrameType) -> Line | None:
    is_users = _provider_of(str(frame.f_globals.get("__name__"))) == "user"
    return (frame.f_code, frame.f_lineno) if is_users else None


class Observation(NamedTuple):
    """What a replay needs in place of the function's Python."""

    guards: GuardSet
    has_own_guards: bool
    """False if they are those of the observer's previous call."""
    side_effects: list[Callable[[], None]]
    """The function's writes to Python objects, for a replay to repeat."""
    input_arrays: set[int]
    """The ids of the arrays that are not guarded, since each replay reads them again."""


class Observer(ObjectGuardBuilder):
    """Observes a call: `start`, then `run`, then `finish`.

    While its guards hold it can `resume`, and observe the call for another shape. That costs
    little, since it guards only what the earlier calls have not reached.

    During tracing the function gets placeholders for its tensor arguments. They have another
    identity than the real ones, so the observer also looks out for `is`, `id` and `hash`.
    """

    def __init__(self, handler: object) -> None:
        super().__init__()
        self.takes_id: str | None = None
        """Names the first line that takes the id or hash of a tensor argument."""
        self._placeholder_ids: set[int] = set()
        self._compares_arguments = False
        """Whether a tensor argument may have been an operand of `is`."""
        self._may_miss_attribute = False
        """Whether the code may have looked for an attribute that is not there."""
        self._guarded_lines: dict[tuple[int, int, int | None], LineSummary] = {}
        """By the id of its code, the id of its globals, and its number."""
        self._settled_lines: dict[tuple[int, int, int | None], Line | None] = {}
        """Those of them that can add nothing by running again. None for one not of the user's."""
        self._own_globals: dict[int, object] = {}
        """By id, those of our own modules whose code has run."""
        self._known_code: dict[int, CodeType] = {}
        """By id, the code that has been observed, and that of the functions defined in it."""
        self._hook_has_fired = False
        self._root_frame: FrameType | None = None
        self._in_use = threading.Lock()
        """Held during a call, and for good after one that has failed or given up."""
        self._in_use.acquire()
        self._needed = GuardSet([])
        self._unneeded: set[tuple[str, int]] = set()
        """The keys of the guards that the latest call left out of `_needed`."""

        # What our own functions read or return, though they are not observed.
        for name in ("handler", "current_handler"):
            self._deferred[name].append((lambda _: (handler, "the handler"),))
        self.guard("cw.undo.enable", "{0}._tensor_context.undo_enabled", handler)
        self.guard("the rank of this process", "{0}()", current_ranks)
        for name in allowed.DUCK_TYPED:
            self.use(name)
        for kind in (Tensor, Variable):
            self.visit(kind, kind.__name__)

    def can_resume(self) -> bool:
        """Whether it is idle, and all that it has inspected is unchanged."""
        if self._in_use.locked() or self._needed.first_broken():
            return False
        others = (self.guards[key] for key in self._unneeded if key[0] is not ELEMENTS)
        return not any(map(Guard.is_broken, (*others, *self._assumptions)))

    def resume(self) -> bool:
        """After `can_resume`, take it for another call. False if another thread was quicker."""
        if not self._in_use.acquire(blocking=False):
            return False
        for key in self._unneeded:
            if key[0] is ELEMENTS:  # Python has not read these so far, so they may have changed
                self.guards[key] = self.guards[key]._replace(expected=self.guards[key].read())
        self._placeholder_ids.clear()
        self._hook_has_fired = False
        return True

    def start(self, function: Any, structure: tree.Structure, named: list[tuple[Any, str]]) -> None:
        """Guard the function and its arguments, whose leaves are `named`."""
        code = getattr(function, "__code__", None)
        self._line = (code, code.co_firstlineno) if code else None
        if sys.version_info[:2] > allowed.NEWEST_PYTHON or sys.implementation.name != "cpython":
            self.give_up("a version of Python whose bytecode is unknown")
        self.visit(function, getattr(function, "__name__", type(function).__name__))
        if not self._needed:  # a call that resumes has an equal one, which need not be kept too
            self.visit(structure, "the structure of the arguments")
        for leaf, name in named:
            if type(leaf) is Tensor:
                self._placeholder_ids.add(id(leaf))
            else:
                self.visit(leaf, name)

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call the function. No other trace function may be set; profilers use another hook."""
        self._root_frame, hook = sys._getframe(), self._on_call
        self._line_hook = self._on_line  # bound once, so that `is` can recognize it
        is_still_set = True
        try:
            sys.settrace(hook)
            return function(*args, **kwargs)
        finally:
            try:  # Ctrl-C may arrive after any call, and must not leave the hook set
                is_still_set = sys.gettrace() is hook
            finally:
                if is_still_set:  # otherwise a debugger has taken over
                    sys.settrace(None)
            if not (is_still_set and self._hook_has_fired):
                self.cause = "it could not be traced, as happens in a debugger"
            self._arrays.end_lines()
            del self._root_frame, self._line_hook  # they make reference cycles

    def note_conversion(self, array: Array) -> None:
        """Note that our own code has made a tensor of `array`, for the line that is running."""
        self._arrays.note_conversion(array)

    def finish(self, conversions: list[tuple[Array, Any]]) -> Observation:
        """`conversions` are the arrays that became tensors, each with the bytes that it had."""
        side_effects = self._side_effects()
        inputs = {id(array) for array, _ in conversions} & self._arrays.only_converted()
        inputs -= self._inspected.keys()
        for array, elements in conversions:
            if id(array) in inputs and self.guards[ELEMENTS, id(array)].expected != elements:
                inputs.remove(id(array))  # the function changed it before the conversion
        unneeded = {(ELEMENTS, key) for key in inputs}
        if not self._may_miss_attribute:  # only a failed lookup could notice a new attribute
            unneeded.update(self._function_keys)
        is_new = self._has_grown() or unneeded != self._unneeded
        if is_new:
            guards = [guard for key, guard in self.guards.items() if key not in unneeded]
            self._needed, self._unneeded = GuardSet(guards), unneeded
        observation = Observation(self._needed, is_new, side_effects, inputs)
        if not (self.cause or self.takes_id):
            self._in_use.release()
        return observation

    def _has_grown(self) -> bool:
        """Whether this call has added guards."""
        return len(self.guards) > len(self._needed) + len(self._unneeded)

    def _side_effects(self) -> list[Callable[[], None]]:
        """The writes that have broken guards during the call. Gives up on any but a simple one.

        A replay can set a flag, None or a tuple of known objects in a dict or `__dict__`. A number
        is most likely a count, which would break its guard at every call.
        """
        writes: list[Callable[[], None]] = []
        suspects: Iterable[Guard] = self.guards.values()
        if not (self._has_grown() or self._needed.first_broken()):  # the compiled check is quicker
            suspects = map(self.guards.__getitem__, self._unneeded)
        for guard in filter(Guard.is_broken, suspects):
            owner, value = guard.operands[0], guard.read()
            is_known_tuple = type(value) is tuple and all(id(x) in self._inspected for x in value)
            is_simple = is_known_tuple or value is None or type(value) is bool
            if guard.expression == ITEM and type(owner) is dict and is_simple:
                writes.append(functools.partial(owner.__setitem__, guard.operands[1], value))
            else:
                self.cause = self.cause or f"it changes {guard.name} (used at {guard.location})"
        return writes

    def compared_tensors(self) -> dict[int, Tensor]:
        """By id, the tensors that the function may have compared with an argument by identity."""
        tensors = self._inspected.values() if self._compares_arguments else self._tensor_keys
        return {id(x): x for x in tensors if type(x) is Tensor}

    def require_repeatable(self) -> None:
        """Raise unless the function can be called a second time, as a plain call."""
        if self.cause:
            raise StateError(
                "a jitted function that has effects in Python cannot tell its tensor arguments by "
                "`is`, id() or hash(), since it is given placeholders; pass a name or a number"
            )

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        """The hook for each new frame. Gives the hook for its lines, or None to skip them."""
        caller = frame.f_back
        caller_is_observed = caller is self._root_frame or (
            caller is not None and caller.f_trace is self._line_hook
        )
        if not caller_is_observed and id(frame.f_globals) in self._own_globals:
            return None  # most frames, so this comes first
        module = frame.f_globals.get("__name__")
        provider = _provider_of(module if type(module) is str else "")
        if provider == "cudnnwrap":
            self._own_globals[id(frame.f_globals)] = frame.f_globals
        # We print and `replace` our own dataclasses, which share that code with the user's.
        is_shared = frame.f_code is _REPR_WRAPPER or module == "dataclasses"
        if (provider == "cudnnwrap" or is_shared) and not caller_is_observed:
            return None
        self._hook_has_fired, code = True, frame.f_code
        if provider == "cudnnwrap":
            self.use(id(code))
            if not allowed.is_own_pure(str(module), code.co_qualname):
                self.give_up(code.co_qualname)
        elif provider == "numpy":  # `allowed.pure` has vetted each function that the code reached
            reads_state = code.co_name == "__getattr__" or "arrayprint" in str(module)
            if caller_is_observed and reads_state:
                self.give_up("NumPy's own state")
        elif provider == "stdlib" and (
            self.cause or re.fullmatch(allowed.CLASS_CHECKS, f"{module} {code.co_qualname}")
        ):
            return None
        elif id(code) in self._known_code or id(code) in self._deferred:
            if (id(code), id(frame.f_globals), None) not in self._settled_lines:
                parts = code, *code.co_consts
                self._known_code |= {id(x): x for x in parts if type(x) is CodeType}
                self.use(id(code))
                self._guard_line(frame, None)  # the instructions that belong to no line
            self._arrays.start_line(frame, set())
            return self._line_hook
        elif caller_is_observed and module != "enum":  # it got there in a way that no guard covers
            self.give_up(code.co_qualname)
        return None

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        """The hook for the events within an observed frame."""
        if event == "line":
            key = id(frame.f_code), id(frame.f_globals), frame.f_lineno
            if key in self._settled_lines:
                self._line = self._settled_lines[key] or self._line
            else:
                self._arrays.start_line(frame, self._guard_line(frame, frame.f_lineno).sites)
        elif event == "return" and frame.f_back:
            self._line = _users_line(frame.f_back) or self._line
        elif event == "exception":
            self._may_miss_attribute |= issubclass(argument[0], AttributeError)
            line = self._guard_line(frame, frame.f_lineno)
            if any(frame.f_lasti in branch for branch in line.raising_branches):
                self.give_up("a failed assertion")
        return frame.f_trace

    def _guard_line(self, frame: FrameType, number: int | None) -> LineSummary:
        """Guard the line's paths the first time, and its reflection every time that it runs."""
        code = frame.f_code
        key = id(code), id(frame.f_globals), number
        line = self._guarded_lines.get(key, _NO_LINE)
        self._line = (users_line := _users_line(frame)) or self._line
        try:
            if key not in self._guarded_lines:
                line = summarize_lines(code, id(code)).get(number, line)
                self._guarded_lines[key] = line
                if line.unsupported:
                    self.give_up(line.unsupported)
                for path in line.paths:
                    self._guard_path(path, frame)
            for reflection in line.reflections:
                self._guard_reflection(reflection, frame)
            if line.compares_identity:
                # An attribute of a local is not the argument itself, but an item may be.
                paths = (x for x in line.paths if x.root in ("local", "cell"))
                names = {x.name for x in paths if str not in map(type, x.accesses)}
                self._compares_arguments |= self._holds_argument(frame, names)
            elif not line.reflections and self._arrays.are_read_by_python(line.sites):
                self._settled_lines[key] = users_line
        except Exception as error:  # the plain call would not have raised it
            self.give_up(f"something that cannot be inspected ({error!r})")
        return line

    def _guard_path(self, path: AccessPath, frame: FrameType) -> None:
        root, name, accesses, site = path
        if root == "global":
            value, _ = self.guard_item(name, frame.f_globals, name)
            if value is MISSING:
                value, _ = self.guard_item(name, frame.f_builtins, name)
                if name in allowed.REFLECTIVE_BUILTINS and allowed.package_of(value) == "builtins":
                    return  # `_guard_reflection` deals with it
            elif name == "len":  # `summarize_lines` trusts it not to read an array's elements
                self.give_up("a global that hides len")
            self.visit(value, name, accesses, site)
        elif root == "module":
            for module in (name, name.partition(".")[0]):
                self.visit(*self.guard_item(module, sys.modules, module))
        else:
            if root == "cell":
                self.use((name,), accesses, site)
            self.use_accesses(accesses, site)

    def _guard_reflection(self, reflection: Reflection, frame: FrameType) -> None:
        """Guard what it may read: one attribute if its name is known, else all of its owner's."""
        function = reflection.function
        values = [static_value(path, frame) for path in reflection.arguments]
        owner = values[0] if values else MISSING
        self._may_miss_attribute |= owner is MISSING or type(owner) in (FunctionType, MethodType)
        # The attribute's name comes second, but `x.__setattr__(name, value)` may leave out `self`.
        from_name = values[-2:] if function == "__setattr__" else values[1:]
        attribute = from_name[0] if from_name else MISSING
        if function in ("id", "hash"):
            self._check_identity_use(reflection, owner, frame)
        elif "attr" in function and type(attribute) is str:
            self.use(attribute)
            if attribute in allowed.REFLECTIVE_ATTRIBUTES:
                self.use_all_attributes()
        elif owner is MISSING or function in allowed.REFLECTIVE_ATTRIBUTES:
            self.use_all_attributes()  # the owner of a method is not among its arguments
        elif function == "vars":
            self.use_all_attributes(owner)
        else:
            bases = owner.__mro__ if isinstance(owner, type) else ()
            self.use_all_attributes(owner, *type(owner).__mro__, *bases)

    def _check_identity_use(self, reflection: Reflection, value: Any, frame: FrameType) -> None:
        """Check a call of `id` or `hash` on `value`, which is MISSING if it is not known."""
        is_deepcopy_memo = frame.f_globals.get("__name__") == "copy"
        if reflection.function == "id" and tree.is_plain(value) and not is_deepcopy_memo:
            self.give_up("id()")  # a guard accepts an equal number or string with another id
        elif id(value) not in self._inspected and self._holds_argument(frame, reflection.variables):
            self.takes_id = self.takes_id or f"{self.location} uses {reflection.function}()"

    def _holds_argument(self, frame: FrameType, names: set[str] | None) -> bool:
        """Whether these locals, or any if `names` is None, hold a tensor argument."""
        values = [x for name, x in frame.f_locals.items() if names is None or name in names]
        leaves: list[Any] = []
        tree.flatten(values, leaves)
        return not self._placeholder_ids.isdisjoint(map(id, leaves))
