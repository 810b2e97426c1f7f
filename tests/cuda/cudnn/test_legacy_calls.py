"""The real cuDNN judges the product's legacy calls, at sizes too large for the fake GPU.

It checks a call's arguments against the GPU's limits before it launches anything. So with a
handle that holds an H100's properties and no GPU, a call is either refused or fails to launch.
That handle is not cuDNN's own, so all this happens in a process that may crash.
"""

import ctypes
import itertools
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import pytest

import cudnnwrap as cw
from cudnnwrap.cuda.bindings import cudnn
from cudnnwrap.cuda.bindings.library import Library
from cudnnwrap.cuda.cudnn.descriptor import BackendDescriptor
from cudnnwrap.cuda.cudnn.legacy.calls import LegacyCalls
from cudnnwrap.cuda.ownership import NativeObject
from cudnnwrap.library.calls.activation import ActivationBackward, ActivationForward
from cudnnwrap.library.calls.batch_norm import (
    BatchNormBackward,
    BatchNormForward,
    BatchNormInference,
)
from cudnnwrap.library.calls.dropout import DropoutBackward, DropoutForward
from cudnnwrap.library.calls.lrn import LRNBackward, LRNForward
from cudnnwrap.library.calls.op_tensor import OpTensorForward
from cudnnwrap.library.calls.pooling import PoolingBackward, PoolingForward
from cudnnwrap.library.calls.reduce_tensor import ConvolutionBackwardBias, ReduceTensorForward
from cudnnwrap.library.calls.softmax import SoftmaxBackward, SoftmaxForward
from cudnnwrap.library.calls.spatial_transformer import (
    GridGeneratorBackward,
    GridGeneratorForward,
    SamplerBackward,
    SamplerForward,
)
from cudnnwrap.library.calls.tensors import AddTensor, TransformTensor
from cudnnwrap.library.dispatch import implementations
from tests.fake_gpu import card
from tests.tools import need_cuda_wheels

EXECUTION_FAILED = 5  # the thousands of a status
MANY = 70_000  # more than a grid's second and third axes hold
SHAPES = [
    *[(5,), (4, 6), (4, 3, 7), (2, 3, 8, 9), (2, 1, 8, 8), (3, 4, 1, 1), (2, 3, 4, 5, 6)],
    *[(65535, 4), (MANY, 4, 3, 3), (2, MANY, 3, 3), (2, 4, MANY, 3), (2, 4, 3, MANY)],
    *[(MANY, 2, 3, 3, 3), (2, MANY, 3, 3, 3), (8, 64, 2000, 2000), (2**31 - 1,)],
]
TYPES = cw.DataType.FLOAT16, cw.DataType.FLOAT32, cw.DataType.FLOAT64


def handle_of_an_h100(library):
    """Words that hold their own numbers make cuDNN say where a handle keeps each property."""
    first = 1000  # each number must also pass for an architecture's
    words = (ctypes.c_int * 65536)(*range(first, first + 48))
    handle = NativeObject(ctypes.addressof(words), int, words)
    properties = BackendDescriptor(library, cudnn.DescriptorType.DEVICEPROP_DESCRIPTOR)
    properties.set(cudnn.AttributeName.DEVICEPROP_HANDLE, cudnn.AttributeType.HANDLE, handle)
    attribute = cudnn.AttributeName.DEVICEPROP_JSON_REPRESENTATION
    places = json.loads(
        properties.finalize().get(attribute, cudnn.AttributeType.CHAR, 4096).rstrip(b"\0")
    )
    words[:48] = [0] * 48
    for name in places.keys() & card.H100.properties.keys() - {"deviceName", "totalGlobalMem"}:
        place, value = places[name], card.H100.properties[name]
        for at, word in zip(place, value) if isinstance(value, list) else [(place, value)]:
            words[at - first] = word
    return handle


def calls_on(x):
    windows = (2, 2, 0), (3, 2, 1), (x.shape[2:] or 1, 1, 0)
    families = {
        (ActivationForward, ActivationBackward): map(cw.ActivationDescriptor, cw.ActivationMode),
        (BatchNormForward, BatchNormBackward, BatchNormInference): map(
            cw.BatchNormDescriptor, cw.BatchNormMode
        ),
        (DropoutForward, DropoutBackward): map(cw.DropoutDescriptor, (0, 0.5)),
        (LRNForward, LRNBackward): map(cw.LRNDescriptor, (1, 4, 5, 16)),
        (PoolingForward, PoolingBackward): (
            cw.PoolingDescriptor(mode, *each) for mode in cw.PoolingMode for each in windows
        ),
    }
    for kinds, all_settings in families.items():
        for settings, kind in itertools.product(all_settings, kinds):
            with suppress(cw.ShapeError):
                yield kind(settings, x)
    with suppress(cw.ShapeError):
        for settings in itertools.product(cw.SoftmaxMode, cw.SoftmaxAlgorithm):
            yield from (SoftmaxForward(x, *settings), SoftmaxBackward(x, *settings))
    yield AddTensor(x, x)
    yield AddTensor(x.like(tuple(n if axis == 1 else 1 for axis, n in enumerate(x.shape))), x)
    for format in cw.TensorFormat:
        yield TransformTensor(x, cw.TensorDescriptor(x.shape, x.dtype, format))
    yield from arithmetic_on(x)
    if x.ndim == 4:
        theta = cw.TensorDescriptor((x.shape[0], 2, 3), x.dtype)
        for transformer in map(cw.SpatialTransformerDescriptor, (x.shape[2:], (2, 5))):
            yield from (
                kind(transformer, theta) for kind in (GridGeneratorForward, GridGeneratorBackward)
            )
            yield from (kind(transformer, x) for kind in (SamplerForward, SamplerBackward))


def arithmetic_on(x):
    with suppress(cw.ShapeError):
        yield ConvolutionBackwardBias(x)
    for op in cw.OpTensorOp.SQRT, cw.OpTensorOp.NOT:
        yield OpTensorForward(cw.OpTensorDescriptor(op), x, None)
    for kept in itertools.product((False, True), repeat=x.ndim):
        b = x.like(tuple(n if keeps else 1 for n, keeps in zip(x.shape, kept)))
        for op in cw.OpTensorOp.ADD, cw.OpTensorOp.MAX:
            yield OpTensorForward(cw.OpTensorDescriptor(op), x, b)
        axes = [axis for axis, keeps in enumerate(kept) if not keeps]
        yield ReduceTensorForward(cw.ReduceTensorDescriptor(cw.ReduceTensorOp.AVG, axes), x)


def apart_and_in_place(call, buffers):
    yield (given := buffers[: len(call.operands)])
    output, layouts = len(given) - call.outputs, list(call.operands.values())
    for at, name in enumerate(list(call.operands)[:output]):
        if (call.in_place is True or name in (call.in_place or ())) and layouts[at] == layouts[
            output
        ]:
            yield [*given[:output], given[at], *given[output + 1 :]]


def verdicts(most_samples):
    """The functions that got as far as a launch, and the calls that were refused."""
    library = Library(cudnn.TABLE)
    library.cudnnSetStream = lambda handle, stream: None
    runtime = SimpleNamespace(options=SimpleNamespace(deterministic=False))
    provider = LegacyCalls(runtime, library, handle := handle_of_an_h100(library))
    provider._most_samples = most_samples
    library.cudnnDropoutGetStatesSize(handle, size := ctypes.c_size_t())
    buffers = [SimpleNamespace(address=n << 40, nbytes=size.value) for n in range(1, 10)]
    provider._states = buffers.pop()
    launched, refused = set(), []
    for x in itertools.starmap(
        cw.TensorDescriptor, itertools.product(SHAPES, TYPES, cw.TensorFormat)
    ):
        for call in calls_on(x):
            for operation, beta, given in itertools.product(
                implementations(provider, call), (0, 0.5), apart_and_in_place(call, buffers)
            ):
                with pytest.raises(cw.LibraryError) as failure:
                    operation.task(given, buffers[-1], 1, beta)(SimpleNamespace(handle=0))
                if failure.value.status // 1000 == EXECUTION_FAILED:
                    launched.add(operation.method)
                else:
                    refused.append(f"{failure.value}, for {call}")
    return launched, refused


@pytest.fixture
def ask_cudnn(monkeypatch):
    need_cuda_wheels()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        yield lambda most_samples: process.submit(verdicts, most_samples).result()


@pytest.mark.long
def test_every_call_gets_as_far_as_its_launch(ask_cudnn):
    launched, refused = ask_cudnn(LegacyCalls._most_samples)
    assert not refused
    assert launched == {
        "cudnnAddTensor",
        "cudnnTransformTensor",
        "cudnnOpTensor",
        "cudnnReduceTensor",
    } | {name for name in cudnn.TABLE.calls if "Forward" in name or "Backward" in name}


@pytest.mark.long
def test_a_planted_wrong_limit_is_caught(ask_cudnn):
    refused = ask_cudnn(MANY)[1]
    assert any("Inference failed: CUDNN_STATUS_NOT_SUPPORTED" in each for each in refused)
