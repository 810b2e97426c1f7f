"""The fake GPU takes the streams, pointers and kernels of other libraries and of users."""

import ctypes
from ctypes import c_void_p

import numpy as np
import pytest

from tests.fake_gpu.tests.raw import Failed
from tests.tools import include_folders, need_compiler, need_cuda_wheels

REVERSE = """
// extern "C" __global__ void gone(float* x);
extern "C" __global__ void k(float* x) {
  extern __shared__ float cells[];
  cells[threadIdx.x] = x[threadIdx.x];
  __syncthreads();
  x[threadIdx.x] = cells[blockDim.x - 1 - threadIdx.x];
}
template <class F> struct arity;
template <class... P> struct arity<void(P...)> { static constexpr int value = sizeof...(P); };
static_assert(arity<decltype(k)>::value == 1, "one parameter");
"""

HALVES = """
#include <cuda_fp16.h>
extern "C" __global__ void k(__half* x) {
  x[0] = __float2half(__half2float(x[0]) / 3) + __hmul(x[1], x[1]);
}"""


def launch(raw, function, x, threads, shared, stream):
    pointer = c_void_p(x)
    parameters = (c_void_p * 1)(ctypes.addressof(pointer))
    sizes = 1, 1, 1, threads, 1, 1, shared
    raw.cuLaunchKernel(function, *sizes, stream, ctypes.addressof(parameters), 0)


def on_host(address, count):
    return np.ctypeslib.as_array((ctypes.c_float * count).from_address(address))


def test_streams_tell_their_context_and_priority(raw):
    assert [int(raw.cuStreamGetCtx(s)) for s in (0, 1, raw.stream)] == [int(raw.context)] * 3
    streams = [raw.cuStreamCreateWithPriority(1, wish) for wish in (3, -2, -99)]
    assert [raw.cuStreamGetPriority(stream) for stream in streams] == [0, -2, -5]
    assert raw.cuDeviceTotalMem(0) == raw.cuMemGetInfo()[1]


def test_pointers_tell_where_they_are(raw):
    names = raw.driver.CUpointer_attribute
    kind, ordinal = (
        names.CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        names.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
    )
    x, managed, pinned = raw.empty(8), int(raw.cuMemAllocManaged(8, 1)), raw.cuMemHostAlloc(8, 0)
    assert [raw.cuPointerGetAttribute(kind, at + 7) for at in (x, managed, pinned)] == [2, 2, 1]
    assert raw.cuPointerGetAttribute(ordinal, x) == 0
    raw.cuMemFree(managed)
    for unknown in 0, x + 8, managed, np.zeros(1).ctypes.data:
        with pytest.raises(Failed, match="INVALID_VALUE"):
            raw.cuPointerGetAttribute(kind, unknown)


@pytest.mark.parametrize("legacy", [0, 1])
def test_managed_and_pinned_memory_on_the_legacy_stream(raw, legacy):
    need_compiler()
    managed, pinned = int(raw.cuMemAllocManaged(12, 1)), raw.cuMemHostAlloc(4, 0)
    event, (_, reverse) = raw.cuEventCreate(0), raw.load(REVERSE)
    on_host(managed, 3)[:] = 1, 2, 3
    raw.cuMemsetD32Async(pinned, 0x4080_0000, 1, raw.stream)
    raw.cuMemcpyAsync(managed, pinned, 4, raw.stream)
    raw.cuMemsetD8Async(managed + 4, 0, 4, raw.stream)
    raw.cuEventRecord(event, raw.stream)
    raw.cuStreamWaitEvent(legacy, event, 0)
    launch(raw, reverse, managed, 3, 12, legacy)
    raw.cuEventRecord(event, legacy)
    assert on_host(managed, 3).tolist() == [1, 2, 3]
    raw.cuEventSynchronize(event)
    assert on_host(managed, 3).tolist() == [3, 0, 4]


def test_dynamic_shared_memory_has_bounds_and_races(raw):
    need_compiler()
    x = raw.empty(12)
    launch(raw, raw.load(REVERSE.replace("__syncthreads();", ""))[1], x, 3, 12, raw.stream)
    raw.cuStreamSynchronize(raw.stream)
    raw.caught("races on shared memory")
    launch(raw, raw.load(REVERSE)[1], x, 3, 8, raw.stream)
    with pytest.raises(Failed, match="ILLEGAL_ADDRESS"):
        raw.cuStreamSynchronize(raw.stream)
    raw.caught("writes out of bounds")


def test_asking_for_an_unknown_kernel_is_no_violation(raw):
    need_compiler()
    with pytest.raises(Failed, match="NOT_FOUND"):
        raw.cuModuleGetFunction(raw.load(REVERSE)[0], b"gone")


def test_halves(raw):
    need_compiler()
    need_cuda_wheels(headers=True)
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    options = [b"-arch=sm_90", *(f"-I{folder}".encode() for folder in include_folders())]
    _, program = nvrtc.nvrtcCreateProgram(HALVES.encode(), b"k.cu", 0, [], [])
    assert not nvrtc.nvrtcCompileProgram(program, len(options), options)[0]
    image = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
    nvrtc.nvrtcGetCUBIN(program, image)
    nvrtc.nvrtcDestroyProgram(program)
    x = raw.upload(np.float16([1, 2]))
    raw.launch(raw.cuModuleGetFunction(raw.cuModuleLoadData(bytes(image)), b"k"), [1], [1], x)
    assert raw.download(x, 1, np.float16) == np.float16(1 / 3) + np.float16(4)
