"""What the CPU's operations keep, and which of them is chosen as the fastest."""

import tracemalloc

import numpy as np

import cudnnwrap as cw
from tests.cpu.llvm.compare import needs_llvm

pytestmark = needs_llvm


def test_a_new_beta_keeps_no_new_copy_of_the_output(cpu):
    layout = cw.TensorDescriptor((300, 300))
    product = cpu.cublas.matmul(layout, layout)
    a, c = cpu.buffer(np.eye(300), layout), cpu.buffer(np.eye(300), layout)
    product(a, a, c, alpha=0.5, beta=0.5)
    tracemalloc.start()
    try:
        for n in range(1, 17):
            product(a, a, c, alpha=n / 32, beta=1 - n / 32)
        kept = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(c.read(layout), np.eye(300))
    assert kept < layout.nbytes


def test_the_fastest_call_keeps_the_request_and_the_operands(cpu):
    x, w = cw.TensorDescriptor((1, 2, 5, 5)), cw.FilterDescriptor((2, 2, 3, 3))

    def fastest(**request):
        settings = cw.ConvolutionDescriptor(padding=1)
        return cpu.fastest(cpu.cudnn.convolution_forward(settings, x, w, **request))

    assert fastest().method == "compiled"
    assert fastest(algorithm="im2col").method == "im2col"
    limit = fastest(algorithm="im2col").workspace_size
    assert fastest(workspace_limit=limit).workspace_size <= limit
    gemv = cpu.cublas.gemv(cw.TensorDescriptor((5, 3)), cw.TensorDescriptor((3,)))
    assert cpu.fastest(gemv).operands == gemv.operands
