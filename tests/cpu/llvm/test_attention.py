"""The attention routines with the vectors and registers of other processors."""

import numpy as np
import pytest

import cudnnwrap as cw
from cudnnwrap.cpu.llvm import machine
from tests.cpu.llvm.compare import needs_llvm
from tests.library.handles import test_attention as numerics

pytestmark = [needs_llvm, pytest.mark.long]


@pytest.mark.parametrize("processor", [(64, 32), (32, 16), (16, 32), (16, 16)], ids=str)
def test_any_processor(cpu, processor, monkeypatch):
    """LLVM splits a vector that is too wide for this processor, if libm need not take it."""
    monkeypatch.setattr(machine.machine(), "vector_function", lambda *_: None)
    for name, value in zip(("vector_bytes", "registers"), processor):
        monkeypatch.setattr(machine.machine(), name, value)
    arrays = numerics.problem(numerics.SINGLE, 2, (2, 1), (150, 131), (72, 19), (2, 1, 150, 131))
    arrays |= {"q_lengths": [150, 70], "kv_lengths": [100, 131]}
    numerics.check(cpu, numerics.MASKS["causal from the end"], arrays)


def test_small_weights_keep_their_relative_accuracy(cpu):
    """Each query has one key of score 0, and one whose weight is `exp(score)`, nearly."""
    scores = np.linspace(-87, 0, 4096, dtype=np.float32)
    q, kv = scores.reshape(1, 1, -1, 1), np.float32([0, 1]).reshape(1, 1, 2, 1)
    found, _ = numerics.both_ways(cpu, numerics.Attention(), {"q": q, "k": kv, "v": kv, "do": q})
    exact = 1 / (1 + np.exp(-scores.astype(np.float64)))
    np.testing.assert_allclose(found["o"].ravel(), exact, rtol=5e-7)


def test_bfloat16_with_odd_lengths_and_widths(any_instructions, cpu):
    """A product of pairs must end each odd depth with a zero."""
    arrays = numerics.problem(cw.DataType.BFLOAT16, 1, (2, 1), (83, 131), (35, 19))
    numerics.check(cpu, numerics.MASKS["causal from the end"], arrays)
