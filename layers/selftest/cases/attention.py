"""Attention, forward and backward."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import cudnnwrap as cw
from cudnnwrap import AttentionDescriptor, DataType
from layers.selftest.case import DETERMINISTIC, FLOATS, TF32, Case, Trial
from layers.state import Array

BATCH, HEADS = 3, 4
CAUSAL = AttentionDescriptor(causal=True)
FROM_END = cw.DiagonalAlignment.BOTTOM_RIGHT
_HALF, _BFLOAT = DataType.FLOAT16, DataType.BFLOAT16
_MOST_ALGORITHMS = 8  # as many as the autotuner times


def _prepare(t: Trial, *arguments: Any, bias_gradient: bool = False, **options: Any) -> list[Any]:
    return [
        t.h.cudnn.attention_forward(*arguments, **options),
        t.h.cudnn.attention_backward(*arguments, bias_gradient=bias_gradient, **options),
    ]


def attention(
    t: Trial,
    settings: AttentionDescriptor = CAUSAL,
    sizes: tuple[int, int] = (150, 150),
    widths: tuple[int, int] = (64, 64),
    key_heads: int = HEADS,
    lengths: Sequence[Sequence[int]] = (),
    bias: Array | None = None,
    bias_gradient: bool = False,
) -> None:
    """Both directions, for `sizes` queries and keys. Noise is added to the `bias`."""
    (queries, keys), (width, value_width) = sizes, widths
    shapes = [(BATCH, HEADS, queries, width), *((BATCH, key_heads, keys, n) for n in widths)]
    inputs = [t.sample(shape) for shape in shapes]
    options: dict[str, Any] = {"lengths": bool(lengths), "bias_gradient": bias_gradient}
    if bias is not None:
        inputs.append(t.rounded(bias + t.sample(bias.shape)))
        options["bias"] = t.layout(bias.shape)
    forward, backward = _prepare(t, settings, *map(t.layout, shapes), **options)
    outputs = t.call(forward, *inputs, *lengths)
    t.call(backward, *inputs, *lengths, *outputs, t.sample((BATCH, HEADS, queries, value_width)))


def layouts(t: Trial, strides: tuple[int, ...], alignment: int = 16) -> None:
    shape = 2, 2, 72, 32
    alignment = max(alignment, t.dtype.itemsize)
    x = cw.TensorDescriptor(shape, t.dtype, strides=strides, alignment=alignment)
    *inputs, do = (t.sample(shape) for _ in range(4))
    forward, backward = _prepare(t, CAUSAL, x, x, x)
    t.call(backward, *inputs, *t.call(forward, *inputs), do)


def dropout(t: Trial, p: float, with_bias: bool = False) -> None:
    """With an identity for v, the output is the weights. So each backend's own mask can be read."""
    q, k, do = (t.sample((BATCH, 2, n, 72)) for n in (100, 72, 100))
    v, scale = np.broadcast_to(np.eye(72), k.shape), 0.05
    bias = [t.sample((BATCH, 1, 1, 72))] if with_bias else []
    forward, backward = _prepare(
        t,
        AttentionDescriptor(scale, dropout=p),
        *(t.layout(x.shape) for x in (q, k, v)),
        bias=t.layout(bias[0].shape) if bias else None,
        bias_gradient=with_bias,
    )
    o, lse = t.run(forward, q, k, v, *bias, [5, 0])
    gradients = t.run(backward, q, k, v, *bias, [5, 0], o, lse, do)
    kept, other = o != 0, t.run(forward, q, k, v, *bias, [5, 1])[0] != 0
    t.check("the share that is kept", kept.mean(), 1 - p, tolerance=0.02)
    t.check("the share that two offsets keep", (kept & other).mean(), (1 - p) ** 2, tolerance=0.02)
    q, k, do, *bias = (x.astype(np.float64) for x in (q, k, do, *bias))
    weights = np.exp(scale * q @ k.swapaxes(2, 3) + sum(bias))
    weights /= weights.sum(-1, keepdims=True)
    dropped = weights * kept / (1 - p)
    ds = dropped * do - weights * (dropped * do).sum(-1, keepdims=True)
    t.check("o", o, dropped)
    expected = {
        "dq": scale * ds @ k,
        "dk": scale * ds.swapaxes(2, 3) @ q,
        "dv": dropped.swapaxes(2, 3) @ do,
        "dbias": ds.sum((1, 2), keepdims=True),
    }
    for (name, values), gradient in zip(expected.items(), gradients):
        t.check(name, gradient, values)


def algorithms(t: Trial) -> None:
    """Each of the first algorithms, of which timing may choose any, gives what the first gives."""
    x = t.layout((2, 2, 200, 64))
    arrays = [t.sample(x.shape) for _ in range(3)]
    for prepare in t.h.cudnn.attention_forward, t.h.cudnn.attention_backward:
        first = prepare(CAUSAL, x, x, x)
        outputs = t.call(first, *arrays)
        for algorithm in first.algorithms()[1:_MOST_ALGORITHMS]:
            found = t.run(prepare(CAUSAL, x, x, x, algorithm=algorithm), *arrays)
            for role, actual, expected in zip(list(first.operands)[len(arrays) :], found, outputs):
                t.check(f"{role} by {algorithm.name}", actual, expected, 2 * t.tolerance())
        arrays += [*outputs, t.sample(x.shape)]


def _hiding_rows() -> Array:
    """A bias that hides all of some rows, and the first tiles of others."""
    bias = np.zeros((BATCH, 1, 150, 150))
    bias[0, :, 7] = bias[1, :, :, :135] = bias[2] = -np.inf
    return bias


def _key_padding() -> Array:
    return np.where(np.arange(150) < np.reshape([150, 20, 0], (BATCH, 1, 1, 1)), 0, -np.inf)


_LENGTHS = [150, 31, 0], [140, 999, 77]
_OPTIONS: dict[str, dict[str, Any]] = {
    "unmasked": {"settings": AttentionDescriptor(scale=0.2), "sizes": (128, 256)},
    "more queries than keys": {"sizes": (200, 70)},
    "more keys than queries": {"sizes": (70, 300)},
    "causal window": {"settings": AttentionDescriptor(causal=True, window=40)},
    "window": {"settings": AttentionDescriptor(window=40), "sizes": (150, 300)},
    "from the end": {
        "settings": AttentionDescriptor(causal=True, window=90, diagonal=FROM_END),
        "sizes": (40, 200),
    },
    "from the end, lengths": {
        "settings": AttentionDescriptor(causal=True, diagonal=FROM_END),
        "lengths": _LENGTHS,
    },
    "one query": {
        "settings": AttentionDescriptor(causal=True, diagonal=FROM_END),
        "sizes": (1, 300),
        "key_heads": 2,
        "lengths": ([1, 1, 1], [300, 17, 0]),
    },
    "lengths": {"settings": AttentionDescriptor(), "lengths": _LENGTHS},
    "grouped queries": {"key_heads": 2, "widths": (128, 64)},
    "bias for each head": {"bias": np.zeros((1, HEADS, 150, 150)), "bias_gradient": True},
    "bias for all": {
        "bias": np.zeros((1, 1, 150, 150)),
        "bias_gradient": True,
        "lengths": _LENGTHS,
    },
    "bias for each key": {"settings": AttentionDescriptor(), "bias": _key_padding()},
    "masked rows": {"settings": AttentionDescriptor(), "bias": _hiding_rows()},
    "masked rows, bias gradient": {"bias": _hiding_rows(), "bias_gradient": True},
    "very negative scores": {"sizes": (192, 192), "bias": np.full((1, 1, 192, 192), -120)},
}
CASES = [
    Case("attention small", attention, _HALF, sizes=(24, 24), widths=(8, 8)),
    *(Case("attention causal", attention, dtype) for dtype in FLOATS),
    *(
        Case(f"attention {name}", attention, dtype, **options)
        for name, options in _OPTIONS.items()
        for dtype in (_HALF, DataType.FLOAT32)
    ),
    Case("attention odd width", attention, _BFLOAT, widths=(20, 7)),
    Case("attention TF32", attention, handler=TF32),
    Case("attention deterministic", attention, _BFLOAT, DETERMINISTIC, key_heads=1),
    Case("attention slices of one tensor", layouts, _BFLOAT, strides=(13824, 32, 192, 1)),
    Case("attention unaligned", layouts, _HALF, strides=(4754, 2377, 33, 1), alignment=2),
    *(Case("attention dropout", dropout, dtype, p=0.25) for dtype in FLOATS[:3]),
    Case("attention dropout with a bias", dropout, _HALF, p=0.1, with_bias=True),
    Case("attention algorithms", algorithms, _HALF),
]
