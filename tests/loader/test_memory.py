import logging

import pytest

from stoker.contracts.cache import FULL
from stoker.contracts.runner import StepLimits
from stoker.graph.cache_layout import PageLayout
from stoker.loader.memory import CacheConfig, Demand, plan_cache
from stoker.machine import Memory


def plan(available, total=None, sequences=256, **flags):
    """A model of 1,000 bytes, whose whole context of 1,600 tokens takes 1,000 more."""
    pages = PageLayout(10, (FULL,), {})
    demand = Demand(weight_bytes=900, workspace_bytes=100, pages=pages)
    limits = StepLimits(512, sequences, 256, flags.get("max_model_len", 1600))
    memory = Memory(total or available, available)
    found = plan_cache([demand], limits, memory, CacheConfig(**flags))
    return found.caches[0].num_pages, found.context, *found.problems


def test_the_cache_sizes_itself():
    assert plan(11_000) == (500, 1600)  # half of what is left
    assert plan(11_000, sequences=2) == (200, 1600)  # no more than requests can hold
    assert plan(2_500) == (100, 1600)  # more than half, for one whole context
    assert plan(11_000, kv_cache_memory_bytes=3_000) == (300, 1600)
    assert plan(11_000, total=20_000, memory_utilization=0.25) == (400, 1600)


def test_a_context_that_does_not_fit_is_shortened_aloud(caplog):
    with caplog.at_level(logging.WARNING):
        assert plan(1_500) == (45, 720)
    assert "serving 720 tokens of context" in caplog.text


@pytest.mark.parametrize(
    ("available", "flags", "pages", "sentence"),
    [
        (900, {}, 100, "a smaller or quantised model"),
        (950, {}, 100, "lower --max-num-seqs"),
        (900, {"kv_cache_memory_bytes": 5_000}, 500, "The model needs"),
        (1_005, {}, 100, "free some memory"),
        (1_500, {"max_model_len": 1600}, 100, "lower --max-model-len to 720"),
        (1_500, {"kv_cache_memory_bytes": 2_000}, 200, "--kv-cache-memory-bytes asks for"),
        (9_000, {"memory_utilization": 0.1}, 100, "raise --gpu-memory-utilization"),
    ],
)
def test_what_cannot_fit_is_a_problem_and_is_planned_as_asked(available, flags, pages, sentence):
    *figures, problem = plan(available, **flags)
    assert figures == [pages, 1600]
    assert sentence in problem


def test_a_draft_model_shares_the_memory():
    large, small = (
        Demand(weight_bytes=400, workspace_bytes=100, pages=PageLayout(size, groups, {}))
        for size, groups in [(8, (FULL,)), (1, (FULL, FULL))]
    )
    limits, memory = StepLimits(512, 256, 256, 1600), Memory(11_000, 11_000)
    found = plan_cache([large, small], limits, memory, CacheConfig())
    assert [cache.num_pages for cache in found.caches] == [500, 1000]  # 5,000 bytes: half the rest


GIB = 1 << 30


def on_a_gpu(free, **flags):
    """The GiB of cache beside 10 of weights and 2 of workspace, on a GPU of 80."""
    pages = PageLayout(GIB // 4, (FULL,), {})
    demand = Demand(weight_bytes=10 * GIB, workspace_bytes=2 * GIB, pages=pages)
    memory = Memory(80 * GIB, int(free * GIB), dedicated=True)
    found = plan_cache([demand], StepLimits(512, 256, 256, 64), memory, CacheConfig(**flags))
    return found.caches[0].num_pages / 4, *found.problems


def test_each_engines_share_of_a_gpu_keeps_its_meaning(caplog):
    assert on_a_gpu(79.5) == (72 - 12,)
    assert on_a_gpu(79.5, memory_utilization=0.95) == (76 - 12,)
    assert on_a_gpu(79.5, static_fraction=0.95) == (76 - 10,)
    assert on_a_gpu(79.5, memory_utilization=0.5, static_fraction=0.5) == (40 - 12,)
    assert caplog.text == ""


@pytest.mark.parametrize(
    ("wish", "fits"), [("memory_utilization", 0.49), ("static_fraction", 0.46)]
)
def test_a_gpu_that_others_use_is_reported_with_the_share_that_fits(wish, fits, caplog):
    assert on_a_gpu(40, **{wish: 0.9}) == (27.5,)
    assert f"(40.00 GiB of the GPU's 80.00 GiB is in use), and {fits} would fit" in caplog.text
    caplog.clear()
    assert on_a_gpu(40, **{wish: fits})[0] > 26.5
    assert caplog.text == ""


def test_a_gpu_that_others_have_filled_is_named(caplog):
    assert on_a_gpu(40) == (27.5,)
    assert "--gpu-memory-utilization 0.49" in caplog.text
    assert "75.00 GiB of the GPU's 80.00 GiB is in use" in on_a_gpu(5)[1]


def test_fixed_pages_are_taken_before_the_rest_is_shared():
    decoder = Demand(400, 100, PageLayout(10, (FULL,), {}))
    encoder = Demand(300, 100, PageLayout(25, (FULL,), {}), fixed_pages=4)
    limits, memory = StepLimits(512, 256, 256, 1600), Memory(11_000, 11_000)
    found = plan_cache([decoder, encoder], limits, memory, CacheConfig())
    assert [cache.num_pages for cache in found.caches] == [500, 4]


MIB = 1 << 20


def hybrid(available, slot_bytes=150 * MIB, groups=(FULL,), sequences=256, **flags):
    """(GiB of pages, slots, sequences, context, problems). By default, of a Qwen3.5-27B."""
    pages = PageLayout(MIB, groups, {}, slot_bytes)
    limits = StepLimits(512, sequences, 256, flags.get("max_model_len", 262_144))
    memory = Memory(int(available * GIB), int(available * GIB))
    found = plan_cache([Demand(0, 0, pages)], limits, memory, CacheConfig(**flags))
    [cache] = found.caches
    assert found.problems or cache.num_pages * MIB + cache.num_slots * slot_bytes <= memory.total
    assert cache.num_slots >= 2 * found.sequences
    size = round(cache.num_pages / 1024, 1)
    return size, cache.num_slots, found.sequences, found.context, *found.problems


def test_slots_and_pages_share_the_cache():
    assert hybrid(150) == (37.5, 256, 85, 262_144)  # half of it each
    assert hybrid(48) == (16, 96, 32, 262_144)  # it grows for a context and 16 conversations
    assert hybrid(30) == (16, 75, 25, 262_144)  # of which the context comes first
    assert hybrid(12)[1:] == (32, 10, 100_144)  # but it is shortened for a few sequences
    assert hybrid(20, max_model_len=262_144) == (16.1, 13, 4, 262_144)  # unless it was asked for
    assert hybrid(48, max_model_len=1024) == (3.1, 143, 47, 1024)  # pages that nobody could use
    assert hybrid(150, sequences=2, max_model_len=4096) == (0.5, 24, 2, 4096)  # nor slots
    assert hybrid(48, slot_bytes=MIB // 8)[:3] == (23.7, 2432, 256)  # as in LFM2


def test_without_a_prefix_cache_slots_are_for_running_and_for_drafts():
    assert hybrid(48, prefix_caching=False)[1:3] == (54, 27)
    assert hybrid(150, sequences=4, prefix_caching=False, max_drafts=3)[1:3] == (11, 4)


def test_a_model_with_no_paged_layer():
    assert hybrid(30, groups=()) == (0, 102, 34, 262_144)


def test_fewer_sequences_than_were_asked_for_are_told(caplog):
    hybrid(150, sequences=85)
    assert caplog.text == ""
    hybrid(150, sequences=86)
    assert "up to 85 sequences at once, not the 86 of --max-num-seqs" in caplog.text


def test_the_advised_context_leaves_slots_for_snapshots():
    usual = hybrid(12)
    assert hybrid(12, max_model_len=262_144)[-1].endswith(f"lower --max-model-len to {usual[3]}.")
    assert hybrid(12, max_model_len=usual[3])[1] >= usual[1]


def test_too_few_slots_for_the_prefix_cache_are_told(caplog):
    hybrid(150, sequences=1, max_mamba_cache_size=8)
    hybrid(150, sequences=1, max_mamba_cache_size=2, prefix_caching=False)
    assert caplog.text == ""
    assert hybrid(12, sequences=1, max_model_len=170_000)[1] < 8
    assert "the prefix cache needs 8" in caplog.text and "lower --max-model-len" in caplog.text


def test_sglangs_flags_size_the_slots(caplog):
    assert hybrid(150, max_mamba_cache_size=100)[1:3] == (100, 33)
    assert hybrid(150, mamba_full_memory_ratio=3)[:2] == (18.8, 384)
    assert hybrid(150, mamba_full_memory_ratio=1e308)[1] >= 2
    assert "no effect" not in caplog.text
    assert hybrid(150, max_mamba_cache_size=2, mamba_full_memory_ratio=3)[1:3] == (2, 1)
    assert "ratio has no effect: --max-mamba-cache-size is given" in caplog.text
    assert plan(11_000, max_mamba_cache_size=9, mamba_full_memory_ratio=3) == (500, 1600)
    assert caplog.text.count("has no effect: this model has no recurrent layers") == 2


@pytest.mark.parametrize(
    ("flags", "sentence"),
    [
        ({"kv_cache_memory_bytes": 200 * MIB}, "2 slots of recurrent state need 300 MiB"),
        ({"max_mamba_cache_size": 1000}, "or lower --max-mamba-cache-size"),
        (
            {"kv_cache_memory_bytes": GIB, "max_model_len": 16_384},
            "room for 724 MiB beside 300 MiB of recurrent state",
        ),
    ],
)
def test_state_that_cannot_fit_is_a_problem(flags, sentence):
    assert sentence in hybrid(30, **flags)[-1]
