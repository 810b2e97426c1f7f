"""A convolution from raw descriptors, with the fastest algorithm, checked against NumPy."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import cudnnwrap as cw

rng = np.random.default_rng(0)
images, filters = rng.standard_normal((8, 3, 32, 32)), rng.standard_normal((16, 3, 3, 3))

with cw.Handler() as h:
    x = cw.TensorDescriptor(images.shape, cw.DataType.FLOAT32, cw.TensorFormat.NHWC)
    w = cw.FilterDescriptor(filters.shape, cw.DataType.FLOAT32, cw.TensorFormat.NHWC)
    conv = cw.ConvolutionDescriptor(stride=1)

    algorithms = h.cudnn.convolution_forward(conv, x, w, workspace_limit=1 << 28).algorithms(
        timed=True
    )
    best = min(algorithms, key=lambda algorithm: algorithm.seconds)
    print(f"The fastest of {len(algorithms)} on {h.device}: {best}")
    forward = h.cudnn.convolution_forward(conv, x, w, algorithm=best)

    x_buf, w_buf = h.buffer(images, x), h.buffer(filters, w)
    y_buf = h.allocate(forward.output.nbytes)
    forward(x_buf, w_buf, y_buf)  # enqueues the work, and returns at once
    result = y_buf.read(forward.output)  # waits for the result

expected = np.einsum("nchwrs,kcrs->nkhw", sliding_window_view(images, (3, 3), (2, 3)), filters)
np.testing.assert_allclose(result, expected, atol=1e-3)
print(f"{result.shape} agrees with NumPy")
