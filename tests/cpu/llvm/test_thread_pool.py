"""The pool that runs compiled routines."""

import threading

import numpy as np

import cudnnwrap as cw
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
