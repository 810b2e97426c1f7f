"""Comparisons, with made-up sides behind the real protocol."""

import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from benchmarks.compare import Comparison
from benchmarks.table import Measurement, rows

SIDE = """
import atexit, ctypes, os, sys, types
import numpy as np
from benchmarks import side

kind, device, limit, log = sys.argv[1:]
def note(event):
    with open(log, "a") as file:
        print(event, kind, file=file)
def stuck_in_native_code():
    ctypes.PyDLL(None).pause()
def peak_bytes():
    if kind == "full":
        os.write(1, b"first words" + b"." * 5000)
        raise MemoryError("out of memory")
    return 2e6
def make(*arguments):
    note("start")
    atexit.register(note, "end")
    step = stuck_in_native_code if kind == "stuck" else lambda: np.ones(1)
    return side.Side(step, lambda: None, peak_bytes)
sys.modules["benchmarks.made_up"] = types.SimpleNamespace(make=make)
side._ROUND_SECONDS = 0
side.main("made_up", "", "tiny", device, "float32", "1" if kind == "stuck" else limit)
"""


@dataclass(frozen=True)
class MadeUp(Comparison):
    log: Path

    def command(self, side):
        return [sys.executable, "-c", SIDE, side, self.device, str(self.limit), self.log]


def compare(device, sides, tmp_path):
    comparison = MadeUp("tiny", device, "float32", "", 60, tmp_path / "log")
    measured, problems = comparison.measure(sides, 1)
    lines, disagreements = rows("tiny", "float32", measured, sides[0])
    problems += disagreements
    named = [line.split(" | ")[1] for line in lines]
    return named, problems, (tmp_path / "log").read_text().splitlines()


@pytest.mark.long
def test_a_gpu_has_one_side_at_a_time_and_a_failure_costs_only_its_row(tmp_path):
    named, problems, log = compare("cuda", ["ours", "full", "stuck", "peer"], tmp_path)
    assert named == ["ours", "peer"]
    assert [line for line in log if "stuck" not in line] == [
        f"{event} {side}" for side in ("ours", "full", "peer") for event in ("start", "end") * 2
    ]
    full, stuck = problems
    assert full.startswith("full failed") and "first words" in full and "out of memory" in full
    assert stuck.startswith("stuck failed") and "in stuck_in_native_code" in stuck


def test_the_cpu_has_all_sides_at_once(tmp_path):
    named, problems, log = compare("cpu", ["ours", "peer"], tmp_path)
    assert (named, problems) == (["ours", "peer"], [])
    assert log[-3:] == ["start peer", "end peer", "end ours"]


def measured(seconds, loss):
    return Measurement([3.0], [2.0, loss], [seconds, 2 * seconds, 9 * seconds], 5_000_000)


@pytest.mark.parametrize("wrong", [1.1, float("nan")])
def test_only_a_side_with_our_losses_gets_a_ratio(wrong):
    sides = {"ours": measured(0.1, 1), "right": measured(0.3, 1.001), "off": measured(0.1, wrong)}
    lines, (problem,) = rows("tiny", "float32", sides, "ours")
    assert lines[1] == "| tiny, float32 | right | 600 | 300 to 2700 | 3.00 | 5 | 3.0 |  |"
    assert "| wrong losses |" in lines[2] and "off reaches" in problem


def test_peers_keep_their_times_when_ours_fails():
    lines, problems = rows("tiny", "tf32", {"ours": Measurement(), "peer": measured(1, 1)}, "ours")
    assert lines == ["| tiny, tf32 | peer | 2000 | 1000 to 9000 |  | 5 | 3.0 |  |"] and not problems
