"""Independent kernels share a launch."""

import numpy as np
import pytest

import cudnnwrap as cw
from cudnnwrap.graph.passes.launches import merge_launches
from cudnnwrap.graph.step import KernelStep, MemoryRef, Step
from cudnnwrap.ir.kernel import Kernel
from tests.graph.graphs import an_input


def kernel(name, reads, writes):
    """Its name stands where a kernel has its shape."""
    empty = Kernel(name, (), 0, ())
    return KernelStep(list(map(MemoryRef.of, reads)), list(map(MemoryRef.of, writes)), (empty,))


def shared(*steps, share=0.5):
    return [
        " | ".join(x.shape for x in step.kernels) if isinstance(step, KernelStep) else "call"
        for step in merge_launches(steps, lambda kernel: share)
    ]


def test_only_as_many_as_fit():
    x, a, b, c = (an_input(4) for _ in range(4))
    steps = kernel("a", [x], [a]), kernel("b", [x], [b]), kernel("c", [x], [c])
    assert shared(*steps) == ["a | b", "c"] and shared(*steps, share=1) == ["a", "b", "c"]


@pytest.mark.parametrize("output", [0, 1])
def test_a_kernel_stays_between_the_call_that_it_reads_and_the_next(output):
    x, a, b, *outputs = (an_input(4) for _ in range(5))
    call = Step([MemoryRef.of(a)], list(map(MemoryRef.of, outputs)))
    steps = kernel("a", [x], [a]), call, kernel("b", [outputs[output]], [b])
    assert shared(*steps) == ["a", "call", "b"]


def test_kernels_that_depend_on_each_other_keep_their_order(h):
    variables = [cw.Variable(np.full(n, n, np.float32)) for n in range(1, 5)]

    @cw.jit
    def shift():
        for variable, last in zip(variables, [x[-1] for x in variables[1:]]):
            variable.assign(last)

    shift()
    assert [x.numpy().tolist() for x in variables] == [[2], [3, 3], [4] * 3, [4] * 4]
    assert len(shift.plan.steps) == 3


def test_more_kernels_than_one_launch_has_room_for(h):
    variables = [cw.Variable(np.full(n, n, np.float32)) for n in range(1, 180)]
    scale = cw.jit(lambda factor: [variable.assign(variable * factor) for variable in variables])
    scale(cw.tensor(2.0))
    assert [x.numpy().tolist() for x in variables] == [[2 * n] * n for n in range(1, 180)]
    assert len(scale.plan.steps) == (2 if h.info.cuda_c else 179)
