"""The command `benchmarks.gpu_model`, on the fake GPU."""

import json
import re
import subprocess
import sys

import pytest

from benchmarks.compare import ROOT
from benchmarks.gpu_model import sass
from benchmarks.gpu_model.__main__ import main
from benchmarks.gpu_model.recording import RecordedStep
from benchmarks.gpu_model.steps import parts_of
from tests.tools import need_compiler, need_nvdisasm


@pytest.fixture
def run(tmp_path, capsys):
    """Gives the exit status and the output for a file whose `make` returns this expression."""
    need_compiler()
    need_nvdisasm()

    def run(result, *options):
        imports = "import numpy as np\nimport cudnnwrap as cw\n"
        array = "def array(*shape, dtype='f'): return cw.tensor(np.zeros(shape, dtype))\n"
        (path := tmp_path / "case.py").write_text(f"{imports}{array}def make(): return {result}\n")
        status = main([str(path), *options])
        return status, "".join(capsys.readouterr())

    return run


@pytest.mark.long
def test_a_sum_of_two_arrays_is_within_the_limits(run, fake_gpu):
    status, text = run("lambda a, b: a + b, [array(1 << 21), array(1 << 21)]")
    assert status == 0 and "not measurements" in text
    assert re.search(r"1 +25.17 +100% +dram +1.00 +9.9 +kernel \[2097152\]: add", text)


@pytest.mark.long
def test_a_broken_limit_gives_the_status_1(run, fake_gpu):
    status, text = run("lambda x: -x[::4], [array(1 << 23)]")
    assert status == 1 and re.search(r"! step 1: it uses \d+% of each sector", text)


@pytest.mark.long
def test_a_block_that_is_mostly_idle_stands_for_no_other(run, fake_gpu):
    _, text = run("lambda x: x.sum(0), [array(802_816, 144, dtype='e')]")
    assert float(re.search(r"1 +([\d.]+) .*chunk", text)[1]) == pytest.approx(231.2, 0.01)


@pytest.mark.long
def test_kernels_that_are_written_by_hand_are_seen(run, fake_gpu):
    function = "lambda x, i: cw.grad(lambda v: (v[i] ** 2).sum())(x)"
    _, text = run(f"{function}, [array(100, 64), array(4096, dtype='q')]")
    assert "scatter" in text and "addresses depend on data" in text and "was seen" not in text


@pytest.mark.long
def test_a_product_counts_by_its_flops(run, fake_gpu, tmp_path):
    operand = "array(2048, 2048).astype(cw.DataType.BFLOAT16)"
    status, _ = run(f"lambda a, b: a @ b, [{operand}] * 2", "--json", str(tmp_path / "totals"))
    (totals,) = json.loads((tmp_path / "totals").read_text()).values()
    assert status == 0
    assert totals == {"total": pytest.approx(2 * 2048**3 / 600e12 + 2e-6), "generated": 0}


def test_a_library_call_counts_by_its_bytes_if_they_take_longer():
    (part,) = parts_of(RecordedStep("call", True, 26_000_000, 1000, True, [], 1), {}, False)
    assert part.is_library and part.seconds == pytest.approx(12e-6)


def test_a_step_whose_work_is_not_seen_does_not_pass():
    (part,) = parts_of(RecordedStep("call", True, 1000, 0, True), {}, False)
    assert part.broken


def test_a_file_that_defines_something_else_is_explained(run, fake_gpu):
    status, text = run("3")
    assert status == 2 and "must define make(), which returns a function and a list" in text


def test_without_nvdisasm_it_says_what_to_install(run, monkeypatch):
    monkeypatch.setattr("cuda.pathfinder.find_nvidia_binary_utility", lambda name: None)
    monkeypatch.setattr("shutil.which", lambda name, path: None)
    sass.nvdisasm.cache_clear()
    status, text = run("3")
    assert status == 2 and "pip install nvidia-cuda-nvdisasm" in text


@pytest.mark.long
def test_a_rehearsal_of_on_gpu_has_the_estimates_beside_the_times(tmp_path):
    need_compiler()
    need_nvdisasm()
    command = [sys.executable, "-m", "tests.fake_gpu", sys.executable, "-m", "benchmarks.on_gpu"]
    command += ["--out", tmp_path, "--only", "estimate tiny"]
    assert subprocess.call(command, cwd=ROOT) == 0
    report = (tmp_path / "report.md").read_text()
    assert "estimated µs  measured µs" in report and "no GPU result" in report
    assert re.search(r"\| estimate tiny, bfloat16 \| passed", report)
