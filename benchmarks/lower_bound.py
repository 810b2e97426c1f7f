"""The least time that a plan could take, by the device's measured rates."""

import numpy as np

import cudnnwrap as cw


def _seconds(operation: cw.Operation) -> float:
    """The time of the operation's fastest algorithm."""
    return min(each.seconds or float("inf") for each in operation.algorithms(timed=True))


def _product_seconds(handler: cw.Handler, matrix: cw.TensorDescriptor) -> float:
    """The time of `matrix @ matrix` at the handler's precision, so in TF32 if it allows that."""
    product = handler.cublas.matmul(matrix, matrix)
    if not handler.info.asynchronous:
        return _seconds(product)
    # Algorithms are timed on zeros, on which a GPU draws less power and so runs faster.
    values = np.random.default_rng(0).standard_normal(matrix.shape, np.float32)
    factor = handler.buffer(values, matrix)
    return product.seconds([factor, factor, handler.allocate(product.output.nbytes)])


def lower_bound(handler: cw.Handler, plan: cw.Plan, half: bool) -> float:
    """The seconds for the plan's multiplications, at the rate of a large matrix product.

    On a GPU, those for its memory traffic at the rate of a large copy count if they are more.
    """
    side = 8192 if handler.info.asynchronous else 2048
    matrix = cw.TensorDescriptor(
        (side, side), cw.DataType.BFLOAT16 if half else cw.DataType.FLOAT32
    )
    vector = cw.TensorDescriptor((8 * side * side,))
    per_multiplication = _product_seconds(handler, matrix) / side**3
    per_byte = _seconds(handler.kernels.elementwise(lambda x: -x, vector)) / (2 * vector.nbytes)
    program = plan.program
    moved = program.traffic(products=True) + program.traffic(products=False)
    arithmetic = program.multiplications * per_multiplication
    if not handler.info.asynchronous:  # a CPU's caches hold the small workloads
        return arithmetic
    return max(arithmetic, moved * per_byte)
