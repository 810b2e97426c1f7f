"""Compiled scatter and running sums."""

import numpy as np

import cudnnwrap as cw
from tests.cpu.llvm.compare import check, needs_llvm
from tests.reference import sample

pytestmark = needs_llvm


def test_scatter_and_running_sums(any_processor):
    rows = np.arange(3000) * 7 % 50

    def function(table):
        y, backward = cw.vjp(lambda table: cw.embedding(rows, table), table)
        return *backward(y), y.cumsum(0), y.cumsum(1)

    check(function, sample((60, 70), np.float32), tolerance=1e-5)
