"""What the stand-in says it is: an H100. The values are typed in, not read from a card."""

import json
from pathlib import Path

PROPERTIES_JSON = Path(__file__).with_name("h100-properties.json").read_bytes()
PROPERTIES = json.loads(PROPERTIES_JSON)
ARCHITECTURE = PROPERTIES["deviceVer"] // 10
PRIORITIES = 0, -5  # the least, then the greatest

ATTRIBUTES = {
    "COMPUTE_CAPABILITY_MAJOR": ARCHITECTURE // 10,
    "COMPUTE_CAPABILITY_MINOR": ARCHITECTURE % 10,
    "MULTIPROCESSOR_COUNT": PROPERTIES["multiProcessorCount"],
    "WARP_SIZE": PROPERTIES["warpSize"],
    "MAX_THREADS_PER_BLOCK": PROPERTIES["maxThreadsPerBlock"],
    "MAX_THREADS_PER_MULTIPROCESSOR": PROPERTIES["maxThreadsPerSM"],
    "MAX_BLOCKS_PER_MULTIPROCESSOR": PROPERTIES["maxCtasPerSM"],
    "MAX_REGISTERS_PER_BLOCK": PROPERTIES["regsPerBlock"],
    "MAX_REGISTERS_PER_MULTIPROCESSOR": PROPERTIES["maxRegistersPerSM"],
    "MAX_SHARED_MEMORY_PER_BLOCK": PROPERTIES["maxSharedMemoryPerBlock"],
    "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": PROPERTIES["maxSharedMemoryPerBlockOptin"],
    "L2_CACHE_SIZE": PROPERTIES["l2CacheSize"],
    "CLOCK_RATE": PROPERTIES["smClockRateKHz"],
    "MEMORY_CLOCK_RATE": PROPERTIES["memClockRateKHz"],
    "GLOBAL_MEMORY_BUS_WIDTH": PROPERTIES["memoryBusWidth"],
    "COOPERATIVE_LAUNCH": PROPERTIES["supportCoopLaunch"],
    "INTEGRATED": 0,
    "UNIFIED_ADDRESSING": 1,
    "MANAGED_MEMORY": 1,
    "CONCURRENT_MANAGED_ACCESS": 1,
    "STREAM_PRIORITIES_SUPPORTED": 1,
    **{f"MAX_BLOCK_DIM_{axis}": n for axis, n in zip("XYZ", PROPERTIES["maxBlockSize"])},
    **{f"MAX_GRID_DIM_{axis}": n for axis, n in zip("XYZ", PROPERTIES["maxGridSize"])},
}
"""By their names after CU_DEVICE_ATTRIBUTE_."""
