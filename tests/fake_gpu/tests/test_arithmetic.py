"""Mistakes that are planted in the product's calls of cuDNN and cuBLASLt, and must be caught."""

import pytest

import cudnnwrap as cw
from cudnnwrap.cuda.cublas import matmul
from cudnnwrap.cuda.cudnn.legacy import arithmetic, spatial_transformer

X = cw.TensorDescriptor((2, 3, 4, 4))


def test_overwriting_b_alone_is_caught(fake_gpu, monkeypatch):
    monkeypatch.delattr(arithmetic._OpTensor, "task")
    with cw.Handler("cuda") as h, pytest.raises(cw.LibraryError):
        a, b = h.allocate(X.nbytes), h.allocate(X.nbytes)
        h.cudnn.op_tensor(cw.OpTensorOp.ADD, X, X)(a, b, b)
    assert "B is C, and A is not" in str(fake_gpu.violations.pop())


def test_too_many_sampled_channels_are_caught(fake_gpu, monkeypatch):
    monkeypatch.setattr(spatial_transformer, "_MOST_SAMPLED_CHANNELS", 2000)
    problem = cw.SpatialTransformerDescriptor((2, 2)), cw.TensorDescriptor((1, 1025, 2, 2))
    with cw.Handler("cuda") as h, pytest.raises(cw.LibraryError):
        backward = h.cudnn.spatial_tf_sampler_backward(*problem)
        backward(*(h.allocate(each.nbytes) for each in backward.operands.values()))
    assert "1025 channels" in str(fake_gpu.violations.pop())


def test_a_wrong_length_of_auxs_rows_is_caught(fake_gpu, monkeypatch):
    monkeypatch.setattr(matmul, "_AUX_MULTIPLE", 4)
    square = cw.TensorDescriptor((4, 4))
    with cw.Handler("cuda") as h:
        h.cublas.matmul_activation_backward(square, square, cw.ActivationMode.GELU_TANH)
    assert "aux has a leading dimension of 4" in str(fake_gpu.violations.pop())
