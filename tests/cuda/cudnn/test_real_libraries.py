"""The real cuDNN judges the product's descriptors, and plans its convolutions for an H100."""

import dataclasses

import pytest

import cudnnwrap as cw
from cudnnwrap.library.calls.convolution import Convolution, Direction
from cudnnwrap.library.request import AlgorithmRequest

Note = cw.NumericalNote
LAST = cw.TensorFormat.NHWC


def problem(direction, dtype, x=(128, 32, 14, 14), w=(64, 32, 3, 3)):
    layouts = cw.TensorDescriptor(x, dtype, LAST), cw.FilterDescriptor(w, dtype, LAST)
    return Convolution.checked(direction, cw.ConvolutionDescriptor(padding=1), *layouts, None)


def notes(h, convolution):
    return h.cudnn.convolution(convolution, AlgorithmRequest()).algorithm.notes


@pytest.mark.parametrize("direction", Direction)
def test_engines_follow_the_handlers_options(fake_gpu, direction):
    single, half = (problem(direction, cw.DataType[name]) for name in ("FLOAT32", "BFLOAT16"))
    with cw.Handler("cuda") as h:
        assert Note.TENSOR_CORE in notes(h, half) - notes(h, single)
        first_layer = problem(direction, cw.DataType.BFLOAT16, (128, 1, 28, 28), (32, 1, 3, 3))
        assert h.cudnn.convolution(first_layer, AlgorithmRequest()).algorithm.name.startswith(
            "engine "
        )
    with cw.Handler("cuda", math=cw.MathType.TF32) as h:
        assert Note.TENSOR_CORE in notes(h, single)
    with cw.Handler("cuda", deterministic=True) as h:
        assert Note.NONDETERMINISTIC not in notes(h, single) | notes(h, half)


def test_a_planted_wrong_shape_is_caught_in_cudnns_words(fake_gpu):
    right = problem(Direction.FORWARD, cw.DataType.FLOAT32)
    wrong = dataclasses.replace(right, y=cw.TensorDescriptor((128, 64, 13, 14), format=LAST))
    with (
        cw.Handler("cuda") as h,
        pytest.raises(cw.LibraryError, match=r"CUDNN_STATUS_BAD_PARAM\S* .+"),
    ):
        h.cudnn.convolution(wrong, AlgorithmRequest())


def test_device_properties_can_be_dumped(fake_gpu):
    with cw.Handler("cuda") as h:
        assert '"multiProcessorCount":132' in h.cudnn.device_properties().replace(" ", "")
