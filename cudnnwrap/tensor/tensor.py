"""`Tensor`, and `run` and `elementwise`, which apply an op to whatever a user passes.

They share a file since each needs the other. Most of the methods are in `methods`, `export` and
`functions/as_methods`.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from cudnnwrap.base.arguments import converted
from cudnnwrap.base.cache import Cache
from cudnnwrap.base.descriptors import Array, Shape, dense
from cudnnwrap.base.enums import DataType, MemoryKind
from cudnnwrap.base.errors import ArgumentError, ArgumentTypeError, ShapeError, StateError
from cudnnwrap.graph.composed import basic, linear
from cudnnwrap.graph.ops import layout
from cudnnwrap.graph.ops.reduction import broadcast_to
from cudnnwrap.handler import Handler
from cudnnwrap.ir.expr.operand import Operand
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
from cudnnwrap.runtime.buffer import buffer_of
from cudnnwrap.runtime.exchange import ExportedArray
from cudnnwrap.tensor.algorithms import with_choice
from cudnnwrap.tensor.autograd import tape
from cudnnwrap.tensor.autograd.gradient import accumulate
from cudnnwrap.tensor.call import call
from cudnnwrap.tensor.context import Storage, TensorContext, context_for, current_context
from cudnnwrap.tensor.export import ExportMethods
from cudnnwrap.tensor.function_methods import FunctionMethods
from cudnnwrap.tensor.impl import Function, Options, Stored, check_context
from cudnnwrap.tensor.methods import ArrayMethods
from cudnnwrap.tensor.modes import modes, no_grad
from cudnnwrap.tensor.spellings import PyTorchHints

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike


class Tensor(ArrayMethods["Tensor"], ExportMethods, FunctionMethods, PyTorchHints, Operand):
    """An array on a device that never changes. Make one with `cw.tensor`, or get it from an op.

    Operators and indexing work as in NumPy, and broadcast. The other operand may be a tensor, a
    NumPy array, a list or a number. A tensor that was computed from a `Variable` has a history,
    through which `backward()` finds the gradient.

    Most functions of one tensor are methods too: `x.exp()` is `cw.exp(x)`, and `x.clip(0, 1)` is
    `cw.clip(x, 0, 1)`.

    Attributes:
        dtype: the type of its elements, a `DataType`.
        name: a label for its repr, for plans and for error messages, or None.

    Example:
        >>> x = cw.tensor([[1.0, 2.0], [3.0, 4.0]])
        >>> (x @ x.T + 1)[0]
        Tensor([ 6., 12.], float32, cpu)
    """

    __slots__ = ()

    def __init__(self, *arguments: object) -> None:
        raise ArgumentTypeError("make a tensor with cw.tensor(array), or a cw.Variable(array)")

    def _current(self) -> Tensor:
        """A tensor with the present value: itself, unless it is a `Variable`."""
        return self

    def _copied(self) -> Tensor:
        """The same values in new, dense memory, with no history."""
        return run(layout.copy, self.detach())

    def _run(self, function: Function, *operands: Any, **options: Any) -> Tensor:
        return run(function, self, *operands, **options)

    @property
    def handler(self) -> Handler:
        """The handler whose memory holds it. Tensors of two handlers cannot be mixed."""
        return self._context.handler

    @property
    def device(self) -> Handler:
        """`handler`, under its name in the array API standard. `handler.device` is a string."""
        return self._context.handler

    def to_device(self, device: Handler, /, *, stream: None = None) -> Tensor:
        """The values on a handler: copied through the host, unless they are there already.

        No derivative flows between handlers, so a tensor that needs one raises.

        Args:
            device: the handler.
            stream: must be None. The copy uses each handler's current stream.
        """
        if require_handler(device) is self.handler and stream is None:
            return self._current()
        if stream is not None:
            raise ArgumentError("to_device takes no stream; call it within h.use_stream(stream)")
        if self.requires_grad and modes.gradients:
            raise ArgumentError(
                "to_device: no gradient flows between handlers; move x.detach() if none is wanted"
            )
        return upload(context_for(device), self.numpy())

    @property
    def data(self) -> Tensor:
        """`detach()`, under its other name in PyTorch. Setting it on a variable is `assign`."""
        return self.detach()

    @data.setter
    def data(self, value: ArrayLike) -> None:
        self[...] = value

    def __copy__(self) -> Tensor:
        return self.detach()

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.__copy__()

    def __reduce__(self) -> tuple[Any, ...]:
        return _on_current_handler, (self.numpy(),)

    def __len__(self) -> int:
        if not self.shape:
            raise ArgumentTypeError("a tensor with no dimensions has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[row] for row in range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool(elementwise("equal", self, value).any())

    def _apply(self, name: str, *operands: Any) -> Tensor:
        return elementwise(name, *operands)

    if TYPE_CHECKING:  # `Operand` implements these, but cannot name their result

        def __add__(self, other: ArrayLike, /) -> Tensor: ...
        def __radd__(self, other: ArrayLike, /) -> Tensor: ...
        def __sub__(self, other: ArrayLike, /) -> Tensor: ...
        def __rsub__(self, other: ArrayLike, /) -> Tensor: ...
        def __mul__(self, other: ArrayLike, /) -> Tensor: ...
        def __rmul__(self, other: ArrayLike, /) -> Tensor: ...
        def __truediv__(self, other: ArrayLike, /) -> Tensor: ...
        def __rtruediv__(self, other: ArrayLike, /) -> Tensor: ...
        def __floordiv__(self, other: ArrayLike, /) -> Tensor: ...
        def __rfloordiv__(self, other: ArrayLike, /) -> Tensor: ...
        def __mod__(self, other: ArrayLike, /) -> Tensor: ...
        def __rmod__(self, other: ArrayLike, /) -> Tensor: ...
        def __pow__(self, other: ArrayLike, /) -> Tensor: ...
        def __rpow__(self, other: ArrayLike, /) -> Tensor: ...
        def __and__(self, other: ArrayLike, /) -> Tensor: ...
        def __rand__(self, other: ArrayLike, /) -> Tensor: ...
        def __or__(self, other: ArrayLike, /) -> Tensor: ...
        def __ror__(self, other: ArrayLike, /) -> Tensor: ...
        def __xor__(self, other: ArrayLike, /) -> Tensor: ...
        def __rxor__(self, other: ArrayLike, /) -> Tensor: ...
        def __lshift__(self, other: ArrayLike, /) -> Tensor: ...
        def __rlshift__(self, other: ArrayLike, /) -> Tensor: ...
        def __rshift__(self, other: ArrayLike, /) -> Tensor: ...
        def __rrshift__(self, other: ArrayLike, /) -> Tensor: ...
        def __lt__(self, other: ArrayLike, /) -> Tensor: ...
        def __le__(self, other: ArrayLike, /) -> Tensor: ...
        def __gt__(self, other: ArrayLike, /) -> Tensor: ...
        def __ge__(self, other: ArrayLike, /) -> Tensor: ...
        def __neg__(self) -> Tensor: ...
        def __pos__(self) -> Tensor: ...
        def __abs__(self) -> Tensor: ...
        def __invert__(self) -> Tensor: ...

    def __eq__(self, other: object) -> Tensor:  # type: ignore[override]
        return elementwise("equal", self, other) if is_numeric(other) else NotImplemented

    def __ne__(self, other: object) -> Tensor:  # type: ignore[override]
        return elementwise("not_equal", self, other) if is_numeric(other) else NotImplemented

    __hash__ = object.__hash__

    def __divmod__(self, other: ArrayLike) -> tuple[Tensor, Tensor]:
        return self // other, self % other

    def __rdivmod__(self, other: ArrayLike) -> tuple[Tensor, Tensor]:
        return elementwise("floor_divide", other, self), elementwise("remainder", other, self)

    def __matmul__(self, other: ArrayLike) -> Tensor:
        return run(with_choice(linear.matmul), self, other, autocast=modes.autocast)

    def __rmatmul__(self, other: ArrayLike) -> Tensor:
        return run(with_choice(linear.matmul), other, self, autocast=modes.autocast)

    def astype(self, dtype: DataType | DTypeLike) -> Tensor:
        """The values in another type. Derivatives flow through a cast between float types.

        Args:
            dtype: a `DataType`, or anything that NumPy takes as one.

        Example:
            >>> cw.tensor([1.5, -2.5]).astype("int32").tolist()
            [1, -2]
        """
        dtype = DataType.of(dtype)
        return self._current() if dtype is self.dtype else run(basic.astype, self, dtype=dtype)

    def detach(self) -> Tensor:
        """The same values with no history, so that no derivative flows through. Copies nothing."""
        value = self._current()
        return Tensor._make(self._context, value._descriptor, value._content)

    @property
    def T(self) -> Tensor:
        """A view with the axes reversed."""
        return self.transpose()

    def __setitem__(self, key: Any, value: Any) -> None:
        raise ArgumentTypeError(
            "a Tensor never changes; only a cw.Variable can be written to. For a changed copy, use "
            "cw.where(mask, value, x)"
        )

    def _sum(self, axes: tuple[int, ...]) -> Tensor:
        return self.sum(axes, keepdims=True)

    def conj(self) -> Tensor:
        """The complex conjugate; of a real tensor, itself."""
        return elementwise("conj", self)

    def has_gradient_through(self, dtype: DataType) -> bool:
        """Whether `backward()` on this tensor would take a gradient through a value of one type.

        A trainer asks this about float16, to decide whether to scale the loss.

        Args:
            dtype: the type to look for in the tensor's history.
        """
        entries = tape.entries_behind(self._current()) if self.requires_grad else ()
        return any(
            dtype in entry.inner_types
            or any(x.dtype is dtype and x._grad_edge for x in entry.inputs)
            for entry in entries
        )

    def backward(
        self, cotangent: ArrayLike | None = None, inputs: Iterable[Tensor] | None = None
    ) -> None:
        """Add this tensor's gradient to the `.grad` of each variable that it depends on.

        It can be called again, until one of these variables is written or its gradient is taken.
        That frees the history, unless `inputs` was given.

        Args:
            cotangent: a weight for each element, in this tensor's shape. The gradient is that of
                the weighted sum. It is needed unless the tensor is one real number.
            inputs: the only variables to add to.

        Example:
            >>> w = cw.Variable([1.0, 2.0])
            >>> (w * w).sum().backward()
            >>> w.grad.tolist()
            [2.0, 4.0]
        """
        root = self._current()
        if root._grad_edge is None:
            raise StateError(
                "backward() on a tensor that depends on no variable with requires_grad; "
                "was it computed under no_grad(), detached, or are all layers frozen?"
            )
        if root.is_symbolic:
            raise StateError("backward() needs values; for placeholders, use cw.gradients")
        if cotangent is None and (self._descriptor.size != 1 or self.dtype.is_complex):
            raise ShapeError(
                f"backward() on {self.dtype} of shape {self.shape} needs a cotangent, "
                "or one real number"
            )
        with no_grad():
            seed = self._seed(cotangent)
            gradients = tape.gradients(root, seed, None if inputs is None else _variables(inputs))
            with self._context.lock:
                sources = accumulate(gradients)
        if inputs is None:
            sources[0].remember(root)

    def _seed(self, cotangent: ArrayLike | None) -> Tensor:
        """The cotangent that `backward` starts from."""
        context, shape = self._context, self.shape
        if cotangent is None:
            if shape:
                return filled(context, shape, 1, self.dtype)
            return as_scalar(1, context, self.dtype).detach()
        seed = as_tensor(cotangent, context, self.dtype).detach().astype(self.dtype)
        check_context(context, [seed])
        if seed.shape != shape:
            raise ShapeError(f"backward: a cotangent {seed.shape} for a tensor {shape}")
        return seed


def require_handler(device: object) -> Handler:
    """Checks a `device` argument."""
    if not isinstance(device, Handler):
        raise ArgumentTypeError(
            f'a device is a handler, such as x.device or cw.Handler("cuda"); got {device!r}'
        )
    if modes.tracer is not None and device is not modes.tracer.context.handler:
        raise StateError(
            f"a jitted function runs on one handler, and cannot put a tensor on {device}; "
            "do that outside the function"
        )
    return device


def _on_current_handler(array: Array) -> Tensor:
    """Unpickle a tensor. Existing pickles name this function."""
    return upload(current_context(), array)


def _variables(inputs: Iterable[Tensor]) -> list[Tensor]:
    """The `inputs` of `backward`, checked. `Variable` is defined above this module."""
    variables = [inputs] if isinstance(inputs, Tensor) else list(inputs)
    if not variables or not all(hasattr(x, "gradient") for x in variables):
        raise ArgumentTypeError("backward: inputs must be one or more Variables")
    return variables


_DEFAULT_TYPES = {DataType.FLOAT64: DataType.FLOAT32, DataType.COMPLEX128: DataType.COMPLEX64}
"""What Python's floats and complex numbers become, by the type that NumPy gives them."""


def is_numeric(value: object) -> bool:
    return isinstance(value, (Tensor, np.ndarray, list, tuple, *NUMBERS))


def host_array(data: Any, dtype: DataType | None = None) -> Array:
    """`data` as a NumPy array. Without `dtype`, an array keeps its type and floats are float32."""
    try:
        array = data._host_copy() if type(data) is ExportedArray else np.asarray(data)
    except ValueError as error:
        raise ShapeError(f"this cannot become a tensor: {error}") from None
    if dtype is None:
        dtype = DataType.of(array.dtype)
        is_typed = hasattr(data, "dtype") or type(data) is ExportedArray
        dtype = dtype if is_typed else _DEFAULT_TYPES.get(dtype, dtype)
    # NumPy has rounded a list that holds integers on both sides of 2**63.
    return converted(data if dtype is DataType.UINT64 else array, dtype)


def upload(context: TensorContext, array: Array, number: Scalar | None = None) -> Tensor:
    """Copy `array` to the device. `number` is its value, if it is to be a cached scalar."""
    descriptor = dense(array.shape, DataType.of(array.dtype))
    storage = Storage(context.handler.buffer(array, descriptor), number=number)
    return Tensor._make(context, descriptor, Stored(storage))


def shared_view(data: Any, context: TensorContext) -> Tensor | None:
    """If `data` is the view of one of this handler's device buffers, a tensor on that memory."""
    if type(data) is not ExportedArray or data._runtime is not context.runtime:
        return None
    buffer = buffer_of(data)
    if buffer.memory is MemoryKind.PINNED:
        return None
    return Tensor._make(context, buffer.descriptor, Stored(Storage(buffer)))


def holds_tensors(data: Any) -> bool:
    return isinstance(data, (list, tuple)) and any(
        isinstance(item, Tensor) or holds_tensors(item) for item in data
    )


def as_tensor(data: Any, context: TensorContext, dtype: DataType | None = None) -> Tensor:
    """A tensor's current value, or a copy of anything else, in `dtype` if that is given."""
    if isinstance(data, Tensor):
        return data._current()
    if holds_tensors(data):
        raise ArgumentTypeError(
            "a list of tensors is no tensor, and would lose their history; use cw.stack"
        )
    if type(data) is ExportedArray:
        shared = shared_view(data, context)
        if shared is not None and dtype in (None, shared.dtype):
            return shared._copied()
        if modes.tracer is not None:  # a replay would not read it again
            raise StateError(
                "while jit records, a view cannot be converted to another type, or come from "
                "pinned memory or another handler; pass it as an argument"
            )
    array = host_array(data, dtype)
    if (tracer := modes.tracer) is None:
        return upload(context, array)
    tensor: Tensor = tracer.tensor(tracer.array(array))
    return tensor


def as_scalar(value: Scalar, context: TensorContext, dtype: DataType) -> Tensor:
    """A number as a cached tensor with no axes, so that one kernel serves all of its values."""
    if (tracer := modes.tracer) is not None:
        traced: Tensor = tracer.tensor(tracer.scalar(value, dtype))
        return traced
    key = repr(value), dtype
    scalar: Tensor | None = context.scalars.find(key)
    if scalar is None:
        if context.runtime.capturing:  # a graph cannot hold an upload
            with context.runtime.outside_capture():
                return as_scalar(value, context, dtype)
        scalar = upload(context, np.array(exactly(value, dtype), dtype.dtype), number=value)
        context.scalars.put(key, scalar)
    return scalar


def filled(context: TensorContext, shape: Shape, value: Scalar, dtype: DataType) -> Tensor:
    """One number broadcast to `shape`, which takes no memory."""
    return run(broadcast_to, as_scalar(value, context, dtype), shape=shape)


def context_of(operands: Sequence[Any]) -> TensorContext:
    """The context of the first tensor among `operands`, or else that of the current handler."""
    for operand in operands:
        if isinstance(operand, Tensor):
            return operand._context
    return current_context()


def run_all(function: Function, *operands: Any, **options: Any) -> list[Tensor]:
    """Apply a function of nodes to tensors or arrays. The options must be hashable."""
    context = context_of(operands)
    tensors = [as_tensor(operand, context) for operand in operands]
    return call(Tensor, context, function, tensors, tuple(options.items()))


def run(function: Function, *operands: Any, **options: Any) -> Tensor:
    """`run_all` for a function with one result."""
    context = context_of(operands)
    tensors = []
    for x in operands:
        tensors.append(x._current() if isinstance(x, Tensor) else as_tensor(x, context))
    return call(Tensor, context, function, tensors, tuple(options.items()))[0]


def elementwise(name: str, *operands: Any) -> Tensor:
    """Apply a row of the elementwise table to tensors, or to a formula's or a kernel's symbols."""
    values: list[Any] = []
    kinds: list[Any] = [name]  # all that type promotion depends on
    context, has_numbers = None, False
    for x in operands:
        if isinstance(x, Tensor):
            values.append(x._current())
            kinds.append(x.dtype)
            context = context or x._context
        elif isinstance(x, NUMBERS):
            values.append(number := plain(x))
            # An integer's value counts too, since it may not fit the tensor's type.
            kinds.append((type(number), number if type(number) is int else None))
            has_numbers = True
        elif symbols := [each for each in operands if isinstance(each, Symbol)]:
            return symbols[0]._apply(name, *operands)  # type: ignore[return-value]
        else:
            context = context_of(operands)
            return elementwise(
                name, *[y if isinstance(y, NUMBERS) else as_tensor(y, context) for y in operands]
            )
    context, key = context or current_context(), tuple(kinds)
    options, dtypes = _promotions.find(key) or _promotions.put(key, _promotion(name, values))
    if has_numbers:
        values = [
            x if isinstance(x, Tensor) else as_scalar(x, context, d) for x, d in zip(values, dtypes)
        ]
    return call(Tensor, context, basic.elementwise, values, options)[0]


def _promotion(name: str, values: Sequence[Any]) -> tuple[Options, list[DataType]]:
    """The options of `basic.elementwise`, and the type that each operand gets if it is a number."""
    common = common_type(TABLE[name], values)
    return (("name", name), ("common", common)), operand_types(TABLE[name], common, len(values))


_promotions = Cache[tuple[Options, list[DataType]]](limit=1024)
