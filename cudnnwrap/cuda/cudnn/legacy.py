"""cuDNN's plain calls: activation, pooling, softmax, batch norm, dropout, LRN, add and transform.

What they lack (bfloat16, 2**31 elements, some modes and layouts) runs as generated loops.
"""

import ctypes
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

from cudnnwrap.base.descriptors import TensorDescriptor, dense
from cudnnwrap.base.enums import BatchNormMode, DataType, MemoryKind, PoolingMode
from cudnnwrap.cuda.bindings import cudnn as native
from cudnnwrap.cuda.bindings.library import Library
from cudnnwrap.cuda.context import scale_of
from cudnnwrap.cuda.cudnn.descriptor import DATA
from cudnnwrap.cuda.ownership import Owned
from cudnnwrap.cuda.stream import CudaStream
from cudnnwrap.library.calls.call import CallSpec
from cudnnwrap.library.composite import CallOperation
from cudnnwrap.library.operation import Operation
from cudnnwrap.runtime.buffer import Buffer, allocate
from cudnnwrap.runtime.runtime import Runtime, Work
from cudnnwrap.runtime.stream import Task

_POOLING = {
    PoolingMode.MAX: native.Pooling.MAX_DETERMINISTIC,
    PoolingMode.AVERAGE_INCLUDE_PADDING: native.Pooling.AVERAGE_COUNT_INCLUDE_PADDING,
    PoolingMode.AVERAGE_EXCLUDE_PADDING: native.Pooling.AVERAGE_COUNT_EXCLUDE_PADDING,
}
_MOST_SAMPLES = 65535
"""Some kernels spread the batch over a grid's second or third axis, and cuDNN refuses more."""

Recipe = tuple[str, list[Any]]
"""A function, and its arguments after the handle. A string stands for alpha, beta or a buffer."""


def _ints(values: Sequence[int]) -> Any:
    return (ctypes.c_int * len(values))(*values)


def _described(layout: Owned, names: str) -> list[Any]:
    """Most calls take each buffer after its descriptor."""
    return [argument for name in names.split() for argument in (layout, name)]


class PlainCalls:
    def __init__(self, runtime: Runtime, library: Library, handle: Owned) -> None:
        self._runtime, self._library, self._handle = runtime, library, handle
        self._seed = 0
        self._states: Buffer | None = None

    def prepare(self, call: CallSpec) -> Operation | None:
        layouts = [layout for name, layout in call.operands if name != "mask"]
        if any(x.dtype not in DATA or x.dtype is DataType.BFLOAT16 for x in layouts):
            return None
        if any(x.nbytes >= x.dtype.itemsize << 31 or x.alignment < 16 for x in layouts):
            return None
        family = (
            call.name.removesuffix("_forward").removesuffix("_backward").removesuffix("_inference")
        )
        if family in ("batch_norm", "lrn") and call["x"].shape[0] > _MOST_SAMPLES:
            return None
        if family == "dropout":
            return self._dropout(call)
        write: Callable[[CallSpec], Recipe | None] | None = getattr(self, f"_{family}", None)
        recipe = write(call) if write else None
        return (
            _PlainCall(self._runtime, call, self._library, self._handle, recipe) if recipe else None
        )

    def _descriptor(self, kind: str) -> Owned:
        create, destroy = (
            getattr(self._library, f"cudnn{verb}{kind}Descriptor") for verb in ("Create", "Destroy")
        )
        return Owned.create(create, destroy)

    def _tensor(self, layout: TensorDescriptor) -> Owned:
        tensor, ones = self._descriptor("Tensor"), (1,) * (4 - layout.ndim)
        shape, strides = _ints(layout.shape + ones), _ints(layout.strides + ones)
        self._library.cudnnSetTensorNdDescriptor(
            tensor, DATA[layout.dtype], len(shape), shape, strides
        )
        return tensor

    def _positions(self, x: TensorDescriptor) -> Owned:
        """For calls to which the spatial axes are all one."""
        return self._tensor(x.like((*x.shape[:2], math.prod(x.shape[2:]), 1)))

    def _elements(self, x: TensorDescriptor) -> Owned:
        return self._tensor(dense((1, 1, 1, x.size), x.dtype))

    def _scaled(
        self, call: CallSpec, function: str, first: list[Any], x: Owned, y: Owned
    ) -> Recipe:
        """The form that activation, pooling and LRN share, forward and backward."""
        if call.name.endswith("forward"):
            return f"{function}Forward", [*first, "alpha", x, "x", "beta", y, "y"]
        return f"{function}Backward", [
            *first,
            "alpha",
            *_described(y, "y dy"),
            x,
            "x",
            "beta",
            x,
            "dx",
        ]

    def _activation(self, call: CallSpec) -> Recipe | None:
        settings, library = call.settings, self._library
        if (mode := native.Activation.__members__.get(settings.mode.name)) is None:
            return None
        activation, nan = self._descriptor("Activation"), native.Nan[f"{settings.nan.name}_NAN"]
        library.cudnnSetActivationDescriptor(activation, mode, nan, settings.coefficient or 0)
        if mode is native.Activation.SWISH:
            library.cudnnSetActivationDescriptorSwishBeta(activation, settings.coefficient)
        x = self._elements(call["x"])
        return self._scaled(call, "cudnnActivation", [activation], x, x)

    def _pooling(self, call: CallSpec) -> Recipe:
        settings, x = call.settings, call["x"]
        sizes = [(slide.taps, slide.padding, slide.stride) for slide in settings.slides(x)]
        extra = int(x.ndim == 3)  # cuDNN wants two spatial axes or more
        sizes += [(1, 0, 1)] * extra
        pooling, nan = self._descriptor("Pooling"), native.Nan[f"{settings.nan.name}_NAN"]
        self._library.cudnnSetPoolingNdDescriptor(
            pooling, _POOLING[settings.mode], nan, len(sizes), *map(_ints, zip(*sizes))
        )
        tensors = [self._tensor(x.like(call[name].shape + (1,) * extra)) for name in "xy"]
        return self._scaled(call, "cudnnPooling", [pooling], *tensors)

    def _lrn(self, call: CallSpec) -> Recipe:
        lrn, x = self._descriptor("LRN"), self._positions(call["x"])
        self._library.cudnnSetLRNDescriptor(lrn, *dataclasses.astuple(call.settings))
        return self._scaled(
            call, "cudnnLRNCrossChannel", [lrn, native.Lrn.CROSS_CHANNEL_DIM1], x, x
        )

    def _softmax(self, call: CallSpec) -> Recipe:
        (mode, algorithm), x = call.settings, self._positions(call["y"])
        first = [native.Softmax[algorithm.name], native.SoftmaxAxes[mode.name], "alpha"]
        if call.name.endswith("forward"):
            return "cudnnSoftmaxForward", [*first, x, "x", "beta", x, "y"]
        return "cudnnSoftmaxBackward", [*first, *_described(x, "y dy"), "beta", x, "dx"]

    def _batch_norm(self, call: CallSpec) -> Recipe:
        settings, layout, weight = call.settings, call["x"], call["weight"]
        x = self._positions(layout)
        if settings.mode is BatchNormMode.PER_ACTIVATION:  # each element of a sample is a channel
            x = self._tensor(dense((layout.shape[0], weight.size), layout.dtype))
        parameters = self._tensor(dense((1, weight.size), weight.dtype))
        first = [native.BatchNorm.SPATIAL, "alpha", "beta"]
        running, saved = (
            ["running_mean", "running_var"],
            [settings.eps, "saved_mean", "saved_inverse"],
        )
        if call.name.endswith("backward"):
            tensors = [*_described(x, "x dy dx"), parameters, "weight", "dweight", "dbias"]
            return "cudnnBatchNormalizationBackward", [*first, "alpha", "beta", *tensors, *saved]
        first += [*_described(x, "x y"), parameters, "weight", "bias"]
        if call.name.endswith("inference"):
            return "cudnnBatchNormalizationForwardInference", [*first, *running, settings.eps]
        return "cudnnBatchNormalizationForwardTraining", [
            *first,
            settings.momentum,
            *running,
            *saved,
        ]

    def _add_tensor(self, call: CallSpec) -> Recipe | None:
        x, y = call["x"], call["y"]
        usual = x.shape == y.shape or x.shape[1:2] == (x.size,)  # all of it, or a bias
        if not (2 <= y.ndim <= 5 and usual and y.format and x.lies_in(y.order)):
            return None
        x_tensor, y_tensor = (self._tensor(y.like(d.shape + (1,) * (4 - d.ndim))) for d in (x, y))
        return "cudnnAddTensor", ["alpha", x_tensor, "x", "beta", y_tensor, "y"]

    def _transform_tensor(self, call: CallSpec) -> Recipe | None:
        x, y = call["x"], call["y"]
        if x.dtype is not y.dtype or not (0 < x.ndim <= 5 and x.is_dense and y.is_dense):
            return None
        x_tensor, y_tensor = (self._tensor(dense(d.shape, d.dtype, d.order)) for d in (x, y))
        return "cudnnTransformTensor", ["alpha", x_tensor, "x", "beta", y_tensor, "y"]

    def _dropout(self, call: CallSpec) -> Operation | None:
        if call.settings.p >= 1 - 1e-7:  # cuDNN would scale by 1 / 0
            return None
        library, size, forward = self._library, ctypes.c_size_t(), call.name.endswith("forward")
        x = self._elements(call["x" if forward else "dx"])
        library.cudnnDropoutGetReserveSpaceSize(x, size)
        mask = dense((size.value,), DataType.UINT8)
        operands = tuple((name, mask if name == "mask" else d) for name, d in call.operands)
        states, dropout = self._random_states(), self._descriptor("Dropout")
        library.cudnnRestoreDropoutDescriptor(
            dropout, self._handle, call.settings.p, states.address, states.nbytes, self._seed
        )
        function, names = (
            ("cudnnDropoutForward", "x y") if forward else ("cudnnDropoutBackward", "dy dx")
        )
        recipe = function, [dropout, *_described(x, names), "mask", mask.nbytes]
        operation = _PlainCall(
            self._runtime,
            dataclasses.replace(call, operands=operands),
            library,
            self._handle,
            recipe,
        )
        operation.state = states
        return operation

    def _random_states(self) -> Buffer:
        """One generator on the device, which all dropout calls share."""
        if self._states is None:
            self._library.cudnnDropoutGetStatesSize(self._handle, size := ctypes.c_size_t())
            states = allocate(self._runtime, size.value, MemoryKind.DEVICE)
            self._restart(states)
            self._states = states
        return self._states

    def _restart(self, states: Buffer) -> None:
        def initialise(stream: CudaStream) -> None:
            self._library.cudnnSetStream(self._handle, stream.handle)
            dropout = self._descriptor("Dropout")
            self._library.cudnnSetDropoutDescriptor(
                dropout, self._handle, 0, states.address, states.nbytes, self._seed
            )

        self._runtime.check_not_capturing("seeding dropout, or preparing the first one,")
        Work(self._runtime, initialise, (), (states.lease,))()

    def seed(self, seed: int) -> None:
        self._seed = seed
        if self._states is not None:
            self._restart(self._states)

    def close(self) -> None:
        self._states = None


class _PlainCall(CallOperation):
    def __init__(
        self, runtime: Runtime, call: CallSpec, library: Library, handle: Owned, recipe: Recipe
    ) -> None:
        super().__init__(runtime, call)
        self._library, self._handle = library, handle
        self.method, self._arguments = recipe

    def task(
        self, buffers: Sequence[Buffer], workspace: Buffer | None, alpha: float, beta: float
    ) -> Task:
        scale = scale_of(self.inputs[0].dtype)
        values: dict[str, Any] = {
            "alpha": ctypes.byref(scale(alpha)),
            "beta": ctypes.byref(scale(beta)),
        }
        values |= {name: buffer.address for name, buffer in zip(self.operands, buffers)}
        arguments = [values[each] if isinstance(each, str) else each for each in self._arguments]
        library, handle = self._library, self._handle
        function = getattr(library, self.method)

        def run(stream: CudaStream) -> None:
            library.cudnnSetStream(handle, stream.handle)
            function(handle, *arguments)

        return run
