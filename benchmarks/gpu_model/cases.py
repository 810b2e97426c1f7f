"""What can be estimated: the benchmarks' workloads, single ops of awkward shapes, and a file."""

import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import cudnnwrap as cw
from benchmarks.gpu_model.planning import Case
from benchmarks.ours import step_of
from benchmarks.workloads import WORKLOADS

Shape = tuple[int, ...]
Function = Callable[..., Any]


class Indices(tuple[int, ...]):
    """The shape of an operand of int64."""


def _with_gradient(function: Function) -> Function:
    """It takes the result's cotangent first, and gives the result and its floats' gradients."""

    def both(cotangent: cw.Tensor, *operands: cw.Tensor) -> Any:
        count = sum(x.dtype.is_float for x in operands)
        result, pull_back = cw.vjp(lambda *x: function(*x, *operands[count:]), *operands[:count])
        return result, pull_back(cotangent.astype(result.dtype))

    return both


def _channels_last(function: Function) -> Function:
    return lambda x, *rest: function(x.transpose(0, 3, 1, 2), *rest).transpose(0, 2, 3, 1)


def _pool(size: int, stride: int, padding: int) -> Function:
    return _channels_last(lambda x: cw.max_pool2d(x, size, stride, padding))


def _layer_norm(x: cw.Tensor, weight: cw.Tensor, bias: cw.Tensor) -> cw.Tensor:
    return cw.layer_norm(x, x.shape[-1:], weight, bias)


_batch_norm = _channels_last(lambda x, w, b: cw.batch_norm(x, None, None, w, b, training=True))
_group_norm = _channels_last(lambda x, w, b: cw.group_norm(x, 8, w, b))
_SQUARE, _ODD, _LOGITS, _TOKENS = (4096, 4096), (4099, 4097), (2048, 50257), (16384, 768)
_STEM, _MAPS = (32, 112, 112, 64), (64, 56, 56, 64)

OPS: dict[str, tuple[Function, list[Shape]]] = {
    "add": (lambda a, b: a + b, [_SQUARE, _SQUARE]),
    "add-odd": (lambda a, b: a + b, [_ODD, _ODD]),
    "bias-odd": (lambda x, b: x + b, [_LOGITS, _LOGITS[1:]]),
    "scale-short-rows": (lambda x, s: x * s, [(1 << 22, 3), (1 << 22, 1)]),
    "gelu": (_with_gradient(cw.gelu), [_SQUARE, _SQUARE]),
    "transpose": (lambda a, b: a.T + b, [_SQUARE, _SQUARE]),
    "transpose-odd": (lambda a, b: a.T + b, [_ODD, _ODD[::-1]]),
    "transpose-copy": (lambda x: x.T.reshape(-1), [(8192, 3072)]),
    "transpose-heads": (lambda x: x.transpose(0, 2, 1, 3).reshape(-1), [(16, 1024, 12, 64)]),
    "transpose-to-nhwc": (lambda x: x.transpose(0, 2, 3, 1).reshape(-1), [(64, 64, 56, 56)]),
    "transpose-rgb": (lambda x: x.transpose(0, 3, 1, 2).reshape(-1), [(128, 224, 224, 3)]),
    "sum": (lambda x: x.sum(), [_ODD]),
    "sum-short-rows": (lambda x: x.sum(1), [(1 << 21, 10)]),
    "sum-rows": (lambda x: x.sum(1), [(1 << 18, 100)]),
    "sum-long-rows": (lambda x: x.sum(1), [(7, 3_000_001)]),
    "sum-columns": (lambda x: x.sum(0), [_TOKENS]),
    "sum-columns-odd": (lambda x: x.sum(0), [_ODD]),
    "sum-few-columns": (lambda x: x.sum(0), [(1 << 22, 3)]),
    "sum-middle": (lambda x: x.sum(1), [(512, 197, 192)]),
    "variance-rows": (lambda x: x.var(1), [_TOKENS]),
    "argmax": (lambda x: x.argmax(1), [_LOGITS]),
    "softmax-short-rows": (lambda x: cw.softmax(x, -1), [(1 << 20, 10)]),
    "softmax-rows": (lambda x: cw.softmax(x, -1), [(1 << 16, 197)]),
    "softmax-long-rows": (lambda x: cw.softmax(x, -1), [_LOGITS]),
    "cumsum-short-rows": (lambda x: cw.cumsum(x, 1), [(1 << 20, 16)]),
    "cumsum-rows": (lambda x: cw.cumsum(x, 1), [_SQUARE]),
    "cumsum-long-rows": (lambda x: cw.cumsum(x, 1), [(64, 1 << 18)]),
    "cumsum-columns": (lambda x: cw.cumsum(x, 0), [_SQUARE]),
    "max-pool-2": (_with_gradient(_pool(2, 2, 0)), [(32, 56, 56, 64), _STEM]),
    "max-pool-3": (_with_gradient(_pool(3, 2, 1)), [(32, 56, 56, 64), _STEM]),
    "cross-entropy": (_with_gradient(cw.cross_entropy), [(), _LOGITS, Indices(_LOGITS[:1])]),
    "cross-entropy-pixels": (
        _with_gradient(lambda x, labels: cw.cross_entropy(x.transpose(0, 3, 1, 2), labels)),
        [(), (16, 256, 256, 21), Indices((16, 256, 256))],
    ),
    "argmax-pixels": (lambda x: x.argmax(1), [(32, 5, 256, 256)]),
    "concatenate": (lambda *x: cw.concatenate(x, 1), [_TOKENS, (16384, 256)]),
    "concatenate-odd": (lambda *x: cw.concatenate(x, 1), [(16384, 333), (16384, 515)]),
    "slice": (lambda x: x[:, 768:1536] * 2, [(16384, 2304)]),
    "slice-odd": (lambda x: x[1:, 1:] - x[:-1, :-1], [_SQUARE]),
    "pad": (lambda x: cw.pad(x, [(1, 1), (1, 1)]), [_SQUARE]),
    "flip": (lambda x: x[:, ::-1] * 2, [_SQUARE]),
    "gather-rows": (_with_gradient(lambda x, i: x[i]), [_TOKENS, (50257, 768), Indices((16384,))]),
    "gather-elements": (lambda x, i: cw.take_along_axis(x, i, 1), [_SQUARE, Indices((4096, 512))]),
    "layer-norm": (_with_gradient(_layer_norm), [_TOKENS, _TOKENS, (768,), (768,)]),
    "layer-norm-odd": (_with_gradient(_layer_norm), [(16384, 999), (16384, 999), (999,), (999,)]),
    "layer-norm-short": (_with_gradient(_layer_norm), [(1 << 19, 24), (1 << 19, 24), (24,), (24,)]),
    "batch-norm": (_with_gradient(_batch_norm), [_MAPS, _MAPS, (64,), (64,)]),
    "group-norm": (_with_gradient(_group_norm), [_MAPS, _MAPS, (64,), (64,)]),
}
"""A function, and the shapes of its operands."""


def op(name: str, half: bool) -> Case:
    function, shapes = OPS[name]
    floats = cw.DataType.BFLOAT16 if half else cw.DataType.FLOAT32

    def operand(shape: Shape) -> cw.Tensor:
        return cw.tensor(np.zeros(shape, np.int64 if type(shape) is Indices else floats.dtype))

    return Case(name, lambda: (function, list(map(operand, shapes))))


def workload(name: str, half: bool) -> Case:
    chosen = WORKLOADS[name].on("cuda")
    tokens = chosen.gpu_batch * (chosen.new_tokens or chosen.shape[0]) if chosen.vocabulary else 0

    def make() -> tuple[Function, list[cw.Tensor]]:
        return step_of(chosen, half), [cw.tensor(x) for x in chosen.batch("cuda")]

    return Case(name, make, tokens, jits_itself=bool(chosen.new_tokens))


def of_file(path: Path) -> Case:
    def make() -> Any:
        defined = runpy.run_path(str(path)).get("make")
        match defined() if callable(defined) else None:
            case function, [*arguments] if callable(function):
                return function, arguments
        raise cw.ArgumentError(
            f"{path} must define make(), which returns a function and a list of its arguments"
        )

    return Case(path.name, make, has_own_types=True)
