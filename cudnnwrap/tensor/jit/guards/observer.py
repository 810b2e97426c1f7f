"""Follows the user's code line by line, and guards what each line can reach before it runs."""

import functools
import inspect
import re
import sys
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType, MemberDescriptorType, MethodType
from typing import Any

from cudnnwrap.base.descriptors import Array
from cudnnwrap.base.errors import StateError
from cudnnwrap.runtime.ranks import current_ranks
from cudnnwrap.tensor import tree
from cudnnwrap.tensor.jit.guards import allowed
from cudnnwrap.tensor.jit.guards.bytecode import Line, Path, Reflection, Site, lines_of
from cudnnwrap.tensor.jit.guards.guard_set import ITEM, MISSING, Guard
from cudnnwrap.tensor.jit.guards.objects import ELEMENTS, FUNCTION_KEYS, Objects, package_of
from cudnnwrap.tensor.tensor import Tensor
from cudnnwrap.tensor.variable import Variable

_CLASS_CHECKS = r"(?!typing _ProtocolMeta).*__(instancecheck|subclasscheck|subclasshook)__"
"""The standard library's parts of `isinstance` that look only at classes."""
_monitoring: Any = getattr(sys, "monitoring", None)


def is_traced() -> bool:
    """Whether a debugger or a coverage tool wants to see the code run."""
    return sys.gettrace() is not None or bool(
        _monitoring and _monitoring.get_tool(_monitoring.DEBUGGER_ID)
    )


@functools.lru_cache(maxsize=4096)
def _origin_of(module: str) -> str:
    package = module.partition(".")[0]
    if package in ("cudnnwrap", "numpy", "ml_dtypes"):
        return "own" if package == "cudnnwrap" else "numpy"
    is_standard = package in sys.stdlib_module_names or package.startswith("namedtuple_")
    return "standard" if is_standard else "user"


class Observer(Objects):
    def __init__(self, handler: object) -> None:
        super().__init__()
        self.takes_id: str | None = None
        """The first line that takes the id or hash of a tensor argument."""
        self._compares_arguments = False
        """Whether a tensor argument may have been an operand of `is`."""
        self._may_miss = False
        """Whether it may have looked for an attribute that is not there."""
        self._arguments: set[int] = set()
        """The ids of the tensors that take the arguments' place, which `is` and `id` can tell."""
        self._ran: set[tuple[int, int, int | None]] = set()
        """The lines that have been guarded: the ids of their code and globals, and their number."""
        self._codes: dict[int, CodeType] = {}
        """Those that have been followed, and those nested in them."""
        self._trace_line, self._hook_fired = self._on_line, False  # one bound method, for `is`
        self._root: FrameType | None = None
        self._unconverted: dict[FrameType, set[Site]] = {}
        """For each frame, the operands of its line that have not been made a tensor."""
        self._computed_with: set[Site] = set()
        """The operands that a line has used as they were, so that Python may have read them."""
        for name in ("handler", "current_handler"):  # our own code hands it out
            self.lazy[name].append(lambda: (handler, "the handler"))
        self.guard("cw.undo.enable", "{0}.tensor_state.keeps_earlier_values", handler)
        self.guard("the rank of this process", "{0}()", current_ranks)
        for name in allowed.DUCK_TYPED:
            self.use(name)
        for kind in (Tensor, Variable):
            self.follow(kind, kind.__name__)

    def start(self, function: Any, structure: tree.Structure, named: list[tuple[Any, str]]) -> None:
        code = getattr(function, "__code__", None)
        self.where = f"{code.co_filename}:{code.co_firstlineno}" if code else "the call"
        if sys.version_info[:2] > allowed.NEWEST_PYTHON or sys.implementation.name != "cpython":
            self.give_up("a version of Python whose bytecode is unknown")
        self.follow(function, getattr(function, "__name__", type(function).__name__))
        self.follow(structure, "the structure of the arguments")
        for leaf, name in named:
            if type(leaf) is Tensor:
                self._arguments.add(id(leaf))
            else:
                self.follow(leaf, name)

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """No other trace function may be set. Profilers have a hook of their own."""
        self._root, hook = sys._getframe(), self._on_call
        is_intact = True
        try:
            sys.settrace(hook)
            return function(*args, **kwargs)
        finally:
            try:  # Ctrl-C may come after any call
                is_intact = sys.gettrace() is hook
            finally:
                if is_intact:  # otherwise a debugger has taken over
                    sys.settrace(None)
            if not (is_intact and self._hook_fired):
                self.cause = "it could not be traced, as happens in a debugger"
            self._computed_with.update(*self._unconverted.values())
            del self._root, self._trace_line, self._unconverted  # they make cycles
            self.lazy.clear()
            self._lazy_by_owner.clear()

    def converted(self, array: Array) -> None:
        """Our own code has made a tensor of the array, for the line that is running."""
        frame: FrameType | None = sys._getframe()
        while frame and frame not in self._unconverted:
            frame = frame.f_back
        if frame:
            sites = self._unconverted[frame] & self.operands.get(id(array), set())
            offset = frame.f_lasti
            while not frame.f_code.co_code[offset]:  # the cache that follows an instruction
                offset -= 2
            self._unconverted[frame] -= set([x for x in sites if x[1] == offset][:1])

    def finish(
        self, arrays: list[tuple[Array, Any]]
    ) -> tuple[list[Guard], list[Callable[[], None]], set[int]]:
        """From the arrays that became tensors, and the bytes that they had then.

        Gives the guards, the writes that a replay can do, and the ids of the arrays that it can
        read anew, since their elements have gone nowhere but into tensors.
        """
        writes: list[Callable[[], None]] = []
        for guard in filter(Guard.is_broken, self.guards.values()):
            owner, value = guard.operands[0], guard.read()
            is_of_seen = type(value) is tuple and all(id(x) in self.seen for x in value)
            may_repeat = is_of_seen or value is None or type(value) is bool  # a count would not
            if guard.expression == ITEM and type(owner) is dict and may_repeat:
                writes.append(functools.partial(owner.__setitem__, guard.operands[1], value))
            else:
                self.cause = self.cause or f"it changes {guard.name} (used at {guard.where})"
        read_anew = {x for x, sites in self.operands.items() if not sites & self._computed_with}
        read_anew -= self.seen.keys()
        for array, elements in arrays:
            if id(array) in read_anew and self.guards[ELEMENTS, id(array)].expected != elements:
                read_anew.remove(id(array))
        read_anew &= {id(array) for array, _ in arrays}
        dropped = {(ELEMENTS, array) for array in read_anew}
        if not self._may_miss:  # nothing else can notice that a function has a new attribute
            dropped |= {(FUNCTION_KEYS, key) for key in self.seen}
        return [x for key, x in self.guards.items() if key not in dropped], writes, read_anew

    def compared(self) -> dict[int, Tensor]:
        """By id, the tensors that the function would have told from its arguments' placeholders."""
        tensors = self.seen.values() if self._compares_arguments else self.tensor_keys
        return {id(x): x for x in tensors if type(x) is Tensor}

    def require_repeatable(self) -> None:
        """Before the function is called once more, as a plain call."""
        if self.cause:
            raise StateError(
                "a jitted function that has effects in Python cannot tell its tensor arguments by "
                "`is`, id() or hash(), since it is given placeholders; pass a name or a number"
            )

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        module, caller = frame.f_globals.get("__name__"), frame.f_back
        origin = _origin_of(module if type(module) is str else "")
        is_direct = caller is self._root or bool(caller and caller.f_trace is self._trace_line)
        if origin == "own" and not is_direct:
            return None
        self._hook_fired, code = True, frame.f_code
        name = f"{module} {code.co_qualname}"
        if origin == "own":
            self.use(id(code))
            if not re.match(allowed.OWN_PURE, name):
                self.give_up(code.co_qualname)
        elif origin == "numpy":  # each function was vetted when it was seen
            if is_direct and (code.co_name == "__getattr__" or "arrayprint" in name):
                self.give_up("NumPy's own state")
        elif origin == "standard" and (self.cause or re.fullmatch(_CLASS_CHECKS, name)):
            return None
        elif id(code) in self._codes or id(code) in self.lazy:
            return self._enter(frame)
        elif is_direct and module != "enum":
            self.give_up(code.co_qualname)
        return None

    def _enter(self, frame: FrameType) -> Any:
        code = frame.f_code
        self._codes |= {id(x): x for x in (code, *code.co_consts) if type(x) is CodeType}
        self.use(id(code))
        self._visit(frame, None)  # the instructions that belong to no line
        return self._trace_line

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "line":
            self._computed_with |= self._unconverted.get(frame, set())
            line = self._visit(frame, frame.f_lineno)
            self._unconverted[frame] = {path.site for path in line.paths if path.site}
        elif event == "return" and frame.f_back:
            self._locate(frame.f_back)
        elif event == "exception":
            self._may_miss |= issubclass(argument[0], AttributeError)
            if any(frame.f_lasti in x for x in self._visit(frame, frame.f_lineno).failures):
                self.give_up("a failed assertion")
        return frame.f_trace

    def _locate(self, frame: FrameType) -> None:
        if _origin_of(str(frame.f_globals.get("__name__"))) == "user":
            self.where = f"{frame.f_code.co_filename}:{frame.f_lineno}"

    def _visit(self, frame: FrameType, number: int | None) -> Line:
        code, scope = frame.f_code, frame.f_globals
        self._locate(frame)
        line = Line()
        try:
            line = lines_of(code, id(code)).get(number, line)
            if (id(code), id(scope), number) not in self._ran:
                self._ran.add((id(code), id(scope), number))
                if line.unknown:
                    self.give_up(line.unknown)
                for path in line.paths:
                    self._guard_path(path, frame)
            for reflection in line.reflection:
                self._reflect(reflection, frame)
            if line.compares_identity:
                paths = (x for x in line.paths if x.root in ("local", "cell"))
                names = {x.name for x in paths if str not in map(type, x.steps)}
                self._compares_arguments |= self._has_argument(frame, names)
        except Exception as error:  # of an object that misbehaves; the plain call need not meet it
            self.give_up(f"something that cannot be inspected ({error!r})")
        return line

    def _guard_path(self, path: Path, frame: FrameType) -> None:
        root, name, steps, site = path
        if root == "global":
            value, _ = self.item(name, frame.f_globals, name)
            if value is MISSING:
                value, _ = self.item(name, frame.f_builtins, name)
                if name in allowed.REFLECTIVE_BUILTINS and package_of(value) == "builtins":
                    return
            elif name == "len":  # which is trusted not to read an array's elements
                self.give_up("a global that hides len")
            self.follow(value, name, steps, site)
        elif root == "module":
            for module in (name, name.partition(".")[0]):
                self.follow(*self.item(module, sys.modules, module))
        else:
            if root == "cell":
                self.use((name,), steps, site)
            self.use_each(steps, site)

    def _reflect(self, reflection: Reflection, frame: FrameType) -> None:
        """Guards the attributes that `getattr` or its kin may take: by name, by owner, or all."""
        function, values = reflection.function, [_value_of(x, frame) for x in reflection.arguments]
        owner = values[0] if values else MISSING
        self._may_miss |= owner is MISSING or type(owner) in (FunctionType, MethodType)
        name = values[-2 if function.endswith("setattr__") else 1 :][:1]
        if function in ("id", "hash"):
            is_memo = frame.f_globals.get("__name__") == "copy"
            if function == "id" and tree.is_plain(owner) and not is_memo:
                self.give_up("id()")  # the guards accept an equal value
            elif id(owner) not in self.seen and self._has_argument(frame, reflection.variables):
                self.takes_id = self.takes_id or f"{self.where} uses {function}()"
        elif "attr" in function and name and type(name[0]) is str:
            self.use(name[0])
            if name[0] in allowed.REFLECTIVE_ATTRIBUTES:
                self.use_all()
        elif owner is MISSING or function.startswith(("_", "format")):
            self.use_all()
        else:
            classes = (*type(owner).__mro__, *(owner.__mro__ if isinstance(owner, type) else ()))
            self.use_all(owner, *(() if function == "vars" else classes))

    def _has_argument(self, frame: FrameType, names: set[str] | None = None) -> bool:
        leaves: list[Any] = []
        tree.flatten(
            [x for name, x in frame.f_locals.items() if names is None or name in names], leaves
        )
        return not self._arguments.isdisjoint(map(id, leaves))


def _value_of(path: Path | None, frame: FrameType) -> Any:
    """Found without running any code, or else MISSING."""
    if path is None or path.root in ("stack", "common"):
        return MISSING
    scope = frame.f_globals if path.root == "global" else frame.f_locals
    value = path.name if path.root == "constant" else scope.get(path.name, MISSING)
    for step in path.steps:
        if isinstance(step, tuple):
            value = value.get(step[0], MISSING) if type(value) is dict else MISSING
        elif type(found := inspect.getattr_static(value, step, MISSING)) is MemberDescriptorType:
            value = getattr(value, step, MISSING)
        else:
            value = MISSING if hasattr(type(found), "__get__") else found
    return value
