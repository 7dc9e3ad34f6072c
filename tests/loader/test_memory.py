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
