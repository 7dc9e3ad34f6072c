"""The indexers: scoring every group of tokens and keeping the best, in memory of a fixed size.

A *candidate* is a group's score and number in one integer, so that no two are equal and the larger
is the better; 0 is none. A *list* belongs to a row, or to a head of a row. A program takes items of
`work.py`, one after another. It scores a *segment* of groups into its scratch memory, behind each
list's best so far, keeps the best of both in order of position, and goes on to the next segment.
The items of a split tile leave their lists as parts, which a second kernel narrows in the same way.

So no context is too long, and how the work is divided changes no choice.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.backends.torch.interface import Choosing, PagedRows
from stoker.backends.torch.triton import work
from stoker.backends.torch.triton.attention_tiles import LOW_TILE, padded_dims
from stoker.backends.torch.triton.entries import row_places
from stoker.backends.torch.triton.launching import blocks, gpu_properties, kernel, padded
from stoker.backends.torch.triton.work import NO_LIMIT

INFINITY = tl.constexpr(float("inf"))
NUMBERS = tl.constexpr(2**31 - 1)  # a candidate's low bits, which count down
PROGRAMS = 2  # on a multiprocessor
ROOM, LEAST_ROOM = 4, 256  # for one list's candidates: so many times its count, and at least
SCRATCH_BYTES = PARTS_BYTES = 64 << 20  # of the scratch memory that the plan leaves
KEYS, KEY_VALUES = 128, 16384  # the most in one product


@triton.jit
def _candidates(scores, numbers):
    bits = scores.to(tl.int32, bitcast=True)
    ranks = tl.where(bits < 0, -(bits & NUMBERS), bits).to(tl.int64) + NUMBERS
    return ranks << 31 | (NUMBERS - numbers)


@triton.jit
def _keep_best(sources, exist, target, COUNT: tl.constexpr, SLOTS: tl.constexpr):
    """Writes the `COUNT` best of these candidates in their order, and zeros for any too few.

    It finds a bound that leaves so many, bit by bit from the top. `target` may be among `sources`.
    """
    candidates = tl.load(sources, exist, 0)
    bound, step = tl.zeros([], tl.int64), tl.full([], 2**62, tl.int64)
    count = tl.sum((candidates > 0).to(tl.int32))
    while (count > COUNT) & (step > 0):
        above = tl.sum((candidates > bound + step).to(tl.int32))
        bound += tl.where(above < COUNT, 0, step)
        count, step = tl.where(above < COUNT, count, above), step >> 1
    kept = candidates > bound
    places, slots = tl.cumsum(kept.to(tl.int32), 0) - 1, tl.arange(0, SLOTS)
    tl.debug_barrier()
    tl.store(target + places, candidates, kept)
    tl.store(target + slots, 0, (slots >= count) & (slots < COUNT))
    tl.debug_barrier()


@triton.jit
def _store_list(
    out, best, end,
    COUNT: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    """For the row whose tokens end at `end`. One that has no more than it may keep takes all."""
    scored = tl.cdiv(end, GROUP) if WIDTH == COUNT else end // GROUP
    slots = tl.arange(0, SLOTS)
    numbers = NUMBERS - (tl.load(best + slots, (slots < COUNT) & (scored > COUNT), 0) & NUMBERS)
    numbers = tl.where(scored > COUNT, numbers, tl.where(slots < scored, slots, -1))
    tl.store(
        out + slots,
        tl.where((slots == scored) & (scored * GROUP < end), scored, numbers),
        slots < COUNT,
    )
    if WIDTH > COUNT:
        tl.store(out + COUNT, tl.where((scored >= COUNT) & (scored * GROUP < end), scored, -1))


@kernel(varying="positions page_table table_starts")
def _choose(
    queries, weights, cache, out, scratch, parts, items, counts,
    positions, page_table, table_starts, query_stride, weight_stride, page_stride, local,
    NUM_HEADS: tl.constexpr, SIZE: tl.constexpr, BY_HEAD: tl.constexpr,
    COUNT: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, SLOTS: tl.constexpr,
    ROOM: tl.constexpr, ROWS: tl.constexpr, HEADS: tl.constexpr,
    GROUPS: tl.constexpr, MEMBERS: tl.constexpr, DIMS: tl.constexpr,
):  # fmt: skip
    """A product has `GROUPS` of `MEMBERS` keys each, and `ROWS` of `HEADS` lanes each."""
    ROW_LISTS: tl.constexpr = NUM_HEADS if BY_HEAD else 1
    KEY_TOKENS: tl.constexpr = 1 if BY_HEAD else GROUP
    SEGMENT: tl.constexpr = (ROOM - COUNT) // GROUPS * GROUPS
    scratch += tl.program_id(0).to(tl.int64) * (ROWS * ROW_LISTS * ROOM)
    lanes, dims = tl.arange(0, ROWS * HEADS), tl.arange(0, DIMS)
    keys, slots = tl.arange(0, GROUPS * MEMBERS), tl.arange(0, SLOTS)
    # The columns of the scores, once they are reduced to groups and lists.
    list_rows = lanes // HEADS if BY_HEAD else tl.arange(0, ROWS)
    list_heads = lanes % HEADS if BY_HEAD else tl.zeros([ROWS], tl.int32)
    targets = scratch + (list_rows * ROW_LISTS + list_heads) * ROOM + COUNT

    for index in range(tl.program_id(0), tl.load(counts), tl.num_programs(0)):
        item = items + index * work.ITEM
        top, num_rows = tl.load(item + work.TOP).to(tl.int64), tl.load(item + work.ROWS)
        end, place = tl.load(item + work.END), tl.load(item + work.PLACE)
        start, stop = tl.load(item + work.START) // GROUP, tl.cdiv(end, GROUP)
        stop = tl.where((place == work.WHOLE) & (stop <= COUNT), start, stop)
        table = page_table + tl.load(table_starts + tl.load(item + work.SEQUENCE))

        rows, heads = top + lanes // HEADS, lanes % HEADS
        real = (lanes // HEADS < num_rows) & (heads < NUM_HEADS)
        sources = queries + rows * query_stride + heads * SIZE
        q = tl.load(sources[:, None] + dims, real[:, None] & (dims < SIZE)[None, :], 0.0)
        if weights is not None:
            factors = tl.load(weights + rows * weight_stride + heads, real, 0.0).to(tl.float32)
        is_list = (list_rows < num_rows) & (list_heads < NUM_HEADS)
        lasts = tl.load(positions + top + list_rows, is_list, -1)[None, :]

        for first in range(start, stop, SEGMENT):
            size = tl.minimum(stop - first, SEGMENT)
            for offset in range(0, size, GROUPS):
                tokens = (
                    (first + offset + keys // MEMBERS) * GROUP + keys % MEMBERS + KEY_TOKENS - 1
                )
                needed = (tokens < end) & (keys % MEMBERS < GROUP)
                starts = row_places(cache, table, tokens, needed, page_stride, SIZE, KEY_TOKENS)
                k = tl.load(starts[:, None] + dims, needed[:, None] & (dims < SIZE)[None, :], 0.0)
                scores = tl.dot(k.to(q.dtype), tl.trans(q), input_precision="ieee")
                places = offset + tl.arange(0, GROUPS)[:, None]
                numbers = first + places
                if BY_HEAD:
                    seen = needed[:, None] & (tokens[:, None] <= lasts) & (scores > -INFINITY)
                    scores = tl.where(seen, scores, -INFINITY)
                    scores = tl.max(tl.reshape(scores, [GROUPS, MEMBERS, ROWS * HEADS]), 1)
                    scores = tl.where(lasts // GROUP - numbers < local, INFINITY, scores)
                else:
                    scores = tl.maximum(scores, 0.0, tl.PropagateNan.ALL)
                    if weights is not None:
                        scores *= factors[None, :]
                    scores = tl.sum(tl.reshape(scores, [GROUPS, ROWS, HEADS]), 2)
                    scores = tl.where(scores > -INFINITY, scores, -INFINITY)
                is_scored = numbers * GROUP + KEY_TOKENS - 1 <= lasts
                candidates = tl.where(is_scored, _candidates(scores, numbers), 0)
                tl.store(targets[None, :] + places, candidates, is_list[None, :])
            tl.debug_barrier()
            for number in range(num_rows * ROW_LISTS):
                own, spots = scratch + number * ROOM, tl.arange(0, ROOM)
                exist = (spots < COUNT + size) & ((spots >= COUNT) | (first > start))
                _keep_best(own + spots, exist, own, COUNT, SLOTS)

        for number in range(num_rows * ROW_LISTS):
            best = scratch + number * ROOM
            if place == work.WHOLE:
                _store_list(
                    out + (top * ROW_LISTS + number) * WIDTH, best,
                    tl.load(positions + top + number // ROW_LISTS) + 1, COUNT, GROUP, WIDTH, SLOTS,
                )  # fmt: skip
            else:
                part = parts + (place * ROW_LISTS + number) * COUNT
                tl.store(part + slots, tl.load(best + slots, slots < COUNT), slots < COUNT)
        tl.debug_barrier()


@kernel(varying="positions")
def _narrow(
    parts, out, splits, counts, positions,
    ROW_LISTS: tl.constexpr, COUNT: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr,
    SLOTS: tl.constexpr, ROOM: tl.constexpr,
):  # fmt: skip
    """A program takes one list of a split tile. Its first part gathers the best of them all."""
    AT_ONCE: tl.constexpr = ROOM // COUNT - 1
    split, number = splits + tl.program_id(0) * work.SPLIT, tl.program_id(1)
    if tl.program_id(0) >= tl.load(counts + 1):
        return
    top, num_parts = tl.load(split + work.SPLIT_TOP).to(tl.int64), tl.load(split + work.SPLIT_PARTS)
    num_lists = tl.load(split + work.SPLIT_ROWS) * ROW_LISTS
    if number < num_lists:
        best = parts + (tl.load(split + work.SPLIT_PLACE) * ROW_LISTS + number) * COUNT
        turns, slots = tl.arange(0, ROOM) // COUNT, tl.arange(0, ROOM) % COUNT
        for done in range(0, num_parts - 1, AT_ONCE):
            part = tl.where(turns == 0, 0, done + turns)
            exist = (turns <= AT_ONCE) & (part < num_parts)
            _keep_best(best + part * num_lists * COUNT + slots, exist, best, COUNT, SLOTS)
        _store_list(
            out + (top * ROW_LISTS + number) * WIDTH, best,
            tl.load(positions + top + number // ROW_LISTS) + 1, COUNT, GROUP, WIDTH, SLOTS,
        )  # fmt: skip


class Tile(NamedTuple):
    """The sides of a product. It is the same for any step, and so is a row's score."""

    rows: int
    heads: int
    groups: int
    members: int


def _tile(num_heads: int, dims: int, rule: Choosing, itemsize: int) -> Tile:
    heads, members = padded(num_heads), padded(rule.group) if rule.by_head else 1
    lanes, keys = 128 if heads >= 32 else 64, min(KEYS, max(KEY_VALUES // dims, LOW_TILE))
    if itemsize == 4:  # multiplied without tensor cores
        lanes, keys = LOW_TILE, min(KEYS, 32)
    return Tile(max(lanes // heads, 1), heads, max(keys // members, 1), members)


def choose(
    queries: Tensor, keys: PagedRows, rule: Choosing, weights: Tensor | None = None
) -> Tensor:
    (cache, _, sequences), gpu = keys, gpu_properties(queries.device)
    size, slots = cache.shape[2], padded(rule.count)
    num_heads, room = queries.shape[1] // size, max(ROOM * slots, LEAST_ROOM)
    tile = _tile(num_heads, padded_dims(size), rule, queries.itemsize)
    row_lists, wanted = num_heads if rule.by_head else 1, PROGRAMS * gpu.multiprocessors
    division = work.Division(
        range(1, sequences.max_rows + 1), tile.rows, NO_LIMIT, NO_LIMIT, tile.groups * rule.group,
        blocks(2 * rule.count, tile.groups), wanted, PARTS_BYTES // (8 * row_lists * rule.count),
        by_unit=False,
    )  # fmt: skip
    items, splits, counts, part_rows = work.divide(sequences, division)
    programs = min(len(items), wanted, blocks(SCRATCH_BYTES, 8 * tile.rows * row_lists * room))
    scratch, parts = (
        items.new_empty(shape, dtype=torch.int64)
        for shape in (
            (programs, tile.rows, row_lists, room),
            (part_rows or 1, row_lists, rule.count),
        )
    )
    out = items.new_empty((len(queries), row_lists * rule.width))
    lists = rule.count, rule.group, rule.width, slots, room
    _choose[(programs,)](
        queries, weights, cache, out, scratch, parts, items, counts,
        sequences.positions, sequences.page_table, sequences.table_starts,
        queries.stride(0), 0 if weights is None else weights.stride(0), cache.stride(0), rule.local,
        num_heads, size, rule.by_head, *lists, *tile, padded_dims(size),
        num_warps=8, num_stages=5 if gpu.shared_bytes > 100 << 10 and queries.itemsize < 4 else 2,
    )  # fmt: skip
    if part_rows:
        _narrow[(len(splits), min(tile.rows, sequences.max_rows) * row_lists)](
            parts, out, splits, counts, sequences.positions, row_lists, *lists, num_warps=8
        )
    return out


choose_by_head = choose
