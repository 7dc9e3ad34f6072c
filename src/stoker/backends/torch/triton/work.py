"""Divides a step's attention into items of even size, one for each program and KV head.

A *tile* is a few consecutive rows of one sequence, and an *item* is a tile and a range of its keys.
Only a tile that is longer than its share of all the work is split. Its items then leave *parts*,
which are merged. So one long context among many short ones is read by many programs, and a step
that is even as it comes pays nothing.

The list is made on the device, once for all the layers of a kind. It has room for the most items
that any step of its shape can have, so a CUDA graph replays it, and the host does nothing.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from stoker.backends.torch.interface import Sequences
from stoker.backends.torch.triton.launching import blocks, kernel, padded

NO_LIMIT = 1 << 30
BLOCK = 256  # rows at a time

# The columns of an item. Its keys are from START up to END. PLACE is its first row of the parts.
SEQUENCE, TOP, ROWS, START, END, PLACE, ITEM = map(tl.constexpr, range(7))
WHOLE = tl.constexpr(-1)  # the place of a tile that is not split
# And of a split tile, whose parts lie one after another.
SPLIT_TOP, SPLIT_ROWS, SPLIT_PLACE, SPLIT_PARTS, SPLIT = map(tl.constexpr, range(5))


class Division(NamedTuple):
    """What one launch attends to, and how it may be divided."""

    lengths: range  # it takes the sequences with so many rows
    tile_rows: int
    window: int  # or NO_LIMIT, like the next
    chunk: int
    unit: int  # keys: items start at multiples of it
    least_units: int  # in a share: a shorter item would not repay its part
    wanted: int  # items that fill the GPU
    part_rows: int  # that there is memory for
    by_unit: bool  # a split tile has a part for each unit, and not for each item


class Work(NamedTuple):
    """The items of one launch, those of a prompt's last rows first, as they take the longest."""

    items: Tensor  # [any, ITEM]
    splits: Tensor  # [any, SPLIT]
    counts: Tensor  # [2]: how many of each there are
    part_rows: int  # the most that its parts can take; 0 if it splits nothing


@triton.jit
def oldest_key(positions, window, chunk):
    return tl.maximum(positions - window + 1, positions // chunk * chunk)


@triton.jit
def _tiles(
    rows, row_starts, positions, last_visible, num_sequences, first_stride,
    shortest, too_long, tile_rows, window, chunk, unit,
):  # fmt: skip
    """For each row: its sequence, and the rows, keys and units of any tile that starts with it."""
    sequence, stride = tl.zeros_like(rows), first_stride
    while stride > 0:
        later = sequence + stride
        start = tl.load(row_starts + later, later < num_sequences, 1 << 30)
        sequence, stride = tl.where(start <= rows, later, sequence), stride // 2
    first, last = tl.load(row_starts + sequence), tl.load(row_starts + sequence + 1)
    is_top = (rows >= 0) & ((rows - first) % tile_rows == 0)
    is_top &= (shortest <= last - first) & (last - first < too_long)
    num_rows = tl.minimum(last - rows, tile_rows)
    start = oldest_key(tl.load(positions + rows, is_top, 0), window, chunk)
    end = tl.load(last_visible + rows + num_rows - 1, is_top, -1) + 1
    return sequence, num_rows, start, end, tl.cdiv(end, unit) - start // unit


@triton.jit
def _places(used, sizes):
    """Where each of these starts if they follow `used`, and where they all end."""
    return used + tl.cumsum(sizes, 0) - sizes, used + tl.sum(sizes)


@kernel(
    varying="row_starts positions last_visible num_sequences first_stride shortest too_long "
    "tile_rows window chunk unit least_units wanted most_shares part_rows"
)
def _divide(
    items, splits, counts, row_starts, positions, last_visible, num_sequences, first_stride,
    shortest, too_long, tile_rows, window, chunk, unit, least_units, wanted, most_shares, part_rows,
    BY_UNIT: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One program, which measures the tiles and then lists their items.

    With as many shares as tiles, there are fewer than twice as many items. So none is longer than
    twice their mean. With fewer tiles than are wanted, there are at most that many items.
    """
    step_rows = tl.load(row_starts + num_sequences)
    num_tiles, longest, total = 0, 0, tl.zeros([], tl.int64)
    for done in range(0, step_rows, BLOCK):
        units = _tiles(
            step_rows - 1 - done - tl.arange(0, BLOCK), row_starts, positions, last_visible,
            num_sequences, first_stride, shortest, too_long, tile_rows, window, chunk, unit,
        )[4]  # fmt: skip
        num_tiles += tl.sum((units > 0).to(tl.int32))
        longest, total = tl.maximum(longest, tl.max(units)), total + tl.sum(units)
    num_shares = tl.minimum(tl.maximum(num_tiles, wanted - num_tiles + 1), most_shares)
    is_even = (2 * num_tiles > wanted) & (longest <= 2 * total // num_shares)
    share = tl.minimum(tl.cdiv(total, num_shares), longest).to(tl.int32)
    share = tl.maximum(tl.where(is_even, longest, share), least_units)

    num_items, num_splits, used = 0, 0, 0
    for done in range(0, step_rows, BLOCK):
        rows = step_rows - 1 - done - tl.arange(0, BLOCK)
        sequence, num_rows, start, end, units = _tiles(
            rows, row_starts, positions, last_visible,
            num_sequences, first_stride, shortest, too_long, tile_rows, window, chunk, unit,
        )  # fmt: skip
        count = tl.cdiv(units, share)
        num_parts = tl.where(count < 2, 0, units if BY_UNIT else count)
        place, used = _places(used, num_parts * num_rows)
        is_split = (count > 1) & (place + num_parts * num_rows <= part_rows)
        used = tl.minimum(used, part_rows)
        count = tl.where(is_split, count, tl.minimum(count, 1))

        split, num_splits = _places(num_splits, is_split.to(tl.int32))
        tl.store(splits + split * SPLIT + SPLIT_TOP, rows, is_split)
        tl.store(splits + split * SPLIT + SPLIT_ROWS, num_rows, is_split)
        tl.store(splits + split * SPLIT + SPLIT_PLACE, place, is_split)
        tl.store(splits + split * SPLIT + SPLIT_PARTS, num_parts, is_split)

        first_item, num_items = _places(num_items, count)
        size, first_unit = tl.cdiv(units, tl.maximum(count, 1)), start // unit
        for index in range(tl.max(count)):
            item, exists = items + (first_item + index) * ITEM, index < count
            own_start = (first_unit + index * size) * unit
            own_place = place + index * (size if BY_UNIT else 1) * num_rows
            tl.store(item + SEQUENCE, sequence, exists)
            tl.store(item + TOP, rows, exists)
            tl.store(item + ROWS, num_rows, exists)
            tl.store(item + START, tl.maximum(own_start, start), exists)
            tl.store(item + END, tl.minimum(own_start + size * unit, end), exists)
            tl.store(item + PLACE, tl.where(is_split, own_place, WHOLE), exists)
    tl.store(counts, num_items)
    tl.store(counts + 1, num_splits)


def divide(sequences: Sequences, division: Division) -> Work:
    key = division, sequences.last_visible.data_ptr()  # bidirectional layers have their own
    return sequences.planned(key, lambda: _new_work(sequences, division))


def _new_work(sequences: Sequences, division: Division) -> Work:
    lengths, tile_rows, window, chunk, unit, least_units, wanted, part_rows, by_unit = division
    row_starts, positions, context = (
        sequences.row_starts,
        sequences.positions,
        sequences.max_context,
    )
    rows, num_sequences = len(positions), len(row_starts) - 1
    tiles = min(num_sequences, max(rows // lengths.start, 1))
    if lengths[-1] > tile_rows:
        tiles = min(tiles + rows // tile_rows, rows)

    # A tile that is split has more than one share, and so fewer than two items for each.
    height = min(tile_rows, lengths[-1])
    most_shares = max(min(max(tiles, wanted), part_rows // (2 * height)), 1)
    if min(window, chunk, context) <= least_units * unit:
        most_shares = 1
    most_items = min(max(2 * tiles, wanted), tiles + most_shares - 1)
    most_items = min(most_items, tiles * blocks(context, least_units * unit))
    needed = rows * blocks(context, unit) if by_unit else 2 * most_shares * height
    # In few sizes, so that one CUDA graph can reuse the memory of another.
    part_rows = min(part_rows, padded(needed)) if most_shares > 1 else 0

    shapes = (most_items, ITEM.value), (min(tiles, most_shares), SPLIT.value), (2,)
    items, splits, counts = map(row_starts.new_empty, shapes)
    _divide[(1,)](
        items, splits, counts, row_starts, positions, sequences.last_visible,
        num_sequences, padded(num_sequences) // 2, lengths.start, lengths.stop, tile_rows,
        window, chunk, unit, least_units, wanted, most_shares, part_rows, by_unit, BLOCK,
    )  # fmt: skip
    return Work(items, splits, counts, part_rows)
