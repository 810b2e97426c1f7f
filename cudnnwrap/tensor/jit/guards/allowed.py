"""What the guards understand. A function that uses anything else runs its Python at every call."""

import abc
import builtins
import cmath
import collections
import functools
import itertools
import math
import operator
import re
import sys
import types
import typing
import weakref
from contextvars import ContextVar
from typing import Any

import numpy as np

NEWEST_PYTHON = 3, 15

OPCODES = r"""(?x)
    (LOAD|STORE|DELETE)_(FAST|DEREF|GLOBAL|ATTR) | (BINARY|STORE|DELETE)_(SUBSCR|SLICE)
    | LOAD_(CONST|SMALL_INT|COMMON_CONSTANT|METHOD|SUPER_ATTR|SPECIAL|CLOSURE|FAST_AND_CLEAR)
    | BUILD_(TUPLE|LIST|SET|MAP|CONST_KEY_MAP|SLICE|STRING) | (BINARY|COMPARE|CONTAINS|IS)_OP
    | UNARY_(INVERT|NEGATIVE|NOT|POSITIVE) | TO_BOOL | FORMAT_(VALUE|SIMPLE|WITH_SPEC)
    | CONVERT_VALUE | LIST_(APPEND|EXTEND|TO_TUPLE) | SET_(ADD|UPDATE) | DICT_(MERGE|UPDATE)
    | MAP_ADD | UNPACK_(EX|SEQUENCE) | GET_(ITER|LEN|YIELD_FROM_ITER) | FOR_ITER | POP_ITER
    | END_(FOR|SEND) | SEND | YIELD_VALUE | RESUME | CLEANUP_THROW | RETURN_(VALUE|CONST|GENERATOR)
    | CALL(_KW|_FUNCTION_EX|_INTRINSIC_1)? | PRECALL | KW_NAMES | PUSH_NULL | MAKE_(CELL|FUNCTION)
    | SET_FUNCTION_ATTRIBUTE | COPY_FREE_VARS | COPY | SWAP | POP_TOP
    | JUMP_(FORWARD|BACKWARD(_NO_INTERRUPT)?|IF_(TRUE|FALSE)_OR_POP) | MATCH_SEQUENCE
    | POP_JUMP(_FORWARD|_BACKWARD)?_IF_(TRUE|FALSE|NONE|NOT_NONE) | IMPORT_(NAME|FROM)
    | BEFORE_WITH | WITH_EXCEPT_START | PUSH_EXC_INFO | POP_EXCEPT | CHECK_EXC_MATCH | RERAISE
    | RAISE_VARARGS | LOAD_ASSERTION_ERROR"""

OWN_PURE = r"""(?x)
    cudnnwrap\.( tensor\.(?!symbolic) | graph\.(node|ops) | distributed\S*\ World\.
    | base\.(arguments|descriptors|enums|errors) | ir\.(expr|formulas) | library\.handles\.kernels
    | handler\ (current_handler|Handler\.(info|device|kernels))$ | \S+\ RawKernel\.prepare )"""
"""Matches the module and name of our own functions whose whole effect is in the recording."""

REFLECTIVE_BUILTINS = frozenset(["getattr", "hasattr", "setattr", "delattr", "vars", "id", "hash"])
REFLECTIVE_ATTRIBUTES = frozenset(
    ["__dict__", "__setattr__", "__delattr__", "format", "format_map"]
)
"""Through these, code can use attributes that it does not name, or identities."""
DUCK_TYPED = "dtype", "shape", "ndim", "size", "keys", "_fields"
"""Attributes that NumPy, the builtins and our own code look for on anything."""

_INTERNALS = type, types.FunctionType, types.MethodType, types.GeneratorType, types.TracebackType
LABELS = "__name__", "__qualname__", "__module__", "__doc__"
UNSAFE_ATTRIBUTES = frozenset(
    {name for kind in _INTERNALS for name in vars(kind) if re.match("__|gi_|tb_|mro", name)}
    - {*dir(int), *dir(dict), *LABELS, "__call__", "__next__", "__dict__"}
    | {"__getattribute__", "__getstate__", "__reduce__", "__reduce_ex__", "__traceback__"}
    | {"cr_frame", "ag_frame", "ctypes", "dump", "tofile"}
)
"""They lead into the interpreter, or from an array to a file or to raw memory."""

IMPLICIT = r"__(?!dict_|doc_|weakref_|reduce|[gs]etstate|annotat)\w+__"
"""Special names that an operator or a pure builtin may look up."""

CONTAINERS = collections.OrderedDict, dict, list, set, collections.deque, bytearray
FROZEN: tuple[type, ...] = (
    *(tuple, frozenset, slice, functools.partial, operator.itemgetter, property, classmethod),
    *(staticmethod, types.MethodType, types.MappingProxyType, types.UnionType, types.GenericAlias),
    *(type({}.keys()), type({}.values()), type({}.items()), collections.defaultdict, ContextVar),
    getattr(builtins, "frozendict", tuple),  # since Python 3.15, as is sentinel below
)
"""Types written in C that refer to other objects, which `gc.get_referents` lists."""
BASES = frozenset[Any]([*CONTAINERS, *FROZEN, object, type, int, float, str, typing.Generic]) | {
    types.FunctionType,
    types.ModuleType,
    types.SimpleNamespace,
}
"""Types written in C all of whose state the guards can read."""
STATELESS = (
    *(types.MemberDescriptorType, re.Pattern, type(sys.float_info), type(sys.version_info)),
    *(type(vars(abc.ABC)["_abc_impl"]), getattr(builtins, "sentinel", type(None))),
    *(type(NotImplemented), type(vars(collections.namedtuple("Pair", "a b"))["a"])),
)

_BUILTINS = """abs all any ascii bin bool bytes callable chr complex divmod enumerate filter format
hex isinstance issubclass iter len map max min next oct ord pow range repr reversed round sorted
sum super zip"""
_NUMPY = """all allclose amax amin any append arange argmax argmin argsort around array array_equal
asarray ascontiguousarray broadcast_shapes broadcast_to clip concatenate copy count_nonzero
cumprod cumsum diag diff dot dtype einsum expand_dims eye finfo flatnonzero flip full full_like
hstack identity iinfo isclose isscalar linspace logspace max mean median meshgrid min
moveaxis ndarray ndim nonzero ones ones_like outer pad prod ravel repeat reshape result_type roll
round shape size sort squeeze stack std sum swapaxes take tile transpose tri tril triu unique
var vstack where zeros zeros_like
array_split atleast_1d atleast_2d column_stack indices interp split tensordot"""


@functools.cache
def pure() -> dict[int, object]:
    """By id, functions and classes that read and change nothing but their arguments."""
    modules = math, cmath, itertools, operator
    found = [x for m in modules for name, x in vars(m).items() if name[0] != "_" and callable(x)]
    found = [x for x in found if x not in (operator.attrgetter, operator.methodcaller)]
    found += [getattr(builtins, name) for name in _BUILTINS.split()]
    found += [getattr(np, name) for name in _NUMPY.split()]
    found += [x for x in vars(np).values() if isinstance(x, np.ufunc)]
    classes = (x for x in (*vars(builtins).values(), *vars(np).values()) if isinstance(x, type))
    found += [x for x in classes if issubclass(x, (BaseException, np.generic))]
    found += [*BASES, *STATELESS, type(None), functools.reduce, np.linalg.norm, tuple.__new__]
    found += [
        types.EllipsisType,
        types.CodeType,
        types.BuiltinFunctionType,
        weakref.ref,
    ]  # for `copy`
    return {id(x): x for x in (*found, object.__new__, abc.get_cache_token)}
