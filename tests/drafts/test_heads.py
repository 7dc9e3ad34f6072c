"""Draft heads compute what their descriptions say, and change no bit of the output."""

from dataclasses import replace

import pytest
import torch

from stoker import EngineArgs, SamplingParams
from stoker.backends.drafting import DraftingRunner
from stoker.loader.start import plan_model
from tests.drafts.heads import MAKERS, answers, drafting
from tests.support.checkpoints import VOCAB_SIZE, random_tokens
from tests.support.internals import stats_of
from tests.support.running import generate, start
from tests.support.tiers import full, slow

TOLERANCE = 2e-4
KINDS = ["qwen3.5", "eagle3", "assistant"]
TIERS = dict.fromkeys(KINDS, ()) | dict.fromkeys(["glm", "glm-lite", "deepseek-v3.2"], full)
TIERS |= dict.fromkeys(["glm5-next", "qwen4"], full)
HEADS = [pytest.param(name, marks=TIERS.get(name, slow)) for name in MAKERS]


class Spy:
    """Stands for a head's runner, and keeps the whole distribution behind each draft."""

    def __init__(self, head, width):
        self.head, self.width, self.rows = head, width, []

    def submit(self, batch):
        asked = [replace(x, sampling=replace(x.sampling, logprobs=self.width)) for x in batch]
        self.head.submit(asked)

    def collect(self):
        samples = self.head.collect()
        for _, found, _ in samples:
            self.rows.append(
                torch.tensor(found.top_logprobs)[torch.argsort(torch.tensor(found[2]))]
            )
        return samples


@pytest.mark.parametrize("backend", ["cpu", pytest.param("torch", marks=slow)])
@pytest.mark.parametrize("name", HEADS)
def test_a_head_matches_plain_torch(pair, monkeypatch, name, backend):
    """Over a chunked prompt that outgrows the windows, after wrong drafts, and on cached pages."""
    made, rounds, draft = pair(name), [], DraftingRunner.draft
    width = len(made.logits([1, 2], []))

    def spied(runner, batch):
        head = runner._head
        runner._head = spy = Spy(head, width)
        [drafts] = found = draft(runner, batch)
        runner._head = head
        rounds.append((list(batch[0].tokens), drafts, spy.rows))
        return found

    monkeypatch.setattr(DraftingRunner, "draft", spied)
    llm = drafting(made, backend=backend, max_num_batched_tokens=24, max_num_seqs=4)
    for max_tokens, cached in ((6, 0), (4, 32)):
        params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
        assert generate(llm, [random_tokens(45)], params)[0].num_cached_tokens == cached
    assert [len(drafts) for _, drafts, _ in rounds] == [3, 3, 2, 1, 2, 1]
    for known, drafts, rows in rounds:
        for number, row in enumerate(rows):
            expected = made.logits(known, drafts[:number]).log_softmax(-1)
            assert (row - expected).abs().max() < TOLERANCE
            assert drafts[number] == expected.argmax() + VOCAB_SIZE - width


@pytest.mark.parametrize("backend", ["cpu", pytest.param("torch", marks=slow)])
@pytest.mark.parametrize("name", ["qwen3.5", "speculators", "assistant"])
def test_a_head_that_knows_the_model_is_right_when_sampling_too(pair, name, backend):
    llm = drafting(pair(name, 0), backend=backend)
    settings = [{"temperature": 0}, {"seed": 1}, {"seed": 2, "top_k": 9, "frequency_penalty": 1}]
    params = [SamplingParams(max_tokens=41, ignore_eos=True, **each) for each in settings]
    generate(llm, [random_tokens(20, seed) for seed in range(3)], params)
    stats = stats_of(llm)
    assert stats.num_draft_tokens >= 90
    assert stats.num_accepted_tokens > 0.9 * stats.num_draft_tokens


def test_a_head_with_part_of_the_vocabulary_is_right_when_greedy(pair):
    llm = drafting(pair("eagle3", 0), 1)  # a second would have the first in its residual too
    params = SamplingParams(temperature=0, max_tokens=13, ignore_eos=True)
    generate(llm, [random_tokens(20, seed) for seed in range(8)], params)
    stats = stats_of(llm)
    assert stats.num_accepted_tokens > 0.8 * stats.num_draft_tokens > 30  # it lacks 7% of tokens


def tight(made, **settings):
    """Short steps, and pages for one sequence of the longest length."""
    settings |= {"max_model_len": 112, "max_num_seqs": 4, "max_num_batched_tokens": 27}
    args = EngineArgs(made.folder, speculative_config=made.config, **settings)
    decoder = plan_model(args).decoder
    pages, num_slots = decoder.footprint.pages, 20 * bool(decoder.cache.num_slots)
    num_pages = decoder.cache.pages_needed(112, 27)
    size = pages.page_bytes * num_pages + pages.slot_bytes * num_slots
    return settings | {"kv_cache_memory_bytes": size, "max_mamba_cache_size": num_slots or None}


@pytest.mark.parametrize("name", HEADS)
def test_drafts_change_no_bit(pair, name):
    """In chunks, from cached prefixes and after preemption."""
    made, settings = pair(name, 0.03), {"dtype": "bfloat16"}
    expected = answers(start(made.folder, **settings))
    llm = drafting(made, 5, **tight(made, **settings))
    assert answers(llm) == expected
    assert answers(llm) == expected
    stats = stats_of(llm)
    assert stats.num_preemptions and stats.prefix_cache_hits
    assert 20 < stats.num_accepted_tokens < stats.num_draft_tokens - 20
