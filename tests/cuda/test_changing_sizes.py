"""What a stream of new sizes costs on the fake GPU, in compiles and in timed algorithms."""

from unittest import mock

import numpy as np
import pytest

import cudnnwrap as cw
import layers
from cudnnwrap.cuda.kernels import CudaKernels, _CudaKernel
from cudnnwrap.library.operation import Operation
from tests.cuda.plans import planning_on

WIDTH, HEADS = 32, 4


def dense_network():
    net = layers.Sequential(layers.Linear(WIDTH, 48), layers.ReLU(), layers.Linear(48, 10))
    return net.parameters(), lambda n: cw.cross_entropy(net(inputs(n, WIDTH)), np.zeros(n, int))


def transformer_block():
    linear = [layers.Linear(WIDTH, WIDTH) for _ in range(6)]
    norms = [layers.LayerNorm(WIDTH) for _ in range(2)]

    def loss(n):
        x = inputs(2, n, WIDTH)
        y = norms[0](x)
        q, k, v = (f(y).reshape(2, n, HEADS, -1).transpose(0, 2, 1, 3) for f in linear[:3])
        weights = cw.softmax(q @ k.transpose(0, 1, 3, 2) / 8**0.5, -1)
        x = x + linear[3]((weights @ v).transpose(0, 2, 1, 3).reshape(2, n, WIDTH))
        x = x + linear[5](cw.gelu(linear[4](norms[1](x))))
        return (x * x).mean()

    return [p for layer in linear + norms for p in layer.parameters()], loss


def convolutional_network():
    first, second = layers.Conv2d(3, 8, 3, padding=1), layers.Conv2d(8, 8, 3, padding=1, groups=8)
    norm = layers.BatchNorm2d(8)

    def loss(n):
        x = cw.relu(norm(first(inputs(2, 3, 8 + n % 23, 8 + n // 8))))
        return second(cw.max_pool2d(x, 2)).mean((2, 3)).sum()

    return [p for layer in (first, second, norm) for p in layer.parameters()], loss


def inputs(*shape):
    return cw.tensor(np.zeros(shape, np.float32))


@pytest.mark.parametrize(
    "network",
    [
        dense_network,
        pytest.param(transformer_block, marks=pytest.mark.long),
        pytest.param(convolutional_network, marks=pytest.mark.long),
    ],
)
def test_a_hundred_further_lengths_compile_a_handful_of_kernels(network):
    """Each source that would go to NVRTC is counted. No kernel or product is run."""
    lengths = np.random.default_rng(0).permutation(np.arange(2, 400))[:105].tolist()
    with (
        planning_on("H100"),
        mock.patch.object(_CudaKernel, "task", lambda *arguments: lambda stream: None),
        mock.patch("tests.fake_gpu.matmul.Matmul.prepare", lambda *arguments: lambda: None),
        mock.patch("tests.fake_gpu.cudnn_plan.prepare", lambda *arguments: lambda: None),
        mock.patch("cudnnwrap.cuda.kernels._CompiledSource.module"),
    ):
        parameters, loss = network()
        trainer, counts = layers.Adam(parameters), []
        for n in lengths:
            loss(n).backward()
            trainer.step()
            counts.append(CudaKernels._compile.call_count)
    further = counts[-1] - counts[4]
    assert counts[4] > 5 and further <= 5, counts


@pytest.mark.parametrize("format", [cw.TensorFormat.NCHW, cw.TensorFormat.NHWC])
def test_one_kernel_adds_the_bias_at_all_sizes(format):
    settings, w = (
        cw.ConvolutionDescriptor(groups=8),
        cw.FilterDescriptor((8, 1, 3, 3), format=format),
    )
    with planning_on("H100") as h:
        for n in range(5, 12):
            x = cw.TensorDescriptor((n, 8, 9, n), format=format)
            operation = h.cudnn.convolution_bias_activation(settings, x, w, cw.ActivationMode.RELU)
            assert operation.method.endswith("then a kernel")
        assert CudaKernels._compile.call_count == 1


@pytest.fixture
def timed(monkeypatch, tmp_path):
    """The algorithms that get timed, with empty caches. The second of each call is the fastest."""
    names = []

    def seconds(operation, buffers):
        calls = [each for each, _ in names]
        names.append((repr(operation), operation.method))
        return 0.5 if calls.count(repr(operation)) == 1 else 1

    monkeypatch.setattr("tests.fake_gpu.device.cache_folder", lambda: tmp_path)
    monkeypatch.setattr(Operation, "seconds", seconds)
    return names


def product(h, rows):
    return h.cublas.matmul(cw.TensorDescriptor((rows, 64)), cw.TensorDescriptor((64, 32)))


def convolution(h, width, channels=8):
    half, nhwc = cw.DataType.FLOAT16, cw.TensorFormat.NHWC
    x = cw.TensorDescriptor((2, channels, 8, width), half, nhwc)
    w = cw.FilterDescriptor((16, channels, 3, 3), half, nhwc)
    return h.cudnn.convolution_forward(cw.ConvolutionDescriptor(padding=1), x, w)


@pytest.mark.parametrize("prepare", [product, convolution])
def test_two_sizes_are_timed_for_each_power_of_two(timed, prepare):
    with planning_on("H100") as h:
        chosen = {n: h.fastest(prepare(h, n)).method for n in [*range(17, 25), 33, 40, 64]}
        assert len({call for call, _ in timed}) == 4
        assert chosen[17] == timed[1][1] != prepare(h, 17).method
        assert chosen[19] in (chosen[17], chosen[18])


def test_other_filters_are_timed_for_themselves(timed):
    with planning_on("H100") as h:
        for channels in (40, 48, 56):
            h.fastest(convolution(h, 20, channels))
    assert len({call for call, _ in timed}) == 3


@pytest.mark.parametrize("problem", ["not offered", "large workspace"])
def test_a_choice_that_does_not_suit_a_new_size_gives_the_librarys_guess(timed, problem):
    with planning_on("H100") as h:
        assert h.fastest(product(h, 17)).method == h.fastest(product(h, 18)).method
        count, guess = len(timed), product(h, 19)
        offered = [] if problem == "not offered" else [mock.Mock(workspace_size=1 << 40)]
        with mock.patch.object(guess, "alternatives", return_value=offered) as asked:
            assert h.fastest(guess) is guess
        assert asked.call_count == 1 and len(timed) == count


def test_a_deterministic_choice_depends_on_the_call_alone(timed):
    methods = []
    for widths in ([20], [17, 18, 19, 20]):
        with planning_on("H100", deterministic=True) as h:
            methods.append([h.fastest(convolution(h, n)).method for n in widths][-1])
    assert methods[0] == methods[1] and not timed
