"""Chooses the launches of a step's attention, and the sizes of their tiles.

Sequences with few rows get low tiles. In a second launch the others get high ones, which keep the
tensor cores busy. Invariant attention has one kind for all.
"""

from typing import NamedTuple

from torch import Tensor

from stoker.backends.torch.interface import Cache
from stoker.backends.torch.triton import work
from stoker.backends.torch.triton.launching import blocks, gpu_properties, padded
from stoker.backends.torch.triton.work import NO_LIMIT

LOW_TILE = 16  # lanes: the fewest that tensor cores take
SEGMENT = 256  # keys
PARTS_BYTES = 128 << 20  # of the scratch memory that the plan leaves
# For low and for high tiles: the programs to aim for on a multiprocessor, and the fewest keys.
LOW_PROGRAMS, LOW_KEYS = 8, 128
HIGH_PROGRAMS, HIGH_KEYS = 4, 512


class Tile(NamedTuple):
    """The block sizes and launch settings of the attention kernel."""

    lanes: int
    keys: int
    warps: int
    stages: int  # of the pipeline


def _tile(lanes: int, cache: Cache, itemsize: int, shared_bytes: int, invariant: bool) -> Tile:
    """The nearest to `lanes` by 64 keys that fits in registers and shared memory."""
    dims = padded_dims(cache.head_size)
    entry, query = (sides * dims + cache.rotary_size for sides in (cache.entries.shape[2], 1))
    # Hopper's tensor cores read queries from shared memory. AMD's warps have 64 threads.
    is_hopper, is_amd = shared_bytes > 200 << 10, shared_bytes <= 64 << 10
    if itemsize == 4:  # multiplied without tensor cores
        return Tile(LOW_TILE, 16 if dims > 64 else 32, 4 if is_amd else 8, 1)

    def needed(lanes: int, keys: int) -> int:
        """Blocks take turns in two buffers, and Hopper's high tiles hold on to a third."""
        buffers = (3 if is_hopper and lanes >= 64 else 2) * keys * entry * itemsize
        if is_amd:  # which keeps its queries in registers, but not its scores
            return buffers + lanes * keys * itemsize
        return buffers + lanes * (query * itemsize + 4 * dims * invariant)  # and a segment's sums

    # A thread holds `lanes * dims / (32 * warps)` sums, or twice as many if it merges segments.
    most = 128 if dims <= 128 else 64 if dims == 256 and is_hopper and not invariant else 32
    lanes, keys = min(lanes, most), min(64, 16384 // (entry - cache.rotary_size))
    if dims == 512 and cache.entries.itemsize == 1:
        keys = 16  # they are widened in registers
    programs = 2 if is_hopper and invariant else 1  # its four warps alone would leave it idle
    while keys > 16 and programs * needed(lanes, keys) > shared_bytes:
        keys //= 2
    while lanes > LOW_TILE and needed(lanes, keys) > shared_bytes:
        lanes //= 2
    warps = 8 if lanes == 128 or (dims == 512 and (keys == 16 or invariant)) else 4
    # Page numbers take half of the stages, so with 3 a program has one buffer, and waits for each
    # block as soon as it has asked for it.
    stages = 3 if needed(lanes, keys) > shared_bytes else 4 if is_amd else 5
    return Tile(lanes, keys, warps, stages)


def tile_of_one_row(group: int, cache: Cache, queries: Tensor) -> Tile:
    shared_bytes = gpu_properties(queries.device).shared_bytes
    return _tile(max(padded(group), LOW_TILE), cache, queries.itemsize, shared_bytes, False)


class Launch(NamedTuple):
    """One launch of the attention kernel."""

    tile: Tile
    heads: int  # of a group, in one tile
    division: work.Division


def launches(
    queries: Tensor,
    cache: Cache,
    max_rows: int,
    window: int | None = None,
    *,
    chunked: bool = False,
    invariant: bool = False,
) -> list[Launch]:
    """Those that a step needs if no sequence has more than `max_rows`."""
    gpu, (num_kv_heads, key_size) = gpu_properties(queries.device), cache.entries.shape[3:]
    num_heads = queries.shape[1] // key_size
    group, reach = num_heads // num_kv_heads, min(window or NO_LIMIT, NO_LIMIT)
    limits = (NO_LIMIT, reach) if chunked else (reach, NO_LIMIT)
    part_rows = PARTS_BYTES // (4 * num_heads * (cache.head_size + 2))

    def launch(tile: Tile, lengths: range, programs: int, least_keys: int) -> Launch:
        per_group = blocks(group, tile.lanes)
        heads, unit = blocks(group, per_group), SEGMENT if invariant else tile.keys
        wanted = blocks(programs * gpu.multiprocessors, num_kv_heads * per_group)
        sizes = unit, blocks(least_keys, unit), wanted, part_rows
        division = work.Division(lengths, tile.lanes // heads, *limits, *sizes, invariant)
        return Launch(tile, heads, division)

    low, high = (
        _tile(lanes, cache, queries.itemsize, gpu.shared_bytes, invariant)
        for lanes in ((64, 64) if invariant else (max(padded(group), LOW_TILE), 128))
    )
    few_rows = max_rows if low == high else min(max(low.lanes // group, 1), max_rows)
    found = [launch(low, range(1, few_rows + 1), LOW_PROGRAMS, LOW_KEYS)]
    if few_rows < max_rows:
        found.append(launch(high, range(few_rows + 1, max_rows + 1), HIGH_PROGRAMS, HIGH_KEYS))
    return found


def padded_dims(size: int) -> int:
    return max(padded(size), 16)
