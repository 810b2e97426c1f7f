"""The GPU models that can be faked. Their values are typed in, not read from hardware."""

import json
from dataclasses import dataclass
from pathlib import Path

PRIORITIES = 0, -5  # the least, then the greatest


@dataclass(frozen=True, eq=False)
class Card:
    properties: dict
    """As cuDNN's JSON of a device names them."""
    concurrent_managed_access: bool = True
    """False on Windows and WSL, where the host may not touch managed memory while a kernel runs."""

    @property
    def json(self) -> bytes:
        return json.dumps(self.properties).encode()

    @property
    def architecture(self) -> int:
        return self.properties["deviceVer"] // 10

    @property
    def attributes(self) -> dict[str, int]:
        """By their names after CU_DEVICE_ATTRIBUTE_."""
        known = self.properties
        return {
            "COMPUTE_CAPABILITY_MAJOR": self.architecture // 10,
            "COMPUTE_CAPABILITY_MINOR": self.architecture % 10,
            "MULTIPROCESSOR_COUNT": known["multiProcessorCount"],
            "WARP_SIZE": known["warpSize"],
            "MAX_THREADS_PER_BLOCK": known["maxThreadsPerBlock"],
            "MAX_THREADS_PER_MULTIPROCESSOR": known["maxThreadsPerSM"],
            "MAX_BLOCKS_PER_MULTIPROCESSOR": known["maxCtasPerSM"],
            "MAX_REGISTERS_PER_BLOCK": known["regsPerBlock"],
            "MAX_REGISTERS_PER_MULTIPROCESSOR": known["maxRegistersPerSM"],
            "MAX_SHARED_MEMORY_PER_BLOCK": known["maxSharedMemoryPerBlock"],
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": known["maxSharedMemoryPerBlockOptin"],
            "L2_CACHE_SIZE": known["l2CacheSize"],
            "CLOCK_RATE": known["smClockRateKHz"],
            "MEMORY_CLOCK_RATE": known["memClockRateKHz"],
            "GLOBAL_MEMORY_BUS_WIDTH": known["memoryBusWidth"],
            "COOPERATIVE_LAUNCH": known["supportCoopLaunch"],
            "INTEGRATED": 0,
            "UNIFIED_ADDRESSING": 1,
            "MANAGED_MEMORY": 1,
            "CONCURRENT_MANAGED_ACCESS": int(self.concurrent_managed_access),
            "STREAM_PRIORITIES_SUPPORTED": 1,
            **{f"MAX_BLOCK_DIM_{axis}": n for axis, n in zip("XYZ", known["maxBlockSize"])},
            **{f"MAX_GRID_DIM_{axis}": n for axis, n in zip("XYZ", known["maxGridSize"])},
        }


H100 = Card(json.loads(Path(__file__).with_name("h100-properties.json").read_bytes()))


def _card(name: str, **differences: int) -> Card:
    """The limits that are not named are the same on all these models."""
    return Card(H100.properties | {"deviceName": name, **differences})


CARDS = {
    "T4": _card(
        "Tesla T4",
        deviceVer=750,
        multiProcessorCount=40,
        maxSharedMemoryPerBlockOptin=65536,
        reservedSharedMemoryPerBlock=0,
        maxCtasPerSM=16,
        maxThreadsPerSM=1024,
        totalGlobalMem=15828320256,
        l2CacheSize=4 << 20,
        memoryBusWidth=256,
        smClockRateKHz=1590000,
        memClockRateKHz=5001000,
    ),
    "A100": _card(
        "NVIDIA A100-SXM4-80GB",
        deviceVer=800,
        multiProcessorCount=108,
        maxSharedMemoryPerBlockOptin=166912,
        l2CacheSize=40 << 20,
        smClockRateKHz=1410000,
        memClockRateKHz=1593000,
    ),
    "RTX 4090": _card(
        "NVIDIA GeForce RTX 4090",
        deviceVer=890,
        multiProcessorCount=128,
        maxSharedMemoryPerBlockOptin=101376,
        maxCtasPerSM=24,
        maxThreadsPerSM=1536,
        totalGlobalMem=25393692672,
        l2CacheSize=72 << 20,
        memoryBusWidth=384,
        smClockRateKHz=2520000,
        memClockRateKHz=10501000,
    ),
    "RTX 5090": _card(
        "NVIDIA GeForce RTX 5090",
        deviceVer=1200,
        multiProcessorCount=170,
        maxSharedMemoryPerBlockOptin=101376,
        maxCtasPerSM=24,
        maxThreadsPerSM=1536,
        totalGlobalMem=33668988928,
        l2CacheSize=96 << 20,
        memoryBusWidth=512,
        smClockRateKHz=2407000,
        memClockRateKHz=14001000,
    ),
    "H100": H100,
}
