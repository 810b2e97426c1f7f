"""Errors that give our spelling for one of PyTorch's that cannot work here."""

import dis
import functools
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, NoReturn, ParamSpec, TypeVar, cast

from cudnnwrap.base.errors import ArgumentTypeError, Error

T = TypeVar("T")
P = ParamSpec("P")
F = TypeVar("F", bound=Callable[..., Any])

_CASTS = {
    "bfloat16": "bfloat16",
    "bool": "bool",
    "byte": "uint8",
    "double": "float64",
    "float": "float32",
    "half": "float16",
    "int": "int32",
    "long": "int64",
}
_IN_PLACE = "add_", "clamp_", "copy_", "div_", "fill_", "masked_fill_", "mul_", "sub_", "zero_"

_OPERATORS = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "matmul": "@", "mm": "@", "bmm": "@",
    "eq": "==", "ne": "!=", "gt": ">", "ge": ">=", "lt": "<", "le": "<=",
}  # fmt: skip
_ONLY_FUNCTIONS = "acos", "asin", "atan", "logical_not", "moveaxis", "roll", "tile"

ATTRIBUTES = {
    **{name: f"use x {symbol} y" for name, symbol in _OPERATORS.items()},
    **{name: f"use the function cw.{name}" for name in _ONLY_FUNCTIONS},
    **{f"new_{x}": f"use cw.{x}, with dtype=x.dtype" for x in ("full", "ones", "tensor", "zeros")},
    **dict.fromkeys(("scatter", "scatter_"), "use cw.scatter_add, or w[indices] = y on a Variable"),
    **dict.fromkeys(("indices", "values"), "max and sort give only values; add argmax or argsort"),
    **{name: f"use x.astype({dtype!r})" for name, dtype in _CASTS.items()},
    **dict.fromkeys(_IN_PLACE, "only a cw.Variable changes, by w.assign(value) or w += value"),
    "amax": "use x.max(axis)",
    "amin": "use x.min(axis)",
    "chunk": "use cw.split(x, count, axis)",
    "clamp": "use x.clip(min, max)",
    "clamp_max": "use x.clip(max=limit)",
    "clamp_min": "use x.clip(min=limit)",
    "clone": "a tensor never changes, so use x itself; to copy a variable, use w.copy()",
    "contiguous": "leave it out, since every op takes any layout",
    "cpu": "use x.numpy() for the values, or x.to_device(handler)",
    "cuda": 'make it within `with cw.Handler("cuda"):`, or use x.to_device(handler)',
    "dim": "use x.ndim",
    "expand": "use x.broadcast_to(shape), with no -1 in the shape",
    "expand_as": "use x.broadcast_to(y.shape)",
    "grad": "only a cw.Variable keeps a gradient; for another tensor's, use cw.gradients",
    "index_select": "use cw.take(x, indices, axis)",
    "lerp": "use x + weight * (y - x)",
    "masked_fill": "use cw.where(mask, value, x)",
    "movedim": "use cw.moveaxis(x, source, destination)",
    "narrow": "use a slice",
    "neg": "use -x",
    "nonzero": "use cw.nonzero(x), which gives one vector for each axis",
    "norm": "use cw.linalg.vector_norm(x, axis=axis)",
    "numel": "use x.size",
    "permute": "use x.transpose(*axes)",
    "repeat": "use cw.tile(x, counts) for PyTorch's, or cw.repeat(x, count, axis) for NumPy's",
    "repeat_interleave": "use cw.repeat(x, count, axis)",
    "requires_grad_": "use cw.Variable(x), or cw.grad(f)(x)",
    "reshape_as": "use x.reshape(y.shape)",
    "split": "use cw.split(x, count, axis), which takes the number of parts and not their length",
    "t": "use x.T",
    "to": "use x.astype(dtype) for a type, or x.to_device(handler) for a device",
    "type": "use x.dtype, or x.astype(dtype)",
    "type_as": "use x.astype(y.dtype)",
    "unbind": "use cw.unstack(x, axis=axis)",
    "unflatten": "use x.reshape(*shape)",
    "unique": "use cw.unique_values(x)",
    "unsqueeze": "use x.expand_dims(axis)",
    "view": "use x.reshape(*shape)",
    "view_as": "use x.reshape(y.shape)",
    "where": "use cw.where(mask, x, y)",
}
"""For each attribute of PyTorch's tensors that ours lack, what to write instead."""

FUNCTIONS = {
    **{x: f"use cw.DataType.{x.upper()}, or {x!r}" for x in _CASTS.values()},
    **{x: f"use math.{x}" for x in ("inf", "nan", "pi")},
    **{x: ATTRIBUTES[x] for x in ("bmm", "chunk", "clamp", "lerp", "mm", "norm", "scatter")},
    **{x: ATTRIBUTES[x] for x in ("index_select", "repeat_interleave", "unique", "unsqueeze")},
    "allclose": "use cw.isclose(x, y).all()",
    "cat": "use cw.concatenate(tensors, axis)",
    "from_numpy": "use cw.tensor(array)",
    "inference_mode": "use cw.no_grad()",
    "logsigmoid": "use -cw.softplus(-x)",
    "long": "use cw.DataType.INT64, or 'int64'",
    "manual_seed": "use cw.seed(number)",
    "rand": "use cw.uniform(shape)",
    "rand_like": "use cw.uniform(x.shape)",
    "randn": "use cw.normal(shape)",
    "randn_like": "use cw.normal(x.shape)",
}
"""The same for the names in `torch` and `torch.nn.functional`."""

_KEYWORDS = {
    "correction": "ddof",
    "dim": "axis",
    "dims": "axis",
    "keepdim": "keepdims",
    "unbiased": "ddof",
}


class MissingAttributeError(Error, AttributeError):
    """A tensor or the package lacks an attribute that PyTorch's have."""


def refuse_function(name: str) -> NoReturn:
    """The package's `__getattr__`."""
    if name in FUNCTIONS:
        raise MissingAttributeError(f"cudnnwrap has no {name}; {FUNCTIONS[name]}")
    raise AttributeError(f"module 'cudnnwrap' has no attribute {name!r}")


class _Missing:
    """An attribute that raises when it is read, so that `hasattr` stays false."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, instance: object, owner: type) -> NoReturn:
        raise MissingAttributeError(f"a tensor has no .{self.name}; {ATTRIBUTES[self.name]}")


class PyTorchHints:
    """A base of Tensor, with a descriptor that raises for each name in `ATTRIBUTES`.

    A `__getattr__` would do the same, but would slow down the reading of every other attribute.
    """

    __slots__ = ()

    def __dir__(self) -> Iterable[str]:
        return [x for x in super().__dir__() if x not in ATTRIBUTES or hasattr(type(self), x)]


for _name in ATTRIBUTES:
    setattr(PyTorchHints, _name, _Missing(_name))


def refuse_pytorch_keywords(call: str, keywords: dict[str, Any]) -> None:
    """Raises if an array function is given `dim` or another keyword that NumPy spells otherwise."""
    if not _KEYWORDS.keys().isdisjoint(keywords):
        theirs = [name for name in keywords if name in _KEYWORDS]
        values = {x: int(bool(keywords[x])) if x == "unbiased" else keywords[x] for x in theirs}
        ours = ", ".join(f"{_KEYWORDS[name]}={value!r}" for name, value in values.items())
        raise ArgumentTypeError(f"{call} takes no {' or '.join(theirs)}; write {ours}")


def refusing_dim(function: F) -> F:
    """Makes an array function answer `dim=` and `keepdim=` with the keywords that it takes."""

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        if kwargs:
            refuse_pytorch_keywords(function.__name__, kwargs)
        return function(*args, **kwargs)

    return cast(F, checked)


def as_flatten(ravel: Callable[P, T]) -> Callable[P, T]:
    """Makes the method `ravel` refuse the axes that PyTorch's `flatten` takes."""

    @functools.wraps(ravel)
    def flatten(*args: P.args, **kwargs: P.kwargs) -> T:
        if len(args) > 1 or kwargs:
            raise ArgumentTypeError(
                "flatten merges all axes, and takes no arguments; for PyTorch's flatten(1), use "
                "x.reshape(len(x), -1), or layers.Flatten(start_dim, end_dim) for any axes"
            )
        return ravel(*args, **kwargs)

    return flatten


# Since Python 3.12, LOAD_ATTR has a bit that says so, in place of an opcode of its own.
_HAS_METHOD_OPCODE = dis.opmap.get("LOAD_METHOD", 256) < 256
_LOADS_METHOD = dis.opmap["LOAD_METHOD" if _HAS_METHOD_OPCODE else "LOAD_ATTR"]


def is_loading_method(frame: FrameType | None) -> bool:
    """Whether a frame reads an attribute in order to call it, as in `x.size(0)`.

    A callable subclass of int could tell too, but NumPy would promote float32 with it to float64.
    """
    if frame is None:
        return False
    code, at = frame.f_code.co_code, frame.f_lasti
    while not code[at]:  # Python 3.12 may point into the inline cache that follows the instruction
        at -= 2
    return code[at] == _LOADS_METHOD and (_HAS_METHOD_OPCODE or bool(code[at + 1] & 1))
