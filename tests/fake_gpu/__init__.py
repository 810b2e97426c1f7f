"""A fake NVIDIA GPU, so that the CUDA backend runs where there is none.

It replaces only the calls that need hardware, and is written from NVIDIA's headers and
documentation, with its own prototypes and constants. What it shows is never a GPU result.

`FakeGPU` serves one test. `python -m tests.fake_gpu COMMAND` makes it the machine's GPU.
"""

from tests.fake_gpu.device import FakeGPU

__all__ = ["FakeGPU"]
