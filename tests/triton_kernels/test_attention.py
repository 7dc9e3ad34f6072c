from itertools import accumulate

import pytest
import torch

from stoker.backends.torch import ops
from stoker.backends.torch.interface import Cache, Sequences
from stoker.backends.torch.triton import attention, attention_tiles, launching, rotary
from stoker.contracts.cache import NO_PAGE, PAGE_TOKENS
from tests.triton_kernels.comparing import assert_close, integers, rows_apart

pytestmark = pytest.mark.slow

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
# Ranges of positions: a decode, a prompt, nothing, drafts, a later chunk, a first token, padding.
MIXED = [(300, 301), (0, 37), (5, 5), (126, 130), (70, 115), (0, 1), (0, 0)]


@pytest.fixture(autouse=True)
def large_gpu(monkeypatch):
    """The interpreter splits these short contexts too, in either kind of tile."""
    monkeypatch.setattr(attention_tiles, "HIGH_KEYS", 64)
    monkeypatch.setattr(attention_tiles, "SEGMENT", 128)
    if launching.INTERPRETED:
        monkeypatch.setattr(
            attention_tiles, "gpu_properties", lambda device: launching.GpuProperties(8, 99 << 10)
        )


def scattered(spans, kv_heads, size, dtype, window=None, sees_all=False, rotary_size=None):
    """A step whose pages are in no order, with NaN in every slot that no row may see."""
    counts = [-(-end // PAGE_TOKENS) for _, end in spans]
    table, table_starts = torch.randperm(sum(counts)).int() + 1, [0, *accumulate(counts)]
    sides, size = (2, size) if rotary_size is None else (1, size + rotary_size)
    entries = torch.full((len(table) + 1, sides, kv_heads, PAGE_TOKENS, size), torch.nan)
    entries = entries.permute(0, 3, 1, 2, 4)
    for (start, end), first in zip(spans, table_starts, strict=False):
        oldest = max(start - window + 1, 0) if window else 0
        seen = torch.arange(oldest, end)
        slots = table[first + seen // PAGE_TOKENS], seen % PAGE_TOKENS
        entries[slots] = torch.randn(len(seen), sides, kv_heads, size)
        table[first : first + oldest // PAGE_TOKENS] = NO_PAGE
    positions = [position for span in spans for position in range(*span)]
    last_visible = (
        [end - 1 for start, end in spans for _ in range(start, end)] if sees_all else positions
    )
    sizes = [end - start for start, end in spans]
    columns = [0, *accumulate(sizes)], [*positions, 0, 0], [*last_visible, 0, 0]  # two padding rows
    sequences = Sequences(
        *map(integers, columns), table, integers(table_starts[:-1]), max(sizes), 512
    )
    scales = torch.tensor([0.7, 1.9][:sides]) if dtype.itemsize == 1 else None
    return Cache(entries.to(dtype), scales, rotary_size or 0), sequences


def assert_as_twin(queries, cache, sequences, **options):
    scale, rows = cache.entries.shape[-1] ** -0.5, int(sequences.row_starts[-1])
    actual = attention.attend(queries, cache, sequences, scale, **options)
    assert_close(actual[:rows], ops.attend(queries, cache, sequences, scale, **options)[:rows])


@pytest.mark.parametrize(
    ("dtype", "cache_type", "size", "group", "kv_heads", "options"),
    [
        (FP32, FP32, 24, 1, 2, {}),
        (FP32, FP32, 8, 2, 1, {"window": 20, "soft_cap": 1.5, "sinks": True}),
        (FP16, FP16, 64, 7, 2, {"sinks": True}),
        (FP16, FP16, 96, 3, 1, {"window": 150, "sees_all": True}),
        (FP16, FP16, 64, 3, 1, {"window": 1, "invariant": True}),
        (BF16, BF16, 128, 20, 1, {"soft_cap": 2.0}),
        (BF16, torch.float8_e4m3fn, 256, 2, 1, {"window": 100}),
        (FP16, torch.float8_e5m2, 512, 1, 1, {}),
        (FP32, torch.float8_e4m3fn, 16, 1, 1, {"sees_all": True}),
        (FP16, FP16, 32, 5, 1, {"window": 200, "chunked": True}),
        (FP32, FP32, 16, 19, 1, {"window": 24, "chunked": True, "invariant": True}),
        (BF16, torch.float8_e4m3fn, 32, 2, 2, {"sinks": True, "invariant": True}),
        (BF16, BF16, 512, 5, 1, {"rotary_size": 64}),
        (FP32, FP32, 20, 3, 1, {"rotary_size": 6, "invariant": True}),
        (FP16, torch.float8_e4m3fn, 32, 2, 1, {"rotary_size": 16}),
        (FP16, FP16, 32, 2, 1, {"rotary_size": 0}),
    ],
)
def test_a_mixed_step(dtype, cache_type, size, group, kv_heads, options):
    options, heads = dict(options), group * kv_heads
    layout = {name: options.pop(name) for name in options.keys() & {"sees_all", "rotary_size"}}
    cache, sequences = scattered(MIXED, kv_heads, size, cache_type, options.get("window"), **layout)
    if "sinks" in options:
        options["sinks"] = 3 * torch.randn(heads)
    queries = rows_apart(len(sequences.positions), heads * cache.entries.shape[-1], dtype)
    assert_as_twin(queries, cache, sequences, **options)


@pytest.mark.skipif(not launching.INTERPRETED, reason="a GPU takes its own way in the other tests")
def test_where_the_gpu_widens_fp8(monkeypatch):
    monkeypatch.setattr(
        launching, "gpu_properties", lambda device: launching.GpuProperties(2, 99 << 10, True)
    )
    cache, sequences = scattered([(30, 31), (0, 20)], 1, 32, torch.float8_e4m3fn)
    assert_as_twin(rows_apart(23, 32, BF16), cache, sequences)


def num_split(sequences):
    """How many tiles each launch of the step has split."""
    return [int(each.counts[1]) for each in sequences.plans.values()]


@pytest.mark.parametrize("invariant", [False, True])
def test_a_prompt_is_split_with_its_parts_in_order(invariant):
    """Its 30 rows are two tiles or more, with unmasked blocks in some of their items."""
    cache, sequences = scattered([(460, 490), (2, 3)], 1, 16, FP16, 400)
    sequences = sequences._replace(plans={})
    assert_as_twin(rows_apart(33, 80, FP16), cache, sequences, window=400, invariant=invariant)
    assert num_split(sequences)[-1] >= 2


def test_a_later_layer_reuses_the_list_of_its_kind():
    cache, sequences = scattered([(200, 201)], 1, 16, FP16)
    queries, sequences = rows_apart(3, 16, FP16), sequences._replace(plans={})
    for window in None, 20, None, 20:
        assert_as_twin(queries, cache, sequences, window=window)
    assert num_split(sequences) == [1, 0]


@pytest.mark.parametrize(("dtype", "window"), [(BF16, 290), (FP32, None)])
def test_invariant_rows_have_the_same_bits_split_or_whole(monkeypatch, dtype, window):
    cache, whole = scattered([(0, 400)], 1, 16, dtype)
    queries = torch.randn(400, 3 * 16).to(dtype)
    options = {"scale": 0.25, "window": window, "sinks": torch.randn(3), "invariant": True}

    def run(*chunks):
        rows = integers([row for chunk in chunks for row in chunk])
        starts = integers([0, *accumulate(map(len, chunks))])
        step = Sequences(starts, rows, rows, whole.page_table, 0 * starts[1:], 400, 512, {})
        return attention.attend(queries[rows], cache, step, **options), rows - 370, num_split(step)

    with monkeypatch.context() as patch:
        patch.setattr(attention_tiles, "PARTS_BYTES", 0)
        expected, _, splits = run(range(370, 400))
    assert splits == [0]
    for chunks in [[399]], [[383, 384, 385], [371], range(375, 398)]:
        actual, rows, splits = run(*chunks)
        assert splits[0] >= len(chunks)
        assert torch.equal(actual, expected[rows])


@pytest.mark.skipif(launching.INTERPRETED, reason="takes 4 GiB")
def test_pages_beyond_32_bits():
    entries = torch.empty(2**21 + 2, PAGE_TOKENS, 2, 1, 64, dtype=torch.float8_e4m3fn)
    page, x = len(entries) - 1, torch.randn(3, 64).to(BF16)
    positions = integers([0, 1, 2])
    rotary.rotate_and_cache(x, x, x, Cache(entries), page * PAGE_TOKENS + positions, None)
    assert torch.equal(entries[page, :3, 0, 0].float(), x.to(entries.dtype).float())
    step = Sequences(integers([0, 3]), positions, positions, integers([page]), integers([0]), 3, 16)
    assert_as_twin(x, Cache(entries), step)
