"""The pool that runs compiled routines."""

import threading

import numpy as np

import cudnnwrap as cw
from cudnnwrap.base.templates import Template
from cudnnwrap.cpu.llvm.thread_pool import Routine, count_parts
from tests.cpu.llvm.compare import needs_llvm
from tests.reference import sample

pytestmark = needs_llvm


def test_callers_on_many_threads_share_the_pool():
    a, results = sample((300, 300), np.float32), []

    def work():
        with cw.Handler("cpu"):
            f = cw.jit(lambda a: cw.relu(a @ a).sum(0))
            results.extend(f(a).numpy() for _ in range(100))

    workers = [threading.Thread(target=work) for _ in range(4)]
    for action in ("start", "join"):
        for worker in workers:
            getattr(worker, action)()
    assert len(results) == 400 and all(np.array_equal(x, results[0]) for x in results)
    np.testing.assert_allclose(results[0], np.maximum(a @ a, 0).sum(0), rtol=1e-5)


def test_a_routine_built_from_sizes_serves_any_others():
    def build(symbols):
        count, stride = symbols
        code = Routine(count_parts(count, count, 10))
        with code.loop(*code.item_range(count)) as n:
            value = n.to("sitofp", "double") * (1 / count) + stride
            (code.operand(0, "double") + n * stride + stride).store(value)
        return None, code.finish()

    template = Template((5, 2), build)
    for count, stride in (1, 1), (7, 3), (1000, 2):
        out = np.zeros((count + 1, stride))
        template.fill(count, stride)(out.ctypes.data)()
        np.testing.assert_array_equal(out[1:, 0], np.arange(count) * (1 / count) + stride)
    assert Template((900, 4), build).fill(3, 3).code is template.fill(3, 3).code
