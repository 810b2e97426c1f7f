"""A workload in JAX: the whole step under `jit`, channels last, with its state donated."""

from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from benchmarks.side import Side
from benchmarks.workloads import Workload, weights

Arrays = dict[str, Any]


class _Layer(NamedTuple):
    run: Callable[..., Any]
    """Takes the input, its own name, the weights, and the running statistics, which it updates."""
    shapes: dict[str, tuple[int, ...]] = {}  # noqa: RUF012


def _variance(x: Any) -> Any:
    """Each channel's variance. On a GPU it is Flax's formula, which XLA fuses with the mean."""
    if jax.default_backend() == "cpu":
        return x.var((0, 1, 2))
    return jnp.maximum((x * x).mean((0, 1, 2)) - x.mean((0, 1, 2)) ** 2, 0)


def _layers(dtype: Any, training: bool) -> SimpleNamespace:
    """JAX versions of the layers that the workloads use, under the names of `layers`."""

    def plain(function: Callable[[Any], Any]) -> _Layer:
        return _Layer(lambda x, name, w, running: function(x))

    def linear(in_channels: int, out_channels: int) -> _Layer:
        def run(x: Any, name: str, w: Arrays, running: Arrays) -> Any:
            weight, bias = (w[name + part].astype(dtype) for part in ("weight", "bias"))
            return x.astype(dtype) @ weight + bias

        return _Layer(run, {"weight": (out_channels, in_channels), "bias": (out_channels,)})

    def conv(
        in_channels: int, out_channels: int, kernel_size: int, stride: int, pad: int, bias: bool
    ) -> _Layer:
        def run(x: Any, name: str, w: Arrays, running: Arrays) -> Any:
            operands = x.astype(dtype), w[name + "weight"].astype(dtype)
            return jax.lax.conv_general_dilated(
                *operands, [stride] * 2, [(pad, pad)] * 2, None, None, ("NHWC", "HWIO", "NHWC")
            )

        return _Layer(run, {"weight": (out_channels, in_channels, kernel_size, kernel_size)})

    def batch_norm(channels: int) -> _Layer:
        def run(x: Any, name: str, w: Arrays, running: Arrays) -> Any:
            wide, moments = x.astype(jnp.float32), running[name]
            if training:
                moments = jnp.stack([wide.mean((0, 1, 2)), _variance(wide)])
                running[name] = 0.9 * running[name] + 0.1 * moments
            scale = jax.lax.rsqrt(moments[1] + 1e-5) * w[name + "weight"]
            return ((wide - moments[0]) * scale + w[name + "bias"]).astype(x.dtype)

        return _Layer(run, {"weight": (channels,), "bias": (channels,)})

    def max_pool(kernel_size: int, stride: int = 0, pad: int = 0) -> _Layer:
        window, steps = ((1, n, n, 1) for n in (kernel_size, stride or kernel_size))
        pads = [(0, 0), (pad, pad), (pad, pad), (0, 0)]
        return plain(lambda x: jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, window, steps, pads))

    def residual(*layers: _Layer, shortcut: _Layer | None) -> _Layer:
        body, skip = _sequential(*layers), shortcut or _sequential()
        return _Layer(
            lambda x, name, *state: (
                body.run(x, name, *state) + skip.run(x, name + "shortcut.", *state)
            ),
            body.shapes | {f"shortcut.{name}": shape for name, shape in skip.shapes.items()},
        )

    return SimpleNamespace(
        Linear=linear,
        Conv2d=conv,
        BatchNorm2d=batch_norm,
        MaxPool2d=max_pool,
        Residual=residual,
        Sequential=_sequential,
        ReLU=lambda: plain(jax.nn.relu),
        AdaptiveAvgPool2d=lambda size: plain(lambda x: x.mean((1, 2), keepdims=True)),
        Flatten=lambda: plain(lambda x: x.transpose(0, 3, 1, 2).reshape(len(x), -1)),
    )


def _sequential(*layers: _Layer) -> _Layer:
    def run(x: Any, name: str, *state: Arrays) -> Any:
        for number, layer in enumerate(layers):
            x = layer.run(x, f"{name}{number}.", *state)
        return x

    return _Layer(run, {f"{n}.{k}": v for n, x in enumerate(layers) for k, v in x.shapes.items()})


def _train(net: _Layer, state: Any, images: Any, labels: Any) -> tuple[Any, Any]:
    """One step of Adam. Returns the new state and the loss."""
    w, means, squares, running, step = state

    def loss_of(w: Arrays) -> tuple[Any, Arrays]:
        logits = net.run(images, "", w, moved := dict(running)).astype(jnp.float32)
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1).mean(), moved

    (loss, running), g = jax.value_and_grad(loss_of, has_aux=True)(w)
    means = {k: 0.9 * means[k] + 0.1 * g[k] for k in w}
    squares = {k: 0.999 * squares[k] + 0.001 * g[k] ** 2 for k in w}
    rate, scale = 1e-3 / (1 - 0.9 ** (step + 1)), (1 - 0.999 ** (step + 1)) ** -0.5
    w = {k: w[k] - rate * means[k] / (jnp.sqrt(squares[k]) * scale + 1e-8) for k in w}
    return (w, means, squares, running, step + 1), loss


def make(workload: Workload, mode: str, device: str, precision: str) -> Side:
    dtype = jnp.bfloat16 if precision == "bfloat16" else jnp.float32
    jax.config.update("jax_platforms", "cpu" if device == "cpu" else "cuda")
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if precision == "float32":  # the default is TF32, in convolutions too
        jax.config.update("jax_default_matmul_precision", "highest")
    net = _sequential(*workload.build(_layers(dtype, workload.trains)))
    start = weights(net.shapes)
    w = {k: jnp.array(x.transpose(2, 3, 1, 0) if x.ndim == 4 else x.T) for k, x in start.items()}
    if not workload.trains:  # cast once, as we do
        w = {k: x.astype(dtype) if x.ndim > 1 else x for k, x in w.items()}
    running = {
        k.removesuffix("weight"): jnp.stack([jnp.zeros_like(x), jnp.ones_like(x)])
        for k, x in w.items()
        if k.endswith("weight") and x.ndim == 1
    }
    pictures, labels = workload.batch(device)
    images = jnp.array(pictures.transpose(0, 2, 3, 1) if pictures.ndim == 4 else pictures)
    latest = [images]

    def results() -> Iterator[Any]:
        train, batch = jax.jit(partial(_train, net), donate_argnums=0), (images, jnp.array(labels))
        infer = jax.jit(lambda x, w, running: net.run(x, "", w, running))
        moments = [jax.tree.map(jnp.zeros_like, w) for _ in range(2)]
        state = w, *moments, running, jnp.zeros(())
        while True:
            if workload.trains:
                state, latest[0] = train(state, *batch)
            else:
                latest[0] = infer(images, w, running)
            yield latest[0]

    return Side(
        results().__next__,
        lambda: latest[0].block_until_ready(),
        lambda: jax.devices()[0].memory_stats()["peak_bytes_in_use"],
    )
