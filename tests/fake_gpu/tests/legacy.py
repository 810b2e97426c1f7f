"""Raw calls of cuDNN's plain functions, with arrays for arguments."""

from ctypes import byref, c_double, c_float, c_int

import numpy as np
import pytest

from tests.fake_gpu.cudnn_graph import DTYPES
from tests.fake_gpu.tests.raw import Failed

_CODES = {dtype: code for code, dtype in DTYPES.items()}


def ints(*values):
    return (c_int * len(values))(*values)


def refused(raw, text, function, *arguments):
    with pytest.raises(Failed):
        function(*arguments)
    raw.caught(text)


def gradient(loss, x):
    """By central differences."""
    result = np.empty_like(x)
    for index in np.ndindex(x.shape):
        step = np.zeros_like(x)
        step[index] = 1e-6
        result[index] = (loss(x + step) - loss(x - step)) / 2e-6
    return result


class Tensor:
    """Values on the device, with their axes in `order`. Unpacks to descriptor and pointer."""

    def __init__(self, raw, values, order=None):
        values = np.asarray(values)
        self.raw, self.order = raw, order or range(values.ndim)
        self.stored = np.ascontiguousarray(values.transpose(self.order))
        strides = np.array(self.stored.strides)[np.argsort(self.order)] // values.itemsize
        self.pointer = raw.upload(self.stored)
        self.descriptor = raw.create("cudnnCreateTensorDescriptor")
        sizes = values.ndim, ints(*values.shape), ints(*strides)
        raw.cudnnSetTensorNdDescriptor(self.descriptor, _CODES[values.dtype], *sizes)

    def __iter__(self):
        return iter((self.descriptor, self.pointer))

    def get(self):
        stored = self.raw.download(self.pointer, self.stored.shape, self.stored.dtype)
        return stored.transpose(np.argsort(self.order))


class Plain:
    """A cuDNN handle on the stream of `raw`."""

    def __init__(self, raw):
        self.raw, self.handle = raw, raw.create("cudnnCreate")
        raw.cudnnSetStream(self.handle, int(raw.stream))

    def tensor(self, values, order=None):
        return Tensor(self.raw, values, order)

    def blank(self, shape, dtype=float):
        """NaN, which a beta of 0 must not read."""
        return self.tensor(np.full(shape, np.nan, dtype))

    def settings(self, kind, *values):
        address = self.raw.create(f"cudnnCreate{kind.removesuffix('Nd')}Descriptor")
        getattr(self.raw, f"cudnnSet{kind}Descriptor")(address, *values)
        return address

    def call(self, name, *arguments):
        """Python floats become pointers to scales of the type that the first tensor asks for."""
        first = next(each for each in arguments if isinstance(each, Tensor))
        scale, flat = c_double if first.stored.dtype == float else c_float, []
        for each in arguments:
            if isinstance(each, Tensor):
                flat.extend(each)
            else:
                flat.append(byref(scale(each)) if isinstance(each, float) else each)
        getattr(self.raw, f"cudnn{name}")(self.handle, *flat)
