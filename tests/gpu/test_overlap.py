"""Heads in graphs, histories on the device and steps in halves, against the plain loop."""

import random
import re
import shutil

import pytest
import torch

from stoker import SamplingParams
from stoker.backends.torch import backend, hardware, histories, sampler_inputs
from stoker.backends.torch.outputs import best_tokens
from stoker.backends.torch.runner import TorchRunner
from stoker.engine.spec_decode import speculator
from stoker.engine.spec_decode.speculator import Speculator
from stoker.sampling_params import StructuredOutputsParams
from tests.drafts import conftest
from tests.gpu.test_runner import REFERENCE, TIGHT, answers, assert_same, workload
from tests.support.checkpoints import random_tokens, rewrite_tensors
from tests.support.internals import plan_of, stats_of
from tests.support.running import generate, start
from tests.support.tiers import full, seeds, slow

LOOKUP = {"speculative_config": {"method": "ngram", "prompt_lookup_min": 1}}
pair = conftest.pair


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


@pytest.fixture
def every_offer(monkeypatch):
    """Whatever a row costs here."""

    def counts(self, decodes, _num_rows, rows_left):
        found = {}
        for each in decodes:
            offered = self.drafter.chances(each, min(3, rows_left, each.room_after_sample), 0)
            found, rows_left = found | {each: len(offered)}, rows_left - len(offered)
        return found

    monkeypatch.setattr(Speculator, "_counts", counts)


@pytest.mark.usefixtures("every_offer")
@pytest.mark.parametrize("seed", seeds(6, quick_every=6))
def test_grammars_and_drafts_give_the_plain_loops_tokens(seed, gpu, checkpoint, halves):
    pytest.importorskip("llguidance")
    folder, work = checkpoint(("mistral", "gpt-oss", "llama")[seed % 3])[1], repetitive(seed)
    llm = start(folder, **TIGHT | gpu | LOOKUP)
    ours, expected = answers(llm, *work), answers(start(folder, **TIGHT | REFERENCE), *work)
    assert ours[0] == expected[0] and ours[1] == pytest.approx(expected[1], abs=2e-4)
    assert {moved for drafts, unsure, moved in halves if drafts and unsure} == {False, True}
    assert 0 < stats_of(llm).num_accepted_tokens < stats_of(llm).num_draft_tokens


def drafted_by(source, pair, folder):
    """A model's folder, and the settings of drafts that are often right and often wrong."""
    kind, _, name = source.partition(" ")
    made = pair(name, 0 if name == "eagle3" else 0.03)  # whose later drafts are wrong even so
    if kind == "model":  # the same, a little spoilt
        shutil.copytree(made.folder, folder)
        rewrite_tensors(
            folder, lambda tensors: {k: x + 0.1 * x.roll(1) for k, x in tensors.items()}
        )
    configs = {"head": made.config, "model": {"model": str(folder)}}
    config = configs.get(kind, LOOKUP["speculative_config"]) | {"num_speculative_tokens": 3}
    return made.folder, {"speculative_config": config}


SOURCES = [
    *(pytest.param(f"{each} qwen3.5", marks=slow) for each in ("head", "lookup", "model")),
    *(pytest.param(f"head {each}", marks=slow) for each in ("eagle3", "assistant")),
    *(pytest.param(each, marks=full) for each in ("model eagle3", "model assistant")),
    *(pytest.param(f"head {each}", marks=full) for each in ("speculators", "deepseek", "nemotron")),
    pytest.param("head glm5", marks=full),
]


@pytest.mark.usefixtures("every_offer")
@pytest.mark.parametrize("source", SOURCES)
def test_every_source_of_drafts_gives_the_plain_loops_tokens(source, gpu, pair, halves, tmp_path):
    """With grammars, penalties and chunked prompts."""
    pytest.importorskip("llguidance")
    (folder, drafts), work = drafted_by(source, pair, tmp_path / "draft"), repetitive(1)
    small = {"max_num_batched_tokens": 24, "max_num_seqs": 4, "max_model_len": 96}
    llm = start(folder, **small | gpu | drafts)
    ours, expected = answers(llm, *work), answers(start(folder), *work)
    assert ours[0] == expected[0] and ours[1] == pytest.approx(expected[1], abs=2e-4)
    moves = {moved for drafts, unsure, moved in halves if drafts and unsure}
    assert True in moves and (False in moves or source == "head eagle3")


@pytest.mark.full
@pytest.mark.usefixtures("every_offer")
@pytest.mark.parametrize("gpu", ["triton"], indirect=True)
@pytest.mark.parametrize("source", ["head qwen3.5", "model qwen3.5"])
def test_drafts_follow_drafts_through_the_kernels(source, gpu, pair, halves, tmp_path):
    folder, drafts = drafted_by(source, pair, tmp_path / "draft")
    llm = start(folder, **gpu | drafts, max_model_len=32, max_num_seqs=4)
    prompts = [random_tokens(3), random_tokens(2, 1)]
    params = SamplingParams(seed=0, max_tokens=10, ignore_eos=True, presence_penalty=0.5)
    ours, expected = (
        [x.outputs[0].token_ids for x in generate(each, prompts, params)]
        for each in (llm, start(folder))
    )
    assert ours == expected
    assert True in {moved for drafts, unsure, moved in halves if drafts and unsure}
    assert 0 < stats_of(llm).num_accepted_tokens < stats_of(llm).num_draft_tokens


@pytest.mark.usefixtures("every_offer")
@pytest.mark.parametrize("source", SOURCES)
def test_a_step_is_launched_before_anything_of_the_last_is_read(
    source, fake_gpu, pair, monkeypatch, tmp_path
):
    """Any download holds rubbish until it is waited for. The drafts are those of the plain loop."""
    folder, drafts = drafted_by(source, pair, tmp_path / "draft")
    only = [70, 71] if "lookup" in source else None
    params = SamplingParams(seed=0, max_tokens=40, ignore_eos=True, allowed_token_ids=only)
    params.temperature = float("eagle3" not in source)
    ours, plain = (
        start(folder, device="cuda", async_scheduling=each, **drafts) for each in (True, False)
    )
    [expected] = generate(plain, [random_tokens(6)], params)
    events, checked = [], {}

    def noting(owner, name, event):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a: events.append(event(*a)) or method(*a))

    def sampling(_, batch):
        checked.update({span.start: span.tokens[span.start + 1 :] for span in batch})
        return ""

    noting(TorchRunner, "_begin", lambda runner, rows: "B" * bool(len(rows.outputs)))
    noting(TorchRunner, "collect", lambda _: "C")
    noting(fake_gpu, "_deliver", lambda _: "w")
    noting(TorchRunner, "finish", sampling)
    assert generate(ours, [random_tokens(6)], params)[0].outputs == expected.outputs
    # Each wait comes behind a further body, until there is no room for one.
    assert re.fullmatch("B(BCww?){9,}(B*Cww?){1,5}", "".join(events))
    assert 5 < stats_of(ours).num_accepted_tokens < stats_of(ours).num_draft_tokens
    if "lookup" not in source:
        ahead, checked = checked, {}
        noting(
            TorchRunner, "submit", lambda runner, batch: batch[0].num_drafts and sampling(0, batch)
        )
        plain.reset_prefix_cache()
        generate(plain, [random_tokens(6)], params)
        both = [at for at in ahead if len(ahead[at]) == len(checked.get(at, ())) == 3]
        assert len(both) > 5 and all(ahead[at] == checked[at] for at in both)


@pytest.mark.parametrize(
    "source", [pytest.param("model qwen3.5", marks=slow), pytest.param("head qwen3.5", marks=full)]
)
def test_tensor_ranks_draft_behind_their_steps_too(source, pair, tmp_path, monkeypatch):
    """In processes of their own, with plain torch on the CPU."""
    folder, drafts = drafted_by(source, pair, tmp_path / "draft")
    usual = backend.plain_cpu_backend

    def overlapping(threads):
        """The ranks go by the limits that are planned here."""
        found = usual(threads)
        found.async_scheduling = True
        return found

    monkeypatch.setattr(backend, "plain_cpu_backend", overlapping)
    monkeypatch.setattr(speculator, "_MARGIN", 0)
    llm = start(folder, backend="torch", tensor_parallel_size=2, threads=1, **drafts)
    params = SamplingParams(seed=0, max_tokens=30, ignore_eos=True)
    prompts = [random_tokens(21), random_tokens(5, 1)]
    ours, expected = (
        [x.outputs[0].token_ids for x in generate(each, prompts, params)]
        for each in (llm, start(folder))
    )
    assert ours == expected and plan_of(llm).limits.async_scheduling
    assert 10 < stats_of(llm).num_accepted_tokens < stats_of(llm).num_draft_tokens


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


def test_the_head_has_a_graph_again_once_histories_have_moved(fake_gpu, checkpoint, monkeypatch):
    monkeypatch.setattr(histories, "USUAL_TOKENS", 8)
    llm = start(checkpoint("llama")[1], device="cuda")
    params = SamplingParams(max_tokens=10, ignore_eos=True, repetition_penalty=1.5)
    generate(llm, [random_tokens(1)], params)
    assert [graph.replays for graph in fake_gpu.graphs] == [10, 0, 9]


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
