"""cuDNN's CTC loss, for those who ask for it by name.

cuDNN checks neither lengths nor labels, leaves the gradient of the padding unwritten, and gives a
loss of 0 to labels that have no alignment, or are empty. So kernels before it replace each such
sequence by a harmless one, and kernels after it write the results that the generated loss has.
"""

import ctypes
import math
from collections.abc import Iterator
from dataclasses import dataclass

from cudnnwrap.base.descriptors import ALIGNMENT, TensorDescriptor, dense
from cudnnwrap.base.enums import DataType
from cudnnwrap.cuda.bindings.cudnn_adv import (
    CudnnCTCGradMode,
    CudnnCTCLossAlgo,
    CudnnLossNormalizationMode,
)
from cudnnwrap.cuda.cudnn.descriptor import DATA_TYPES
from cudnnwrap.cuda.cudnn.legacy.base import AdvancedBase, LegacyCall
from cudnnwrap.ir.expr.operand import apply, where
from cudnnwrap.library.calls.call import CallSpec, Operands
from cudnnwrap.library.calls.ctc import CUDNN_CTC, CTCLoss, log_sum_exp
from cudnnwrap.library.calls.kernels import ScatterCall
from cudnnwrap.library.calls.loops import LoopBuilder
from cudnnwrap.library.calls.rnn.problem import TIME_MAJOR
from cudnnwrap.library.calls.schedule import ScheduleBuilder
from cudnnwrap.library.dispatch import implements
from cudnnwrap.library.operation import Operation

_MOST_LABELS = 255


@dataclass(frozen=True)
class UncheckedCTC(CallSpec):
    """The native call. The labels of each sequence follow those of the one before."""

    x: TensorDescriptor
    most_labels: int

    name = "ctc_loss"
    outputs = 2

    @property
    def operands(self) -> Operands:
        batch = self.x.shape[1]
        return {
            "x": self.x,
            "labels": dense((batch * self.most_labels,), DataType.INT32),
            **dict.fromkeys(("label_lengths", "input_lengths"), dense((batch,), DataType.INT32)),
            "loss": dense((batch,), self.x.dtype),
            "dx": self.x,
        }


class CTCCalls(AdvancedBase):
    @implements(UncheckedCTC)
    def _ctc(self, call: UncheckedCTC) -> Iterator[Operation]:
        x = self._tensor(dense(call.x.shape, call.x.dtype), least_axes=3)
        ctc = self._descriptor("CTCLoss", self.library)
        self.library.cudnnSetCTCLossDescriptor_v9(
            ctc,
            DATA_TYPES[call.x.dtype],
            CudnnLossNormalizationMode.SOFTMAX,
            CudnnCTCGradMode.ZERO_OOB_GRADIENTS,
            _MOST_LABELS,
        )
        problem, size = (CudnnCTCLossAlgo.DETERMINISTIC, ctc, x), ctypes.c_size_t()
        self.library.cudnnGetCTCLossWorkspaceSize_v8(self.handle, *problem, x, size)
        buffers = "x", "labels", "label_lengths", "input_lengths", "loss", x, "dx"
        arguments = *problem, *buffers, size.value, "workspace"
        operation = LegacyCall(self, call, CUDNN_CTC, *arguments, library=self.library)
        operation.workspace_size = size.value
        yield operation


def cudnn_takes(call: CTCLoss) -> bool:
    x, settings = call.x, call.settings
    usable = x.is_dense_in(TIME_MAJOR) and x.alignment == ALIGNMENT and not x.dtype.is_half
    fits = x.size < 1 << 31 and x.shape[2] > 1 and call.labels.shape[1] <= _MOST_LABELS
    return usable and fits and settings.from_logits and settings.blank == 0


def around_cudnn(call: CTCLoss, s: ScheduleBuilder) -> None:
    """Write the schedule."""
    native = UncheckedCTC(call.x, call.labels.shape[1])
    given, sizes = s.places, call.measure(s)
    own = {
        name: given[name] if name == "x" else s.workspace.reserve(layout.shape, layout.dtype)
        for name, layout in native.operands.items()
    }
    shape, batch = call.labels.shape, call.labels.shape[:1]
    aligns = s.workspace.reserve(batch, DataType.BOOL)
    lengths = {name: own[name] for name in ("label_lengths", "input_lengths")}
    s.kernel(
        _safe_lengths, shape, {"labels": given["labels"], **sizes}, {**lengths, "aligns": aligns}
    )

    starts = s.workspace.reserve(batch, DataType.INT32)
    s.kernel(_starts, batch * 2, {"label_lengths": own["label_lengths"]}, {"starts": starts})
    targets, values = (s.workspace.reserve(shape, DataType.INT32) for _ in range(2))
    reads = {"labels": given["labels"], "aligns": aligns, "starts": starts, **lengths}
    s.kernel(_place_labels, shape, reads, {"targets": targets, "values": values})
    column = dense((call.labels.size, 1), DataType.INT32)
    s.call(ScatterCall("sum", column, column.size, DataType.INT32), targets, values, own["labels"])

    s.call(native, *own.values())
    log_sum = s.workspace.reserve(call.x.shape[:2], DataType.FLOAT64)
    s.kernel(log_sum_exp, call.x.shape, {"x": given["x"]}, {"log_sum": log_sum})
    known = {"aligns": aligns, "x": given["x"], "log_sum": log_sum, **sizes}
    infinity = 0.0 if call.settings.zero_infinity else math.inf
    reads = {**known, "raw": own["loss"]}
    s.kernel(_loss, call.x.shape[1::-1], reads, {"loss": given["loss"]}, infinity)
    if call.gradient:
        s.kernel(_gradient, call.x.shape, {**known, "raw": own["dx"]}, {"dx": given["dx"]})


def _safe_lengths(loop: LoopBuilder, operands: Operands) -> None:
    """A label that repeats the one before needs one more step, for a blank between them."""
    sequence, number = loop.index
    count, steps = loop.load("count"), loop.load("steps")
    before = loop.load("labels", (sequence, apply("maximum", number - 1, 0)))
    repeats = (number > 0) & (number < count) & apply("equal", loop.load("labels"), before)
    needed = count + repeats.astype(DataType.INT32).reduce("sum", loop.axes([1]))
    aligns = (count > 0) & (needed <= steps)
    loop.store("aligns", aligns)
    loop.store("label_lengths", where(aligns, count, 1))
    loop.store("input_lengths", where(aligns, steps, 1))


def _starts(loop: LoopBuilder, operands: Operands) -> None:
    sequence, other = loop.index
    earlier = where(other < sequence, loop.load("label_lengths", (other,)), 0)
    loop.store("starts", earlier.reduce("sum", loop.axes([1])))


def _place_labels(loop: LoopBuilder, operands: Operands) -> None:
    number = loop.index[1]
    exists = number < loop.load("label_lengths")
    loop.store("targets", where(exists, loop.load("starts") + number, -1))
    loop.store("values", where(loop.load("aligns"), loop.load("labels"), 1))


def _loss(loop: LoopBuilder, operands: Operands, infinity: float) -> None:
    """An empty row of labels has one alignment, of blanks alone."""
    sequence, step = loop.index
    blank = loop.load("x", (step, sequence, step * 0)).astype(DataType.FLOAT64)
    cost = where(step < loop.load("steps"), loop.load("log_sum", (step, sequence)) - blank, 0)
    blanks = cost.reduce("sum", loop.axes([1])).astype(operands["raw"].dtype)
    loss = where(loop.load("count") > 0, infinity, blanks)
    loss = where(loop.load("aligns"), loop.load("raw"), loss)
    loop.store("loss", where(loop.load("valid"), loss, math.nan))


def _gradient(loop: LoopBuilder, operands: Operands) -> None:
    step, sequence, symbol = loop.index
    aligns, count, steps, valid = (
        loop.load(name, (sequence,)) for name in ("aligns", "count", "steps", "valid")
    )
    log_sum, dtype = loop.load("log_sum", (step, sequence)), operands["raw"].dtype
    probability = apply("exp", (loop.load("x").astype(DataType.FLOAT64) - log_sum).astype(dtype))
    blanks = probability - apply("equal", symbol, 0).astype(dtype)
    dx = where(aligns, loop.load("raw"), where(count > 0, 0, blanks))
    loop.store("dx", where(valid, where(step < steps, dx, 0), math.nan))
