"""Copies the next batch on one stream while another multiplies the last.

No event is needed: streams are ordered through the buffers that they share.
"""

import numpy as np

import cudnnwrap as cw

rng = np.random.default_rng(0)
batches, weights = rng.standard_normal((6, 256, 256), np.float32), rng.standard_normal((256, 64))

with cw.Handler() as h:
    x, w = cw.TensorDescriptor(batches.shape[1:]), cw.TensorDescriptor(weights.shape)
    product, w_buf = h.cublas.matmul(x, w), h.buffer(weights, w)
    copies, compute = h.create_stream(), h.create_stream(cw.StreamPriority.HIGH)

    # Two of each, so that a copy never waits for the product that is running.
    staging = [h.allocate(x.nbytes, memory=cw.MemoryKind.PINNED) for _ in range(2)]
    inputs = [h.allocate(x.nbytes) for _ in range(2)]
    outputs = [h.allocate(product.output.nbytes) for _ in batches]

    start = copies.record()
    with h.use_stream(compute):
        for number, batch in enumerate(batches):
            slot = number % 2
            staging[slot].write(batch, x)  # waits until its last copy has left
            inputs[slot].copy_from(staging[slot], stream=copies)  # waits for its last product
            product(inputs[slot], w_buf, outputs[number])  # waits for that copy
    seconds = start.elapsed(compute.record())
    results = [output.read(product.output) for output in outputs]

np.testing.assert_allclose(results, batches @ weights, atol=1e-3)
print(f"{len(batches)} batches on {h.device} in {seconds * 1e3:.2f} ms")
