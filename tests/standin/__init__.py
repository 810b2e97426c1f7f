"""A stand-in for an NVIDIA card, so that the CUDA backend runs where there is none.

It replaces only the calls that need hardware, and is written from NVIDIA's headers and
documentation, with its own prototypes and constants. What it shows is never a GPU result.
"""

from tests.standin.device import StandIn

__all__ = ["StandIn"]
