"""Tensor, and the making of one from whatever a user passes."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from cudnnwrap.base.arguments import converted
from cudnnwrap.base.cache import Cache
from cudnnwrap.base.descriptors import Array, Shape, dense
from cudnnwrap.base.enums import DataType
from cudnnwrap.base.errors import ArgumentError, ArgumentTypeError, ShapeError, StateError
from cudnnwrap.graph.composed import basic, linear
from cudnnwrap.graph.ops import layout
from cudnnwrap.graph.ops.reduction import broadcast_to
from cudnnwrap.handler import Handler
from cudnnwrap.ir.expr.operand import Operand, apply
from cudnnwrap.ir.expr.promotion import (
    NUMBERS,
    Scalar,
    Symbol,
    common_type,
    exactly,
    operand_types,
    plain,
)
from cudnnwrap.ir.expr.table import TABLE
from cudnnwrap.runtime.dlpack import CUDA
from cudnnwrap.runtime.exchange import ExportedArray
from cudnnwrap.tensor.autograd import tape
from cudnnwrap.tensor.context import Storage, TensorContext, current_context
from cudnnwrap.tensor.impl import Function, Options, Stored, call, check_context
from cudnnwrap.tensor.methods import ArrayMethods
from cudnnwrap.tensor.modes import modes, no_grad


class Tensor(ArrayMethods["Tensor"], Operand):
    """An array on a device that never changes. Make one with `cw.tensor`."""

    __slots__ = ()

    def __init__(self, *arguments: object) -> None:
        raise ArgumentTypeError("make a tensor with cw.tensor(array), or a cw.Variable(array)")

    def _current(self) -> "Tensor":
        """The value as it is now, which for a plain tensor is itself."""
        return self

    def _run(self, function: Function, *operands: Any, **options: Any) -> "Tensor":
        return run(function, self, *operands, **options)

    @property
    def handler(self) -> Handler:
        """The handler whose memory holds it."""
        return self._context.handler

    @property
    def requires_grad(self) -> bool:
        """Whether derivatives can flow back through it."""
        return self._grad_edge is not None

    @property
    def data(self) -> "Tensor":
        """`detach()`, as PyTorch also calls it. Setting a variable's is `assign`."""
        return self.detach()

    @data.setter
    def data(self, value: Any) -> None:
        self[...] = value

    def numpy(self) -> Array:
        """A copy of the values. Waits for the device."""
        return self._current()._read()

    def item(self) -> Any:
        """The one value, as a Python number."""
        if self.size != 1:
            raise ShapeError(f"a tensor of shape {self.shape} is not one number; reduce it first")
        value = self.numpy().reshape(())
        return float(value) if self.dtype.is_float else value.item()

    def tolist(self) -> Any:
        """The values, as nested lists of Python numbers."""
        return self.numpy().astype(self.dtype.widened.dtype, copy=False).tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ArgumentError("a tensor cannot become a NumPy array without a copy")
        if self.requires_grad and modes.gradients:
            raise ArgumentTypeError(
                "NumPy was given a tensor that needs a gradient, and would cut it off; use cw's "
                "function in place of NumPy's, such as cw.concatenate for np.concatenate, or "
                "pass tensor.numpy() if no gradient is wanted"
            )
        array = np.asarray(self.numpy(), dtype)
        array.flags.writeable = bool(copy)  # a write would not reach the tensor
        return array

    def __copy__(self) -> "Tensor":
        return self.detach()

    def __deepcopy__(self, memo: object) -> "Tensor":
        return self.__copy__()

    def __reduce__(self) -> tuple[Any, ...]:
        return _on_current_handler, (self.numpy(),)

    def _view(self) -> ExportedArray:
        """For other libraries. What cannot be lent as it lies moves to new memory first."""
        self._check_readable()
        assert isinstance(self._content, Stored)
        layout_is_odd = self._descriptor.origin or 0 in self._descriptor.strides
        if self._content.storage.number is not None or layout_is_odd:
            own = run(layout.copy, self.detach())
            self._content, self._descriptor = own._content, own._descriptor
        else:
            self._content.storage.stop_borrowing(self.handler)
        return self._buffer().view(self._descriptor)

    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> Any:
        """Shares the memory: the one way to change a tensor, which the consumer should not."""
        return (run(layout.copy, self) if copy else self)._view().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._context.flag.runtime.memory.device

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self.__dlpack_device__()[0] != CUDA:
            raise AttributeError("a tensor on the CPU has no __cuda_array_interface__")
        return self._view().__cuda_array_interface__

    def __bool__(self) -> bool:
        return bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __len__(self) -> int:
        if not self.shape:
            raise ArgumentTypeError("a tensor with no dimensions has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator["Tensor"]:
        return (self[row] for row in range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool(elementwise("equal", self, value).any())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __repr__(self) -> str:
        title, value = type(self).__name__, self._current()
        facts = f"{self.dtype}, {self.handler.device}" + (
            f", name={self.name!r}" if self.name else ""
        )
        if modes.tracer is not None or not isinstance(value._content, Stored):
            state = "symbolic" if self.is_symbolic else "recorded"
            return f"{title}({state}, shape {self.shape}, {facts})"
        values = self.numpy().astype(self.dtype.widened.dtype)
        shape = (
            "" if 0 < self.size <= np.get_printoptions()["threshold"] else f"shape {self.shape}, "
        )
        text = np.array2string(values, separator=", ", prefix=title + "(")
        return f"{title}({text}, {shape}{facts})"

    def _apply(self, name: str, *operands: Any) -> "Tensor":
        return elementwise(name, *operands)

    def __eq__(self, other: object) -> "Tensor":  # type: ignore[override]
        return elementwise("equal", self, other) if is_numeric(other) else NotImplemented

    def __ne__(self, other: object) -> "Tensor":  # type: ignore[override]
        return elementwise("not_equal", self, other) if is_numeric(other) else NotImplemented

    __hash__ = object.__hash__

    def __divmod__(self, other: Any) -> tuple["Tensor", "Tensor"]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple["Tensor", "Tensor"]:
        return elementwise("floor_divide", other, self), elementwise("remainder", other, self)

    def __matmul__(self, other: Any) -> "Tensor":
        return run(linear.matmul, self, other, autocast=modes.autocast)

    def __rmatmul__(self, other: Any) -> "Tensor":
        return run(linear.matmul, other, self, autocast=modes.autocast)

    def astype(self, dtype: Any) -> "Tensor":
        """In another type, given as a `DataType` or as NumPy takes it. Derivatives flow through."""
        dtype = DataType.of(dtype)
        return self._current() if dtype is self.dtype else run(basic.astype, self, dtype=dtype)

    def detach(self) -> "Tensor":
        """The same values, through which no derivative flows."""
        return Tensor._make(self._context, (value := self._current())._descriptor, value._content)

    @property
    def T(self) -> "Tensor":
        """A view with the axes reversed."""
        return self.transpose()

    def __setitem__(self, key: Any, value: Any) -> None:
        raise ArgumentTypeError("a Tensor never changes; only a cw.Variable can be written to")

    def _sum(self, axes: tuple[int, ...]) -> "Tensor":
        return self.sum(axes, keepdims=True)

    def conj(self) -> "Tensor":
        """The complex conjugate; of a real tensor, itself."""
        return elementwise("conj", self)

    def gradient_passes(self, dtype: DataType) -> bool:
        """Whether `backward()` on this would take a gradient through a value of type `dtype`."""
        calls = tape.entries_behind(self._current()) if self.requires_grad else ()
        return any(x.dtype is dtype and x._grad_edge for call in calls for x in call.inputs)

    def backward(self, cotangent: Any = None, inputs: Iterable["Tensor"] | None = None) -> None:
        """Add this tensor's gradient to the `.grad` of each variable that it depends on.

        Args:
            cotangent: the weight of each element, needed unless there is only one.
            inputs: the only variables to add to.
        """
        root = self._current()
        if root._grad_edge is None:
            raise StateError(
                "backward() on a tensor that depends on no variable with requires_grad; "
                "was it computed under no_grad(), detached, or are all layers frozen?"
            )
        if root.is_symbolic:
            raise StateError("backward() needs values; for placeholders, use cw.gradients")
        if cotangent is None and (self.size != 1 or self.dtype.is_complex):
            raise ShapeError(
                f"backward() on {self.dtype} of shape {self.shape} needs a cotangent, "
                "or one real number"
            )
        with no_grad():
            seed = filled(self._context, self.shape, 1, self.dtype)
            if cotangent is not None:
                seed = as_tensor(cotangent, self._context, self.dtype).detach().astype(self.dtype)
                check_context(self._context, [seed])
            if seed.shape != self.shape:
                raise ShapeError(f"backward: a cotangent {seed.shape} for a tensor {self.shape}")
            variables = tape.variables_behind(root) if inputs is None else _variables(inputs)
            found = tape.cotangents([root], [seed], [(variable, 0) for variable in variables])
            gradients = {x: g for x, g in zip(variables, found) if g is not None}
            with self._context.lock:
                sources = tape.accumulate(gradients)
        if inputs is None:
            sources[0].remember(root)


def _on_current_handler(array: Array) -> Tensor:
    return upload(current_context(), array)


def _variables(inputs: Iterable[Tensor]) -> list[Tensor]:
    variables = [inputs] if isinstance(inputs, Tensor) else list(inputs)
    if not variables or not all(hasattr(x, "gradient") for x in variables):
        raise ArgumentTypeError("backward: inputs must be one or more Variables")
    return variables


_OF_PYTHON = {DataType.FLOAT64: DataType.FLOAT32, DataType.COMPLEX128: DataType.COMPLEX64}


def is_numeric(value: object) -> bool:
    return isinstance(value, (Tensor, np.ndarray, list, tuple, *NUMBERS))


def host_array(data: Any, dtype: DataType | None = None) -> Array:
    """An array keeps its type and Python's floats become float32, unless `dtype` is given."""
    try:
        array = np.asarray(data)
    except ValueError as error:
        raise ShapeError(f"this cannot become a tensor: {error}") from None
    if dtype is None:
        dtype = DataType.of(array.dtype)
        dtype = dtype if hasattr(data, "dtype") else _OF_PYTHON.get(dtype, dtype)
    return converted(array, dtype)


def upload(context: TensorContext, array: Array, number: Scalar | None = None) -> Tensor:
    descriptor = dense(array.shape, DataType.of(array.dtype))
    storage = Storage(context.handler.buffer(array, descriptor), number=number)
    return Tensor._make(context, descriptor, Stored(storage))


def _holds_tensors(data: Any) -> bool:
    return isinstance(data, (list, tuple)) and any(
        isinstance(item, Tensor) or _holds_tensors(item) for item in data
    )


def as_tensor(data: Any, context: TensorContext, dtype: DataType | None = None) -> Tensor:
    """A tensor's current value, or a copy of anything else, in `dtype` if that is given."""
    if isinstance(data, Tensor):
        return data._current()
    if _holds_tensors(data):
        raise ArgumentTypeError(
            "a list of tensors is no tensor, and would lose their history; use cw.stack"
        )
    array = host_array(data, dtype)
    if (tracer := modes.tracer) is None:
        return upload(context, array)
    tensor: Tensor = tracer.tensor(tracer.array(array))
    return tensor


def as_scalar(value: Scalar, context: TensorContext, dtype: DataType) -> Tensor:
    """A number is an operand, so that one kernel serves all values."""
    if (tracer := modes.tracer) is not None:
        recorded: Tensor = tracer.tensor(tracer.scalar(value, dtype))
        return recorded
    scalar: Tensor = context.scalars.get(
        (repr(value), dtype),
        lambda: upload(context, np.array(exactly(value, dtype), dtype.dtype), number=value),
    )
    return scalar


def filled(context: TensorContext, shape: Shape, value: Scalar, dtype: DataType) -> Tensor:
    return run(broadcast_to, as_scalar(value, context, dtype), shape=shape)


def context_of(operands: Sequence[Any]) -> TensorContext:
    for operand in operands:
        if isinstance(operand, Tensor):
            return operand._context
    return current_context()


def run_all(function: Function, *operands: Any, **options: Any) -> list[Tensor]:
    """A function of nodes, on tensors or arrays. The options must be hashable."""
    context = context_of(operands)
    tensors = [as_tensor(operand, context) for operand in operands]
    return call(Tensor, context, function, tensors, tuple(options.items()))


def run(function: Function, *operands: Any, **options: Any) -> Tensor:
    context = context_of(operands)
    tensors = [x if type(x) is Tensor else as_tensor(x, context) for x in operands]
    return call(Tensor, context, function, tensors, tuple(options.items()))[0]


def elementwise(name: str, *operands: Any) -> Tensor:
    """A row of the elementwise table. Within a formula or a kernel, it works on their symbols."""
    values: list[Any] = []
    kinds: list[Any] = [name]
    context, numbers = None, False
    for x in operands:
        if isinstance(x, Tensor):
            values.append(x._current())
            kinds.append(x.dtype)
            context = context or x._context
        elif isinstance(x, NUMBERS):
            values.append(number := plain(x))
            kinds.append((type(number), type(number) is int and number))
            numbers = True
        elif any(isinstance(each, Symbol) for each in operands):
            return apply(name, *operands)  # type: ignore[no-any-return]
        else:
            context = context_of(operands)
            return elementwise(
                name, *[y if isinstance(y, NUMBERS) else as_tensor(y, context) for y in operands]
            )
    context, key = context or current_context(), tuple(kinds)
    options, dtypes = _typings.find(key) or _typings.put(key, _typing(name, values))
    if numbers:
        values = [
            x if isinstance(x, Tensor) else as_scalar(x, context, d) for x, d in zip(values, dtypes)
        ]
    return call(Tensor, context, basic.elementwise, values, options)[0]


def _typing(name: str, values: Sequence[Any]) -> tuple[Options, list[DataType]]:
    """The options of `basic.elementwise`, and the type that each operand has if it is a number."""
    common = common_type(TABLE[name], values)
    return (("name", name), ("common", common)), operand_types(TABLE[name], common, len(values))


_typings = Cache[tuple[Options, list[DataType]]](limit=1024)
