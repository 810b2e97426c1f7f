"""cuDNN's batch normalization, with its arithmetic in plain float64."""

from ctypes import c_double, c_int, c_void_p

import numpy as np

from tests.fake_gpu.cudnn_call import Output, PlainCalls
from tests.fake_gpu.cudnn_graph import BAD_PARAM
from tests.fake_gpu.cudnn_tensor import IMAGES, Tensor, agree, few_samples, supported
from tests.fake_gpu.ledger import require
from tests.fake_gpu.library import entry

_PER_ACTIVATION, _SPATIAL, _SPATIAL_PERSISTENT = range(3)
_KIND = "batch norm"


class BatchNormCalls(PlainCalls):
    @entry(c_void_p, c_int, *[c_void_p] * 11, c_double)
    def cudnnBatchNormalizationForwardInference(self, handle, mode, alpha, beta, *rest):
        x_desc, x, y_desc, y, shared, scale, bias, mean, variance, epsilon = rest
        x, y = self._tensor("x", x_desc, x), self._tensor("y", y_desc, y)
        _check(mode, epsilon, x, y)
        few_samples(x)
        given = self._parameters(
            mode, x, shared, scale=scale, bias=bias, mean=mean, variance=variance
        )

        def compute(x, scale, bias, mean, variance):
            return scale * (x - mean) / np.sqrt(variance + epsilon) + bias

        self._enqueue(handle, _KIND, compute, [x, *given], self._output(y, alpha, beta))

    @entry(c_void_p, c_int, *[c_void_p] * 9, *[c_double, c_void_p, c_void_p] * 2)
    def cudnnBatchNormalizationForwardTraining(self, handle, mode, alpha, beta, *rest):
        x_desc, x, y_desc, y, shared, scale, bias, factor, *rest = rest
        running_mean, running_variance, epsilon, saved_mean, saved_inverse = rest
        x, y = self._tensor("x", x_desc, x), self._tensor("y", y_desc, y)
        axes = _check(mode, epsilon, x, y)
        given = self._parameters(mode, x, shared, scale=scale, bias=bias)
        running = self._pair(
            mode, x, shared, running_mean=running_mean, running_variance=running_variance
        )
        saved = self._pair(mode, x, shared, saved_mean=saved_mean, saved_inverse=saved_inverse)

        def compute(x, scale, bias, *priors):
            mean, variance = x.mean(axes, keepdims=True), x.var(axes, keepdims=True)
            inverse, count = 1 / np.sqrt(variance + epsilon), x.size // mean.size
            # Old averages are read even with a factor of 1, and the running variance is unbiased.
            batch = mean, variance * count / (count - 1)
            updated = (factor * new + (1 - factor) * old for new, old in zip(batch, priors))
            return scale * (x - mean) * inverse + bias, *updated, mean, inverse

        outputs = [Output(tensor, may_be=tensor) for tensor in (*running, *saved)]
        inputs = [x, *given, *running]
        self._enqueue(handle, _KIND, compute, inputs, self._output(y, alpha, beta), *outputs)

    @entry(c_void_p, c_int, *[c_void_p] * 14, c_double, c_void_p, c_void_p)
    def cudnnBatchNormalizationBackward(self, handle, mode, alpha, beta, *rest):
        parameter_alpha, parameter_beta, x_desc, x, dy_desc, dy, dx_desc, dx, *rest = rest
        shared, scale, dscale, dbias, epsilon, saved_mean, saved_inverse = rest
        x, dy = self._tensor("x", x_desc, x), self._tensor("dy", dy_desc, dy)
        dx = self._tensor("dx", dx_desc, dx)
        axes = _check(mode, epsilon, x, dy, dx)
        agree("strides", x, dy, dx)  # the header asks for the same descriptor for all three
        scale, *sums = self._parameters(mode, x, shared, scale=scale, dscale=dscale, dbias=dbias)
        saved = self._pair(mode, x, shared, saved_mean=saved_mean, saved_inverse=saved_inverse)

        def compute(x, dy, scale, mean=None, inverse=None):
            if mean is None:
                mean = x.mean(axes, keepdims=True)
                inverse = 1 / np.sqrt(x.var(axes, keepdims=True) + epsilon)
            normal, count = (x - mean) * inverse, x.size // mean.size
            dscale, dbias = (dy * normal).sum(axes, keepdims=True), dy.sum(axes, keepdims=True)
            return scale * inverse * (dy - (dbias + normal * dscale) / count), dscale, dbias

        outputs = [self._output(tensor, parameter_alpha, parameter_beta) for tensor in sums]
        inputs = [x, dy, scale, *saved]
        self._enqueue(handle, _KIND, compute, inputs, self._output(dx, alpha, beta), *outputs)

    def _parameters(self, mode: int, x: Tensor, shared: int, **pointers: int) -> list[Tensor]:
        tensors = [self._tensor(name, shared, pointer) for name, pointer in pointers.items()]
        first, axes = tensors[0], _axes(mode, x)
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        require(first.shape == shape, BAD_PARAM, f"the parameters are {first.shape}, not {shape}")
        text = f"the parameters of {x.dtype} are {x.scalar_dtype}, not {first.dtype}"
        require(first.dtype == x.scalar_dtype, BAD_PARAM, text)
        supported(IMAGES, first)
        return tensors

    def _pair(self, mode: int, x: Tensor, shared: int, **pointers: int | None) -> list[Tensor]:
        """Two parameters that may be left out, but only together."""
        if not any(pointers.values()):
            return []
        require(all(pointers.values()), BAD_PARAM, f"just one of {' and '.join(pointers)} is null")
        return self._parameters(mode, x, shared, **pointers)


def _axes(mode: int, x: Tensor) -> tuple[int, ...]:
    return (0,) if mode == _PER_ACTIVATION else (0, *range(2, len(x.shape)))


def _check(mode: int, epsilon: float, *tensors: Tensor) -> tuple[int, ...]:
    """Returns the axes that the statistics run over."""
    known = mode in (_PER_ACTIVATION, _SPATIAL, _SPATIAL_PERSISTENT)
    require(known, BAD_PARAM, f"there is no mode {mode}")
    require(epsilon >= 0, BAD_PARAM, f"epsilon is {epsilon}")
    supported(IMAGES, *tensors, bfloat16=True)  # the only plain calls whose tables list it
    agree("shape dtype", *tensors)
    return _axes(mode, tensors[0])
