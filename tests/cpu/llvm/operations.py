"""Runs one compiled operation on NumPy arrays, and sees what is compiled for it."""

import numpy as np

import cudnnwrap as cw
from cudnnwrap.cpu.llvm.machine import machine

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
    dtype = cw.DataType.FLOAT32 if array.dtype == np.float32 else cw.DataType.FLOAT64
    return cw.TensorDescriptor(array.shape, dtype, strides=strides)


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
