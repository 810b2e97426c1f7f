"""A world of one process, which on a GPU still goes through NCCL. Jobs are in tests/ranks."""

import sys
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import cudnnwrap as cw
from cudnnwrap.cpu.mpi import launched_ranks
from cudnnwrap.cuda.bindings import driver
from cudnnwrap.cuda.communicator import local_gpu_index
from cudnnwrap.runtime import ranks
from tests.ranks import collectives

world = cw.distributed.init()


def test_collectives_run(h):
    collectives.check_values(world, None)
    collectives.check_ranks_compile_at_different_times(world, None)
    collectives.check_level_one(world, None)


def test_the_timeout_stays_until_another_is_given(monkeypatch):
    assert ranks.current_ranks().timeout == 30 * 60
    monkeypatch.setattr(ranks, "_current", ranks.Ranks())
    assert cw.distributed.init(timedelta(minutes=2)) is cw.distributed.init() is world
    assert ranks.current_ranks().timeout == 120


def test_a_replay_holds_its_collectives(fake_gpu):
    with cw.Handler("cuda"):
        total = cw.jit(world.all_reduce)
        assert [total(np.array(n)).item() for n in range(5)] == list(range(5))
    assert (fake_gpu.calls["ncclAllReduce"], fake_gpu.executed["all_reduce"]) == (2, 5)
    assert fake_gpu.calls["ncclCommInitRank"] == fake_gpu.calls["ncclCommDestroy"] == 1


def test_failures_of_nccl_are_explained(fake_gpu):
    with cw.Handler("cuda"):
        fake_gpu.fail("ncclCommInitRank", status=5)
        with pytest.raises(cw.LibraryError, match=r"(?s)invalid usage.*a GPU of its own"):
            world.all_reduce(1.0)
        assert world.all_reduce(1.0).item() == 1
        fake_gpu.open_library("nccl")[0].async_error = 6
        with pytest.raises(cw.LibraryError, match="an earlier collective failed: remote process"):
            world.all_reduce(1.0)


def test_each_local_rank_takes_its_gpu(monkeypatch):
    def gpu_of(local_rank, gpus):
        monkeypatch.setattr(ranks, "_current", mock.Mock(local_rank=local_rank, local_size=4))
        cu = SimpleNamespace(cuInit=lambda _: (0,), cuDeviceGetCount=lambda: (0, gpus))
        monkeypatch.setattr(driver, "import_driver", lambda: cu)
        return local_gpu_index()

    assert [gpu_of(0, 4), gpu_of(3, 4), gpu_of(3, 1)] == [0, 3, 0]
    with pytest.raises(cw.DeviceError, match="4 ranks run on a machine with 2 GPUs"):
        gpu_of(2, 2)


def test_ranks_never_train_apart_unnoticed(monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", None)
    with pytest.raises(cw.DeviceError, match="mpi extra"):
        launched_ranks()
    lone = SimpleNamespace(COMM_WORLD=SimpleNamespace(size=1), get_vendor=lambda: ["MPICH"])
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", lone)
    with pytest.raises(cw.StateError, match="4 processes were started, but MPICH"):
        launched_ranks()


def test_mistakes_are_named(cpu):
    half = cw.TensorDescriptor([2], cw.DataType.FLOAT16)
    for call, words in [
        (lambda: world.all_reduce(1.0, "product"), "op must be one of"),
        (lambda: world.all_reduce(1j, "max"), "max of complex64"),
        (lambda: world.all_gather(np.ones(0)), "at least one element"),
        (lambda: world.broadcast(1.0, root=1), "root must be below 1"),
        (lambda: world.all_reduce(cw.placeholder((2,))), "use cw.jit"),
        (lambda: world.all_reduce(cw.Variable(1.0), "max").backward(), "no derivative"),
        (lambda: world.synchronize([cw.tensor(1.0)]), "takes Variables"),
        (lambda: world.sync_batch_norm(-1), "weight must be"),
        (lambda: world.sync_batch_norm(cw.ones(2)), "one number"),
        (lambda: cw.distributed.init(timeout=0), "timeout must be above 0"),
        (lambda: cw.distributed.init(timeout="1"), "timeout must be"),
        (cw.jit(world.barrier), "while jit records"),
        (lambda: cpu.communicator.all_reduce(half), "sum of float16"),
        (lambda: cpu.communicator.all_reduce(half, "sum"), "ReduceMode.SUM"),
    ]:
        with pytest.raises(cw.Error, match=words):
            call()
