"""`h.cudnn`."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Iterator

from cudnnwrap.base.arguments import integer
from cudnnwrap.base.descriptors import TensorDescriptor
from cudnnwrap.base.enums import ActivationMode, SoftmaxAlgorithm, SoftmaxMode
from cudnnwrap.library.algorithm import Algorithm
from cudnnwrap.library.calls import activation as activations
from cudnnwrap.library.calls import batch_norm, dropout, lrn, pooling, softmax, tensors
from cudnnwrap.library.calls.activation import ActivationDescriptor
from cudnnwrap.library.calls.batch_norm import BatchNormDescriptor
from cudnnwrap.library.calls.call import CallSpec
from cudnnwrap.library.calls.convolution import (
    AlgorithmRequest,
    Convolution,
    ConvolutionDescriptor,
    Direction,
)
from cudnnwrap.library.calls.dropout import DropoutDescriptor
from cudnnwrap.library.calls.lrn import LRNDescriptor
from cudnnwrap.library.calls.pooling import PoolingDescriptor
from cudnnwrap.library.composite import WithEpilogue
from cudnnwrap.library.handles.handle import Handle
from cudnnwrap.library.operation import Operation
from cudnnwrap.library.ranking import fused_and_unfused, led_by
from cudnnwrap.runtime.buffer import Buffer, allocate

_FIRST_DRAW = 1 << 62  # far from the draws of tensors, which have the same seed


class Cudnn(Handle, ABC):
    """Each method returns a prepared operation, and names the buffers that it is called with.

    A backward call is described by the same descriptors as its forward call. A convolution's `y`
    lies like `x` unless it is given; its `algorithm` is honoured or refused, as is its
    `workspace_limit` in bytes.
    """

    epilogues: tuple[ActivationMode, ...] = ()
    """The activations that a convolution may do itself after a bias; any other is a second pass."""
    _seed = 0
    _dropout_state: Buffer | None = None

    def convolution_forward(
        self,
        conv: ConvolutionDescriptor,
        x: TensorDescriptor,
        w: TensorDescriptor,
        y: TensorDescriptor | None = None,
        *,
        algorithm: Algorithm | str | None = None,
        workspace_limit: int | None = None,
    ) -> Operation:
        """(x, w, y)"""
        problem = Convolution.checked(Direction.FORWARD, conv, x, w, y)
        return self.convolution(problem, AlgorithmRequest.of(algorithm, workspace_limit))

    def convolution_backward_data(
        self,
        conv: ConvolutionDescriptor,
        x: TensorDescriptor,
        w: TensorDescriptor,
        y: TensorDescriptor | None = None,
        *,
        algorithm: Algorithm | str | None = None,
        workspace_limit: int | None = None,
    ) -> Operation:
        """(dy, w, dx)"""
        problem = Convolution.checked(Direction.BACKWARD_DATA, conv, x, w, y)
        return self.convolution(problem, AlgorithmRequest.of(algorithm, workspace_limit))

    def convolution_backward_filter(
        self,
        conv: ConvolutionDescriptor,
        x: TensorDescriptor,
        w: TensorDescriptor,
        y: TensorDescriptor | None = None,
        *,
        algorithm: Algorithm | str | None = None,
        workspace_limit: int | None = None,
    ) -> Operation:
        """(x, dy, dw)"""
        problem = Convolution.checked(Direction.BACKWARD_FILTER, conv, x, w, y)
        return self.convolution(problem, AlgorithmRequest.of(algorithm, workspace_limit))

    def convolution_bias_activation(
        self,
        conv: ConvolutionDescriptor,
        x: TensorDescriptor,
        w: TensorDescriptor,
        activation: ActivationDescriptor | ActivationMode = ActivationMode.RELU,
        y: TensorDescriptor | None = None,
        *,
        algorithm: Algorithm | str | None = None,
        workspace_limit: int | None = None,
    ) -> Operation:
        """(x, w, bias, y), with a bias of shape (K,) in the type of x. It cannot be scaled."""
        problem = Convolution.checked(Direction.FORWARD, conv, x, w, y)
        problem = dataclasses.replace(problem, activation=ActivationDescriptor.of(activation))
        return self.convolution(problem, AlgorithmRequest.of(algorithm, workspace_limit))

    def convolution(self, problem: Convolution, request: AlgorithmRequest) -> Operation:
        unnamed = AlgorithmRequest(None, request.workspace_limit)

        def alternatives(name: str | None) -> Iterator[Operation]:
            named = AlgorithmRequest(name, request.workspace_limit)
            for operation in named.among(self._candidates(problem, named)):
                yield self._with_fallback(operation, problem, unnamed)

        def choose() -> Operation:
            operation = request.first(problem, self._candidates(problem, request))
            if request == unnamed:
                operation = self._with_fallback(operation, problem, unnamed)
            operation.alternatives, operation.problem = alternatives, repr((problem, request))
            operation.named = request != unnamed
            return operation

        return self._prepare((problem, request), choose)

    def _candidates(self, problem: Convolution, request: AlgorithmRequest) -> Iterator[Operation]:
        """All ways to do it, in the order in which they are listed and timed."""
        found = self._convolutions(problem, request)
        if problem.activation:
            unfused = self._in_two_passes(problem, request.before(WithEpilogue.SUFFIX))
            found = fused_and_unfused(found, unfused, grouped=problem.settings.groups > 1)
        return led_by(lambda each: not each.last_resort, found)

    def _in_two_passes(
        self, problem: Convolution, request: AlgorithmRequest
    ) -> Iterator[Operation]:
        assert problem.activation
        bias, plain = problem.operands["bias"], dataclasses.replace(problem, activation=None)
        for product in self._candidates(plain, request):
            epilogue = self._call(activations.epilogue(problem.activation, problem.y, bias, axis=1))
            operation = WithEpilogue(problem.name, problem.operands, product, epilogue)
            operation.default_beta = None
            yield operation

    def _with_fallback(
        self, first: Operation, problem: Convolution, request: AlgorithmRequest
    ) -> Operation:
        """For a library that may refuse to run an algorithm that it has offered."""
        return first

    @abstractmethod
    def _convolutions(self, problem: Convolution, request: AlgorithmRequest) -> Iterator[Operation]:
        """The library's ways to do it, the best first. Those against the wishes may be left out."""

    def activation_forward(
        self, activation: ActivationDescriptor | ActivationMode, x: TensorDescriptor
    ) -> Operation:
        """(x, y), which may be one buffer."""
        return self._call(activations.forward(ActivationDescriptor.of(activation), x))

    def activation_backward(
        self, activation: ActivationDescriptor | ActivationMode, x: TensorDescriptor
    ) -> Operation:
        """(x, y, dy, dx)"""
        return self._call(activations.backward(ActivationDescriptor.of(activation), x))

    def pooling_forward(self, pool: PoolingDescriptor, x: TensorDescriptor) -> Operation:
        """(x, y)"""
        return self._call(pooling.forward(pool, x))

    def pooling_backward(self, pool: PoolingDescriptor, x: TensorDescriptor) -> Operation:
        """(x, y, dy, dx)"""
        return self._call(pooling.backward(pool, x))

    def softmax_forward(
        self,
        x: TensorDescriptor,
        mode: SoftmaxMode = SoftmaxMode.CHANNEL,
        algorithm: SoftmaxAlgorithm = SoftmaxAlgorithm.ACCURATE,
    ) -> Operation:
        """(x, y)"""
        return self._call(softmax.forward(x, mode, algorithm))

    def softmax_backward(
        self,
        x: TensorDescriptor,
        mode: SoftmaxMode = SoftmaxMode.CHANNEL,
        algorithm: SoftmaxAlgorithm = SoftmaxAlgorithm.ACCURATE,
    ) -> Operation:
        """(y, dy, dx)"""
        return self._call(softmax.backward(x, mode, algorithm))

    def batch_norm_forward(self, norm: BatchNormDescriptor, x: TensorDescriptor) -> Operation:
        """(x, weight, bias, y, running_mean, running_var, saved_mean, saved_inverse), in training.

        The running statistics are moved in place. Only y is scaled.
        """
        return self._call(batch_norm.forward(norm, x))

    def batch_norm_inference(self, norm: BatchNormDescriptor, x: TensorDescriptor) -> Operation:
        """(x, weight, bias, running_mean, running_var, y)"""
        return self._call(batch_norm.inference(norm, x))

    def batch_norm_backward(self, norm: BatchNormDescriptor, x: TensorDescriptor) -> Operation:
        """(x, dy, weight, saved_mean, saved_inverse, dx, dweight, dbias)"""
        return self._call(batch_norm.backward(norm, x))

    def dropout_forward(self, drop: DropoutDescriptor, x: TensorDescriptor) -> Operation:
        """(x, y, mask), with a fresh mask at each call or replay. Its size is `outputs[1]`'s."""
        return self._call(dropout.forward(drop, x))

    def dropout_backward(self, drop: DropoutDescriptor, x: TensorDescriptor) -> Operation:
        """(dy, mask, dx)"""
        return self._call(dropout.backward(drop, x))

    def lrn_forward(self, norm: LRNDescriptor, x: TensorDescriptor) -> Operation:
        """(x, y)"""
        return self._call(lrn.forward(norm, x))

    def lrn_backward(self, norm: LRNDescriptor, x: TensorDescriptor) -> Operation:
        """(x, y, dy, dx)"""
        return self._call(lrn.backward(norm, x))

    def add_tensor(self, x: TensorDescriptor, y: TensorDescriptor) -> Operation:
        """(x, y) for y += x, where x may repeat along its axes of one element. `beta` is 1."""
        return self._call(tensors.add(x, y))

    def transform_tensor(self, x: TensorDescriptor, y: TensorDescriptor) -> Operation:
        """(x, y): the same values in another layout or type."""
        return self._call(tensors.transform(x, y))

    def seed(self, seed: int) -> None:
        """Restart the masks of dropout."""
        self._seed = integer(seed, "seed", least=0, below=1 << 63)
        if self._dropout_state is not None:
            self._dropout_state.write([self._seed, _FIRST_DRAW], dropout.STATE)

    def _generated(self, call: CallSpec, state: Buffer | None = None) -> Operation:
        if call.name != "dropout_forward":
            return super()._generated(call)
        if self._dropout_state is None:
            state = allocate(self._runtime, dropout.STATE.nbytes)
            state.write([self._seed, _FIRST_DRAW], dropout.STATE)
            self._dropout_state = state
        return super()._generated(call, self._dropout_state)

    def close(self) -> None:
        super().close()
        self._dropout_state = None
