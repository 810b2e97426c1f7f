"""Runs one compiled operation on NumPy arrays, and sees what is compiled for it."""

import ctypes
import mmap

import numpy as np

import cudnnwrap as cw
from cudnnwrap.cpu.llvm.machine import machine
from cudnnwrap.cpu.numpy.convolution import CpuConvolution
from cudnnwrap.library.calls.convolution import Convolution, Direction

_GUARD, _GUARD_BYTES = 0xFF, 1024


def compiled_sources(monkeypatch):
    """A set that gathers the source of each routine that is asked for from now on."""
    sources, compile = set(), machine().compile

    def noting(source, name):
        if name == "part":
            sources.add(source)
        return compile(source, name)

    monkeypatch.setattr(machine(), "compile", noting)
    return sources


def descriptor_of(array):
    strides = [stride // array.itemsize for stride in array.strides]
    dtype = next(each for each in cw.DataType if each.dtype == array.dtype)
    return cw.TensorDescriptor(array.shape, dtype, strides=strides)


def before_a_guard_page(array):
    """A copy with the same strides, such that reading past its last element crashes."""
    order = np.argsort([-stride for stride in array.strides], kind="stable")
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    memory[:size] = _GUARD
    end, no_access = ctypes.c_void_p(memory.ctypes.data + size), 0
    assert not ctypes.CDLL(None).mprotect(end, ctypes.c_size_t(mmap.PAGESIZE), no_access)
    copy = memory[size - array.nbytes : size].view(array.dtype).reshape(np.take(array.shape, order))
    copy = copy.transpose(np.argsort(order))
    copy[...] = array
    return copy


def run(operation, *inputs):
    """Its output. That and the scratch start as NaN, and nothing around them may be written."""
    sizes = operation.output.nbytes, operation.workspace.nbytes
    blocks = [np.full(size + 2 * _GUARD_BYTES, _GUARD, np.uint8) for size in sizes]
    memory, workspace = (block[_GUARD_BYTES:-_GUARD_BYTES] for block in blocks)
    output = operation.output.view(memory)
    for step in operation._steps([*inputs, output], workspace):
        step()
    for block in blocks:
        assert (block[:_GUARD_BYTES] == _GUARD).all() and (block[-_GUARD_BYTES:] == _GUARD).all()
    return output


def check_convolution(make, settings, x_shape, w_shape, rng, tolerance=0):
    """Compares `make(runtime, call)` with im2col in each direction. Integers add exactly."""
    shapes = {"x": x_shape, "w": w_shape, "y": settings.output_shape(x_shape, w_shape)}
    arrays = {
        name: np.moveaxis(rng.integers(-4, 5, (n, *rest, channels)).astype(np.float32), -1, 1)
        for name, (n, channels, *rest) in shapes.items()
    }
    runtime = cw.current_handler().cudnn._runtime
    for direction in Direction:
        call = Convolution.checked(direction, settings, *map(descriptor_of, arrays.values()))
        inputs = [arrays[name] for name in direction.value[:2]]
        wanted = run(CpuConvolution(runtime, call, by_lines=False), *inputs)
        error = np.abs(run(make(runtime, call), *inputs) - wanted).max()
        assert error <= tolerance * np.abs(wanted).max(), call
