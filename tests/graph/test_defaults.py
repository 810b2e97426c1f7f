"""Swapping the compiler, the evaluator and the allocators."""

import numpy as np
import pytest

import cudnnwrap as cw
from tests.reference import assert_close, sample

ARRAY = sample((4, 3), np.float32)


def test_defaults_for_a_block_or_for_good(h):
    p, runs, sizes = cw.placeholder((4, 3)), [], []
    y = cw.exp(cw.sin(p) + p)

    def evaluator(plan):
        runs.append(len(plan.steps))
        plan.run_steps()

    def allocator(handler, nbytes):
        sizes.append(nbytes)
        return handler.allocate(nbytes + 100)

    with cw.defaults(evaluator=evaluator, argument_allocator=allocator):
        with cw.defaults(compiler=cw.Compiler(fuse=False)):
            unfused = cw.evaluate(y, {p: ARRAY})
        assert_close(unfused, cw.evaluate(y, {p: ARRAY}))
    cw.evaluate(y, {p: ARRAY})
    assert (runs, sizes) == ([3, 1], [48, 48])
    for_good = cw.defaults(variable_allocator=allocator)
    with for_good:
        assert cw.Variable([1.0]).assign([2.0]).item() == 2 and sizes[-1] == 4
    with pytest.raises(TypeError, match="linker"):
        cw.defaults(linker=print)
    with pytest.raises(cw.ArgumentTypeError, match="a function for evaluator; got 3"):
        cw.defaults(evaluator=3)
