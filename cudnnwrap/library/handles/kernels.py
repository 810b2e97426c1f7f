"""`h.kernels`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from cudnnwrap.base.arguments import integer
from cudnnwrap.base.descriptors import (
    ALIGNMENT,
    TensorDescriptor,
    dense,
    require_descriptor,
    strided,
)
from cudnnwrap.base.enums import DataType, TrainMode
from cudnnwrap.base.errors import ArgumentError, DeviceError, ShapeError
from cudnnwrap.ir.kernel import Kernel
from cudnnwrap.library.calls import tensors, updates
from cudnnwrap.library.calls.call import CallSpec
from cudnnwrap.library.calls.elementwise import elementwise
from cudnnwrap.library.composite import Concatenation
from cudnnwrap.library.handles.handle import Handle
from cudnnwrap.library.operation import Operation
from cudnnwrap.runtime.runtime import Runtime


class Kernels(Handle, ABC):
    """Kernels that are generated at run time: the library's own, and yours."""

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime, self.loop)

    def update(self, mode: TrainMode, weight: TensorDescriptor, **settings: float) -> Operation:
        """One step of a rule, in place, as in PyTorch. The state starts as zeros.

        | Mode     | Buffers after (gradient, lr, weight) | Settings                        |
        |----------|--------------------------------------|---------------------------------|
        | SGD      | velocity, step, if it has momentum   | momentum, dampening, nesterov   |
        | ADAM     | mean, square, step                   | beta1, beta2, eps               |
        | ADAMW    | mean, square, step                   | beta1, beta2, eps, weight_decay |
        | ADAGRAD  | square                               | eps                             |
        | ADADELTA | square, delta_square                 | rho, eps                        |

        The rate and the step are single numbers in buffers, so that a replayed graph follows them.
        """
        return self._call(updates.update(mode, weight, settings))

    def decay(self, weight: TensorDescriptor, l1: float = 0.0, l2: float = 0.0) -> Operation:
        """(weight, gradient, l1_penalty, l2_penalty): adds the penalties' gradients to `gradient`.

        The penalties are `l1 * sum(abs(weight))` and `l2 / 2 * sum(weight ** 2)`.
        """
        return self._call(updates.decay(weight, l1, l2))

    def elementwise(self, function: Callable[..., Any], *inputs: TensorDescriptor) -> Operation:
        """(*inputs, *outputs): `function` of one element of each input, on either backend.

        The function runs once, on symbols, and may use operators, `astype`, and functions such
        as `cw.exp` and `cw.where`. It returns one value or a tuple. Inputs broadcast.
        """
        return self._call(elementwise(function, inputs))

    def raw(self, source: str, name: str, parameters: Sequence[TensorDescriptor | DataType]) -> Any:
        """The `extern "C"` kernel `name` of CUDA C `source`, checked against `parameters`.

        A descriptor stands for a pointer, and a DataType for a number. Call the result with
        buffers and numbers, and `grid=`, `block=` and optionally `shared_bytes=`.
        """
        raise DeviceError("CUDA C needs a CUDA device; h.kernels.elementwise runs everywhere")

    def scatter(self, kind: str, values: TensorDescriptor, rows: int) -> Operation:
        """(indices, values, out): `out[indices[i]]` is the "sum" or "max" of zero and `values[i]`.

        Args:
            kind: "sum" or "max". NaN wins a maximum, which complex numbers do not have.
            values: a row-major matrix. `indices` holds an int64 for each of its rows.
            rows: how many `out` has. A row whose index is not from 0 to below that is left out.
        """
        _require_row_major("scatter", "values", values, 2)
        if kind not in ("sum", "max") or (kind == "max" and values.dtype.is_complex):
            raise ArgumentError(
                f'scatter takes "sum" or, of real numbers, "max"; got {kind!r} of {values.dtype}'
            )
        rows = integer(rows, "rows", least=1)
        indices = dense(values.shape[:1], DataType.INT64)
        operands = {
            "indices": indices,
            "values": values,
            "out": values.like((rows, values.shape[1])),
        }
        return self._prepare(("scatter", kind, values, rows), lambda: self._scatter(kind, operands))

    def cumsum(self, x: TensorDescriptor) -> Operation:
        """(x, y): running sums along the middle one of three row-major axes."""
        _require_row_major("cumsum", "x", x, 3)
        return self._prepare(("cumsum", x), lambda: self._cumsum(x))

    def concatenate(
        self, parts: Sequence[TensorDescriptor], whole: TensorDescriptor, axis: int
    ) -> Operation:
        """(*parts, whole), where `whole` is dense."""

        def make() -> Operation:
            copies, start = [], 0
            for part in parts:
                target = strided(part.shape, whole.dtype, whole.strides, math.gcd(start, ALIGNMENT))
                copies.append(
                    (
                        self._call(
                            CallSpec.of("copy", tensors.copy, None, {"x": part, "y": target})
                        ),
                        start,
                    )
                )
                start += part.shape[axis] * whole.strides[axis] * whole.dtype.itemsize
            return Concatenation(self._runtime, copies, whole)

        return self._prepare(("concatenate", *parts, whole, axis), make)

    def loop(self, kernel: Kernel) -> Operation:
        """A loop that compiled plans describe; called with one buffer for each of its operands."""
        return self._prepare(kernel, lambda: self._loop(kernel))

    def share_of_launch(self, kernel: Kernel) -> float:
        """How much of one launch's room the kernel takes; 1 if it must run alone."""
        return 1

    def launch_together(self, kernels: tuple[Kernel, ...]) -> Operation:
        """Independent loops whose shares fit one launch; on all their inputs, then all outputs."""
        return self._prepare(kernels, lambda: self._launch_together(kernels))

    def _launch_together(self, kernels: Sequence[Kernel]) -> Operation:
        raise DeviceError("on this device, each kernel runs alone")

    @abstractmethod
    def _loop(self, kernel: Kernel) -> Operation: ...

    @abstractmethod
    def _scatter(self, kind: str, operands: dict[str, TensorDescriptor]) -> Operation: ...

    @abstractmethod
    def _cumsum(self, x: TensorDescriptor) -> Operation: ...


def _require_row_major(call: str, name: str, x: TensorDescriptor, ndim: int) -> None:
    if require_descriptor(x, name).ndim != ndim or not x.lies_in(tuple(range(ndim))):
        raise ShapeError(f"{call}: {name} must have {ndim} row-major axes with no gaps; got {x}")


class KernelOperation(Operation):
    default_beta = None

    def __init__(self, runtime: Runtime, *kernels: Kernel) -> None:
        inputs = [x for k in kernels for x in k.operands[: len(k.operands) - k.outputs]]
        outputs = [x for k in kernels for x in k.operands[len(k.operands) - k.outputs :]]
        operands = {f"operand {slot}": d for slot, d in enumerate(inputs + outputs)}
        super().__init__(runtime, "kernel", operands, len(outputs))
