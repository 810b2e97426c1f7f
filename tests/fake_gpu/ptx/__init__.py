"""Translates NVRTC's PTX to C, by the semantics that the PTX ISA states.

The `.approx` instructions use the host's math library, so their last bits differ from a GPU's.
What ptxas does after the PTX is not seen.
"""

from tests.fake_gpu.ptx.module import translate
from tests.fake_gpu.ptx.parser import Unsupported

__all__ = ["Unsupported", "translate"]
