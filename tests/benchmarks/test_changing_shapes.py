"""The benchmark of changing shapes: its sizes, its rows, and one small run."""

import sys

import pytest

from benchmarks.changing_shapes.networks import NETWORKS
from benchmarks.changing_shapes.rows import Rows, SideFailedError
from benchmarks.changing_shapes.side import Pass


def rows_of(monkeypatch, **sides):
    """Rows whose sides give these passes, each as the seconds of a step and its loss."""

    def run(self, side, network):
        return [Pass([seconds] * 5, [loss] * 5, 2, 7_000_000) for seconds, loss in sides[side]]

    monkeypatch.setattr(Rows, "_run", run)
    return Rows("cpu", sys.executable, 10, 60)


@pytest.mark.parametrize("network", NETWORKS.values(), ids=NETWORKS)
def test_no_size_comes_twice(network):
    assert len(set(network.sizes(300))) == 300
    assert network.sizes(7) == network.sizes(300)[:7]


def test_the_plain_row_leaves_out_the_first_sizes(monkeypatch):
    rows = rows_of(monkeypatch, plain=[(9, 1), (0.004, 1)], pytorch=[(1, 1), (0.002, 1)])
    (row,) = rows.plain("dense")
    assert row.endswith("| 4 | PyTorch eager | 2 | 0.50x the speed | at least 0.8x | no | 2 | 7 |")


def test_the_jitted_rows_compare_whole_passes(monkeypatch):
    rows = rows_of(
        monkeypatch,
        plain=[(0.007, 1), (0.001, 1)],
        jit=[(0.005, 1), (0.003, 1), (0.003, 0.5)],
        repeated=[(0.002, 0)],
    )
    first, second = rows.jit("dense")
    assert "| 1.00x the time | at most 1.2x | yes | 4 |" in first
    assert "| 1.50x the time | at most 1.3x | no | 2 |" in second


def test_other_losses_give_no_row(monkeypatch):
    rows = rows_of(monkeypatch, plain=[(1, 1), (1, 1)], pytorch=[(1, 1), (1, 1.1)])
    with pytest.raises(SideFailedError, match="pytorch reaches the losses"):
        rows.plain("dense")


def test_a_side_that_fails_shows_its_error():
    with pytest.raises(SideFailedError, match=r"(?s)plain failed on dense.*no-such-device"):
        Rows("no-such-device", sys.executable, 6, 60).plain("dense")


@pytest.mark.long
def test_the_jitted_step_reaches_the_plain_losses():
    first, second = Rows("cpu", sys.executable, 6, 600).jit("dense")
    assert first.startswith("| dense | jit, first pass |")
    assert second.startswith("| dense | jit, second pass |")
