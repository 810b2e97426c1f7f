"""The real cuDNN judges the recurrent and CTC calls, and says where each weight is.

With the handle of `test_legacy_calls.py`, a call is either refused or fails for want of a GPU.
"""

import ctypes
import itertools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest

import cudnnwrap as cw
from cudnnwrap.cuda.bindings import cudnn
from cudnnwrap.cuda.bindings.library import Library
from cudnnwrap.cuda.cudnn import ctc, rnn
from cudnnwrap.cuda.cudnn.legacy.dropout import DropoutCalls
from cudnnwrap.library.calls.rnn.calls import RNNBackwardData, RNNBackwardWeights, RNNForward
from cudnnwrap.library.calls.rnn.problem import RNNProblem
from cudnnwrap.library.dispatch import implementations
from tests.cuda.cudnn.test_legacy_calls import EXECUTION_FAILED, handle_of_an_h100
from tests.fake_gpu import FakeGPU, card
from tests.fake_gpu.cudnn_rnn import weight_params
from tests.library.handles.test_rnn import CELLS, SMALL, Network, check
from tests.reference import FLOATS
from tests.tools import need_compiler, need_cuda_wheels

NETWORKS = [
    cw.RNNDescriptor(mode, 3, 7, layers, bias, 0.5, bidirectional, proj_size)
    for (mode, proj_size), layers, bias, bidirectional in itertools.product(
        CELLS, (1, 3), (False, True), (False, True)
    )
]
BUFFERS = [SimpleNamespace(address=n << 40, nbytes=1 << 30) for n in range(1, 14)]


def providers():
    core = Library(cudnn.TABLE)
    core.cudnnSetStream = lambda handle, stream: None
    handle = handle_of_an_h100(core)
    runtime = SimpleNamespace(
        options=SimpleNamespace(math=None), memory=SimpleNamespace(fill=lambda *_: None)
    )
    dropout = DropoutCalls(runtime, core, handle)
    dropout._states = BUFFERS[-1]
    recurrent = rnn.RNNCalls(runtime, core, handle, dropout, 90)

    def ample_sizes(*arguments):  # the real query needs a GPU
        arguments[-2].value = arguments[-1].value = 1 << 30

    recurrent.library.cudnnGetRNNTempSpaceSizes = ample_sizes
    return recurrent, ctc.CTCCalls(runtime, core, handle)


def misplaced_weights(shift):
    """The gates whose offset or shape is not cuDNN's, and how many were compared."""
    calls, wrong, count = providers()[0], [], 0
    real = ctypes.CDLL(calls.core.path)
    for network, dtype in itertools.product(NETWORKS, FLOATS):
        problem = RNNProblem(network, cw.TensorDescriptor((2, 2, 3), dtype), None, False)
        native = calls._network(problem, dropout := calls._dropout(0)[0])
        for name, view in network.parameters(dtype).items():
            kind, side, layer, *reverse = name.split("_")
            pseudo_layer = int(layer[1:]) * network.directions + len(reverse)
            first = {"ih": 0, "hh": len(view.gates), "hr": 8}[side]
            for number, part in enumerate([*map(view.gate, view.gates)] or [view], first):
                theirs = weight_params(real, native.value, pseudo_layer, number)[kind == "bias"]
                count += 1
                if theirs != (part.offset + shift, (*part.descriptor.shape, 1)[:2]):
                    wrong.append((network, name, number))
        dropout.close()
    return wrong, count


def verdicts(most_labels):
    """The functions that got as far as the GPU, and the calls that were refused."""
    ctc._MOST_LABELS = most_labels
    (recurrent, loss), work = providers(), []
    for network, dtype, lengths in itertools.product(NETWORKS, FLOATS, (None, (2, 3, 1))):
        by_batch = cw.TensorDescriptor((3, 4, 3), dtype).transpose(1, 0, 2)
        for x in cw.TensorDescriptor((4, 3, 3), dtype), by_batch:
            problem = RNNProblem(network, x, lengths, True)
            kinds = RNNForward, RNNBackwardData, RNNBackwardWeights
            work += [(recurrent, kind(problem)) for kind in kinds]
            work.append((recurrent, RNNForward(replace(problem, training=False))))
    for shape, dtype in itertools.product([(1, 1, 2), (600, 64, 5000)], FLOATS[2:]):
        work.append((loss, ctc.UncheckedCTC(cw.TensorDescriptor(shape, dtype), most_labels)))
    reached, refused = set(), []
    for provider, call in work:
        with pytest.raises(cw.LibraryError) as failure:
            run(provider, call)
        if failure.value.status // 1000 == EXECUTION_FAILED:
            reached.add(str(failure.value).split()[0])
        else:
            refused.append(f"{failure.value}, for {call}")
    return reached, refused


def run(provider, call):
    (operation,) = implementations(provider, call)
    operation.task(BUFFERS, BUFFERS[-2], 1, 0)(SimpleNamespace(handle=0))


@pytest.fixture(scope="module")
def ask_cudnn():
    need_cuda_wheels()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            yield lambda *call: process.submit(*call).result()


def test_each_weight_is_where_cudnn_has_it(ask_cudnn):
    wrong, count = ask_cudnn(misplaced_weights, 0)
    assert not wrong
    assert len(ask_cudnn(misplaced_weights, 2)[0]) == count > 1000


@pytest.mark.long
def test_every_call_gets_as_far_as_the_gpu(ask_cudnn):
    reached, refused = ask_cudnn(verdicts, ctc._MOST_LABELS)
    assert not refused
    assert reached == {
        *("cudnnRNNForward", "cudnnRNNBackwardData_v8", "cudnnRNNBackwardWeights_v8"),
        "cudnnCTCLoss_v8",
    }
    assert any("NOT_SUPPORTED" in each for each in ask_cudnn(verdicts, ctc._MOST_LABELS + 1)[1])


@pytest.mark.long
def test_a_gpu_without_bfloat16_runs_the_schedule():
    need_compiler()
    need_cuda_wheels()
    with FakeGPU(card=card.CARDS["T4"]).installed() as device, cw.Handler("cuda") as h:
        net = check(h, SMALL, dtype=cw.DataType.BFLOAT16)
    assert [call.algorithm.name for call in net.calls] == ["generated loops"] * 3
    assert not device.violations


@pytest.mark.parametrize("order", [(0, 2), (0, 1, 1)])
def test_the_fake_gpu_catches_calls_out_of_order(order):
    need_compiler()
    need_cuda_wheels()

    def train():
        with cw.Handler("cuda") as h:
            net = Network(h, SMALL, cw.TensorDescriptor((2, 2, 3)))
            for call in net.calls:
                call.handover = None  # or the product would refuse first
            net.run(*(net.calls[number] for number in order))
            net["y"]

    with FakeGPU().installed() as device, pytest.raises(cw.DeviceError):
        train()
    assert "the reserve is not as" in device.violations[0]
