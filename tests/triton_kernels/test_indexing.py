import pytest
import torch

from stoker.backends.torch import ops
from stoker.backends.torch.interface import NO_SLOT, Choosing, PagedRows
from stoker.backends.torch.triton import choosing, chosen, entries, launching
from stoker.contracts.cache import PAGE_TOKENS
from tests.triton_kernels.comparing import assert_close, rows_apart
from tests.triton_kernels.test_attention import BF16, FP16, FP32, num_split, scattered

pytestmark = pytest.mark.slow

# Ranges of positions: a decode, a prompt, nothing, drafts, a first token, padding.
MIXED = [(499, 500), (0, 9), (5, 5), (126, 130), (0, 1), (0, 0)]
REAL, ROWS = 15, 17  # without and with the padding


@pytest.fixture(autouse=True)
def small_sizes(monkeypatch):
    """These short contexts are split, and have several segments."""
    monkeypatch.setattr(choosing, "KEYS", 16)
    monkeypatch.setattr(choosing, "LEAST_ROOM", 32)
    if launching.INTERPRETED:
        gpu = launching.GpuProperties(8, 99 << 10)
        for module in choosing, chosen:
            monkeypatch.setattr(module, "gpu_properties", lambda device: gpu)


def paged(width, dtype, group=1, spans=MIXED, window=None):
    """Small whole numbers, whose scores are exact and often tie, and NaN where no row may look."""
    cache, sequences = scattered(spans, 1, width, FP32, window, rotary_size=0)
    rows = torch.full((len(cache.entries), -(-PAGE_TOKENS // group), width), torch.nan)
    for (_, end), table in zip(spans, sequences.table_starts, strict=True):
        tokens = torch.arange(1, end // group + 1) * group - 1
        pages, places = sequences.page_table[table + tokens // PAGE_TOKENS], tokens % PAGE_TOKENS
        rows[pages, places // group] = cache.entries[pages, places, 0, 0].round()
    return PagedRows(rows.to(dtype), group, sequences._replace(plans={}))


@pytest.mark.parametrize(
    ("dtype", "start", "options"),
    [
        (BF16, 0, {}),
        (FP32, 7, {"adjacent": True, "backwards": True}),
        (FP16, 4, {"backwards": True}),
    ],
)
def test_rotate(dtype, start, options):
    arguments = rows_apart(2, 60 * 19, dtype), rows_apart(2, 12, dtype), 19, start
    assert_close(*(each.rotate(*arguments, **options) for each in (entries, ops)))


@pytest.mark.parametrize("group", [1, 3, 20])
def test_cache_rows(group):
    ours, x = paged(1030, FP16, group), rows_apart(ROWS, 1030)
    plain, positions = ours._replace(rows=ours.rows.clone()), ours.sequences.positions
    pages = ours.sequences.page_table[ours.sequences.tables_by_row() + positions // PAGE_TOKENS]
    slots = pages * PAGE_TOKENS + positions % PAGE_TOKENS
    x[:, 0], slots[REAL:] = 1e6, NO_SLOT
    entries.cache_rows(x, ours, slots)
    ops.cache_rows(x, plain, slots)
    torch.testing.assert_close(ours.rows, plain.rows, rtol=0, atol=0, equal_nan=True)
    assert (ours.rows == torch.finfo(FP16).max).any()


@pytest.mark.parametrize(
    ("group", "carried", "options"),
    [
        (4, 6, {}),
        (5, 0, {"gated": True}),
        (128, 6, {"gated": True}),
        (4, 6, {"gated": True, "overlaps": True}),
    ],
)
def test_compress(group, carried, options):
    window = group * (1 + ("overlaps" in options))
    cache = paged(34 * (1 + bool(options)) + carried, BF16, window=window)
    arguments = cache, group, 34, torch.randn(group * 34) if options else None
    assert_close(*(each.compress(*arguments, **options) for each in (entries, ops)))


@pytest.mark.parametrize(
    ("dtype", "heads", "rule", "weighted"),
    [
        (BF16, 33, Choosing(5, 1), True),
        (FP32, 3, Choosing(8, 3), False),
        (FP16, 4, Choosing(1, 20), True),
        (BF16, 3, Choosing(3, 6, by_head=True, local=1), False),
        (FP32, 2, Choosing(2, 32, by_head=True), False),
    ],
)
def test_choose(dtype, heads, rule, weighted):
    keys = paged(20, dtype, 1 if rule.by_head else rule.group)
    keys.rows[keys.sequences.page_table[1:4], 0, 0] = torch.nan  # which the first sequence sees
    queries = rows_apart(ROWS, heads * 20, dtype).round_()
    weights = rows_apart(ROWS, heads, dtype).round_() if weighted else None
    ours, plain = (each.choose(queries, keys, rule, weights)[:REAL] for each in (choosing, ops))
    assert ours.tolist() == plain.tolist()
    assert num_split(keys.sequences)[0]


def test_a_context_that_is_not_split_is_chosen_from_a_segment_at_a_time(monkeypatch):
    monkeypatch.setattr(choosing, "PARTS_BYTES", 0)
    keys, rule = paged(16, BF16, spans=[(200, 202)]), Choosing(7, 1)
    queries = rows_apart(4, 8 * 16, BF16).round_()
    ours, plain = (each.choose(queries, keys, rule)[:2] for each in (choosing, ops))
    assert ours.tolist() == plain.tolist()
    assert num_split(keys.sequences) == [0]


@pytest.mark.parametrize(
    ("cache_type", "size", "group", "kv_heads", "rule", "options"),
    [
        (BF16, 512, 2, 1, Choosing(40, 1), {"rotary_size": 64}),
        (FP32, 20, 19, 1, Choosing(50, 4), {"rotary_size": 0, "invariant": True}),
        (torch.float8_e4m3fn, 32, 3, 2, Choosing(3, 50, by_head=True, local=1), {}),
        (FP16, 24, 3, 2, Choosing(40, 4), {"soft_cap": 1.5}),
        (BF16, 32, 2, 1, Choosing(9, 4), {"rotary_size": 0, "window": 150, "entries": 4}),
        (FP32, 16, 2, 1, None, {"rotary_size": 0, "window": 8, "entries": 20}),
        (FP16, 16, 2, 1, None, {"rotary_size": 0}),
    ],
)
@pytest.mark.parametrize(
    "spans", [MIXED, pytest.param(MIXED[:1], marks=pytest.mark.full)], ids=["mixed", "alone"]
)
def test_attend_chosen(cache_type, size, group, kv_heads, rule, options, spans):
    options, dtype = dict(options), BF16 if cache_type.itemsize == 1 else cache_type
    layout = {"window": options.get("window"), "rotary_size": options.pop("rotary_size", None)}
    cache, sequences = scattered(spans, kv_heads, size, cache_type, **layout)
    rows, real = len(sequences.positions), int(sequences.row_starts[-1])
    if rule:
        keys = paged(8, FP32, 1 if rule.by_head else rule.group, spans)
        lists = ops.choose(torch.randn(rows, kv_heads * 8), keys, rule).view(rows, -1, rule.width)
        options |= {"choice": lists, "choice_group": rule.group}
    if "entries" in options:  # in pages of their own, which the same table lists further on
        further = paged(size, dtype, options["entries"], spans)
        table = torch.cat([sequences.page_table, further.sequences.page_table])
        starts = further.sequences.table_starts + len(sequences.page_table)
        sequences = sequences._replace(page_table=table)
        options["entries"] = further._replace(sequences=sequences._replace(table_starts=starts))
        options["sinks"] = torch.randn(group)
    queries = rows_apart(rows, group * kv_heads * cache.entries.shape[-1], dtype)
    arguments = queries, cache, sequences, size**-0.5
    assert_close(*(each.attend_chosen(*arguments, **options)[:real] for each in (chosen, ops)))
