"""The sizes of a GPU for which kernels are shaped."""

THREADS = 256
"""In each block."""
WARP = 32
SECTOR_BYTES = 32
LINE_BYTES = 128
"""Neighbouring threads should read a whole cache line together."""
BYTES_IN_FLIGHT = 32
"""A thread whose accesses are narrow makes more of them, up to this much of an operand."""
BLOCKS_PER_MULTIPROCESSOR = 2
"""Enough to use the memory's whole bandwidth. More would only leave more partial results."""


def threads_to_fill(multiprocessors: int) -> int:
    return THREADS * BLOCKS_PER_MULTIPROCESSOR * multiprocessors
