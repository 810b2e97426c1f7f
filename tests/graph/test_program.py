"""Plain runs of a program: its cached tasks, and the arena that small ones share."""

import numpy as np

import cudnnwrap as cw
from cudnnwrap.cpu.stream import CpuStream


def test_small_programs_share_one_arena_outside_the_pool(cpu):
    x = cw.tensor(np.eye(4, dtype=np.float32))
    before = cpu.memory_stats().in_use
    for op in cw.softmax, cw.log_softmax, cw.softmax:
        op(x, -1)
    assert len(cpu._tensor_context.fault_flag._runtime.spare_arenas) == 1
    assert cpu.memory_stats().in_use == before


def test_an_op_in_the_middle_of_another_gets_its_own_arena(cpu, monkeypatch):
    """A finalizer can run one there, on the same thread."""
    x, other = (cw.tensor(np.eye(4, dtype=np.float32) * scale) for scale in (1, 9))
    expected, run = cw.softmax(x, -1).tolist(), CpuStream._run

    def interrupted(stream, task):
        monkeypatch.undo()
        run(stream, task)
        cw.softmax(other, -1)

    monkeypatch.setattr(CpuStream, "_run", interrupted)
    assert cw.softmax(x, -1).tolist() == expected
    first, second = cpu._tensor_context.fault_flag._runtime.spare_arenas
    assert first.address != second.address


def test_traffic_counts_what_a_kernel_reads_in_place(cpu):
    def moved(update):
        v = cw.Variable(cw.normal((1000,)), requires_grad=False)
        step = cw.jit(lambda x: v.assign(update(v, x)))
        step(cw.normal((1000,)))
        return step.plan.program.traffic(products=False)

    assert moved(lambda v, x: v + x) - moved(lambda v, x: -x) == 4000
