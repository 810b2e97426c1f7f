"""Initial weights, from the handler's cuRAND."""

import math

import cudnnwrap as cw


def uniform_weights(shape: tuple[int, ...], fan_in: int) -> cw.Variable:
    """Even within 1 / sqrt(fan_in) of zero, as in PyTorch."""
    handler, descriptor = cw.current_handler(), cw.TensorDescriptor(shape)
    buffer = handler.allocate(descriptor.nbytes)
    handler.curand.uniform(descriptor)(buffer)
    return cw.Variable((2 * buffer.read(descriptor) - 1) / math.sqrt(fan_in))
