"""Heads in graphs, histories on the device and steps in halves, against the plain loop."""

import random

import pytest
import torch

from stoker import SamplingParams
from stoker.backends.torch import hardware, histories, sampler_inputs
from stoker.backends.torch.outputs import best_tokens
from stoker.backends.torch.runner import TorchRunner
from stoker.engine.spec_decode.speculator import Speculator
from stoker.sampling_params import StructuredOutputsParams
from tests.gpu.test_runner import REFERENCE, TIGHT, answers, assert_same, workload
from tests.support.checkpoints import random_tokens
from tests.support.internals import stats_of
from tests.support.running import generate, start
from tests.support.tiers import seeds

LOOKUP = {"speculative_config": {"method": "ngram", "prompt_lookup_min": 1}}


@pytest.fixture
def halves(monkeypatch):
    """The spans of each step that was begun apart, as (drafts, unsure tokens, whether it moved)."""
    begin, finish, seen, begun = TorchRunner.begin, TorchRunner.finish, [], []

    def beginning(self, batch):
        begun[:] = [(span.num_drafts, span.num_unsure, span.start) for span in batch]
        begin(self, batch)

    def finishing(self, batch):
        seen.extend((*was[:2], was[2] != now.start) for was, now in zip(begun, batch, strict=True))
        finish(self, batch)

    monkeypatch.setattr(TorchRunner, "begin", beginning)
    monkeypatch.setattr(TorchRunner, "finish", finishing)
    return seen


def without_logprobs(work):
    """So that the head's graphs do the sampling."""
    for params in work[1]:
        params.logprobs = params.prompt_logprobs = None
    return work


def repetitive(seed):
    """Requests with so few tokens to choose from that drafts are often right, and often wrong."""
    rng, prompts, params = random.Random(seed), [], []
    for number in range(7):
        regex = rng.choice([None, None, "(ab|abc)+", "([xy]z){4,9}", "a{3,30}b"])
        allowed = None if regex else rng.sample(range(40, 60), rng.randint(2, 3))
        prompts.append(random_tokens(rng.randint(1, 30), number) + (allowed or []) * 2)
        params.append(
            SamplingParams(
                seed=number,
                max_tokens=rng.randint(10, 40),
                min_tokens=0 if regex else rng.choice([0, 9]),
                temperature=rng.choice([0, 0.6, 1.5]),
                presence_penalty=rng.choice([0, 0.5]),
                frequency_penalty=rng.choice([0, 0, 0.2]),
                allowed_token_ids=allowed,
                bad_words=["cab"] if regex and rng.random() < 0.3 else None,
                structured_outputs=regex and StructuredOutputsParams(regex=regex),
                logprobs=rng.choice([None, None, None, 0]) if seed % 2 else None,
            )
        )
    return prompts, params


@pytest.mark.parametrize("seed", seeds(6, quick_every=6))
def test_grammars_and_drafts_give_the_plain_loops_tokens(
    seed, gpu, checkpoint, halves, monkeypatch
):
    pytest.importorskip("llguidance")

    def every_offer(self, decodes, _num_rows, rows_left):
        """Whatever a row costs here."""
        counts = {}
        for each in decodes:
            offered = self.drafter.chances(each, min(3, rows_left, each.room_after_sample), 0)
            counts, rows_left = counts | {each: len(offered)}, rows_left - len(offered)
        return counts

    monkeypatch.setattr(Speculator, "_counts", every_offer)
    folder, work = checkpoint(("mistral", "gpt-oss", "llama")[seed % 3])[1], repetitive(seed)
    llm = start(folder, **TIGHT | gpu | LOOKUP)
    ours, expected = answers(llm, *work), answers(start(folder, **TIGHT | REFERENCE), *work)
    assert ours[0] == expected[0] and ours[1] == pytest.approx(expected[1], abs=2e-4)
    assert {moved for drafts, unsure, moved in halves if drafts and unsure} == {False, True}
    assert 0 < stats_of(llm).num_accepted_tokens < stats_of(llm).num_draft_tokens


def test_the_heads_graphs_give_the_reference_tokens(gpu, checkpoint):
    assert_same(checkpoint("mistral")[1], gpu, without_logprobs(workload(12)))


@pytest.mark.full
@pytest.mark.parametrize("gpu", ["triton"], indirect=True)
def test_so_they_do_through_the_kernels(gpu, checkpoint):
    assert_same(checkpoint("mistral")[1], gpu, without_logprobs(workload(5, longest=6)))


def test_biases_and_histories_may_outgrow_their_buffers(gpu, checkpoint, monkeypatch):
    monkeypatch.setattr(sampler_inputs, "MOST_FIXED_BIASES", 2)
    monkeypatch.setattr(histories, "USUAL_TOKENS", 200)
    monkeypatch.setattr(histories, "_room", lambda length: length + 2)
    folder, work = checkpoint("mistral")[1], without_logprobs(workload(12))
    ours = answers(start(folder, **TIGHT | gpu), *work)
    monkeypatch.undo()
    assert ours == answers(start(folder, **TIGHT | REFERENCE), *work)


def test_penalties_send_a_history_once(fake_gpu, checkpoint, monkeypatch):
    upload, sizes = hardware.Hardware.upload, []

    def counting(self, values, out=None):
        sizes.extend([values.size] * (out is None))  # the others go to the fixed buffers
        return upload(self, values, out)

    llm = start(checkpoint("llama")[1], device="cuda")
    monkeypatch.setattr(hardware.Hardware, "upload", counting)
    params = SamplingParams(max_tokens=20, ignore_eos=True, repetition_penalty=1.5)
    generate(llm, [random_tokens(90)], params)
    assert sizes == [2 * 90, *[2 * 2] * 19]  # places and tokens


def test_a_plain_sampler_leaves_the_body_its_graphs(fake_gpu, checkpoint):
    fake_gpu.kernels["sample"] = lambda *_: 1 / 0
    llm = start(checkpoint("llama")[1], device="cuda")
    generate(llm, [random_tokens(1)], SamplingParams(max_tokens=4, ignore_eos=True))
    assert [graph.replays for graph in fake_gpu.graphs] == [4]


@pytest.mark.parametrize("width", [100, 1280, 5001])
@pytest.mark.parametrize("count", [1, 5, 20])
def test_the_best_tokens_come_by_score_and_then_by_id(width, count):
    scores = torch.randn(6, width, generator=torch.Generator().manual_seed(count))
    scores[1], scores[2] = scores[1].round(), scores[2].clamp(max=0) * (scores[1] > 0)  # 0 and -0
    scores[3, :-3], scores[4, -1], scores[5] = -torch.inf, 9, 1
    expected = [
        sorted(range(width), key=lambda token: (-row[token], token))[:count]
        for row in scores.tolist()
    ]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    assert best_tokens(scores.to(device), count).tolist() == expected
