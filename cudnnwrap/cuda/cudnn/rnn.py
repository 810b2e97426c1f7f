"""Recurrent networks on cuDNN's v8 calls.

Whether cuDNN takes a network depends on the problem alone, since all three calls must agree on the
form of the reserve. What it does not take runs as the call's schedule.
"""

import ctypes
from collections.abc import Iterator
from typing import Any

from cudnnwrap.base.descriptors import ALIGNMENT, TensorDescriptor, dense
from cudnnwrap.base.enums import DataType, MathType, RNNMode
from cudnnwrap.base.errors import LibraryError
from cudnnwrap.cuda.bindings.cudnn_adv import (
    CudnnDirectionMode,
    CudnnForwardMode,
    CudnnMathType,
    CudnnRNNAlgo,
    CudnnRNNBiasMode,
    CudnnRNNDataLayout,
    CudnnRNNInputMode,
    CudnnRNNMode,
    CudnnRNNPaddedIO,
    CudnnWgradMode,
)
from cudnnwrap.cuda.bindings.library import Library
from cudnnwrap.cuda.cudnn.descriptor import DATA_TYPES
from cudnnwrap.cuda.cudnn.legacy.base import AdvancedBase, LegacyCall, ints
from cudnnwrap.cuda.cudnn.legacy.dropout import LARGEST_DROPOUT, DropoutCalls
from cudnnwrap.cuda.ownership import NativeObject
from cudnnwrap.library.calls.rnn.calls import RNNBackwardData, RNNCall, RNNForward
from cudnnwrap.library.calls.rnn.descriptor import GATES
from cudnnwrap.library.calls.rnn.problem import TIME_MAJOR, RNNProblem
from cudnnwrap.library.dispatch import implements
from cudnnwrap.library.operation import Operation
from cudnnwrap.runtime.buffer import Buffer
from cudnnwrap.runtime.runtime import Runtime

_MODES = {
    RNNMode.RELU: CudnnRNNMode.RNN_RELU,
    RNNMode.TANH: CudnnRNNMode.RNN_TANH,
    RNNMode.LSTM: CudnnRNNMode.LSTM,
    RNNMode.GRU: CudnnRNNMode.GRU,
}
_MOST_STEPS = 65535
_FIRST_WITH_BFLOAT16 = 80
"""A compute capability."""


class RNNCalls(AdvancedBase):
    def __init__(
        self,
        runtime: Runtime,
        core: Library,
        handle: NativeObject,
        dropout_calls: DropoutCalls,
        capability: int,
    ) -> None:
        super().__init__(runtime, core, handle)
        self._dropout_calls, self._capability = dropout_calls, capability

    def _takes(self, problem: RNNProblem) -> bool:
        """cuDNN needs the lengths on the host, and does not define an empty sequence's state."""
        rnn, x, lengths = problem.rnn, problem.x, problem.lengths
        if isinstance(lengths, TensorDescriptor) or (lengths and 0 in lengths):
            return False
        if x.dtype is DataType.BFLOAT16 and self._capability < _FIRST_WITH_BFLOAT16:
            return False
        gates = x.shape[0] * x.shape[1] * rnn.directions * len(GATES[rnn.mode]) * rnn.hidden_size
        fits = x.shape[0] <= _MOST_STEPS and max(x.size, gates, problem.w.size) < 1 << 31
        return fits and x.alignment == ALIGNMENT and problem.dropout < LARGEST_DROPOUT

    @implements(RNNCall)
    def _rnn(self, call: RNNCall) -> Iterator[Operation]:
        problem = call.problem
        if not self._takes(problem):
            return
        dropout, states = self._dropout(problem.dropout)
        rnn = self._network(problem, dropout)
        x, y = (self._sequences(problem, each) for each in (problem.x, problem.y))
        tensors = {k: self._tensor(d, least_axes=3) for k, d in problem.states("{}").items()}
        h, c = tensors["h"], tensors.get("c")
        mode = CudnnForwardMode.TRAINING if problem.training else CudnnForwardMode.INFERENCE
        workspace, reserve = ctypes.c_size_t(), ctypes.c_size_t()
        self.library.cudnnGetRNNTempSpaceSizes(self.handle, rnn, mode, x, workspace, reserve)
        # The lengths on the device are a null pointer, since cuDNN copies those of the descriptor.
        arguments: list[Any]
        if isinstance(call, RNNForward):
            function, space, result = "cudnnRNNForward", "w", "y"
            arguments = [mode, None, x, "x", y, "y", h, "hx", "hy", c, "cx", "cy"]
        elif isinstance(call, RNNBackwardData):
            function, space, result = "cudnnRNNBackwardData_v8", "w", "dx"
            arguments = [None, y, "y", "dy", x, "dx", h, "hx", "dhy", "dhx", c, "cx", "dcy", "dcx"]
        else:
            function, space, result = "cudnnRNNBackwardWeights_v8", "dw", "dw"
            arguments = [CudnnWgradMode.ADD, None, x, "x", h, "hx", y, "y"]
        arguments += problem.w.nbytes, space, workspace.value, "workspace", reserve.value, "reserve"
        # cuDNN can only add to dw, and need not write all padding.
        cleared = [result] if result == "dw" or problem.lengths else []
        operation = LegacyCall(
            self,
            call,
            function,
            rnn,
            *arguments,
            library=self.library,
            cleared=cleared,
            parts=dropout,
        )
        operation.workspace_size, operation.state = workspace.value, states
        if problem.training:
            operands = call.operands | {"reserve": dense((reserve.value,), DataType.UINT8)}
            operation.describe(call.name, operands, call.outputs)
        yield operation

    def _dropout(self, p: float) -> tuple[NativeObject, Buffer | None]:
        """A descriptor, and the generator's states if it draws."""
        if p:
            return self._dropout_calls.dropout_descriptor(p)
        dropout = self._descriptor("Dropout")
        self.core.cudnnSetDropoutDescriptor(dropout, self.handle, 0, None, 0, 0)
        return dropout, None

    def _network(self, problem: RNNProblem, dropout: NativeObject) -> NativeObject:
        rnn, dtype, network = problem.rnn, problem.x.dtype, self._descriptor("RNN", self.library)
        self.library.cudnnSetRNNDescriptor_v8(
            network,
            CudnnRNNAlgo.STANDARD,
            _MODES[rnn.mode],
            CudnnRNNBiasMode.DOUBLE_BIAS if rnn.bias else CudnnRNNBiasMode.NO_BIAS,
            CudnnDirectionMode(rnn.bidirectional),
            CudnnRNNInputMode.LINEAR_INPUT,
            *(DATA_TYPES[dtype], DATA_TYPES[dtype.widened], self._math(dtype)),
            *(rnn.input_size, rnn.hidden_size, rnn.state_size, rnn.num_layers),
            dropout,
            CudnnRNNPaddedIO(_layout(problem) is not CudnnRNNDataLayout.SEQ_MAJOR_PACKED),
        )
        self.library.cudnnGetRNNWeightSpaceSize(self.handle, network, size := ctypes.c_size_t())
        if size.value != problem.w.nbytes:
            raise LibraryError(
                f"this version of cuDNN lays the weights of {rnn} out in {size.value} bytes, and "
                f"not in {problem.w.nbytes}; give the lengths as a descriptor to do without it"
            )
        return network

    def _math(self, dtype: DataType) -> CudnnMathType:
        """cuDNN's default allows TF32."""
        if dtype.is_half:
            return CudnnMathType.TENSOR_OP_MATH
        exact = dtype is DataType.FLOAT32 and self.runtime.options.math is not MathType.TF32
        return CudnnMathType.FMA_MATH if exact else CudnnMathType.DEFAULT_MATH

    def _sequences(self, problem: RNNProblem, layout: TensorDescriptor) -> NativeObject:
        assert not isinstance(problem.lengths, TensorDescriptor)
        data, (steps, batch, _) = self._descriptor("RNNData", self.library), layout.shape
        lengths = ints(problem.lengths or [steps] * batch)
        padding = ctypes.byref(ctypes.c_double(0)) if problem.lengths else None  # 0 in any type
        self.library.cudnnSetRNNDataDescriptor(
            data, DATA_TYPES[layout.dtype], _layout(problem), *layout.shape, lengths, padding
        )
        return data


def _layout(problem: RNNProblem) -> CudnnRNNDataLayout:
    """Whole sequences in time-major order are packed already, which saves cuDNN a copy."""
    if not problem.x.is_dense_in(TIME_MAJOR):
        return CudnnRNNDataLayout.BATCH_MAJOR_UNPACKED
    if problem.lengths:
        return CudnnRNNDataLayout.SEQ_MAJOR_UNPACKED
    return CudnnRNNDataLayout.SEQ_MAJOR_PACKED
