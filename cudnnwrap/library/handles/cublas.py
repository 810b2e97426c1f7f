"""`h.cublas`."""

from collections.abc import Iterator
from dataclasses import replace

from cudnnwrap.base.descriptors import TensorDescriptor
from cudnnwrap.base.enums import ActivationMode
from cudnnwrap.base.errors import ArgumentError
from cudnnwrap.library.calls.activation import ActivationBackward, ActivationDescriptor, Epilogue
from cudnnwrap.library.calls.matmul import ComputeType, Gemv, Matmul
from cudnnwrap.library.calls.matmul_epilogues import (
    FinishProduct,
    MatmulActivationBackward,
    MatmulBiasGradient,
    MatmulOperand,
    MatmulWithOperands,
)
from cudnnwrap.library.calls.reduce_tensor import SumToAxis
from cudnnwrap.library.calls.vectors import Asum, Axpy, Dot, Ger, Iamax, Nrm2, Scal
from cudnnwrap.library.dispatch import implements
from cudnnwrap.library.handles.handle import Handle
from cudnnwrap.library.operation import Operation
from cudnnwrap.library.pipeline import THEN_A_KERNEL, Pipeline, with_epilogue
from cudnnwrap.library.request import ANY_ALGORITHM, AlgorithmRequest


class Cublas(Handle):
    """cuBLAS's calls. Each method checks and plans one, and returns it as an `Operation`.

    Matrices are row-major; `descriptor.transpose()` transposes one at no cost. A vector has one
    dimension and any stride, or any shape and no gaps. A result that is a single number stays on
    the device, in a buffer of its own. All operands of a call have one floating-point type.
    """

    epilogues: tuple[ActivationMode, ...] = ()
    """The activations that a product does itself after a bias, without losing a NaN."""
    _internal = "epilogues", "product"

    @property
    def handle(self) -> int:
        """The `cublasHandle_t` as an integer, for use within `Handler.enqueue`; 0 on the CPU."""
        return self._exposed(self._native_handle)

    @property
    def lt_handle(self) -> int:
        """The `cublasLtHandle_t`, likewise."""
        return self._exposed(self._native_lt_handle)

    def _native_lt_handle(self) -> int:
        return 0

    def matmul(
        self,
        a: TensorDescriptor,
        b: TensorDescriptor,
        bias: TensorDescriptor | None = None,
        activation: ActivationDescriptor | ActivationMode = ActivationMode.IDENTITY,
        *,
        c: TensorDescriptor | None = None,
        aux: bool = False,
        compute: ComputeType | None = None,
    ) -> Operation:
        """Prepare `c = activation(alpha * a @ b + beta * c + bias)`.

        The buffers are `a, b, c`, or `a, b, bias, c`. `c` is row-major, of shape (M, N), or
        (B, M, N) if either input is a batch.

        Args:
            a: (M, K), or a batch (B, M, K). Its rows or its columns must be contiguous.
            b: (K, N), or a batch (B, K, N), likewise.
            bias: N contiguous values, which are added to each row.
            activation: the function that is applied last.
            c: makes `c` an input, of the result's shape and with any strides. The result then goes
                to a further buffer `d`, which may be that of a row-major `c`, and `beta` defaults
                to 1.
            aux: whether a last buffer, `aux`, gets the activation's input, for the backward call.
            compute: the least precision that it may use. None means that of the operands: float32
                for a half type, and TF32 if that is the handler's `math`.

        Example:
            >>> h = cw.current_handler()
            >>> a, b = cw.TensorDescriptor((1, 2)), cw.TensorDescriptor((2, 2))
            >>> product = h.cublas.matmul(a, b)
            >>> c = h.allocate(product.output.nbytes)
            >>> product(h.buffer([[1, 10]], a), h.buffer([[1, 2], [3, 4]], b), c)
            >>> c.read(product.output).tolist()
            [[31.0, 42.0]]
        """
        product = Matmul.checked(a, b, bias, ActivationDescriptor.of(activation), compute)
        if c is None and not aux:
            return self._prepare(product)
        return self._prepare(MatmulWithOperands(product, c, bool(aux)))

    def matmul_activation_backward(
        self,
        a: TensorDescriptor,
        b: TensorDescriptor,
        activation: ActivationDescriptor | ActivationMode,
        *,
        bias_gradient: bool = False,
        compute: ComputeType | None = None,
    ) -> Operation:
        """Prepare `c = (a @ b) * activation'(aux)`, on the buffers `a, b, aux, c`.

        This takes a gradient back through one dense layer and the activation before it, whose
        input `matmul(aux=True)` has saved. It takes no `alpha` or `beta`.

        Args:
            a, b: as for `matmul`; the gradient of the layer's output, and its weights.
            activation: the function. cuBLASLt fuses GELU_TANH.
            bias_gradient: whether a last buffer, `dbias`, gets the sum of each column of `c`.
            compute: as for `matmul`.

        Example:
            >>> h, row = cw.current_handler(), cw.TensorDescriptor((1, 2))
            >>> w = cw.TensorDescriptor((2, 2))
            >>> backward = h.cublas.matmul_activation_backward(row, w, cw.ActivationMode.RELU)
            >>> aux, c = h.buffer([[-1, 1]], row), h.allocate(row.nbytes)
            >>> backward(h.buffer([[1, 10]], row), h.buffer([[1, 2], [3, 4]], w), aux, c)
            >>> c.read(row).tolist()
            [[0.0, 42.0]]
        """
        product = Matmul.checked(a, b, compute=compute)
        settings = ActivationDescriptor.of(activation)
        return self._prepare(MatmulActivationBackward(product, settings, bool(bias_gradient)))

    def matmul_bias_gradient(
        self,
        a: TensorDescriptor,
        b: TensorDescriptor,
        operand: MatmulOperand,
        *,
        compute: ComputeType | None = None,
    ) -> Operation:
        """Prepare `c = a @ b` and one operand's sums over K, on the buffers `a, b, c, dbias`.

        These are the gradients of a dense layer's weights and bias. Only `c` is scaled.

        Args:
            a: (M, K), with contiguous rows or columns.
            b: (K, N), likewise.
            operand: the gradient of the layer's output: A in `dy.T @ x`, for which `dbias` is
                (M,), or B in `x.T @ dy`, for which it is (N,).
            compute: as for `matmul`.

        Example:
            >>> h, x = cw.current_handler(), cw.TensorDescriptor((2, 1))
            >>> backward = h.cublas.matmul_bias_gradient(x.transpose(), x, cw.MatmulOperand.B)
            >>> dw, dbias = h.allocate(4), h.allocate(4)
            >>> backward(h.buffer([[1], [10]], x), h.buffer([[2], [3]], x), dw, dbias)
            >>> dw.read(backward.output).item(), dbias.read(backward.outputs[1]).item()
            (32.0, 5.0)
        """
        return self._prepare(MatmulBiasGradient(Matmul.checked(a, b, compute=compute), operand))

    def product(self, call: Matmul, request: AlgorithmRequest) -> Operation:
        """Prepare a matrix product whose arguments are already checked, as a compiled plan's are.

        Args:
            call: the descriptors and the epilogue.
            request: what is asked of the algorithm.
        """
        if request == ANY_ALGORITHM:
            return self._prepare(call)
        with self._runtime.lock:
            self._runtime.check_open()
            candidates = self._candidates(replace(call, workspace_limit=request.workspace_limit))
            if operation := request.first_among(candidates):
                return operation
        raise ArgumentError(
            f"matmul: this device has no algorithm for {call.a} @ {call.b} with {request}; "
            "see algorithms() for those there are"
        )

    def gemv(self, a: TensorDescriptor, x: TensorDescriptor) -> Operation:
        """Prepare `y = alpha * a @ x + beta * y`, on the buffers `a, x, y`; `y` is contiguous.

        Args:
            a: a matrix (M, N) whose rows or columns are contiguous.
            x: a vector (N,).
        """
        return self._prepare(Gemv(a, x))

    def ger(
        self, x: TensorDescriptor, y: TensorDescriptor, a: TensorDescriptor | None = None
    ) -> Operation:
        """Prepare `a = alpha * outer(x, y) + beta * a`, on the buffers `x, y, a`.

        Here `beta` defaults to 1.

        Args:
            x: a vector (M,).
            y: a vector (N,).
            a: a matrix (M, N) with any strides; None means a row-major one.

        Example:
            >>> h, vector = cw.current_handler(), cw.TensorDescriptor((2,))
            >>> ger = h.cublas.ger(vector, vector)
            >>> a = h.buffer(np.eye(2), ger.output)
            >>> ger(h.buffer([1, 2], vector), h.buffer([10, 20], vector), a)
            >>> a.read(ger.output).tolist()
            [[11.0, 20.0], [20.0, 41.0]]
        """
        return self._prepare(Ger.checked(x, y, a))

    def axpy(self, x: TensorDescriptor, y: TensorDescriptor | None = None) -> Operation:
        """Prepare `y += alpha * x`, on the buffers `x, y`. It takes no `beta`.

        Args:
            x: a vector.
            y: a vector of the same shape; None means that `x` describes it too.

        Example:
            >>> h, vector = cw.current_handler(), cw.TensorDescriptor((2,))
            >>> x, y = h.buffer([1, 2], vector), h.buffer([10, 20], vector)
            >>> h.cublas.axpy(vector)(x, y, alpha=3)
            >>> y.read(vector).tolist()
            [13.0, 26.0]
        """
        return self._prepare(Axpy(x, x if y is None else y))

    def scal(self, x: TensorDescriptor) -> Operation:
        """Prepare `x *= alpha`, on the one buffer `x`. It takes no `beta`.

        Args:
            x: a vector.
        """
        return self._prepare(Scal(x))

    def dot(self, x: TensorDescriptor, y: TensorDescriptor | None = None) -> Operation:
        """Prepare `result = sum(x * y)`, on the buffers `x, y, result`. It cannot be scaled.

        Args:
            x: a vector.
            y: a vector of the same shape; None means that `x` describes it too.
        """
        return self._prepare(Dot(x, x if y is None else y))

    def nrm2(self, x: TensorDescriptor) -> Operation:
        """Prepare `result = sqrt(sum(x ** 2))`, on the buffers `x, result`. It cannot be scaled.

        Args:
            x: a vector.
        """
        return self._prepare(Nrm2(x))

    def asum(self, x: TensorDescriptor) -> Operation:
        """Prepare `result = sum(abs(x))`, on the buffers `x, result`. It cannot be scaled.

        Args:
            x: a vector.

        Example:
            >>> h, x = cw.current_handler(), cw.TensorDescriptor((3,))
            >>> asum, result = h.cublas.asum(x), h.allocate(4)
            >>> asum(h.buffer([1, -5, 2], x), result)
            >>> result.read(asum.output).item()
            8.0
        """
        return self._prepare(Asum(x))

    def iamax(self, x: TensorDescriptor) -> Operation:
        """Prepare `result = argmax(abs(x))`, on the buffers `x, result`. It cannot be scaled.

        The result is an int64 that counts from 0, where cuBLAS's counts from 1. It names the first
        NaN, or else the first of the largest values.

        Args:
            x: a vector. With several dimensions, its elements are counted in row-major order.

        Example:
            >>> h, x = cw.current_handler(), cw.TensorDescriptor((3,))
            >>> iamax, result = h.cublas.iamax(x), h.allocate(8)
            >>> iamax(h.buffer([1, -5, 5], x), result)
            >>> result.read(iamax.output).item()
            1
        """
        return self._prepare(Iamax(x))

    @implements(Matmul)
    def _in_two_passes(self, call: Matmul) -> Iterator[Operation]:
        """The plain product, with a kernel for a bias or activation that the library lacks."""
        if call.bias or call.activation:
            activation = call.activation or ActivationDescriptor(ActivationMode.IDENTITY)
            epilogue = self._prepare(Epilogue(activation, call.c, call.bias, axis=-1))
            product = self._prepare(replace(call, bias=None, activation=None))
            yield with_epilogue(call, product, epilogue)

    @implements(MatmulWithOperands)
    def _product_then_finish(self, call: MatmulWithOperands) -> Iterator[Operation]:
        product = self._prepare(replace(call.product, bias=None, activation=None))
        finish = self._prepare(FinishProduct(call))
        pipeline = Pipeline(self._runtime, call, product.method + THEN_A_KERNEL)
        pipeline.add(product, "a", "b", "product", alpha=True)
        yield pipeline.add(finish, *finish.operands, beta=True)

    @implements(MatmulActivationBackward)
    def _product_then_derivative(self, call: MatmulActivationBackward) -> Iterator[Operation]:
        product, c = self._prepare(call.product), call.product.c
        derivative = self._prepare(ActivationBackward(call.activation, c))  # it does not read y
        pipeline = Pipeline(self._runtime, call, product.method + THEN_A_KERNEL)
        pipeline.add(product, "a", "b", "c").add(derivative, "aux", "aux", "c", "c")
        if call.bias_gradient:
            pipeline.add(self._prepare(SumToAxis(c, c.ndim - 1)), "c", "dbias")
        yield pipeline

    @implements(MatmulBiasGradient)
    def _product_then_sum(self, call: MatmulBiasGradient) -> Iterator[Operation]:
        product, summed = self._prepare(call.product), call.operand.name.lower()
        total = self._prepare(SumToAxis(call.operands[summed], call.axis))
        pipeline = Pipeline(self._runtime, call, product.method + THEN_A_KERNEL)
        pipeline.add(product, "a", "b", "c", alpha=True, beta=True)
        yield pipeline.add(total, summed, "dbias")

    @implements(Gemv)
    def _as_matmul(self, call: Gemv) -> Iterator[Operation]:
        product = self._choose(call.as_matmul())  # not the cached one, as this one is renamed
        product.describe(call.name, call.operands)
        yield product
