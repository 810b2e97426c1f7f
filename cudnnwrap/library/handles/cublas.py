"""`h.cublas`."""

import dataclasses
from abc import ABC, abstractmethod

from cudnnwrap.base.descriptors import TensorDescriptor, dense
from cudnnwrap.base.enums import ActivationMode
from cudnnwrap.library.algorithm import RefusedError
from cudnnwrap.library.calls import vectors
from cudnnwrap.library.calls.activation import ActivationDescriptor, epilogue
from cudnnwrap.library.calls.matmul import Matmul
from cudnnwrap.library.composite import Widened, WithEpilogue
from cudnnwrap.library.handles.handle import Handle
from cudnnwrap.library.operation import Operation


class Cublas(Handle, ABC):
    """Each method returns a prepared operation, and names the buffers that it is called with.

    Matrices are row-major; `descriptor.transpose()` transposes one at no cost. A single number
    stays on the device, in a buffer of its own.
    """

    epilogues: tuple[ActivationMode, ...] = ()
    """The activations that a product does itself after a bias, without losing a NaN."""

    def matmul(
        self,
        a: TensorDescriptor,
        b: TensorDescriptor,
        bias: TensorDescriptor | None = None,
        activation: ActivationDescriptor | ActivationMode = ActivationMode.IDENTITY,
    ) -> Operation:
        """(a, b, c) or (a, b, bias, c), for c = activation(alpha * a @ b + beta * c + bias).

        Either matrix may be a batch of them. The bias has one value for each column.
        """
        return self._product(Matmul.checked(a, b, bias, ActivationDescriptor.of(activation)))

    def gemv(self, a: TensorDescriptor, x: TensorDescriptor) -> Operation:
        """(a, x, y), for the product of a matrix and a vector."""
        problem = Matmul.with_vector(a, x)

        def make() -> Operation:
            operation = self._in_any_type(problem)
            assert operation is not None
            operation.describe("gemv", {"a": a, "x": x, "y": problem.c.like(a.shape[:1])})
            return operation

        return self._prepare(("gemv", problem), make)

    def _product(self, problem: Matmul) -> Operation:
        def in_two_passes() -> Operation:
            bare = dataclasses.replace(problem, bias=None, activation=None)
            settings = problem.activation or ActivationDescriptor(ActivationMode.IDENTITY)
            second = self._call(epilogue(settings, problem.c, problem.bias, axis=-1))
            return WithEpilogue("matmul", problem.operands, self._product(bare), second)

        return self._prepare(problem, lambda: self._in_any_type(problem) or in_two_passes())

    def _in_any_type(self, problem: Matmul) -> Operation | None:
        """Like `_matmul`, but in float32 if the library lacks a half type on this device."""
        try:
            return self._matmul(problem)
        except RefusedError:
            if not problem.c.dtype.is_half:
                raise
        a, b = (dense(x.shape, x.dtype.widened) for x in (problem.a, problem.b))
        return Widened(problem.operands, self._product(Matmul.checked(a, b)), self._call)

    @abstractmethod
    def _matmul(self, problem: Matmul) -> Operation | None:
        """None if the library cannot do the problem's bias or activation."""

    def axpy(self, x: TensorDescriptor, y: TensorDescriptor | None = None) -> Operation:
        """(x, y), for y += alpha * x."""
        return self._call(vectors.axpy(x, y))

    def scal(self, x: TensorDescriptor) -> Operation:
        """(x), for x *= alpha."""
        return self._call(vectors.scal(x))

    def dot(self, x: TensorDescriptor, y: TensorDescriptor | None = None) -> Operation:
        """(x, y, result)"""
        return self._call(vectors.dot(x, y))

    def nrm2(self, x: TensorDescriptor) -> Operation:
        """(x, result), for the Euclidean length."""
        return self._call(vectors.nrm2(x))
