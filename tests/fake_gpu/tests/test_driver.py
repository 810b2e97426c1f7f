"""The fake driver follows CUDA's rules, and catches what breaks them."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from cudnnwrap.cuda.bindings import driver, library
from tests.fake_gpu import FakeGPU
from tests.fake_gpu.tests.raw import Failed, Raw
from tests.tools import need_cuda_wheels

X = np.arange(64, dtype=np.float32)


def in_another_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def pinned(raw, values):
    address = raw.cuMemHostAlloc(values.nbytes, 0)
    array = np.ctypeslib.as_array((ctypes.c_float * len(values)).from_address(address))
    array[:] = values
    return address, array


def mark(raw, stream):
    event = raw.cuEventCreate(0)
    raw.cuEventRecord(event, stream)
    return event


def test_what_is_opened_while_installed_goes_on_working():
    need_cuda_wheels()
    hooks = driver.import_driver, library.open_library
    with FakeGPU().installed() as device:
        cu, (cudnn, _) = driver.import_driver(), library.open_library("cudnn")
    assert (driver.import_driver, library.open_library) == hooks
    assert cu.cuInit(0) == (cu.CUresult.CUDA_SUCCESS,)
    assert isinstance(cu.cuDeviceGet(0)[1], cu.CUdevice)
    major = cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
    assert cu.cuDeviceGetAttribute(major, 0)[1] == 9
    assert cudnn["cudnnGetVersion"]() >= 90000
    assert device.calls["cuInit"] == 1


def test_a_context_is_current_in_one_thread(raw):
    with pytest.raises(Failed, match="INVALID_CONTEXT"):
        in_another_thread(raw.cuMemAlloc, 4)
    raw.caught("no context is current")


def test_the_last_release_takes_memory_with_it(raw):
    x = raw.empty(4)
    raw.cuDevicePrimaryCtxRelease(0)
    raw.cuDevicePrimaryCtxRetain(0)
    with pytest.raises(Failed):
        raw.cuMemFree(x)
    raw.caught("went down with its context")


def test_planted_failures_and_leaks(raw):
    raw.device.fail("cuMemAlloc", after=1)
    first = raw.empty(4)
    with pytest.raises(Failed, match="OUT_OF_MEMORY"):
        raw.empty(4)
    raw.empty(4)
    raw.cuMemFree(first)
    assert raw.device.live() == {"context": 1, "stream": 1, "device memory": 1}


def test_memory_is_limited_aligned_and_poisoned():
    need_cuda_wheels()
    raw = Raw(memory=1000)
    x = raw.empty(800)
    assert x % 256 == 0
    assert np.isnan(raw.download(x, 200)).all()
    assert raw.cuMemGetInfo() == [200, 1000]
    with pytest.raises(Failed, match="OUT_OF_MEMORY"):
        raw.empty(201)
    assert raw.device.violations == []


def test_bounds_use_after_free_and_double_free(raw):
    x = raw.upload(X)
    with pytest.raises(Failed, match="INVALID_VALUE"):
        raw.download(x + 4, 64)
    raw.caught("out of bounds")
    raw.cuMemFree(x)
    with pytest.raises(Failed, match="INVALID_VALUE"):
        raw.download(x, 1)
    raw.caught("freed device memory")
    with pytest.raises(Failed, match="INVALID_VALUE"):
        raw.cuMemFree(x)
    raw.caught("not a live device memory")


@pytest.mark.parametrize("waits", [True, False])
def test_a_missing_wait_gives_a_wrong_answer(raw, waits):
    x, other = raw.upload(X), raw.cuStreamCreate(1)
    if waits:
        raw.cuStreamWaitEvent(other, mark(raw, raw.stream), 0)
    assert np.array_equal(raw.download(x, 64, stream=other), X) == waits


@pytest.mark.parametrize("blocking", [True, False])
def test_the_legacy_stream_waits_only_for_blocking_streams(raw, blocking):
    raw.stream = raw.cuStreamCreate(int(not blocking))
    result = np.zeros_like(X)
    raw.cuMemcpyDtoH(result, raw.upload(X), X.nbytes)
    assert np.array_equal(result, X) == blocking


def test_pageable_memory_is_read_at_once_and_pinned_memory_later(raw):
    pageable, (address, staging) = X.copy(), pinned(raw, X)
    x, y = raw.upload(pageable), raw.empty(X.nbytes)
    raw.cuMemcpyAsync(y, address, X.nbytes, raw.stream)
    pageable[:] = staging[:] = -1
    assert (raw.download(x, 64) == X).all()
    assert (raw.download(y, 64) == -1).all()
    raw.cuMemcpyAsync(address, x, X.nbytes, raw.stream)
    assert (staging == -1).all()
    raw.cuStreamSynchronize(raw.stream)
    assert (staging == X).all()


def test_polling_ends_and_events_tell_the_time(raw):
    start = mark(raw, raw.stream)
    raw.upload(X)
    end = mark(raw, raw.stream)
    assert raw.driver.cuEventElapsedTime(start, end)[0].name == "CUDA_ERROR_NOT_READY"
    statuses = [int(raw.driver.cuEventQuery(end)[0]) for _ in range(4)]
    assert statuses == [600, 600, 0, 0]
    assert raw.cuEventElapsedTime(start, end) > 0


def test_work_outlives_its_stream_event_and_graph(raw):
    x, y, other = raw.upload(X), raw.empty(X.nbytes), raw.cuStreamCreate(1)
    raw.capture()
    raw.cuMemcpyDtoDAsync(y, x, X.nbytes, raw.stream)
    graph = raw.instantiate()
    raw.cuGraphLaunch(graph, raw.stream)
    event = mark(raw, raw.stream)
    raw.cuStreamWaitEvent(other, event, 0)
    raw.cuGraphExecDestroy(graph)
    raw.cuEventDestroy(event)
    raw.cuStreamDestroy(raw.stream)
    assert (raw.download(y, 64, stream=other) == X).all()
    assert raw.device.executed == {"copy": 3, "graph": 1}


@pytest.mark.parametrize(
    ("mode", "call", "status"),
    [
        ("RELAXED", lambda raw, _: raw.cuStreamSynchronize(raw.stream), "UNSUPPORTED"),
        ("RELAXED", lambda raw, _: raw.cuCtxSynchronize(), "UNSUPPORTED"),
        ("RELAXED", lambda raw, _: raw.cuEventQuery(mark(raw, raw.stream)), "CAPTURED_EVENT"),
        ("RELAXED", lambda raw, old: raw.cuStreamWaitEvent(raw.stream, old, 0), "ISOLATION"),
        ("RELAXED", lambda raw, _: raw.upload(X), "UNSUPPORTED"),
        ("THREAD_LOCAL", lambda raw, _: raw.empty(4), "UNSUPPORTED"),
        ("GLOBAL", lambda raw, old: raw.cuEventSynchronize(old), "UNSUPPORTED"),
    ],
)
def test_what_a_capture_refuses(raw, mode, call, status):
    old = mark(raw, raw.stream)
    raw.capture(mode)
    with pytest.raises(Failed, match=status):
        call(raw, old)
    with pytest.raises(Failed, match="INVALIDATED"):
        raw.instantiate()
    raw.caught("")
    raw.cuStreamSynchronize(raw.stream)


@pytest.mark.parametrize("mode", ["GLOBAL", "THREAD_LOCAL", "RELAXED"])
def test_only_a_global_capture_stops_other_threads(raw, mode):
    def allocate():
        raw.cuCtxSetCurrent(raw.context)
        return raw.driver.cuMemAlloc(4)[0]

    raw.capture(mode)
    assert bool(in_another_thread(allocate)) == (mode == "GLOBAL")
    if mode == "GLOBAL":
        raw.caught("during a capture")


@pytest.mark.parametrize("ordered", [True, False])
def test_a_graph_keeps_only_the_dependencies_that_were_captured(raw, ordered):
    x, y, side = raw.empty(4), raw.empty(4), raw.cuStreamCreate(1)
    raw.capture()
    before = mark(raw, raw.stream)
    raw.cuMemsetD32Async(x, 7, 1, raw.stream)
    raw.cuStreamWaitEvent(side, mark(raw, raw.stream) if ordered else before, 0)
    raw.cuMemcpyDtoDAsync(y, x, 4, side)
    raw.cuStreamWaitEvent(raw.stream, mark(raw, side), 0)
    raw.cuGraphLaunch(raw.instantiate(), raw.stream)
    assert (raw.download(y, 1, np.int32) == 7) == ordered


def test_a_fork_must_be_joined(raw):
    x, side = raw.empty(4), raw.cuStreamCreate(1)
    raw.capture()
    raw.cuStreamWaitEvent(side, mark(raw, raw.stream), 0)
    raw.cuMemsetD8Async(x, 0, 4, side)
    with pytest.raises(Failed, match="UNJOINED"):
        raw.instantiate()
    raw.caught("not joined")


def test_replaying_a_graph_whose_memory_was_freed(raw):
    x = raw.empty(4)
    raw.capture()
    raw.cuMemsetD16Async(x, 0, 2, raw.stream)
    graph = raw.instantiate()
    raw.cuMemFree(x)
    raw.cuGraphLaunch(graph, raw.stream)
    with pytest.raises(Failed, match="ILLEGAL_ADDRESS"):
        raw.cuStreamSynchronize(raw.stream)
    raw.caught("freed device memory")
