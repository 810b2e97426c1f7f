"""Real processes under mpiexec. One launch runs many checks, since starting takes longest."""

import json
import signal
import time

import numpy as np
import pytest
from PIL import Image

import layers
from layers.cli import main
from tests import tools
from tests.layers.data.idx_files import write_folder
from tests.ranks import launch
from tests.ranks.job import CHECKS
from tests.ranks.training import network


@pytest.fixture(autouse=True)
def mpi():
    if not launch.MPIEXEC:
        tools.missing("mpi4py or mpiexec not found: install the test group")


def check(count, device, names):
    status, output = launch.run(count, "-m", "tests.ranks.job", device, *names)
    assert status == 0, output
    assert output.count("passed ") == len(names) and f"{count} rank(s) on" in output
    return output


@pytest.mark.long
def test_three_ranks():
    check(3, "cpu", list(CHECKS))


def test_two_ranks_train_as_one_process():
    check(2, "cpu", ["plain_steps", "jitted_steps", "fit"])


@pytest.mark.long
def test_two_ranks_on_fake_gpus(fake_gpu):
    names = """values plans_keep_every_collective ranks_compile_at_different_times level_one
    ranks_out_of_step_raise running_statistics_and_small_batches
    a_step_that_is_not_finite_stops_all validation_fails_in_two_ways"""
    assert "NCCL" in check(2, "fake_gpu", names.split())


def example(name, count, *arguments):
    status, output = launch.run(count, f"examples/{name}.py", *arguments)
    assert status == 0, output
    return layers.load(arguments[-2] / "run.safetensors")["history"]


@pytest.mark.long
def test_the_regression_example_resumes_on_two_ranks(tmp_path):
    x = np.random.default_rng(0).normal(50, 10, (2000, 3))
    y = np.abs(x[:, 0] - x[:, 1]) + np.random.default_rng(1).normal(0, 1, 2000)
    np.savetxt(table := tmp_path / "table.csv", np.c_[x, y], delimiter=",", header="a,b,c,y")
    alone = example("regression", 1, table, tmp_path / "alone", 200)
    assert len(alone["loss"]) < 200 and min(alone["metrics"]["error"]) < 1.1
    assert len(example("regression", 2, table, tmp_path / "two", 5)["loss"]) == 5
    resumed = example("regression", 2, table, tmp_path / "two", 200)
    assert resumed["validation_loss"] == pytest.approx(alone["validation_loss"], rel=1e-3)
    best = layers.load(tmp_path / "two/best.safetensors")["best_epoch"]
    assert best == np.argmin(alone["validation_loss"]) + 1


@pytest.mark.long
def test_the_unet_example_resumes_on_two_ranks(tmp_path):
    rng, folders = np.random.default_rng(0), (tmp_path / "pictures", tmp_path / "masks")
    for number in range(40):
        mask = np.hypot(*(np.mgrid[:64, :64] - rng.integers(16, 48, (2, 1, 1)))) < 20
        picture = rng.integers(0, 200, (64, 64, 3)) + 40 * mask[..., None]
        for folder, pixels in zip(folders, (picture, 255 * mask)):
            folder.mkdir(exist_ok=True)
            Image.fromarray(np.uint8(pixels)).save(folder / f"{number}.png")
    alone = example("unet", 1, *folders, tmp_path / "alone", 14)
    assert alone["accuracy"][-1] > 0.95
    example("unet", 2, *folders, tmp_path / "two", 1)
    resumed = example("unet", 2, *folders, tmp_path / "two", 2)
    assert resumed["loss"] == pytest.approx(alone["loss"][:2], rel=1e-2)


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ("raise", ["[rank 1] Traceback", "ValueError: this rank gives up"]),
        ("exit", ["this rank gives up", "rank 1 at the end of its program"]),
        ("kill", ["signal 9"]),
    ],
)
@pytest.mark.long
def test_a_failing_rank_ends_the_job(cpu, tmp_path, how, words):
    status, output = launch.run(2, "-m", "tests.ranks.failing", how, tmp_path / "run")
    assert status != 0 and all(each in output for each in words), output
    assert len(layers.load(tmp_path / "run", network(0))["history"]["loss"]) == 1


@pytest.mark.parametrize(
    ("where", "words"),
    [
        ("collective", "at all_reduce(float32[2], sum) on the CPU"),
        pytest.param("init", "_wait_for_all_ranks_to_call_init", marks=pytest.mark.long),
        pytest.param("exit", "at the end of its program", marks=pytest.mark.long),
    ],
)
def test_a_silent_rank_times_out(where, words):
    status, output = launch.finish(launch.start(2, "-m", "tests.ranks.silent", where), 120)
    assert status != 0 and words in output, output
    assert ("raised twice" in output) == (where == "collective"), output


@pytest.mark.long
@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("ncclCommInitRank", "the start of NCCL"),
        ("ncclAllReduce", "on the GPU"),
        ("cuGraphLaunch", "on the GPU"),
        ("ncclCommDestroy", "the closing of its handler"),
    ],
)
def test_a_rank_that_stops_inside_nccl_times_out(fake_gpu, call, words):
    status, output = launch.finish(launch.start(2, "-m", "tests.ranks.silent", call), 100)
    assert status != 0 and "RankTimeoutError: rank 0" in output and words in output, output


@pytest.mark.long
def test_batch_norm_spans_two_fake_gpus(fake_gpu):
    check(2, "fake_gpu", ["fit_with_batch_norm"])


@pytest.mark.long
def test_the_command_stops_at_ctrl_c_and_resumes_alone(tmp_path):
    out = tmp_path / "run"
    options = "--device", "cpu", "--data", write_folder(tmp_path / "data"), "--out", out
    job = launch.start(2, "-m", "layers.cli", "train", *options, "--epochs", 1000)
    while not (out / "model.safetensors").exists() and job.poll() is None:
        time.sleep(0.02)
    job.send_signal(signal.SIGINT)
    status, output = launch.finish(job)
    assert status != 0 and "as one of 2 ranks" in output and "Traceback" not in output, output
    assert output.count("Training on") == output.count("To go on") == 1
    epochs = len(layers.load(out / "model.safetensors")["history"]["loss"]) + 2
    assert main(["train", *map(str, options), "--resume", "--epochs", str(epochs)]) == 0
    assert len(json.loads((out / "metrics.json").read_text())["train_loss"]) == epochs


@pytest.mark.long
def test_the_command_finishes_on_two_ranks(tmp_path):
    options = "--data", write_folder(tmp_path / "data"), "--out", tmp_path / "run", "--epochs", 1
    status, output = launch.run(2, "-m", "layers.cli", "train", "--device", "cpu", *options)
    assert status == 0 and output.count("Test accuracy") == 1, output
    assert json.loads((tmp_path / "run/metrics.json").read_text())["ranks"] == 2
