"""Recurrent networks and the CTC loss."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import cudnnwrap as cw
from cudnnwrap import DataType, RNNMode
from layers.selftest.case import DETERMINISTIC, FLOATS, TF32, Case, Skipped, Trial
from layers.state import Array

_STEPS, _BATCH = 6, 5
_LENGTHS = 3, 6, 1, 6, 4
_CUDNN_CTC = "cudnnCTCLoss_v8"


def _sequences(t: Trial, shape: Sequence[int], batch_major: bool) -> cw.TensorDescriptor:
    steps, batch, features = shape
    return t.layout((batch, steps, features)).transpose(1, 0, 2) if batch_major else t.layout(shape)


def _train(
    t: Trial,
    problem: Sequence[Any],
    given: Mapping[str, Any],
    captured: bool = False,
    joined: bool = False,
) -> dict[str, Array]:
    """Run all the calls on shared buffers, and return their results, which start as NaN."""
    h = t.h
    backward: list[Any] = [h.cudnn.rnn_backward_data, h.cudnn.rnn_backward_weights]
    calls = [t.use(h.cudnn.rnn_forward(*problem, training=True))]
    calls += [t.use(each(*problem)) for each in ([h.cudnn.rnn_backward] if joined else backward)]
    layouts = {name: layout for call in calls for name, layout in call.operands.items()}
    buffers = {name: h.allocate(layout.nbytes) for name, layout in layouts.items()}
    for name, buffer in buffers.items():
        if name in given:
            buffer.write(np.broadcast_to(given[name], layouts[name].shape), layouts[name])
        else:
            buffer.fill(255)

    def step() -> None:
        for call in calls:
            call(*(buffers[name] for name in call.operands))

    if captured:
        with h.capture() as graph:
            step()
        graph.replay()
        graph.replay()
    else:
        step()
    return {k: buffers[k].read(d) for k, d in layouts.items() if k not in (*given, "reserve")}


def rnn(
    t: Trial,
    mode: RNNMode = RNNMode.LSTM,
    lengths: Sequence[int] | None = None,
    in_buffer: bool = False,
    batch_major: bool = False,
    captured: bool = False,
    joined: bool = False,
    shape: tuple[int, int, int] = (_STEPS, _BATCH, 7),
    edge: float | None = None,
    **settings: Any,
) -> None:
    """The padding of x and dy is NaN. An `edge` value is put in two sequences of x."""
    network = cw.RNNDescriptor(mode, shape[2], **{"hidden_size": 10, "num_layers": 2, **settings})
    described = cw.TensorDescriptor(shape[1:2], DataType.INT32) if in_buffer else lengths
    problem = network, _sequences(t, shape, batch_major), described
    inference = t.h.cudnn.rnn_forward(*problem)
    given: dict[str, Any] = {}
    for name, layout in inference.operands.items():
        std = network.hidden_size**-0.5 if name == "w" else 1
        role = f"d{name}" if name.endswith("y") else name
        given[role] = lengths if name == "lengths" else t.sample(layout.shape, std)
    for sequence, length in enumerate(lengths or ()):
        given["x"][length:, sequence] = given["dy"][length:, sequence] = np.nan
    if edge is not None:
        given["x"][2, 1, 0], given["x"][3, 2, 1] = edge, -edge
    # cuDNN rounds a half type's gates and states at each step.
    tolerance = t.tolerance() * (3 if t.tolerance() > 1e-3 else 1)
    t.call(inference, *list(given.values())[: len(inference.inputs)], tolerance=tolerance)
    if edge is None:
        for name, result in _train(t, problem, given, captured, joined).items():
            t.check(f"training {name}", result, tolerance=tolerance)


def rnn_dropout(t: Trial, in_buffer: bool = False) -> None:
    """Two layers that pass their input on, so that y is the dropout of x, plus a bias of 1.

    Without that bias ReLU would meet 0, where cuDNN's slope is 1 and ours is 0.
    """
    size, shape = 32, (_STEPS, 16, 32)
    network = cw.RNNDescriptor(RNNMode.RELU, size, size, num_layers=2, dropout=0.75)
    lengths = cw.TensorDescriptor(shape[1:2], DataType.INT32) if in_buffer else None
    problem, dy = (network, t.layout(shape), lengths), t.sample(shape)
    matrices = np.ravel([np.eye(size), np.zeros((size, size))] * 2)
    w = np.concatenate([matrices, np.repeat([0, 0, 1, 0], size)])
    given = {"x": 1, "hx": 0, "w": w, "lengths": _STEPS, "dy": dy, "dhy": 0}
    t.h.cudnn.seed(5)
    first, second = _train(t, problem, given), _train(t, problem, given)
    t.h.cudnn.seed(5)
    replayed, kept = _train(t, problem, given, captured=True), first["y"] > 1
    t.check("the share that is kept", kept.mean(), 0.25, 0.2)
    t.check("y", first["y"], 4.0 * kept + 1)
    t.check("dx", first["dx"], 4 * kept * dy)
    dw = np.einsum("tni,tnj->ij", dy.astype(float), 4.0 * kept)
    t.check("dw of the second layer", first["dw"][: matrices.size].reshape(4, size, size)[2], dw)
    t.check("each step has its own mask", (kept[0] != kept[1]).any(), True, 0)
    t.check("each call has its own mask", (second["y"] != first["y"]).any(), True, 0)
    t.check("a graph's second replay", replayed["y"], second["y"], 0)


def ctc(
    t: Trial,
    algorithm: str | None = None,
    shape: tuple[int, int, int] = (20, 6, 9),
    counts: Sequence[int] = (5, 3, 5, 1, 4, 2),
    steps: Sequence[int] = (20, 12, 17, 1, 20, 9),
    std: float = 1.0,
    batch_major: bool = False,
    gradient: bool = True,
    **settings: Any,
) -> None:
    """The first two labels of each row are equal, and what follows a row is out of range."""
    if algorithm and not (t.is_reference or t.h.info.cuda_c):
        raise Skipped("cuDNN needs a GPU")
    descriptor, x = cw.CTCLossDescriptor(**settings), t.sample(shape, std)
    labels = np.random.default_rng(0).integers(1, shape[2], (shape[1], max(counts)))
    labels = (labels + descriptor.blank) % shape[2]
    labels[:, 1] = labels[:, 0]
    for sequence, (count, length) in enumerate(zip(counts, steps)):
        labels[sequence, max(count, 0) :], x[length:, sequence] = -7, np.nan
    if std > 1:
        x[::3, :, 1] = -np.inf
    operation = t.h.cudnn.ctc_loss(
        descriptor,
        _sequences(t, shape, batch_major),
        cw.TensorDescriptor(labels.shape, DataType.INT32),
        gradient=gradient,
        algorithm=None if t.is_reference else algorithm,
    )
    # cuDNN adds the logarithms up in the data's own type.
    tolerance = t.tolerance() * (10 if algorithm else 1)
    t.call(operation, x, labels, counts, steps, tolerance=tolerance)


_EVERYTHING: dict[str, Any] = {"bidirectional": True, "lengths": _LENGTHS}
_CTC_EDGES: dict[str, dict[str, Any]] = {
    "empty labels": {"counts": (0, 3, 0, 0, 4, 2), "steps": (20, 12, 7, 0, 20, 9)},
    "no alignment": {"counts": (5, 2, 5, 1, 4, 2), "steps": (20, 2, 3, 0, 20, 3)},
    "lengths out of range": {"counts": (5, -1, 5, 1, 4, 2), "steps": (20, 12, 21, 1, 20, 9)},
    "no gradient": {"gradient": False, "zero_infinity": True, "steps": (20, 2, 17, 1, 20, 9)},
}
CASES = [
    *(
        Case(f"rnn {mode.name} both ways, lengths", rnn, mode=mode, **_EVERYTHING)
        for mode in RNNMode
    ),
    *(Case(f"rnn {mode.name} no bias", rnn, mode=mode, bias=False) for mode in RNNMode),
    *(Case(f"rnn {m.name}", rnn, dtype, mode=m) for m in list(RNNMode)[1:] for dtype in FLOATS),
    *(Case("rnn projection", rnn, dtype, proj_size=3, **_EVERYTHING) for dtype in FLOATS),
    Case("rnn projection one way", rnn, proj_size=4),
    Case("rnn batch-major", rnn, batch_major=True),
    Case("rnn batch-major, lengths", rnn, batch_major=True, **_EVERYTHING),
    Case("rnn all lengths short", rnn, bidirectional=True, lengths=(2, 4, 1, 4, 3)),
    Case("rnn an empty sequence", rnn, bidirectional=True, lengths=(2, 0, 6, 4, 3)),
    Case("rnn one step of one", rnn, shape=(1, 1, 1), num_layers=1),
    Case("rnn wide", rnn, shape=(4, 9, 64), hidden_size=128),
    Case("rnn wide", rnn, DataType.FLOAT16, shape=(4, 8, 64), hidden_size=128),
    Case("rnn TF32", rnn, handler=TF32, shape=(4, 8, 16), hidden_size=32),
    Case("rnn deterministic", rnn, handler=DETERMINISTIC, **_EVERYTHING),
    Case("rnn captured", rnn, captured=True, **_EVERYTHING),
    Case("rnn one backward call", rnn, joined=True),
    Case("rnn one backward call, captured", rnn, joined=True, captured=True, **_EVERYTHING),
    *(
        Case(f"rnn {mode.name} lengths in a buffer", rnn, mode=mode, in_buffer=True, **_EVERYTHING)
        for mode in (RNNMode.LSTM, RNNMode.GRU)
    ),
    *(Case(f"rnn {mode.name} keeps NaN", rnn, mode=mode, edge=np.nan) for mode in RNNMode),
    *(
        Case(f"rnn {mode.name} saturates", rnn, mode=mode, edge=np.inf)
        for mode in list(RNNMode)[1:]
    ),
    *(Case("rnn dropout", rnn_dropout, dtype) for dtype in (DataType.FLOAT16, DataType.FLOAT32)),
    Case("rnn dropout, lengths in a buffer", rnn_dropout, in_buffer=True),
    *(Case("ctc_loss", ctc, dtype) for dtype in reversed(FLOATS)),
    *(Case(f"ctc_loss {name}", ctc, **arguments) for name, arguments in _CTC_EDGES.items()),
    Case(
        "ctc_loss log-probabilities, batch-major", ctc, from_logits=False, blank=4, batch_major=True
    ),
    Case("ctc_loss underflow and -inf", ctc, std=200),
    Case("ctc_loss long", ctc, shape=(400, 2, 30), counts=(300, 140), steps=(400, 333)),
    Case("ctc_loss deterministic", ctc, handler=DETERMINISTIC),
    *(Case("ctc_loss by cuDNN", ctc, dtype, algorithm=_CUDNN_CTC) for dtype in FLOATS[2:]),
    *(
        Case(f"ctc_loss by cuDNN, {name}", ctc, algorithm=_CUDNN_CTC, **arguments)
        for name, arguments in _CTC_EDGES.items()
    ),
]
