"""The compiled time loop, as recurrent networks use it."""

import pytest

import cudnnwrap as cw
from cudnnwrap import DataType
from cudnnwrap.cpu.llvm import machine
from tests.cpu.llvm.compare import needs_llvm
from tests.library.handles.test_rnn import LSTM, Network, check

pytestmark = [needs_llvm, pytest.mark.long]


@pytest.mark.parametrize("dtype", [DataType.FLOAT32, DataType.FLOAT64])
@pytest.mark.parametrize(
    ("hidden", "batch"), [(1, 2), (16, 1), (67, 1), (35, 2), (67, 7), (40, 23)]
)
def test_products_of_any_shape(any_processor, cpu, hidden, batch, dtype):
    net = check(cpu, cw.RNNDescriptor(LSTM, 1, hidden), (2, batch), dtype, fastest=True)
    assert net.calls[0].algorithm.name == "compiled"


def test_new_sizes_compile_nothing_and_the_steps_are_one_job(cpu):
    rnn = cw.RNNDescriptor(LSTM, 32, 64, num_layers=2, dropout=0.5)
    Network(cpu, rnn, cw.TensorDescriptor((40, 8, 32)), [30] * 8).run()
    before = set(machine.machine()._in_use)
    net = Network(cpu, rnn, cw.TensorDescriptor((57, 9, 32)), range(9))
    net.run()
    assert set(machine.machine()._in_use) <= before
    whole = Network(cpu, rnn, cw.TensorDescriptor((57, 9, 32)))
    forward = whole.calls[0]
    buffers = [whole.buffers[name] for name in forward.operands]
    assert len(forward.task(buffers, cpu.allocate(forward.workspace_size), 1.0, 0.0).jobs) == 1


@pytest.mark.parametrize(("hidden", "batch"), [(67, 7), (128, 1)])
def test_bfloat16_may_round_the_factors(cpu, monkeypatch, hidden, batch):
    monkeypatch.setattr("cudnnwrap.cpu.schedules._WORTH_COMPILING", 0)
    check(cpu, cw.RNNDescriptor(LSTM, 3, hidden), (3, batch), DataType.BFLOAT16)
    in_pairs = any("dpbf16ps" in source for source in machine.machine()._in_use)
    assert in_pairs == machine.machine().has_bfloat16
