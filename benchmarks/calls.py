"""Time prepared calls, LinearContext and images on the CPU, beside PyTorch or NumPy."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.nn import functional

import cudnnwrap as cw

Job = Callable[[], object]
Row = tuple[str, Job, Job]


def seconds(job: Job) -> float:
    """The median of rounds of 20 ms, after a pause in which other threads stop spinning."""
    time.sleep(0.2)
    rounds = []
    for _ in range(7):
        started, count = time.perf_counter(), 0
        while not count or time.perf_counter() - started < 0.02:
            job()
            count += 1
        rounds.append((time.perf_counter() - started) / count)
    return float(np.median(rounds))


def _prepared(h: cw.Handler, operation: cw.Operation) -> tuple[Job, list[Any]]:
    """The call on random buffers, and those buffers as PyTorch's tensors."""
    layouts, rng = operation.operands.values(), np.random.default_rng(0)
    buffers = [h.buffer(rng.random(d.shape) * d.dtype.is_float, d) for d in layouts]
    return partial(operation, *buffers), [
        torch.from_dlpack(b.view(d)) for b, d in zip(buffers, layouts)
    ]


def rows(h: cw.Handler, shape: tuple[int, ...]) -> Iterator[Row]:
    x, channels = cw.TensorDescriptor(shape, format=cw.TensorFormat.NHWC), shape[1]
    w = cw.FilterDescriptor((channels, channels, 3, 3), format=cw.TensorFormat.NHWC)
    matrix, vector = (
        cw.TensorDescriptor((x.size // channels, channels)),
        cw.TensorDescriptor((x.size,)),
    )
    conv, pool = (
        cw.ConvolutionDescriptor(padding=1),
        cw.PoolingDescriptor(cw.PoolingMode.MAX, 3, 2, 1),
    )
    cudnn, cublas = h.cudnn, h.cublas
    peers: list[tuple[cw.Operation, Callable[..., Any]]] = [
        (cudnn.convolution_forward(conv, x, w), lambda x, w, _: functional.conv2d(x, w, padding=1)),
        (cudnn.activation_forward(cw.ActivationMode.RELU, x), lambda x, _: x.relu()),
        (cudnn.pooling_forward(pool, x), lambda x, _: functional.max_pool2d(x, 3, 2, 1)),
        (cudnn.softmax_forward(x), lambda x, _: x.softmax(1)),
        (
            cudnn.batch_norm_forward(cw.BatchNormDescriptor(), x),
            lambda x, w, b, y, m, v, *_: functional.batch_norm(x, m, v, w, b, True),
        ),
        (cudnn.dropout_forward(cw.DropoutDescriptor(), x), lambda x, *_: functional.dropout(x)),
        (
            cudnn.lrn_forward(cw.LRNDescriptor(), x),
            lambda x, _: functional.local_response_norm(x, 5),
        ),
        (cudnn.transform_tensor(x, cw.TensorDescriptor(shape)), lambda x, y: y.copy_(x)),
        (cublas.matmul(matrix, cw.TensorDescriptor((channels, 96))), lambda a, b, _: a @ b),
        (cublas.axpy(vector), lambda x, y: y.add_(x)),
        (cublas.dot(vector), lambda x, y, _: x @ y),
        (cublas.nrm2(vector), lambda x, _: x.norm()),
        (h.curand.normal(vector), lambda x: x.normal_()),
    ]
    for operation, peer in peers:
        ours, tensors = _prepared(h, operation)
        yield operation.name, ours, partial(peer, *tensors)

    context, rng = cw.LinearContext(h), np.random.default_rng(0)
    inputs, weights = rng.random(matrix.shape, np.float32), rng.random((96, channels), np.float32)
    yield (
        "LinearContext.linear",
        partial(context.linear, inputs, context.upload(weights)),
        lambda: inputs @ weights.T,
    )
    picture = Image.new("RGB", (shape[2] * 16, shape[3] * 16))
    yield (
        "from_image",
        partial(cw.from_image, picture),
        lambda: np.asarray(picture) / np.float32(255),
    )
    values = cw.from_image(picture).numpy()
    yield (
        "to_image",
        partial(cw.to_image, values, (0, 1)),
        lambda: Image.fromarray(
            (values.clip(0, 1) * 255).round().astype(np.uint8).transpose(1, 2, 0)
        ),
    )


def main() -> None:
    shapes = (2, 6, 7, 5), (24, 48, 45, 37)
    table: dict[str, list[str]] = {}
    with cw.Handler("cpu") as h:
        for shape in shapes:
            for name, ours, peer in rows(h, shape):
                table.setdefault(name, []).extend(
                    f"{seconds(job) * 1e6:,.0f}" for job in (ours, peer)
                )
    print("| Call | " + " | ".join(f"{shape}, µs | Peer" for shape in shapes) + " |")
    print("|---" * (1 + 2 * len(shapes)) + "|")
    for name, cells in table.items():
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
