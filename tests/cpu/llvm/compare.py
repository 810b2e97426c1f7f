"""Compares the compiled routines with the NumPy backend in float64."""

import numpy as np
import pytest

import cudnnwrap as cw
from cudnnwrap.cpu.llvm import machine
from tests.reference import sample

needs_llvm = pytest.mark.skipif(not machine.available(), reason="needs the cpu extra")


def on_numpy(function, *arrays):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDNNWRAP_NUMPY_ONLY", "1")
        with cw.Handler("cpu", seed=1):
            return [y.numpy() for y in function(*map(cw.tensor, arrays))]


def compiled(function, *arrays, method="compiled"):
    with cw.Handler("cpu", seed=1):
        f = cw.jit(function)
        results = [y.numpy() for y in f(*arrays)]
        assert method in {x.method for x in f.plan.program.operations}
        return results


def check(function, *arrays, tolerance=2e-6, method="compiled"):
    exact = on_numpy(function, *(x.astype(np.float64) for x in arrays))
    for ours, wanted in zip(compiled(function, *arrays, method=method), exact):
        largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        np.testing.assert_allclose(ours, wanted, rtol=0, atol=tolerance * largest + 1e-30)


def all_directions(convolve, **options):
    def function(x, w):
        y, backward = cw.vjp(lambda x, w: convolve(x, w, **options), x, w)
        return y, *backward(cw.tensor(sample(y.shape, np.float32, 7).astype(x.dtype)))

    return function
