"""The same numbers as PyTorch. `make parity` runs these, in an environment that has it."""

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.nn import functional

import cudnnwrap as cw
import layers
from benchmarks.workloads import WORKLOADS
from tests.both_ways import both_ways
from tests.reference import sample
from tests.steps import training_step

pytestmark = pytest.mark.usefixtures("cpu")


def assert_same(ours, theirs, tolerance=1e-6):
    with cw.no_grad():
        np.testing.assert_allclose(np.asarray(ours), theirs.detach(), rtol=0, atol=tolerance)


def twins(name):
    theirs = torch.nn.Sequential(*WORKLOADS[name].build(torch.nn)).double()
    ours = layers.Sequential(*WORKLOADS[name].build(layers)).astype(np.float64)
    ours.load_state_dict({key: value.numpy() for key, value in theirs.state_dict().items()})
    assert list(ours.state_dict()) == list(theirs.state_dict())
    return ours, theirs


@both_ways
@pytest.mark.parametrize(("name", "scheduled"), [("cnn", False), ("vgg", False), ("tiny", True)])
def test_five_adam_steps_in_float64(name, scheduled, run):
    torch.manual_seed(0)
    ours, theirs = twins(name)
    settings = {"lr": 0.001, "weight_decay": 0.1 * scheduled}
    our_trainer = layers.Adam(ours.parameters(), **settings)
    their_trainer = torch.optim.Adam(theirs.parameters(), **settings)
    schedules = [
        kind.OneCycleLR(trainer, 0.05, total_steps=7)
        for kind, trainer in ((layers, our_trainer), (torch.optim.lr_scheduler, their_trainer))
        if scheduled
    ]
    step = run(training_step(ours, our_trainer))

    for number in range(5):
        images, labels = sample((12, *WORKLOADS[name].shape), seed=number), np.arange(12) % 10
        their_trainer.zero_grad()
        loss = functional.cross_entropy(theirs(torch.tensor(images)), torch.tensor(labels))
        loss.backward()
        their_trainer.step()
        assert_same(step(images, labels), loss)
        for schedule in schedules:
            schedule.step()
    for key, value in ours.state_dict().items():
        assert_same(value, theirs.state_dict()[key])
    assert_same(ours.eval()(images), theirs.eval()(torch.tensor(images)))


IMAGES, LABELS, WEIGHTS = (2, 4, 9, 8), np.array([2, 0, 1, 1, 0]), np.array([0.5, 1.0, 3.0])


@pytest.mark.parametrize(
    ("name", "shapes", "options"),
    [
        (
            "conv2d",
            [IMAGES, (6, 2, 3, 2), (6,)],
            {"stride": 2, "padding": 1, "dilation": 2, "groups": 2},
        ),
        ("linear", [(2, 3, 5), (4, 5), (4,)], {}),
        ("max_pool2d", [IMAGES], {"kernel_size": 3, "stride": 2, "padding": 1}),
        ("max_pool2d", [IMAGES], {"kernel_size": 2, "stride": (2, 3), "ceil_mode": True}),
        ("max_pool2d", [IMAGES], {"kernel_size": 2, "padding": 1, "ceil_mode": True}),
        ("max_pool2d", [IMAGES], {"kernel_size": (3, 2), "stride": 1, "dilation": 2}),
        ("relu", [IMAGES], {}),
        ("softmax", [IMAGES], {"dim": 1}),
        ("log_softmax", [IMAGES], {"dim": -1}),
        ("mse_loss", [IMAGES, IMAGES], {"reduction": "sum"}),
        ("l1_loss", [IMAGES, IMAGES], {}),
        ("huber_loss", [IMAGES, IMAGES], {"delta": 0.7, "reduction": "none"}),
        (
            "binary_cross_entropy_with_logits",
            [(5, 3), (5, 3)],
            {"weight": WEIGHTS, "pos_weight": WEIGHTS[::-1]},
        ),
        (
            "cross_entropy",
            [(5, 3)],
            {"target": LABELS, "weight": WEIGHTS, "ignore_index": 1, "label_smoothing": 0.2},
        ),
        ("cross_entropy", [(5, 3)], {"target": LABELS - 101 * (LABELS == 1), "reduction": "none"}),
        ("cross_entropy", [(2, 3, 4), (2, 3, 4)], {"weight": WEIGHTS, "label_smoothing": 0.1}),
        ("cross_entropy", [(3,)], {"target": LABELS[0, ...]}),
        ("nll_loss", [(5, 3)], {"target": LABELS, "weight": WEIGHTS, "ignore_index": 2}),
        ("conv1d", [(4, 9), (2, 4, 3)], {"padding": "same", "dilation": 2}),
        ("conv2d", [IMAGES, (2, 4, 2, 4)], {"padding": "same"}),
        (
            "conv3d",
            [(1, 2, 4, 5, 6), (3, 2, 2, 2, 3), (3,)],
            {"padding": "valid", "stride": (1, 2, 3)},
        ),
        ("conv_transpose1d", [(2, 3, 5), (3, 2, 3)], {"dilation": 3, "output_padding": 2}),
        (
            "conv_transpose2d",
            [IMAGES, (4, 3, 4, 3), (6,)],
            {"stride": 2, "padding": 1, "output_padding": (1, 0), "groups": 2},
        ),
        ("conv_transpose3d", [(2, 2, 3, 2), (2, 1, 2, 2, 2)], {"stride": 3}),
        ("max_pool1d", [(2, 3, 9)], {"kernel_size": 3, "stride": 2}),
        ("max_pool3d", [(2, 5, 4, 6)], {"kernel_size": 2, "padding": 1}),
        ("avg_pool1d", [(3, 10)], {"kernel_size": 3, "ceil_mode": True}),
        *(
            (
                "avg_pool2d",
                [IMAGES],
                {
                    "kernel_size": 3,
                    "stride": 2,
                    "padding": 1,
                    "ceil_mode": ceil,
                    "count_include_pad": pad,
                },
            )
            for ceil in (False, True)
            for pad in (False, True)
        ),
        ("avg_pool3d", [(1, 2, 4, 5, 6)], {"kernel_size": 2, "divisor_override": 3}),
        ("adaptive_avg_pool1d", [(2, 3)], {"output_size": 7}),
        ("adaptive_avg_pool2d", [IMAGES], {"output_size": (4, 3)}),
        ("adaptive_avg_pool3d", [(2, 4, 6, 3)], {"output_size": (1, 2, None)}),
        *(
            ("interpolate", [IMAGES], {**size, **mode})
            for size in (
                {"size": (5, 13)},
                {"size": 1},
                {"scale_factor": 2},
                {"scale_factor": (1.7, 0.6)},
                {"scale_factor": (1.1, 2.12)},
            )
            for mode in ({}, {"mode": "bilinear"}, {"mode": "bilinear", "align_corners": True})
        ),
        ("pixel_shuffle", [IMAGES], {"upscale_factor": 2}),
        ("layer_norm", [IMAGES], {"normalized_shape": (9, 8)}),
        ("group_norm", [IMAGES], {"num_groups": 2, "weight": np.arange(4.0), "bias": np.ones(4)}),
        *(
            (name, [IMAGES], {})
            for name in ("relu6", "leaky_relu", "gelu", "silu", "softplus", "sigmoid")
        ),
        ("elu", [IMAGES], {"alpha": 0.5}),
        ("gelu", [IMAGES], {"approximate": "tanh"}),
        ("softplus", [IMAGES], {"beta": 2, "threshold": 1}),
        ("threshold", [IMAGES], {"threshold": 0.5, "value": -2}),
        ("prelu", [IMAGES, (4,)], {}),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_functions_and_their_gradients(name, shapes, options):
    their_options = {
        k: torch.tensor(x.copy()) if isinstance(x, np.ndarray) else x for k, x in options.items()
    }
    arrays = [sample(shape, seed=n).round(1) for n, shape in enumerate(shapes)]  # ties and zeros
    ours, theirs = (
        list(map(cw.Variable, arrays)),
        [torch.tensor(x, requires_grad=True) for x in arrays],
    )
    y, expected = (
        getattr(cw, name)(*ours, **options),
        getattr(functional, name)(*theirs, **their_options),
    )
    y.backward(sample(y.shape))
    expected.backward(torch.tensor(sample(y.shape)))
    for a, b in [(y, expected), *((a.grad, b.grad) for a, b in zip(ours, theirs))]:
        assert_same(a, b, 1e-10)


@pytest.mark.parametrize(
    "function",
    [
        lambda xp, a, b: xp.exp(a * b) / b - xp.log(a) ** 2,
        lambda xp, a, b: xp.abs(a) * xp.angle(b) + xp.conj(a @ b).sum(0),
        lambda xp, a, b: a.real * xp.sqrt(b) + xp.sin(a).imag + a**b,
    ],
)
def test_complex_gradients(function):
    arrays = [sample((3, 3), seed=n) + 1j * sample((3, 3), seed=n + 5) for n in range(3)]
    ours, theirs = (
        list(map(cw.Variable, arrays[:2])),
        [torch.tensor(x, requires_grad=True) for x in arrays[:2]],
    )
    function(cw, *ours).backward(arrays[2])
    function(torch, *theirs).backward(torch.tensor(arrays[2]))
    for a, b in zip(ours, theirs):
        assert_same(a.grad, b.grad.resolve_conj(), 1e-10)


def test_checkpoints_go_both_ways(tmp_path):
    (ours, theirs), (our_other, their_other) = twins("cnn"), twins("cnn")
    layers.save(tmp_path / "ours", ours)
    their_other.load_state_dict(safetensors.torch.load_file(tmp_path / "ours"))
    safetensors.torch.save_file(theirs.state_dict(), tmp_path / "theirs")
    layers.load(tmp_path / "theirs", our_other)
    assert_same(our_other[0].weight, their_other[0].weight, 0)


@pytest.mark.parametrize("dtype", cw.DataType)
def test_dlpack_both_ways(cpu, dtype):
    layout = cw.TensorDescriptor((2, 3, 4, 5), dtype, cw.TensorFormat.NHWC)
    buffer = cpu.buffer(np.arange(120).reshape(layout.shape) % 2, layout)
    theirs = torch.from_dlpack(buffer.view(layout))
    assert (theirs.data_ptr(), theirs.stride()) == (buffer.address, layout.strides)
    assert str(theirs.dtype) == f"torch.{dtype}" and theirs.sum() == 60
    back = cw.from_dlpack(theirs[1:, :, ::2])
    theirs.fill_(1)
    assert back.dtype is dtype and back.sum().item() == torch.from_dlpack(back).sum() == 30
    with cw.Handler("cpu", allocator=lambda n: torch.empty(n, dtype=torch.uint8)):
        assert (cw.ones(3) * 2).sum().item() == 6


@pytest.mark.parametrize("name", ["Adam", "Adagrad", "Adadelta"])
def test_update_kernels(cpu, name):
    layout, weight = cw.TensorDescriptor((9,), cw.DataType.FLOAT64), torch.zeros(9).double()
    theirs = getattr(torch.optim, name)([weight], lr=0.1)
    update = cpu.kernels.update(cw.TrainMode[name.upper()], layout)
    buffers = [cpu.buffer(np.zeros(d.shape), d) for d in update.operands.values()]
    buffers[1].fill(0.1, layout.dtype)
    for step in range(20):
        weight.grad = torch.tensor(sample((9,), seed=step))
        theirs.step()
        update(cpu.borrow(weight.grad), *buffers[1:])
    assert_same(buffers[2].read(layout), weight, 1e-12)
