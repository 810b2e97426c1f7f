"""Activations, pooling, LRN, softmax and batch norm on cuDNN's legacy API."""

from collections.abc import Iterator
from typing import Any

from cudnnwrap.base.descriptors import dense
from cudnnwrap.base.enums import (
    ActivationMode,
    BatchNormMode,
    PoolingMode,
)
from cudnnwrap.cuda.bindings.cudnn import (
    CudnnActivationMode,
    CudnnBatchNormMode,
    CudnnLRNMode,
    CudnnNanPropagation,
    CudnnPoolingMode,
    CudnnSoftmaxAlgorithm,
    CudnnSoftmaxMode,
)
from cudnnwrap.cuda.cudnn.legacy.base import (
    LegacyBase,
    LegacyCall,
    forward_arguments,
    ints,
    supported,
)
from cudnnwrap.cuda.ownership import NativeObject
from cudnnwrap.library.calls.activation import ActivationCall, ActivationForward
from cudnnwrap.library.calls.batch_norm import BatchNormBackward, BatchNormCall, BatchNormInference
from cudnnwrap.library.calls.lrn import LRNCall, LRNForward
from cudnnwrap.library.calls.pooling import PoolingCall, PoolingForward
from cudnnwrap.library.calls.softmax import SoftmaxCall, SoftmaxForward
from cudnnwrap.library.dispatch import implements
from cudnnwrap.library.operation import Operation

_POOLING = {
    PoolingMode.AVERAGE_INCLUDE_PADDING: CudnnPoolingMode.AVERAGE_COUNT_INCLUDE_PADDING,
    PoolingMode.AVERAGE_EXCLUDE_PADDING: CudnnPoolingMode.AVERAGE_COUNT_EXCLUDE_PADDING,
}
"""Without MAX: for a window of -inf, cuDNN gives the least finite number, and no gradient."""
_OTHER_SLOPES = ActivationMode.CLIPPED_RELU, ActivationMode.SWISH
"""cuDNN's slope is 1 at the ceiling, where ours is 0. That of swish cancels for large x."""


def _backward_arguments(x: NativeObject, y: NativeObject) -> list[Any]:
    return ["alpha", y, "y", y, "dy", x, "x", "beta", x, "dx"]


class LayerCalls(LegacyBase):
    @implements(ActivationCall)
    def _activation(self, call: ActivationCall) -> Iterator[Operation]:
        settings, library = call.settings, self.core
        mode = CudnnActivationMode.__members__.get(settings.mode.name)
        is_forward = isinstance(call, ActivationForward)
        if mode is None or not supported(call.x):
            return
        if not is_forward and settings.mode in _OTHER_SLOPES:
            return
        activation = self._descriptor("Activation")
        nan = CudnnNanPropagation[f"{settings.nan.name}_NAN"]
        library.cudnnSetActivationDescriptor(activation, mode, nan, settings.coefficient or 0)
        if mode is CudnnActivationMode.SWISH:
            library.cudnnSetActivationDescriptorSwishBeta(activation, settings.coefficient)
        x = self._flat(call.x)
        if is_forward:
            function, rest = "cudnnActivationForward", forward_arguments(x, x)
        else:
            function, rest = "cudnnActivationBackward", _backward_arguments(x, x)
        yield LegacyCall(self, call, function, activation, *rest)

    @implements(PoolingCall)
    def _pooling(self, call: PoolingCall) -> Iterator[Operation]:
        if call.settings.mode not in _POOLING or not supported(call.x, call.y):
            return
        sizes = [(axis.taps, axis.padding, axis.stride) for axis in call.window_axes]
        shapes = [call.x.shape, call.y.shape]
        if len(sizes) == 1:  # cuDNN wants two spatial axes or more
            sizes.append((1, 0, 1))
            shapes = [(*shape, 1) for shape in shapes]
        pooling = self._descriptor("Pooling")
        nan = CudnnNanPropagation[f"{call.settings.nan.name}_NAN"]
        self.core.cudnnSetPoolingNdDescriptor(
            pooling, _POOLING[call.settings.mode], nan, len(sizes), *map(ints, zip(*sizes))
        )
        x, y = (self._tensor(call.x.like(shape)) for shape in shapes)
        if isinstance(call, PoolingForward):
            yield LegacyCall(self, call, "cudnnPoolingForward", pooling, *forward_arguments(x, y))
        else:
            yield LegacyCall(
                self, call, "cudnnPoolingBackward", pooling, *_backward_arguments(x, y)
            )

    @implements(LRNCall)
    def _lrn(self, call: LRNCall) -> Iterator[Operation]:
        if not supported(call.x) or call.x.shape[0] > self._most_samples:
            return
        lrn, x, given = self._descriptor("LRN"), self._by_channel(call.x), call.settings
        self.core.cudnnSetLRNDescriptor(lrn, given.size, given.alpha, given.beta, given.k)
        if isinstance(call, LRNForward):
            function, rest = "cudnnLRNCrossChannelForward", forward_arguments(x, x)
        else:
            function, rest = "cudnnLRNCrossChannelBackward", _backward_arguments(x, x)
        yield LegacyCall(self, call, function, lrn, CudnnLRNMode.CROSS_CHANNEL_DIM1, *rest)

    @implements(SoftmaxCall)
    def _softmax(self, call: SoftmaxCall) -> Iterator[Operation]:
        if not supported(call.x):
            return
        x = self._by_channel(call.x)
        modes = CudnnSoftmaxAlgorithm[call.algorithm.name], CudnnSoftmaxMode[call.mode.name]
        if isinstance(call, SoftmaxForward):
            function, rest = "cudnnSoftmaxForward", forward_arguments(x, x)
        else:
            function, rest = "cudnnSoftmaxBackward", ["alpha", x, "y", x, "dy", "beta", x, "dx"]
        yield LegacyCall(self, call, function, *modes, *rest)

    @implements(BatchNormCall)
    def _batch_norm(self, call: BatchNormCall) -> Iterator[Operation]:
        settings, weight, samples = call.settings, call.parameters, call.x.shape[0]
        if not supported(call.x, weight) or samples > self._most_samples:
            return
        if settings.mode is BatchNormMode.PER_ACTIVATION:  # each element of a sample is a channel
            x = self._tensor(dense((samples, weight.size), call.x.dtype))
        else:
            x = self._by_channel(call.x)
        parameters = self._tensor(dense((1, weight.size), weight.dtype))
        forward = [x, "x", x, "y", parameters, "weight", "bias"]
        running, saved = ["running_mean", "running_var"], ["saved_mean", "saved_inverse"]
        if isinstance(call, BatchNormBackward):
            function = "cudnnBatchNormalizationBackward"
            # The parameters' gradients have an alpha and a beta of their own.
            rest = ["alpha", "beta", x, "x", x, "dy", x, "dx"]
            rest += [parameters, "weight", "dweight", "dbias", settings.eps, *saved]
        elif isinstance(call, BatchNormInference):
            function = "cudnnBatchNormalizationForwardInference"
            rest = [*forward, *running, settings.eps]
        else:
            function = "cudnnBatchNormalizationForwardTraining"
            rest = [*forward, settings.momentum, *running, settings.eps, *saved]
        yield LegacyCall(self, call, function, CudnnBatchNormMode.SPATIAL, "alpha", "beta", *rest)
