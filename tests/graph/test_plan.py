import logging
from types import SimpleNamespace

import pytest

from stoker.graph.pages import PageLayout
from stoker.graph.plan import CacheWishes, plan_cache
from stoker.graph.runner import StepLimits
from stoker.machine import Memory


def plan(available, total=None, sequences=256, **wishes):
    """A model of 1,000 bytes, whose whole context of 1,600 tokens takes 1,000 more."""
    pages = PageLayout(10, (None,), {})
    executable = SimpleNamespace(weight_bytes=900, workspace_bytes=100, pages=pages)
    limits = StepLimits(512, sequences, 256, wishes.get("max_model_len", 1600))
    memory = Memory(total or available, available)
    found = plan_cache([executable], limits, memory, CacheWishes(**wishes))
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
    ("available", "wishes", "pages", "sentence"),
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
def test_what_cannot_fit_is_a_problem_and_is_planned_as_asked(available, wishes, pages, sentence):
    *figures, problem = plan(available, **wishes)
    assert figures == [pages, 1600]
    assert sentence in problem


def test_a_draft_model_shares_the_memory():
    large, small = (
        SimpleNamespace(weight_bytes=400, workspace_bytes=100, pages=PageLayout(size, windows, {}))
        for size, windows in [(8, (None,)), (1, (None, None))]
    )
    limits, memory = StepLimits(512, 256, 256, 1600), Memory(11_000, 11_000)
    found = plan_cache([large, small], limits, memory, CacheWishes())
    assert [cache.num_pages for cache in found.caches] == [500, 1000]  # 5,000 bytes: half the rest
