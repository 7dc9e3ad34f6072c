"""Drafts with hybrid models and with the engine's other features, and what a start refuses."""

import shutil

import pytest
import torch

from stoker import EngineArgs, SamplingParams, StartError
from stoker.graph import costs
from stoker.loader.start import plan_model
from tests.drafts.heads import answers, assistant, drafting
from tests.engine.rig import Rig, draft_model, request, text
from tests.gpu.conftest import gpu  # noqa: F401
from tests.support.checkpoints import edit_config, random_tokens, rewrite_tensors
from tests.support.internals import inside, plan_of, stats_of
from tests.support.running import generate, start
from tests.support.tiers import full, slow

GREEDY = SamplingParams(temperature=0, max_tokens=30, ignore_eos=True, logprobs=0)


def is_often_right(llm):
    stats = stats_of(llm)
    return stats.num_accepted_tokens > stats.num_draft_tokens / 5 > 0


@pytest.mark.parametrize("source", ["ngram", "hybrid"])
def test_lookup_and_a_hybrid_draft_model_change_no_bit_of_a_hybrid(pair, source):
    folder, settings = pair("qwen3.5").folder, {"max_num_batched_tokens": 27, "max_num_seqs": 4}
    few = SamplingParams(max_tokens=60, seed=0, allowed_token_ids=[70, 71], logprobs=0)

    def run(llm):
        return answers(llm), generate(llm, [random_tokens(9)], few)[0].outputs

    config = {"model": "ngram" if source == "ngram" else str(folder), "num_speculative_tokens": 4}
    llm, expected = start(folder, speculative_config=config, **settings), run(start(folder))
    assert run(llm) == expected
    assert run(llm) == expected
    stats = stats_of(llm)
    assert stats.num_accepted_tokens > (10 if source == "ngram" else 0.9 * stats.num_draft_tokens)


@pytest.mark.parametrize("num_slots", [8, 9, 11, 40])
def test_a_hybrid_draft_model_makes_do_with_the_slots_that_it_has(num_slots):
    """The fake runner checks every state that a span reads, and the rig every answer."""
    rig = Rig(num_slots=40, max_sequences=4, drafter=draft_model(num_slots=num_slots))
    rig.run(*(request(id, text(0, 40) + text(id, 3 * id), 50) for id in range(7)))
    assert rig.stats.num_accepted_tokens == rig.stats.num_draft_tokens > 100


@pytest.mark.parametrize(
    "gpu", [pytest.param("plain", marks=slow), pytest.param("triton", marks=full)], indirect=True
)
@pytest.mark.parametrize("name", ["qwen3.5", "speculators", "assistant"])
def test_a_head_runs_on_the_device_runner(pair, gpu, name):  # noqa: F811
    """With padded steps, CUDA graphs and a sleep that moves every tensor."""
    made, prompts = pair(name, 0.005), [random_tokens(20), random_tokens(5, 1)]
    params = SamplingParams(seed=0, max_tokens=9, ignore_eos=True)

    def tokens(llm):
        return [result.outputs[0].token_ids for result in generate(llm, prompts, params)]

    llm, expected = drafting(made, **gpu), tokens(start(made.folder))
    assert tokens(llm) == expected
    accepted = stats_of(llm).num_accepted_tokens
    llm.sleep(1)
    llm.wake_up()
    assert tokens(llm) == expected
    assert stats_of(llm).num_accepted_tokens == 2 * accepted > 10


@pytest.mark.parametrize("backend", ["cpu", pytest.param("torch", marks=slow)])
@pytest.mark.parametrize("name", [pytest.param("qwen3.5", marks=slow), "speculators"])
def test_a_head_outlasts_sleep_and_an_update(pair, name, backend, caplog):
    made = pair(name, 0)
    llm = drafting(made, backend=backend)
    [before] = generate(llm, [random_tokens(20)], GREEDY)
    accepted = stats_of(llm).num_accepted_tokens
    checksums = inside(llm).control.checksums()
    llm.sleep(2)
    llm.update_weights(made.folder)
    llm.wake_up()
    assert inside(llm).control.checksums() == checksums
    assert generate(llm, [random_tokens(20)], GREEDY)[0].outputs == before.outputs
    assert stats_of(llm).num_accepted_tokens == 2 * accepted > 30
    assert "An update leaves the draft head with the weights" in caplog.text


@pytest.mark.parametrize(
    "name",
    [pytest.param("qwen3.5-moe", marks=slow)]
    + [pytest.param(name, marks=full) for name in ("nemotron", "speculators", "assistant")],
)
def test_tensor_ranks_split_the_head_too(pair, name):
    made, settings = pair(name, 0.03), {"tensor_parallel_size": 2, "threads": 1}
    llm, whole = drafting(made, **settings), drafting(made)
    assert answers(llm) == answers(start(made.folder, **settings))
    answers(whole)
    accepted = stats_of(whole).num_accepted_tokens
    assert accepted > 20
    assert stats_of(llm).num_accepted_tokens == pytest.approx(accepted, rel=0.1)


@slow
@pytest.mark.parametrize("name", ["qwen3.5", "eagle3", "assistant"])
def test_a_head_changes_no_marked_token(pair, name):
    made, marks = pair(name, 0.03), {"watermark_config": {"key": 2**63 + 1, "context_width": 2}}
    llm = drafting(made, **marks)
    assert answers(llm) == answers(start(made.folder, **marks))
    assert stats_of(llm).num_accepted_tokens > 20


@slow
def test_a_request_with_an_adapter_drafts_too(pair, tmp_path):
    import transformers

    from tests.lora.adapters import Adapter

    made = pair("speculators", 0.005)
    model = transformers.AutoModelForCausalLM.from_pretrained(made.folder)
    targets = ["q_proj", "up_proj", "lm_head"]  # the draft head shares the last, unadapted
    options = {"lora_request": Adapter(model, tmp_path, target_modules=targets).request}
    slots = {"enable_lora": True, "lora_target_modules": "all"}
    llm = drafting(made, **slots)
    assert answers(llm, **options) == answers(start(made.folder, **slots), **options)
    assert is_often_right(llm)


@slow
def test_an_assistant_goes_with_pictures(tmp_path):
    from tests.media.test_requests import A, bits, run, seeing
    from tests.media.tiny import Tiny

    folder = Tiny("gemma4", tmp_path / "tower").folder
    llm = start(folder, speculative_config=assistant(tmp_path).config)
    assert bits(run(llm, seeing(A))) == bits(run(start(folder), seeing(A)))
    assert stats_of(llm).num_draft_tokens


def test_the_output_matrix_is_shared_unless_the_head_is_to_have_a_quantised_one(pair):
    made, settings = pair("qwen3.5", 0.03), {"dtype": "bfloat16"}
    shared, llm = (
        drafting(made, **settings),
        drafting(made, config={"quantization": "int4"}, **settings),
    )
    assert answers(llm) == answers(shared)
    assert is_often_right(llm)
    for each, copies in ((shared, 1), (llm, 2)):
        spec = plan_of(each).decoder.spec
        assert sum(weight.name == "lm_head.weight" for weight in spec.graph.weights) == copies
    plain, small = (
        costs.weight_bytes_per_draft(plan_of(x).decoder.spec, 16) for x in (shared, llm)
    )
    assert small < 0.45 * plain


def test_a_head_with_broken_weights_only_drafts_nothing(pair, tmp_path):
    made = pair("qwen3.5")
    folder = shutil.copytree(made.folder, tmp_path / "model")
    rewrite_tensors(folder, lambda x: x | {"mtp.fc.weight": x["mtp.fc.weight"] * torch.nan})
    llm = drafting(made._replace(folder=folder))
    assert answers(llm) == answers(start(made.folder))
    assert stats_of(llm).num_draft_tokens == 0


@pytest.mark.parametrize("name", ["qwen3.5", "eagle3", "assistant"])
def test_dummy_weights_have_a_head(pair, name):
    llm = drafting(pair(name), load_format="dummy")
    generate(llm, [random_tokens(5)], GREEDY)
    assert stats_of(llm).num_draft_tokens
    assert "the head in" in plan_of(llm).summary["draft"]


def refusal(folder, config, **settings):
    with pytest.raises(StartError) as caught:
        plan_model(EngineArgs(folder, speculative_config=config, **settings))
    return str(caught.value)


def without(prefix):
    return lambda tensors: {name: x for name, x in tensors.items() if not name.startswith(prefix)}


def test_a_checkpoint_without_its_mtp_head_can_take_the_originals(pair, tmp_path):
    made = pair("qwen3.5", 0)
    tuned = rewrite_tensors(shutil.copytree(made.folder, tmp_path / "tuned"), without("mtp."))
    assert "has no mtp.* tensors" in refusal(tuned, made.config)
    llm = drafting(made._replace(folder=tuned), config={"model": str(made.folder)})
    generate(llm, [random_tokens(5)], GREEDY)
    assert is_often_right(llm)


def test_a_start_says_why_a_head_cannot_run(pair, tmp_path):
    qwen, eagle, gemma = map(pair, ("qwen3.5", "eagle3", "assistant"))
    assert "type 'llama' has no MTP head" in refusal(eagle.folder, qwen.config)
    assert "--pipeline-parallel-size" in refusal(qwen.folder, qwen.config, pipeline_parallel_size=2)
    assert "reads a Gemma 4 layer" in refusal(eagle.folder, gemma.config)
    assert "generates no tokens" in refusal(eagle.folder, eagle.config, convert="embed")
    assert "one of" in refusal(qwen.folder, qwen.config | {"quantization": "awq"})
    partial = shutil.copytree(qwen.folder, tmp_path / "partial")
    assert "mtp.fc.weight" in refusal(rewrite_tensors(partial, without("mtp.fc")), qwen.config)

    head = shutil.copytree(eagle.config["model"], tmp_path / "head")
    config = {"model": str(head)}
    rewrite_tensors(head, lambda x: x | {"d2t": x["d2t"] + 1})
    with pytest.raises(StartError, match="d2t names tokens beyond"):
        start(eagle.folder, speculative_config=config)
    rewrite_tensors(head, without("d2t"))
    assert "lacks d2t" in refusal(eagle.folder, config)
    edit_config(head, eagle_aux_hidden_state_layer_ids=[1, 2, 8])
    assert "the model's layers, from 0 to 7" in refusal(eagle.folder, config)
    edit_config(head, vocab_size=300)
    assert "vocab_size must be the model's 301" in refusal(eagle.folder, config)
