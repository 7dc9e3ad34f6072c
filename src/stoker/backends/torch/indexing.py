"""The ops of `ops.py` that pool, cache and choose groups of tokens, and attend to the chosen."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from stoker.backends.torch import rowwise
from stoker.backends.torch.attention import CHUNK_SCORES, indexable
from stoker.backends.torch.interface import NO_SLOT, Cache, Choosing, PagedRows, Sequences
from stoker.contracts.cache import PAGE_TOKENS


def rotate(
    x: Tensor,
    rope: Tensor,
    head_size: int,
    start: int = 0,
    *,
    adjacent: bool = False,
    backwards: bool = False,
) -> Tensor:
    """See `Rotate`."""
    heads = torch.unflatten(x, 1, (-1, head_size)).clone(memory_format=torch.contiguous_format)
    turned, (cos, sin) = heads.narrow(2, start, rope.shape[1]), rope.float()[:, None].chunk(2, -1)
    a, b = (turned[..., ::2], turned[..., 1::2]) if adjacent else turned.chunk(2, -1)
    sin = -sin if backwards else sin
    a[:], b[:] = a * cos - b * sin, b * cos + a * sin
    return heads.flatten(1)


def cache_rows(x: Tensor, cache: PagedRows, slots: Tensor) -> None:
    """Writes the rows that end a group. What is too large is stored as the largest value."""
    ends_group = (cache.sequences.positions + 1) % cache.group == 0
    live, largest = (ends_group & (slots != NO_SLOT)).nonzero()[:, 0], torch.finfo(cache.rows.dtype)
    places = slots[live] // PAGE_TOKENS, slots[live] % PAGE_TOKENS // cache.group
    cache.rows[places] = x[live].float().clamp(-largest.max, largest.max).to(cache.rows.dtype)


def compress(
    cache: PagedRows,
    group: int,
    width: int,
    bias: Tensor | None = None,
    *,
    gated: bool = False,
    overlaps: bool = False,
) -> Tensor:
    """See `Compress`, whose `x` is so wide, and is cached already. The result is float32."""
    positions, tables = cache.sequences.positions, cache.sequences.tables_by_row()
    lasts = (((positions + 1) % group == 0) & (tables >= 0)).nonzero()[:, 0]
    span, carried = group * (1 + overlaps), width * (1 + gated)
    tokens = positions[lasts, None] + torch.arange(1 - span, 1, device=positions.device)
    rows = _gather(cache, tables[lasts, None], tokens, tokens >= 0)
    x = rows[..., :width]
    gates = rows[..., width:carried] if gated else torch.zeros_like(x)
    if bias is not None:
        gates = gates + bias.view(group, width).repeat(1 + overlaps, 1)
    gates = gates.masked_fill(tokens[..., None] < 0, -torch.inf)
    if overlaps:
        x, gates = (
            torch.cat([each[:, :group, : width // 2], each[:, group:, width // 2 :]], 1)
            for each in (x, gates)
        )
    pooled = torch.cat([(x * gates.softmax(1)).sum(1), rows[:, -group, carried:]], 1)
    result = pooled.new_zeros(len(positions), pooled.shape[1])
    result[lasts] = pooled
    return result


def choose(
    queries: Tensor, keys: PagedRows, rule: Choosing, weights: Tensor | None = None
) -> Tensor:
    """An `Indexer`'s lists, side by side. Those of padding rows may hold anything."""
    num_lists = queries.shape[1] // keys.rows.shape[2] if rule.by_head else 1
    positions = keys.sequences.positions
    lists = positions.new_full((len(queries), num_lists, rule.width), -1)
    for rows, scores in group_scores(queries, keys, rule, weights):
        best = scores.argsort(dim=-1, descending=True, stable=True)[..., : rule.count]
        lists[rows, :, : best.shape[2]] = best.sort().values.int()
    ends = positions[:, None, None] + 1
    scored = -(-ends // rule.group) if rule.by_head else ends // rule.group
    is_next = torch.arange(rule.width, device=lists.device) == scored.clamp(max=rule.count)
    lists = lists.where(lists < scored, -1)
    return torch.where(is_next & (scored * rule.group < ends), scored, lists).flatten(1)


def group_scores(
    queries: Tensor, keys: PagedRows, rule: Choosing, weights: Tensor | None = None
) -> Iterator[tuple[slice, Tensor]]:
    """A few rows at a time, and their [rows, lists, groups]. What a row cannot see has -inf."""
    sequences, heads = keys.sequences, torch.unflatten(queries, 1, (-1, keys.rows.shape[2]))
    ranges, lasts = pairwise(sequences.row_starts.tolist()), sequences.positions.tolist()
    for (start, end), table in zip(ranges, sequences.table_starts, strict=True):
        if start == end or not (num_keys := (lasts[end - 1] + 1) // keys.group):
            continue
        tokens = torch.arange(1, num_keys + 1, device=queries.device) * keys.group - 1
        cached = _gather(keys, table, tokens, tokens >= 0)
        step = max(1, CHUNK_SCORES // (heads.shape[1] * num_keys))
        for rows in (slice(row, min(row + step, end)) for row in range(start, end, step)):
            scores, positions = (
                heads[rows].float() @ cached.T,
                sequences.positions[rows, None, None],
            )
            if not rule.by_head:
                scores = scores.relu() * (1 if weights is None else weights[rows, :, None])
                scores = scores.sum(1, keepdim=True)
            scores = scores.masked_fill(scores.isnan() | (tokens > positions), -torch.inf)
            yield rows, _maxima(scores, positions, rule) if rule.by_head else scores


def attend_chosen(
    queries: Tensor,
    cache: Cache,
    sequences: Sequences,
    scale: float,
    *,
    choice: Tensor | None = None,
    choice_group: int = 1,
    entries: PagedRows | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    soft_cap: float | None = None,
    invariant: bool = False,
) -> Tensor:
    """`Attention` in which each row gathers its own keys, and reads none that it does not see.

    `choice` is [rows, lists, any], with one list or one for each KV head.
    """
    (num_kv_heads, key_size), size = cache.entries.shape[3:], cache.head_size
    heads = torch.unflatten(queries, 1, (num_kv_heads, -1, key_size))
    result = queries.new_zeros(*heads.shape[:3], size)
    kv_heads = torch.arange(num_kv_heads, device=queries.device)[:, None]
    lasts, num_rows = sequences.positions[:, None, None], int(sequences.row_starts[-1])
    context = max(sequences.positions[:num_rows].tolist(), default=0) + 1

    def count_to(end: int) -> Tensor:
        return torch.arange(end, device=queries.device)

    def own_keys(rows: slice) -> tuple[Tensor, Tensor]:
        """[rows, KV heads, keys, sides, key size], and which of them each row sees."""
        tokens = lasts[rows] - count_to(min(window or context, context))
        if choice is not None and entries is None:
            tokens = (choice[rows, :, :, None] * choice_group + count_to(choice_group)).flatten(2)
            tokens = tokens[..., :context]
        seen = (tokens >= 0) & (tokens <= lasts[rows])
        pages, places = _places(
            sequences, sequences.tables_by_row()[rows, None, None], tokens, seen
        )
        found = indexable(cache.entries)[pages, places, :, kv_heads].view(cache.entries.dtype)
        found = found.float() if cache.scales is None else found.float() * cache.scales[:, None]
        return found.where(seen[..., None, None], 0), seen

    def further_keys(rows: slice, entries: PagedRows) -> tuple[Tensor, Tensor]:
        numbers = count_to(context // entries.group) if choice is None else choice[rows]
        tokens = (numbers + 1) * entries.group - 1
        seen = (tokens >= 0) & (tokens <= lasts[rows])
        tables = entries.sequences.tables_by_row()[rows, None, None]
        return _gather(entries, tables, tokens, seen)[..., None, :], seen

    most_keys = context if choice is None else (window or 0) + choice.shape[2] * choice_group
    step = max(1, CHUNK_SCORES // (most_keys * cache.entries[0, 0].numel()))
    for rows in (slice(row, min(row + step, num_rows)) for row in range(0, num_rows, step)):
        parts = [own_keys(rows), *([further_keys(rows, entries)] if entries else [])]
        found, seen = (torch.cat(each, 2) for each in zip(*parts, strict=True))
        scores = heads[rows].float() @ found[..., 0, :].mT * scale
        scores = rowwise.soft_cap(scores, soft_cap) if soft_cap else scores
        scores = scores.masked_fill(~seen[:, :, None], -torch.inf)
        if sinks is not None:
            column = sinks.view(num_kv_heads, -1, 1).expand(len(scores), -1, -1, -1)
            scores = torch.cat([scores, column], -1)
        result[rows] = scores.softmax(-1)[..., : seen.shape[2]] @ found[..., -1, :size]
    return result.flatten(1)


def _maxima(scores: Tensor, positions: Tensor, rule: Choosing) -> Tensor:
    scores = functional.pad(scores, (0, -scores.shape[2] % rule.group), value=-torch.inf)
    scores = torch.unflatten(scores, 2, (-1, rule.group)).amax(-1)
    behind = positions // rule.group - torch.arange(scores.shape[2], device=scores.device)
    return scores.masked_fill((behind >= 0) & (behind < rule.local), torch.inf)


def _places(
    sequences: Sequences, tables: Tensor, tokens: Tensor, needed: Tensor
) -> tuple[Tensor, Tensor]:
    """Each token's page and its place there. One that is not needed is given some page."""
    pages = sequences.page_table[(tables + tokens // PAGE_TOKENS) * needed] * needed
    return pages, tokens % PAGE_TOKENS


def _gather(cache: PagedRows, tables: Tensor, tokens: Tensor, needed: Tensor) -> Tensor:
    """In float32, the rows that these tokens wrote, or zeros for those that are not needed."""
    pages, places = _places(cache.sequences, tables, tokens, needed)
    return cache.rows[pages, places // cache.group].float().where(needed[..., None], 0)
