"""The fake GPU's NCCL catches planted faults."""

from concurrent.futures import ThreadPoolExecutor
from ctypes import byref

import numpy as np
import pytest

from tests.fake_gpu.nccl import Clique, UniqueId
from tests.fake_gpu.tests.raw import Failed

FLOAT, SUM = 7, 0


@pytest.fixture
def communicator(raw):
    raw.ncclGetUniqueId(byref(name := UniqueId()))
    yield (communicator := raw.create("ncclCommInitRank", 1, name, 0))
    raw.ncclCommDestroy(communicator)


def test_bad_buffers_are_caught(raw, communicator):
    x = raw.upload(np.ones(4, np.float32))
    for target, count, words in [(x, 5, "out of bounds"), (x + 4, 3, "overlap")]:
        with pytest.raises(Failed):
            raw.ncclAllReduce(x, target, count, FLOAT, SUM, communicator, int(raw.stream))
        raw.caught(words)


def test_destroying_before_a_graph_is_caught(raw, communicator):
    x, y = raw.upload(np.ones(4, np.float32)), raw.empty(16)
    raw.capture()
    raw.ncclAllReduce(x, y, 4, FLOAT, SUM, communicator, int(raw.stream))
    graph = raw.instantiate()
    assert np.isnan(raw.download(y, 4)).all()
    raw.cuGraphLaunch(graph, raw.stream)
    assert raw.download(y, 4).tolist() == [1] * 4
    with pytest.raises(Failed):
        raw.ncclCommDestroy(communicator)
    raw.caught("a graph still holds")
    raw.cuGraphExecDestroy(graph)


@pytest.mark.parametrize(
    ("other", "words"), [(("sum", None), "captures differ"), (("max", 1), "calls differ")]
)
def test_ranks_that_differ_are_caught(tmp_path, other, words):
    with ThreadPoolExecutor(2) as ranks:
        calls = [
            ranks.submit(Clique(tmp_path, 2, rank).collect, *call, np.ones(1))
            for rank, call in enumerate([("sum", 1), other])
        ]
    assert all(words in call.exception().violation for call in calls)
