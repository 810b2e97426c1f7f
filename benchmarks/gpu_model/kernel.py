"""The estimate for one launch: a least time for each resource, from a walk of sample blocks."""

import functools
import hashlib
import json
import math
import os
from collections import defaultdict
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from benchmarks.gpu_model import cubin, h100, sass, traffic
from benchmarks.gpu_model.cubin import Binary
from benchmarks.gpu_model.launch import Launch
from benchmarks.gpu_model.memory import SMALL, Unwalkable
from benchmarks.gpu_model.walk import Cut, Walk
from cudnnwrap.base.disk_cache import DiskCache

_MOST_SAMPLES, _SAMPLED_BYTES = 8, 1 << 20
"""Blocks are walked up to this number, or until they move about this many bytes."""
_FEW_COLUMNS = 64
"""In a grid that is wider, a sample is seldom the last block of its row."""
_GOLDEN_RATIO = (5**0.5 - 1) / 2


@dataclass
class KernelEstimate:
    name: str
    blocks: int
    registers: int
    nbytes: int = 0
    """What it must read and write, with each byte counted once in each direction."""
    sector_use: float = 1.0
    """Of the sectors that its requests touch in large operands, at addresses that are known."""
    bounds: dict[str, float] = field(default_factory=dict)
    """The least seconds, by resource."""
    instructions: int = 0
    """Of warps."""
    bank_conflicts: int = 0
    """The cycles that they add, over all blocks."""
    assumptions: list[str] = field(default_factory=list)
    failure: str | None = None
    """Why it could not be walked. Its only bound is then that of its operands' bytes."""

    @property
    def bound(self) -> str:
        return max(self.bounds, key=self.bounds.__getitem__)

    @property
    def seconds(self) -> float:
        return self.bounds[self.bound] + h100.LAUNCH


def estimates(launches: Collection[Launch]) -> dict[Launch, KernelEstimate]:
    """Each is kept on disk, until the kernel's code, its arguments or the model change."""
    sources = list(dict.fromkeys(launch.source for launch in launches))
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        compiled = dict(zip(sources, pool.map(cubin.kernels_of, sources)))
    binaries = {launch: compiled[launch.source][launch.name] for launch in launches}
    codes = functools.cache(lambda: sass.disassemble({x.code for x in binaries.values()}))

    def find(launch: Launch, binary: Binary) -> KernelEstimate:
        def make() -> bytes:
            return json.dumps(asdict(estimate(binary, codes()[binary.code], launch))).encode()

        key = f"{replace(launch, source='')} {binary[1:]} {binary.code.hex()}"
        return KernelEstimate(**json.loads(_cache().get(key, make)))

    return {launch: find(launch, binary) for launch, binary in binaries.items()}


@functools.cache
def _cache() -> DiskCache:
    model = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return DiskCache("estimates", hashlib.sha256(model).hexdigest())


def estimate(binary: Binary, code: sass.Code, launch: Launch) -> KernelEstimate:
    result = KernelEstimate(launch.name, launch.blocks, binary.registers)
    at_once = launch.blocks_at_once(binary)
    shared_bytes = binary.shared_bytes + launch.shared_bytes
    l1_bytes = h100.L1_BYTES / -(-at_once // h100.MULTIPROCESSORS) - shared_bytes
    room = traffic.Residency(l1_bytes, h100.L2_BYTES / at_once)

    work, moved = defaultdict[str, float](float), defaultdict[traffic.Key, float](float)
    longest, assumptions = 0, set()
    try:
        for walk, blocks, samples in _walks(binary, code, launch):
            counts = {**walk.issued, "l1": walk.memory.cycles, "conflicts": walk.memory.conflicts}
            for name, value in counts.items():
                work[name] += value * blocks / samples
            for key, value in traffic.count(walk.memory.accesses, launch, room).items():
                moved[key] += value * blocks / samples
            work["latency"] += float(walk.cycles.max(1).mean()) * blocks
            longest = max(longest, int(walk.cycles.max()))
            assumptions |= walk.assumptions
    except Unwalkable as error:
        result.nbytes, result.failure = sum(x.nbytes for x in launch.regions), str(error)
        result.bounds = {"dram": result.nbytes / h100.DRAM_RATE}
        return result

    total = _totals(moved, launch)
    cycles_per_second = min(h100.MULTIPROCESSORS, launch.blocks) * h100.CLOCK
    result.bounds = {
        "dram": total["dram"] / h100.DRAM_RATE,
        "l2": total["l2"] / h100.L2_RATE,
        "l1": (total["l1"] + work["l1"]) / cycles_per_second,
        **{
            pipe: work[pipe] * cycles / h100.SCHEDULERS / cycles_per_second
            for pipe, cycles in h100.PIPE_CYCLES.items()
        },
        "latency": max(work["latency"] / at_once, longest) / h100.CLOCK,
    }
    result.nbytes = round(total["bytes"])
    result.sector_use = float(total["used"] / total["touched"]) if total["touched"] else 1.0
    result.instructions, result.bank_conflicts = round(work["issue"]), round(work["conflicts"])
    result.assumptions = sorted(assumptions)
    return result


def _totals(moved: defaultdict[traffic.Key, float], launch: Launch) -> defaultdict[str, float]:
    """Over all regions. What several blocks touch is taken to go to DRAM only once."""
    total = defaultdict[str, float](float)
    for number, is_store in {key[1:] for key in moved}:
        region = launch.regions[number]
        of = defaultdict(float, {k[0]: v for k, v in moved.items() if k[1:] == (number, is_store)})
        total["bytes"] += min(of["distinct"], region.nbytes)
        total["dram"] += min(of["fetched"], region.span)
        total["dram"] += of["dram"] * (region.span > h100.L2_BYTES / 2)
        total["l1"] += of["l1"]
        if region.span > SMALL:
            total["l2"] += of["fetched"] + of["l2"]
            total["used"] += of["used"]
            total["touched"] += of["touched"]
    return total


def _walks(binary: Binary, code: sass.Code, launch: Launch) -> Iterator[tuple[Walk, int, int]]:
    """A walk for each range of blocks with a path of its own, their number, and its samples'."""
    width, rows = launch.grid[0], math.prod(launch.grid[1:])
    per_block = sum(x.nbytes for x in launch.regions) / launch.blocks
    most = max(min(int(_SAMPLED_BYTES / max(per_block, 1)), _MOST_SAMPLES), 1)
    ranges = [range(width)]
    if 1 < width <= _FEW_COLUMNS and launch.blocks > most:
        # The last block of a row may be mostly idle, and so stands for no other.
        ranges = [range(width - 1), range(width - 1, width)]
    while ranges:
        among = ranges.pop()
        blocks = len(among) * rows
        places = [divmod(n, len(among)) for n in _samples(blocks, most)]
        samples = [row * width + among[column] for row, column in places]
        walk = Walk(binary, code, launch, samples, among)
        try:
            walk.run()
        except Cut as cut:
            ranges += range(among.start, cut.block), range(cut.block, among.stop)
        else:
            yield walk, blocks, len(samples)


def _samples(blocks: int, most: int) -> list[int]:
    """Spread evenly, but with no period that could match the rows of an image."""
    if blocks <= most:
        return list(range(blocks))
    return [int((n + (3 / 7 + n * _GOLDEN_RATIO) % 1) * blocks / most) for n in range(most)]
