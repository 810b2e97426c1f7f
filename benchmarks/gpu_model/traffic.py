"""From the global accesses of sample blocks to the bytes that each level of memory moves."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from benchmarks.gpu_model import h100
from benchmarks.gpu_model.launch import Launch
from benchmarks.gpu_model.memory import SMALL, Access
from benchmarks.gpu_model.registers import Array

Key = tuple[str, int, bool]
"""A quantity, a region, and whether it is of stores."""
_OFFSET_BITS = 37
"""An address is put in one integer with the number of its request or its block, above these."""


class Residency(NamedTuple):
    """How much of each cache one block can count on."""

    l1_bytes: float
    l2_bytes: float


def count(accesses: Sequence[Access], launch: Launch, room: Residency) -> Counter[Key]:
    """For each region and direction, these sums over the sample blocks.

    A request is one instruction of one warp. All but the first are in bytes.

    l1: the cycles of L1, which serves one line of a request in each.
    used, touched: what the requests ask for, and the whole sectors that it is in.
    distinct, fetched: the same, but counting each byte once for a block.
    l2, dram: what a block loads again after it has left L1, and L2. Every store goes to L2.
    """
    groups: defaultdict[tuple[int, bool], list[int]] = defaultdict(list)
    for number, access in enumerate(accesses):
        groups[access.region, access.is_store].append(number)
    totals, requested = Counter[Key](), {}
    for key, numbers in groups.items():
        found, requested[key] = _count_requests(
            [accesses[n] for n in numbers], numbers, launch.warps
        )
        totals.update({(name, *key): value for name, value in found.items()})
    if not requested:
        return totals

    # The bytes that a block touches between two uses of a sector decide which cache still has it.
    large = [x for key, x in requested.items() if launch.regions[key[0]].span > SMALL]
    blocks = max(int(x.blocks.max()) for x in requested.values()) + 1
    touched = sum((np.bincount(x.times, minlength=len(accesses)) for x in large), np.zeros(1))
    elapsed = np.cumsum(np.broadcast_to(touched, len(accesses))) * h100.SECTOR / blocks
    footprint = sum(n for key, n in totals.items() if key[0] == "fetched") / blocks
    for (region, is_store), sectors in requested.items():
        if is_store:
            totals["l2", region, True] = (
                totals["requested", region, True] - totals["fetched", region, True]
            )
        elif launch.regions[region].span > SMALL:
            again = np.flatnonzero(sectors.repeats)
            distances = elapsed[sectors.times[again]] - elapsed[sectors.times[again - 1]]
            distances = np.clip(distances, 1, footprint)
            for name, nbytes in ("l2", room.l1_bytes), ("dram", room.l2_bytes):
                missed = np.maximum(1 - nbytes / distances, 0).sum()
                totals[name, region, False] = int(missed * h100.SECTOR)
    return totals


class _Sectors(NamedTuple):
    """Each sector that an instruction touched in a block, ordered by block, sector and time."""

    blocks: Array
    times: Array
    repeats: Array
    """Whether it is the same sector and block as the one before."""


def _count_requests(
    accesses: Sequence[Access], times: Sequence[int], warps_per_block: int
) -> tuple[dict[str, int], _Sectors]:
    lengths = [len(x.threads) for x in accesses]
    warps = np.concatenate([x.threads for x in accesses]) // h100.WARP
    offsets = np.concatenate(list(map(_placed, accesses)))
    numbers, all_warps = np.repeat(np.arange(len(accesses)), lengths), int(warps.max()) + 1

    cells = _distinct((numbers * all_warps + warps) << _OFFSET_BITS | offsets)
    requests, offsets = cells >> _OFFSET_BITS, cells & (1 << _OFFSET_BITS) - 1
    numbers, blocks = requests // all_warps, requests % all_warps // warps_per_block
    sizes = np.array([x.size for x in accesses])[numbers]
    is_known = np.array([x.origins is None for x in accesses])[numbers]
    starts_sector = _starts(cells // h100.SECTOR)
    found: dict[str, Any] = {
        "l1": np.count_nonzero(_starts(cells // h100.LINE)),
        "requested": h100.SECTOR * np.count_nonzero(starts_sector),
        "used": int(sizes[is_known].sum()),
        "touched": h100.SECTOR * np.count_nonzero(starts_sector & is_known),
    }

    # Nothing can gather less than a sector, so all of that counts as needed.
    offsets = np.where(is_known, offsets, offsets & -h100.SECTOR)
    sizes = np.where(is_known, sizes, h100.SECTOR)
    in_blocks = blocks << _OFFSET_BITS | offsets
    order = np.argsort(in_blocks, kind="stable")
    starts, ends = in_blocks[order], np.maximum.accumulate((in_blocks + sizes)[order])
    found["distinct"] = int((ends - np.maximum(starts, np.append(0, ends[:-1]))).sum())

    sectors, when = in_blocks[starts_sector] // h100.SECTOR, np.array(times)[numbers[starts_sector]]
    order = np.argsort(sectors, kind="stable")
    sectors, when = sectors[order], when[order]
    is_first = _starts(sectors)
    found["fetched"] = h100.SECTOR * np.count_nonzero(is_first)
    kept = is_first | _starts(when)
    return found, _Sectors(sectors[kept] * h100.SECTOR >> _OFFSET_BITS, when[kept], ~is_first[kept])


def _placed(access: Access) -> Array:
    """The offsets. Threads whose indices came from different places get rows far apart."""
    if access.origins is None:
        return access.offsets
    scrambled = access.origins.view(np.uint64) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(34)
    return access.offsets + scrambled.view(np.int64) * h100.LINE & (1 << _OFFSET_BITS) - 1


def _starts(ordered: Array) -> Array:
    """Whether each differs from the one before."""
    return np.append(True, ordered[1:] != ordered[:-1])


def _distinct(values: Array) -> Array:
    ordered = np.sort(values, kind="stable")
    return ordered[_starts(ordered)]
