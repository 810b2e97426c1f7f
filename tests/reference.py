"""Plain float64 versions of the library calls, which share no code with the product."""

import itertools

import numpy as np

import cudnnwrap as cw

FLOATS = [cw.DataType.FLOAT16, cw.DataType.BFLOAT16, cw.DataType.FLOAT32, cw.DataType.FLOAT64]
_TOLERANCES = dict(zip(FLOATS, (2e-3, 2e-2, 2e-5, 1e-12)))


def sample(shape, dtype=cw.DataType.FLOAT64, seed=0):
    """Normal values that `dtype` holds exactly."""
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape)).astype(dtype)


def assert_close(actual, expected, dtype=None):
    """To the rounding of `dtype`, relative to the largest expected value."""
    with cw.no_grad():
        actual, expected = np.asarray(actual), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    tolerance = _TOLERANCES.get(dtype or cw.DataType.of(actual.dtype), 0)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1e-30)
    np.testing.assert_allclose(actual.astype(np.float64), expected, rtol=0, atol=tolerance * scale)


def _per_axis(value, count):
    return list(value) if isinstance(value, (tuple, list)) else [value] * count


def taps(x, window, padding=0, stride=1, dilation=1, fill=0.0):
    """The strided view of padded x that each position of the window reads, with that position.

    The second result is the view of x itself in the same padded array.
    """
    count = len(window)
    sides = [_per_axis(side, 2) for side in _per_axis(padding, count)]
    padded = np.pad(np.asarray(x, np.float64), [(0, 0), (0, 0), *sides], constant_values=fill)
    steps, gaps = _per_axis(stride, count), _per_axis(dilation, count)
    views = []
    for tap in itertools.product(*map(range, window)):
        slices = [
            slice(t * gap, n - (k - 1 - t) * gap, step)
            for t, k, n, step, gap in zip(tap, window, padded.shape[2:], steps, gaps)
        ]
        views.append((tap, padded[:, :, *slices]))
    inside = [slice(before, before + n) for (before, _), n in zip(sides, np.shape(x)[2:])]
    return views, padded[:, :, *inside]


def convolution(x, w, dy=None, groups=1, flip=False, **geometry):
    """y, or with a cotangent (y, dx, dw)."""
    spatial = tuple(range(2, np.ndim(w)))
    w = np.flip(w, spatial) if flip else w
    w = np.asarray(w, np.float64).reshape(groups, -1, *np.shape(w)[1:])

    def grouped(array):
        return np.asarray(array, np.float64).reshape(len(array), groups, -1, np.prod(size))

    views, _ = taps(x, w.shape[3:], **geometry)
    size = views[0][1].shape[2:]
    y = sum(np.einsum("ngcp,gkc->ngkp", grouped(view), w[..., *tap]) for tap, view in views)
    y = y.reshape(len(y), -1, *size)
    if dy is None:
        return y
    dw = np.zeros_like(w)
    targets, dx = taps(np.zeros(np.shape(x)), w.shape[3:], **geometry)
    for (tap, view), (_, target) in zip(views, targets):
        dw[..., *tap] = np.einsum("ngcp,ngkp->gkc", grouped(view), grouped(dy))
        target += np.einsum("ngkp,gkc->ngcp", grouped(dy), w[..., *tap]).reshape(target.shape)
    dw = dw.reshape(-1, *dw.shape[2:])
    return y, dx, np.flip(dw, spatial) if flip else dw


def max_pool(x, window, **geometry):
    return np.max([view for _, view in taps(x, window, fill=-np.inf, **geometry)[0]], axis=0)


def batch_norm(x, weight, bias, eps=1e-5):
    axes = (0, *range(2, x.ndim))
    weight, bias = (np.reshape(v, (1, -1, *[1] * (x.ndim - 2))) for v in (weight, bias))
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(
        x.var(axes, keepdims=True) + eps
    ) * weight + bias


def log_softmax(x, axis):
    return x - np.logaddexp.reduce(x, axis=axis, keepdims=True)


def average_pool(x, window, count_padding, **geometry):
    total = sum(view for _, view in taps(x, window, **geometry)[0])
    inside = sum(view for _, view in taps(np.ones(x.shape), window, **geometry)[0])
    return total / (np.prod(window) if count_padding else inside)


def lrn(x, size, alpha, beta, k):
    windows = [slice(max(c - (size - 1) // 2, 0), c + size // 2 + 1) for c in range(x.shape[1])]
    squares = np.stack([(x[:, window] ** 2).sum(axis=1) for window in windows], axis=1)
    return x / (k + alpha / size * squares) ** beta


ACTIVATIONS = {
    "IDENTITY": lambda x, c: x,
    "RELU": lambda x, c: np.maximum(x, 0),
    "SIGMOID": lambda x, c: 1 / (1 + np.exp(-x)),
    "TANH": lambda x, c: np.tanh(x),
    "CLIPPED_RELU": lambda x, c: np.clip(x, 0, c),
    "ELU": lambda x, c: np.where(x > 0, x, c * np.expm1(x)),
    "SWISH": lambda x, c: x / (1 + np.exp(-c * x)),
    "GELU_TANH": lambda x, c: x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2,
}


def gradient(function, x, dy):
    """Of sum(function(x) * dy), by central differences."""
    result = np.zeros(x.shape)
    for index in np.ndindex(x.shape):
        step = np.zeros(x.shape)
        step[index] = 1e-6
        result[index] = ((function(x + step) - function(x - step)) * dy).sum() / 2e-6
    return result


def run(h, operation, *arrays, **options):
    """Calls it on arrays, with NaN in the outputs that are not given. Returns the outputs."""
    layouts = [*operation.inputs, *operation.outputs]
    arrays = [
        *arrays,
        *(np.full(d.shape, np.nan if d.dtype.is_float else 1) for d in layouts[len(arrays) :]),
    ]
    buffers = list(map(h.buffer, arrays, layouts))
    operation(*buffers, **options)
    results = [b.read(d) for b, d in zip(buffers[len(operation.inputs) :], operation.outputs)]
    return results if len(results) > 1 else results[0]
