"""Variable: the one thing that changes."""

import ctypes
import weakref
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from cudnnwrap.base.descriptors import TensorDescriptor, channels_last, dense
from cudnnwrap.base.enums import DataType
from cudnnwrap.base.errors import ArgumentError, ArgumentTypeError, ShapeError, StateError
from cudnnwrap.graph.composed import indexing
from cudnnwrap.graph.defaults import defaults
from cudnnwrap.graph.node import Node, placeholder
from cudnnwrap.graph.ops.reduction import broadcast_to
from cudnnwrap.graph.program import Program
from cudnnwrap.handler import Handler
from cudnnwrap.runtime.buffer import require_buffer
from cudnnwrap.runtime.exchange import ExportedArray
from cudnnwrap.tensor.autograd.tape import Gradient
from cudnnwrap.tensor.context import Storage, context_for
from cudnnwrap.tensor.impl import Function, Options, Stored, as_tuple, check_context
from cudnnwrap.tensor.indexing import resolve_key
from cudnnwrap.tensor.modes import modes, no_grad
from cudnnwrap.tensor.tensor import Tensor, as_tensor, context_of, host_array
from cudnnwrap.tensor.versions import NO_VERSIONS, VariableVersion

flags_version = ctypes.c_uint64()
"""Counts the writes to any variable's flags, so that `jit` need not read them at every call."""


def _in_place(name: str) -> Any:
    def operator(self: "Variable", other: Any) -> "Variable":
        with no_grad(), self._context.lock:
            return self.assign(self._apply(name, self, other))

    return operator


class Variable(Tensor):
    """A tensor that can be written to, at a fixed address.

    Whatever was taken from it before a write (a view, a saved value) keeps the value it had.
    `requires_grad` is true by default for floats. `handler` is by default that of `data`, or the
    current one.
    """

    __slots__ = (
        "_frozen",
        "_gradient",
        "_memory",
        "_requires_grad",
        "_retired",
        "_shared_storage",
        "backup",
    )

    def __init__(
        self,
        data: Any,
        dtype: Any = None,
        requires_grad: bool | None = None,
        *,
        name: str | None = None,
        handler: Handler | None = None,
    ) -> None:
        if modes.tracer is not None:
            raise StateError(
                "a Variable, layer or trainer cannot be made while jit records, since later calls "
                "would not make a new one; make it outside the function"
            )
        with no_grad():  # a new variable has no history, so a tensor may become an array
            array = host_array(data, None if dtype is None else DataType.of(dtype))
        self._context = context_for(handler) if handler else context_of([data])
        self._grad_edge = None
        # Variables of many dimensions are filters, which the convolutions want channels-last.
        order = channels_last(array.ndim) if array.ndim > 3 else None
        self._descriptor = dense(array.shape, DataType.of(array.dtype), order)
        nbytes = self._descriptor.nbytes
        memory = defaults.now.variable_allocator(self.handler, nbytes)
        require_buffer(memory, self._context.flag.runtime, nbytes, "the allocator's result")
        self._memory, self.name, self._variable = memory.slice(0, nbytes), name, None
        self._memory.write(array, self._descriptor)
        self.backup: Variable | None = None
        """An earlier value, which `cw.undo.back_up` keeps for a step that may be skipped."""
        self._shared_storage: weakref.ref[Storage] | None = None
        """The storage of the tensors that still share this variable's memory."""
        self._versions = NO_VERSIONS
        self._gradient, self._retired, self._frozen = Gradient(), False, False
        self._context.gradients.add(self._gradient)
        self.requires_grad = self.dtype.is_inexact if requires_grad is None else requires_grad

    @property
    def dtype(self) -> DataType:  # type: ignore[override]
        """It cannot be set; `copy(dtype)` makes a variable of another type."""
        return self._descriptor.dtype

    @property
    def descriptor(self) -> TensorDescriptor:
        """How it lies in memory. With four or more dimensions that is channels-last."""
        return self._descriptor

    @Tensor.data.setter  # type: ignore[attr-defined,untyped-decorator]
    def data(self, value: Any) -> None:
        self.assign(value)

    @property
    def requires_grad(self) -> bool:
        """Whether `backward()` gives it a gradient. It can be set, but never for integers."""
        return self._requires_grad

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if wanted and not self.dtype.is_inexact:
            raise ArgumentTypeError(f"a variable of {self.dtype} can have no gradient")
        self._requires_grad, self._frozen = bool(wanted), self._frozen and not wanted
        flags_version.value += 1

    @property
    def frozen(self) -> bool:
        """Setting this turns `requires_grad` off, and clearing it brings back what that was."""
        return self._frozen

    @frozen.setter
    def frozen(self, frozen: bool) -> None:
        if frozen and self._requires_grad:
            self.requires_grad, self.grad, self._frozen = False, None, True
            flags_version.value += 1
        elif self._frozen and not frozen:
            self.requires_grad = True

    @property
    def retired(self) -> bool:
        """Whether its owner has replaced it by another, so that training it would do nothing."""
        return self._retired

    @retired.setter
    def retired(self, retired: bool) -> None:
        self._retired = retired
        flags_version.value += 1

    @property
    def gradient(self) -> Gradient:
        """For trainers: the slot that holds `grad`, and the calls of `backward()` behind it."""
        tracer = modes.tracer
        return self._gradient if tracer is None else tracer.gradient(self, self._gradient)

    @property
    def grad(self) -> Tensor | None:
        """What `backward()` has added up since this was last None."""
        tensor: Tensor | None = self.gradient.tensor
        return tensor

    @grad.setter
    def grad(self, value: Any) -> None:
        slot = self.gradient
        if value is None:
            slot.tensor, slot.sources = None, ()
            return
        tensor = as_tensor(value, self._context, self.dtype).detach().astype(self.dtype)
        check_context(self._context, [tensor])
        if tensor.shape != self.shape:
            raise ShapeError(f"a gradient of shape {tensor.shape} for a variable of {self.shape}")
        slot.tensor = tensor

    def take_grad(self) -> Tensor | None:
        """For trainers: the gradient, which is then None, and counts as stepped on."""
        slot = self.gradient
        for source in slot.sources:
            source.applied = True
            source.release()
        tensor, self.grad = self.grad, None
        return tensor

    def _current(self) -> Tensor:
        if (tracer := modes.tracer) is not None:
            value: Tensor = tracer.tensor(tracer.value(self))
        else:
            with self._context.lock:
                storage = self._shared_storage() if self._shared_storage else None
                if storage is None or not storage.borrowed:
                    self._shared_storage = weakref.ref(
                        storage := Storage(self._memory, borrowed=True)
                    )
                self._versions = self._versions or frozenset([VariableVersion(self.name)])
            value = Tensor._make(self._context, self._descriptor, Stored(storage))
            value._versions = self._versions
        value._variable = self
        if self._requires_grad and modes.gradients:
            value._grad_edge = self, 0
        return value

    def __pos__(self) -> Any:
        return self._current()

    def copy(self, dtype: Any = None) -> "Variable":
        """A new variable with these values and settings, in `dtype` if that is given."""
        twin = Variable(self, dtype, self.requires_grad, name=self.name)
        twin._frozen = self._frozen
        return twin

    __copy__ = copy

    def __reduce__(self) -> tuple[Any, ...]:
        slots = {"_frozen": self._frozen}
        return Variable, (self.numpy(), None, self.requires_grad), (None, slots)

    def _view(self) -> ExportedArray:
        self._current()._check_readable()
        self._before_write()
        return self._memory.view(self._descriptor)

    def _before_write(self) -> None:
        """Before a write: whatever shares this variable's memory moves to a copy."""
        for source in self._gradient.sources:
            source.release()
        if (storage := self._shared_storage() if self._shared_storage else None) is not None:
            storage.stop_borrowing(self.handler)
        for reading in self._versions:
            reading.outdated = True
        self._shared_storage, self._versions = None, NO_VERSIONS

    def assign(self, value: Any) -> Self:
        """Write a value of this shape, or a single number. No derivative flows through this."""
        if isinstance(value, np.ndarray) and value.shape == self.shape and modes.tracer is None:
            array = host_array(value, self.dtype)  # a plain copy, for which no kernel is compiled
            self._context.raise_fault()
            self._before_write()
            self._memory.write(array, self._descriptor)
            return self
        tensor = self._operand(value)
        if tensor.shape not in (self.shape, ()):
            raise ShapeError(f"assign: a value of shape {tensor.shape} for a variable {self.shape}")
        update(_assigned, [self], tensor)
        return self

    def __setitem__(self, key: Any, value: Any) -> None:
        resolved, indices = resolve_key(key, self.shape)
        update(indexing.put, [self], self._operand(value), *indices, key=resolved)

    def _operand(self, value: Any) -> Tensor:
        tensor = as_tensor(value, self._context, self.dtype)
        if (tensor.dtype.is_inexact, tensor.dtype.is_complex) > (
            self.dtype.is_inexact,
            self.dtype.is_complex,
        ):
            raise ArgumentTypeError(f"a variable of {self.dtype} cannot hold {tensor.dtype} values")
        return tensor

    __iadd__, __isub__ = _in_place("add"), _in_place("subtract")
    __imul__, __itruediv__ = _in_place("multiply"), _in_place("divide")
    __ipow__, __ifloordiv__, __imod__ = map(_in_place, ("power", "floor_divide", "remainder"))
    __iand__, __ior__, __ixor__ = map(_in_place, ("bitwise_and", "bitwise_or", "bitwise_xor"))
    __ilshift__, __irshift__ = _in_place("left_shift"), _in_place("right_shift")

    def __imatmul__(self, other: Any) -> "Variable":
        return self.assign(self @ other)


def _assigned(old: Node, new: Node) -> Node:
    return new


def _new_values(*nodes: Node, formula: Function, count: int, options: Options) -> list[Node]:
    values = zip(nodes[:count], as_tuple(formula(*nodes, **dict(options))), strict=True)
    return [broadcast_to(value.astype(x.dtype), x.shape) for x, value in values]


def update(
    formula: Function, variables: Sequence[Variable], *operands: Any, **options: Any
) -> None:
    """Write `formula(*variables, *operands, **options)` to the variables, in one pass, in place.

    The formula uses operators and `astype`, and returns one value for each variable.
    """
    if not all(isinstance(x, Variable) for x in variables) or not variables:
        raise ArgumentTypeError("update writes to one or more Variables")
    if len(set(map(id, variables))) < len(variables):
        raise ArgumentError("update was given the same variable twice")
    context = variables[0]._context
    tensors = [as_tensor(operand, context) for operand in operands]
    check_context(context, [*variables, *tensors])

    count, given = len(variables), tuple(options.items())
    if (tracer := modes.tracer) is not None:
        settings = ("formula", formula), ("count", count), ("options", given)
        numbers = [*map(tracer.value, variables), *map(tracer.number_of, tensors)]
        tracer.assigned.update(zip(variables, tracer.apply(_new_values, numbers, settings)))
        return

    def compile() -> Program:
        inputs = [placeholder(descriptor) for descriptor in descriptors]
        values = _new_values(*inputs, formula=formula, count=count, options=given)
        return Program(context.handler, inputs, (), list(zip(inputs, values)))

    descriptors = tuple([x._descriptor for x in (*variables, *tensors)])
    key = formula, count, given, descriptors
    program = context.programs.get(key, compile)
    for variable in variables:
        variable._before_write()
    context.run(program, [*(x._memory for x in variables), *(x._buffer() for x in tensors)])
