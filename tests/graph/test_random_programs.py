"""Seeded random programs of views, broadcasts, reductions and writes, against NumPy."""

import random

import numpy as np
import pytest

import cudnnwrap as cw
from tests.reference import sample

SHAPES = [(4, 6), (4, 6), (6,), (4, 1), (2, 4, 3, 6), (6, 6), ()]


def broadcasts(a, b):
    return all(m == n or 1 in (m, n) for m, n in zip(a.shape[::-1], b.shape[::-1]))


def one_op(rng, xp, values):
    """Works on arrays and tensors alike."""
    x = rng.choice(values[-4:] if rng.random() < 0.6 else values)
    y = rng.choice([y for y in values if broadcasts(x, y)])
    axes = tuple(axis for axis in range(x.ndim) if rng.random() < 0.5)
    order = rng.sample(range(x.ndim), x.ndim)
    key = tuple(
        rng.choice(
            [slice(None), slice(None, None, -1), slice(n // 2, None), slice(None, None, 2), 0]
        )
        for n in x.shape
    )
    return rng.choice(
        [
            lambda: x + y,
            lambda: xp.tanh(x * y),
            lambda: xp.where(x > 0.1234, x, y),
            lambda: x.sum(axes, keepdims=True) * 0.5,
            lambda: x.mean(axes),
            lambda: x - x.max(axes, keepdims=True),
            lambda: x.transpose(order),
            lambda: x.reshape(-1, 2) if x.size % 2 == 0 else x.reshape(1, -1),
            lambda: x[key],
            lambda: x[[0, -1, 0]] if x.ndim else x,
            lambda: xp.concatenate([x, x * 2], x.ndim - 1) if 0 < x.size < 200 and x.ndim else x,
            lambda: x.cumsum(0) / 2 if x.ndim else x,
            lambda: xp.broadcast_to(x, (2, *x.shape)) if x.ndim < 3 else x,
            lambda: xp.sin(x @ x.T) if x.ndim == 2 else -x,
        ]
    )()


def program(seed, xp, state, scale):
    """Returns some values; assigns others to `state`, which holds variables or arrays."""
    rng, values = random.Random(seed), [x * 1 if xp is np else x.detach() for x in state]
    for _ in range(12 * scale):
        values.append(one_op(rng, xp, values))
        fitting = [x for x in state if x.shape == values[-1].shape]
        if fitting and rng.random() < 0.4:
            target = rng.choice(fitting)
            places = [..., slice(None, None, -1), [-1, 0]] if target.ndim else [...]
            place = rng.choice(places)
            target[place] = values[-1][place] * 1 if isinstance(place, list) else values[-1] * 1
            values.append(target + 0)
    return rng.sample(values[len(state) :], 3)


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(4, 12))]
)
def test_compiled_equals_numpy(h, device, seed):
    for each in range(seed * 100, seed * 100 + (25 if device == "cpu" else 2)):
        arrays = [sample(shape, seed=n) for n, shape in enumerate(SHAPES)]
        variables = [cw.Variable(array) for array in arrays]
        arguments = each, cw, variables, 1 + each % 3
        jitted = cw.jit(program)
        for function in (jitted, jitted, program) if device == "cpu" else (jitted, jitted):
            expected = program(each, np, arrays, arguments[-1])
            for actual, wanted in zip([*function(*arguments), *variables], [*expected, *arrays]):
                np.testing.assert_allclose(
                    actual.numpy(), wanted, atol=1e-9, err_msg=f"seed {each}"
                )


@pytest.mark.parametrize("seed", range(6))
def test_compiled_gradients_equal_plain_ones(cpu, seed):
    def gradients(each):
        rng, values = random.Random(each), list(variables)
        for _ in range(15):
            values.append(one_op(rng, cw, values))
        sum(cw.sin(x).sum() for x in values[-8:]).backward()
        return [variable.take_grad() for variable in variables]

    variables = [cw.Variable(sample(shape, seed=n)) for n, shape in enumerate(SHAPES)]
    for each in range(seed * 100, seed * 100 + 10):
        for plain, compiled in zip(gradients(each), cw.jit(gradients)(each)):
            assert (plain is None) == (compiled is None)
            if plain is not None:
                np.testing.assert_allclose(compiled.numpy(), plain.numpy(), atol=1e-9)
