"""A generic kernel gives the bits of the exact one, on LLVM and on NumPy, from few compiles."""

import numpy as np
import pytest

import cudnnwrap as cw
from cudnnwrap.cpu import kernels
from cudnnwrap.cpu.llvm import machine
from cudnnwrap.cpu.llvm.thread_pool import Routine
from cudnnwrap.graph.template import OpCompiler
from tests.cpu.llvm.compare import needs_llvm
from tests.graph.test_template import FUNCTIONS
from tests.reference import sample

MORE = {
    "rows": lambda x: cw.softmax(x.reshape(24, -1)) * x.reshape(24, -1).var(1, keepdims=True),
    "columns": lambda x: cw.batch_norm(x.reshape(6, 4, -1), None, None, training=True),
    "total": lambda x: (x * x).sum() + x.max(),
    "transposed": lambda x: (x.mT.reshape(2, -1) + 1).astype(np.float16).sum(0),
    "integers": lambda x: (x * 9).astype(np.int32).mT.reshape(2, -1) // 3 * x.reshape(2, -1),
}
LENGTHS = 5, 7, 2, 15, 16, 17, 33, 63, 64, 65, 130, 1100


def bits(function, lengths):
    """Of the result and the gradient at each length, on one new handler."""
    found = []
    with cw.Handler("cpu"):
        bias = cw.Variable(np.zeros(12, np.float32))
        for length in lengths:
            cw.seed(length)
            x = sample((2, length, 12), np.float32) + bias
            y = function(x)
            with cw.no_grad():
                (gradient,) = cw.gradients(y, [x], sample(y.shape, np.float32, 1))
            found.append((y.numpy().tobytes(), gradient.numpy().tobytes()))
    return found


def check_both_forms(monkeypatch, function, lengths):
    generic, compile = bits(function, lengths), OpCompiler.compile
    monkeypatch.setattr(OpCompiler, "compile", lambda *given: compile(*given[:6], exact=True))
    for length, found, exact in zip(lengths, generic, bits(function, lengths)):
        assert found == exact, length


@pytest.mark.parametrize("name", FUNCTIONS | MORE)
def test_on_numpy(monkeypatch, name):
    monkeypatch.setattr(machine, "available", lambda: False)
    check_both_forms(monkeypatch, (FUNCTIONS | MORE)[name], (5, 7, 2, 33))


@pytest.mark.parametrize("name", ["rows", "columns", "total"])
def test_on_numpy_in_several_blocks(monkeypatch, name):
    monkeypatch.setattr(machine, "available", lambda: False)
    check_both_forms(monkeypatch, MORE[name], (5, 7, 11_000, 23_001))


@needs_llvm
@pytest.mark.long
@pytest.mark.parametrize("name", FUNCTIONS | MORE)
def test_compiled(monkeypatch, name):
    monkeypatch.setattr(kernels, "_WORTH_COMPILING", 0)
    lengths = (*LENGTHS, 70_001) if name in MORE else (5, 7, 17, 130)
    check_both_forms(monkeypatch, (FUNCTIONS | MORE)[name], lengths)


@needs_llvm
def test_many_lengths_share_their_code(monkeypatch):
    sources, source = set(), Routine.source

    def noting(*arguments):
        sources.add(text := source(*arguments))
        return text

    monkeypatch.setattr(kernels, "_WORTH_COMPILING", 0)
    monkeypatch.setattr(Routine, "source", noting)
    with cw.Handler("cpu"):
        for length in range(20, 120):
            x = sample((3, length), np.float32)
            expected = np.exp(x) / np.exp(x).sum(1, keepdims=True)
            np.testing.assert_allclose(cw.softmax(x).numpy(), expected, rtol=1e-5)
    assert len(sources) == 4  # three exact kernels, and a generic one
