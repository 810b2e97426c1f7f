"""A kernel of your own: in Python for every device, and in CUDA C for a GPU."""

import numpy as np

import cudnnwrap as cw

SOURCE = """
extern "C" __global__ void shrink(const float* x, float* y, float by, int count) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) y[i] = x[i] > by ? x[i] - by : x[i] < -by ? x[i] + by : 0;
}
"""


def shrink(x):
    return cw.where(x > 0.5, x - 0.5, cw.where(x < -0.5, x + 0.5, 0))


values = np.linspace(-1, 1, 9)

with cw.Handler() as h:
    x = cw.TensorDescriptor(values.shape)
    x_buf, y_buf = h.buffer(values, x), h.allocate(x.nbytes)

    h.kernels.elementwise(shrink, x)(x_buf, y_buf)
    print("From Python:", result := y_buf.read(x))
    assert result.tolist() == [-0.5, -0.25, 0, 0, 0, 0, 0, 0.25, 0.5]

    if h.info.cuda_c:
        kernel = h.kernels.raw(SOURCE, "shrink", [x, x, cw.DataType.FLOAT32, cw.DataType.INT32])
        y_buf.fill(0)
        kernel(x_buf, y_buf, 0.5, x.size, grid=1, block=32)
        print("From CUDA C:", y_buf.read(x))
        assert y_buf.read(x).tolist() == result.tolist()
