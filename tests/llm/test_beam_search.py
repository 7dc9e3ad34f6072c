"""Beam search on tiny models, against transformers' and against trying every output."""

import asyncio
from itertools import product

import pytest
import torch

from stoker import AsyncLLM, EngineArgs, RequestError, SamplingParams
from stoker.engine.cache.pool import PagePool
from stoker.engine.messages import Beams
from stoker.llm.async_llm import model_of
from stoker.llm.request import GenerationRequest
from stoker.sampling_params import BeamSearchParams
from tests.engine.fake_model import POISON
from tests.engine.rig import Rig, request
from tests.support.checkpoints import random_model, save
from tests.support.tiers import full, slow

PROMPT = list(range(40, 67))  # so that the outputs cross the end of a page
STOPS = list(range(3, 250, 9))
TIGHT = {"kv_cache_memory_bytes": 128 << 10, "max_model_len": 96}  # so that searches must wait


class Searcher:
    def __init__(self, folder, family="llama", **settings):
        self.reference = random_model(family)
        usual = {"dtype": "float32", "threads": 1, "kv_cache_memory_bytes": 16 << 20}
        self.llm = AsyncLLM(EngineArgs(str(save(self.reference, folder)), **usual | settings))
        self.model = model_of(self.llm)

    async def search(self, penalty=1.0, prompt=PROMPT, **fields):
        params = SamplingParams(**{"ignore_eos": True, "logprobs": 0} | fields)
        prepared = self.model.prepare(GenerationRequest(prompt, params, length_penalty=penalty))
        stream = self.model.stream(prepared, "beams", by_token=False)
        return [delta async for deltas in stream for delta in deltas]

    def by_transformers(self, width, penalty, **settings):
        found = self.reference.generate(
            torch.tensor([PROMPT]),
            num_beams=width,
            num_return_sequences=width,
            length_penalty=penalty,
            eos_token_id=STOPS,
            pad_token_id=0,
            output_scores=True,
            return_dict_in_generate=True,
            **settings,
        )
        rows = [row[len(PROMPT) :] for row in found.sequences.tolist()]
        ends = [next((i + 1 for i, x in enumerate(row) if x in STOPS), None) for row in rows]
        return [row[:end] for row, end in zip(rows, ends, strict=True)], found.sequences_scores

    def check(self, width, penalty, min_tokens=0):
        asked = {"n": width, "max_tokens": 12, "min_tokens": min_tokens, "stop_token_ids": STOPS}
        beams = asyncio.run(self.search(penalty, **asked))
        outputs, scores = self.by_transformers(
            width, penalty, max_new_tokens=12, min_new_tokens=min_tokens
        )
        assert [each.token_ids for each in beams] == outputs
        ours = [total(each) / len(each.token_ids) ** penalty for each in beams]
        assert ours == pytest.approx(scores.tolist(), rel=1e-4)
        reasons = ["stop" if each[-1] in STOPS else "length" for each in outputs]
        assert [each.finish_reason for each in beams] == reasons


def total(beam):
    return sum(at[token].logprob for at, token in zip(beam.logprobs, beam.token_ids, strict=True))


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    searcher = Searcher(tmp_path_factory.mktemp("tiny"))
    yield searcher
    searcher.llm.shutdown()


@pytest.mark.parametrize(
    ("width", "penalty", "min_tokens"),
    [(2, 1.0, 0), (5, 1.0, 0), (5, 0.0, 0), (4, 2.0, 0), (3, -1.0, 0), (4, 0.5, 5)],
)
def test_the_beams_and_their_scores_are_those_of_transformers(tiny, width, penalty, min_tokens):
    tiny.check(width, penalty, min_tokens)


@pytest.mark.parametrize(
    "settings",
    [
        {"max_num_seqs": 2, "enable_prefix_caching": False},
        pytest.param({"family": "qwen3_5_text"}, marks=slow),
        pytest.param({"backend": "torch"}, marks=slow),
        pytest.param({"tensor_parallel_size": 2, "engine_process": True}, marks=slow),
        pytest.param({"pipeline_parallel_size": 2}, marks=full),
        pytest.param({"data_parallel_size": 2}, marks=full),
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_every_kind_of_engine_finds_them(settings, tmp_path):
    searcher = Searcher(tmp_path, **settings)
    try:
        searcher.check(4, 1.5)
        check_exhaustively(searcher)
    finally:
        searcher.llm.shutdown()


def check_exhaustively(searcher):
    """Nine beams lose none of the outputs that three tokens make in three places."""
    allowed = [200, 7, 90]
    outputs = torch.tensor(list(product(allowed, repeat=3)))
    inputs = torch.cat([torch.tensor(PROMPT).expand(len(outputs), -1), outputs], dim=1)
    with torch.no_grad():
        logprobs = searcher.reference(inputs).logits[:, -4:-1].log_softmax(-1)
    best = logprobs.gather(2, outputs[..., None]).sum((1, 2)).topk(9)
    beams = asyncio.run(searcher.search(n=9, max_tokens=3, allowed_token_ids=allowed))
    assert [each.token_ids for each in beams] == outputs[best.indices].tolist()
    assert list(map(total, beams)) == pytest.approx(best.values.tolist(), rel=1e-4)


def test_one_beam_is_greedy_and_reports_the_same_logprobs(tiny):
    async def greedy():
        params = SamplingParams(temperature=0, max_tokens=9, logprobs=3, ignore_eos=True)
        return [each async for each in tiny.llm.generate(PROMPT, params, "greedy")][-1].outputs[0]

    [beam], plain = asyncio.run(tiny.search(max_tokens=9, logprobs=3)), asyncio.run(greedy())
    assert (beam.token_ids, beam.logprobs, beam.text) == (
        plain.token_ids,
        plain.logprobs,
        plain.text,
    )


def test_a_search_is_one_request_to_the_prefix_cache_and_to_a_pause(tiny):
    async def paused_during_it(mode):
        task = asyncio.create_task(tiny.search(n=3, max_tokens=20 if mode == "wait" else 4000))
        before = tiny.model.stats.prefix_cache_queries
        while tiny.model.stats.prefix_cache_queries == before:
            await asyncio.sleep(0)
        await tiny.llm.pause_generation(mode=mode)
        beams = await task
        await tiny.llm.resume_generation()
        assert tiny.model.stats.prefix_cache_queries == before + len(PROMPT)
        assert tiny.model.stats.kv_cache_usage == 0
        return [each.finish_reason for each in beams]

    assert asyncio.run(paused_during_it("wait")) == ["length"] * 3
    assert asyncio.run(paused_during_it("abort")) == ["abort"] * 3


@pytest.mark.parametrize(
    "fields",
    [
        {"repetition_penalty": 1.1},
        {"logit_bias": {3: 1}},
        {"prompt_logprobs": 0},
        {"skip_reading_prefix_cache": True},
        {"n": 21},
        {"n": 5, "allowed_token_ids": [5, 6], "max_tokens": 2},
        {"stop_token_ids": [5] * 257},
    ],
    ids=lambda fields: "-".join(fields),
)
def test_what_a_search_cannot_follow_is_refused_by_name(tiny, fields):
    with pytest.raises(RequestError) as refusal:
        asyncio.run(tiny.search(**fields))
    assert refusal.value.param == next(iter(fields))


@pytest.mark.parametrize(
    "fields", [{"beam_width": 0}, {"max_tokens": 0}, {"length_penalty": float("nan")}], ids=str
)
def test_the_options_are_checked_on_creation(fields):
    with pytest.raises(RequestError, match=next(iter(fields))):
        BeamSearchParams(**{"beam_width": 2, "max_tokens": 4} | fields)


@slow
@pytest.mark.parametrize(
    ("family", "memory"),
    [("llama", {}), ("qwen3_5_text", {}), ("llama", TIGHT), ("gemma3_text", TIGHT)],
)
def test_searches_that_crowd_each_other_and_are_dropped_find_what_they_find_alone(
    family, memory, tmp_path
):
    searcher = Searcher(tmp_path, family, max_num_seqs=5, max_num_batched_tokens=24, **memory)

    async def search(number):
        asked = {"n": 1 + number % 4, "max_tokens": 14, "stop_token_ids": STOPS}
        beams = await searcher.search(prompt=PROMPT[number:] * (1 + number % 3), **asked)
        return [(each.token_ids, each.logprobs) for each in beams]

    async def compare():
        alone = [await search(number) for number in range(8)]
        tasks = [asyncio.create_task(search(number)) for number in range(8) for _ in range(2)]
        for kept, dropped, expected in zip(tasks[::2], tasks[:0:-2], alone, strict=True):
            assert await kept == expected
            dropped.cancel()
        await searcher.llm.pause_generation(mode="wait")
        assert searcher.model.stats.kv_cache_usage == 0

    try:
        asyncio.run(compare())
    finally:
        searcher.llm.shutdown()


def test_the_pages_of_a_prompt_are_held_once_for_all_beams_and_rounds(tiny, monkeypatch):
    shared, share = [], PagePool.share
    monkeypatch.setattr(PagePool, "share", lambda *given: shared.append(0) or share(*given))
    asyncio.run(tiny.search(prompt=list(range(160)), n=8, max_tokens=10))
    assert len(shared) == 160 // 16


def searching(prompt):
    rig, beams = Rig(), Beams(1.0, None)
    rig.add(*(request(key, prompt, 5, parent_id=0, beams=beams) for key in range(3)))
    return rig


def test_a_probe_that_fails_ends_all_of_its_search():
    rig = searching([1, POISON, 2])
    rig.step()
    assert [each.finish_reason for [each] in rig.updates.values()] == ["error"] * 3
    assert not rig.scheduler.has_work


def test_an_engine_that_stops_ends_each_of_its_requests_once():
    ends = searching([1, 2]).scheduler.last_report("abort", None).updates
    assert [(each.id, each.finish_reason) for each in ends] == [(key, "abort") for key in range(3)]
