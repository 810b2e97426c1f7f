"""Random numbers. cuRAND's and cuDNN's differ from the CPU's, so they are judged by statistics."""

import importlib.util
import math

import numpy as np

import cudnnwrap as cw
from cudnnwrap import DataType, GeneratorType
from layers.selftest.case import FLOATS, LARGE, Case, Skipped, Trial
from layers.state import Array

_COUNT = 100_001  # odd, since cuRAND draws normal values in pairs


def _check_uniform(t: Trial, label: str, values: Array) -> None:
    """Apply the Kolmogorov-Smirnov test, which a sound generator fails once in 10**9 times."""
    t.check(label, np.sort(values), np.linspace(0, 1, values.size), 3.3 / math.sqrt(values.size))


def _normal_cdf(values: Array) -> Array:
    return np.array([math.erfc(-value / math.sqrt(2)) / 2 for value in values.tolist()])


def distributions(t: Trial, generator: GeneratorType) -> None:
    layout, curand = t.layout((_COUNT,)), t.h.curand
    curand.seed(7, generator=generator)
    (uniform,) = t.run(curand.uniform(layout))
    t.check("uniform is in (0, 1]", (uniform > 0) & (uniform <= 1), True, 0)
    _check_uniform(t, "uniform", uniform)
    _check_uniform(t, "normal", _normal_cdf((t.run(curand.normal(layout, 3, 2))[0] - 3) / 2))
    logarithms = np.log(t.run(curand.log_normal(layout, 1, 0.5))[0])
    _check_uniform(t, "log_normal", _normal_cdf((logarithms - 1) / 0.5))
    _check_uniform(t, "an array on the host", curand.array(_COUNT))


def integers(t: Trial, generator: GeneratorType) -> None:
    curand = t.h.curand
    curand.seed(7, generator=generator)
    ranges = [(DataType.UINT32, 0, 1 << 32), (DataType.INT64, -(1 << 63), 1 << 63)]
    ranges += [(DataType.INT16, -5, 30_000), (DataType.UINT64, 9, 3 << 62)]
    for dtype, low, high in ranges:
        (values,) = t.run(curand.integers(cw.TensorDescriptor((_COUNT,), dtype), low, high))
        _check_uniform(t, f"integers of {dtype}", (values.astype(float) - low) / (high - low))
    for lam, dtype in (0.25, DataType.UINT32), (30, DataType.INT32), (5000, DataType.INT64):
        (counts,) = t.run(curand.poisson(cw.TensorDescriptor((_COUNT,), dtype), lam))
        possible = np.arange(2 * lam + 30, dtype=int)
        logarithms = [k * math.log(lam) - lam - math.lgamma(k + 1) for k in possible.tolist()]
        found = np.searchsorted(np.sort(counts), possible, "right") / _COUNT
        t.check(f"poisson {lam}", found, np.exp(logarithms).cumsum(), 3.3 / math.sqrt(_COUNT))


def sobol(t: Trial) -> None:
    """cuRAND's points are the CPU's, as the dimensions and the offset change."""
    if importlib.util.find_spec("scipy") is None:
        raise Skipped("the CPU's points need SciPy")
    for shape, offset in ((1001, 3), 0), ((5, 20_000), 4_000_000_000), ((64, 40), 7), ((64, 40), 0):
        draw = t.h.curand.sobol(t.layout(shape), offset)
        t.call(draw, label=f"{shape} from {offset}", tolerance=2.0**-23)


def seeds(t: Trial) -> None:
    def draw(seed: int, offset: int = 0) -> Array:
        t.h.curand.seed(seed, offset)
        return t.run(t.h.curand.uniform(t.layout((1000,))))[0]

    first = draw(7)
    t.check("the same seed", draw(7), first, 0)
    t.check("another seed differs", np.mean(draw(8) != first) > 0.99, True, 0)
    t.check("an offset", draw(7, 5)[:-5], first[5:], 0)


def dropout(t: Trial) -> None:
    h, layout, drop = t.h, t.layout((4, 16, 32, 32)), cw.DropoutDescriptor(0.75)
    forward = t.use(h.cudnn.dropout_forward(drop, layout))
    backward = t.use(h.cudnn.dropout_backward(drop, layout))
    values = t.sample(layout.shape, std=0.1, mean=1)
    x, y, dx = (h.buffer(values, layout) for _ in range(3))
    mask, masks = h.allocate(forward.outputs[1].nbytes), []
    with h.capture() as graph:
        forward(x, y, mask)
        backward(x, mask, dx)
    for replay in range(3):
        if replay != 1:
            h.cudnn.seed(5)
        graph.replay()
        masks.append(y.read(layout) != 0)
        for role, buffer in {"y": y, "dx": dx}.items():
            t.check(f"{role} of replay {replay}", buffer.read(layout), masks[-1] * values * 4)
    # Both tolerances are over six standard deviations.
    t.check("the share that is kept", masks[0].mean(), 0.25, 0.05)
    t.check("the share that is kept twice", (masks[0] & masks[1]).mean(), 0.25**2, 0.1)
    t.check("the mask after the same seed", masks[2], masks[0], 0)


def tensors(t: Trial) -> None:
    """The random functions of level 2, which give the same values on every device."""

    def draw(x: cw.Tensor) -> dict[str, cw.Tensor]:
        return {
            "uniform": cw.uniform(x.shape),
            "normal": cw.normal(x.shape),
            "randint": cw.randint(-5, 1000, x.shape),
            "dropout": cw.dropout(x, 0.25),
        }

    t.jit(draw, t.sample((LARGE + 1,)))


CASES = [
    *(Case(f"curand {each.name}", distributions, generator=each) for each in GeneratorType),
    Case(
        "curand PHILOX4_32_10",
        distributions,
        DataType.FLOAT64,
        generator=GeneratorType.PHILOX4_32_10,
    ),
    Case("curand seed offset", seeds),
    *(Case(f"curand_integers poisson {x.name}", integers, generator=x) for x in GeneratorType),
    *(Case("curand_sobol", sobol, dtype) for dtype in FLOATS[2:]),
    *(Case("dropout", dropout, dtype) for dtype in FLOATS),
    Case("random tensors", tensors),
]
