"""What scripts written for vLLM read and pass, beside prompts and sampling parameters."""

import asyncio
import gc
import weakref
from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig

from stoker import (
    LLM,
    EngineArgs,
    EngineError,
    LLMEngine,
    PoolingRequestOutput,
    RequestError,
    RequestOutput,
    SamplingParams,
)
from stoker.errors import warn_once
from stoker.sampling_params import BeamSearchParams, GuidedDecodingParams
from tests.llm.parrot import CONTEXT, POISON
from tests.support.checkpoints import random_model, save
from tests.support.internals import inside
from tests.support.tiers import slow
from tests.text.vocabularies import BOS

HI = [{"role": "user", "content": "hi"}]
ONE = SamplingParams(max_tokens=1)


def prompt_ids(llm, prompt, **keywords):
    [result] = llm.generate(prompt, ONE, use_tqdm=False, tokenization_kwargs=keywords)
    return result.prompt_token_ids


@pytest.mark.parametrize("repeats", [3, 5000])  # the longer is not tokenised whole
def test_a_prompt_is_cut_on_either_side(llm, repeats):
    text = f"xy{'0123456789' * repeats}z"
    whole = llm.get_tokenizer().encode(text)
    assert prompt_ids(llm, text, truncate_prompt_tokens=6) == [whole[0], *whole[-5:]]
    left = {"truncation_side": "left"}
    for prompt, first in ((text, whole[0]), (whole, whole[-6])):  # only an added token is spared
        assert prompt_ids(llm, prompt, truncate_prompt_tokens=6, **left) == [first, *whole[-5:]]
        right = {"truncation": True, "truncation_side": "right"}
        assert prompt_ids(llm, prompt, max_length=6, **right) == whole[:6]
        assert prompt_ids(llm, prompt, **right) == whole[: CONTEXT - 1]
    assert ONE.truncate_prompt_tokens is None


def test_special_tokens_are_added_as_asked(llm, async_llm):
    plain = {"add_special_tokens": False, "padding": False, "truncation": False}
    assert prompt_ids(llm, "xy") == [BOS, *(bare := prompt_ids(llm, "xy", **plain))]
    [usual], [framed] = (
        llm.chat(HI, ONE, tokenization_kwargs=x) for x in (None, {"add_special_tokens": True})
    )
    assert framed.prompt_token_ids == [BOS, *usual.prompt_token_ids]

    async def streamed():
        return [x async for x in async_llm.generate("xy", ONE, "a", tokenization_kwargs=plain)]

    assert asyncio.run(streamed())[-1].prompt_token_ids == bare


@pytest.mark.parametrize(
    ("keywords", "sentence"),
    [
        ({"stride": 2}, "has 'stride', and takes only"),
        ({"padding": "max_length"}, "padding is for pooling only"),
        ({"truncation_side": []}, "truncation_side must be 'left' or 'right'"),
        ({"max_length": 4}, "max_length needs truncation=True"),
        ({"truncate_prompt_tokens": "4"}, "truncate_prompt_tokens must be"),
    ],
)
def test_other_tokenization_is_refused(llm, keywords, sentence):
    with pytest.raises(RequestError, match=sentence):
        prompt_ids(llm, "xy", **keywords)


def test_chats_run_by_priority(parrot):
    llm = LLM("parrot", scheduling_policy="priority")
    chats = [[{"role": "user", "content": letter * 100}] for letter in "xy"]
    for priorities, first in (([0, 1], 0), ([1, 0], 1)):
        parrot.spans.clear()
        llm.reset_prefix_cache()
        results = llm.chat(chats, ONE, use_tqdm=False, priority=priorities)
        wanted = results[first].prompt_token_ids
        assert list(parrot.spans[0].tokens[: len(wanted)]) == wanted


def drain(engine):
    last = {}
    while engine.has_unfinished_requests():
        outputs = engine.step()
        assert outputs
        last |= {each.request_id: each.outputs[0] for each in outputs}
    return {name: (each.text, each.finish_reason) for name, each in last.items()}


def test_the_metrics_count_what_the_calls_gave(parrot):
    from stoker.v1.metrics.reader import Counter

    llm, prompt = LLM("parrot"), "0123456789" * 4
    params = SamplingParams(n=2, max_tokens=5, ignore_eos=True)
    [first], [second] = llm.generate(prompt, ONE), llm.generate(prompt, params)
    metrics = {each.name.removeprefix("vllm:"): each for each in llm.get_metrics()}
    totals = {name: each.value for name, each in metrics.items() if isinstance(each, Counter)}
    assert totals["prompt_tokens"] == 2 * len(first.prompt_token_ids)
    assert totals["generation_tokens"] == 11
    assert totals["prefix_cache_hits"] >= second.num_cached_tokens > 0
    assert metrics["num_requests_running"].value == 0


def test_a_loop_adds_requests_and_steps(parrot, caplog):
    engine = LLMEngine.from_engine_args(EngineArgs("parrot"))
    assert engine.step() == []
    with pytest.raises(RequestError, match="empty"):
        engine.add_request("refused", [], ONE)
    for name, prompt in {"a": "xy", "b": "z", "gone": "x", "failing": [BOS, POISON]}.items():
        engine.add_request(name, prompt, SamplingParams(max_tokens=5))
    engine.abort_request("gone")
    assert engine.get_num_unfinished_requests() == 3
    expected = {"a": ("xyxyx", "length"), "b": ("zzzzz", "length"), "failing": ("", "error")}
    assert drain(engine) == expected
    assert "requests failed" in caplog.text and engine.step() == []


def test_a_step_does_not_wait_for_a_paused_engine(llm):
    llm.pause_generation(clear_cache=False)
    llm.llm_engine.add_request("a", "xy", ONE)
    with pytest.raises(EngineError, match="paused"):
        llm.llm_engine.step()
    llm.resume_generation()
    assert drain(llm.llm_engine) == {"a": ("x", "length")}


def test_a_dropped_engine_closes_its_model(parrot):
    engine = LLMEngine.from_engine_args(EngineArgs("parrot"))
    engine.add_request("a", "xy", SamplingParams(max_tokens=None))
    model = weakref.ref(inside(engine))
    del engine
    assert model() is None and parrot.times_closed == 1


@slow
def test_beams_are_those_of_transformers(tmp_path):
    llm = LLM(save(reference := random_model("llama"), tmp_path), dtype="float32", threads=1)
    prompts, params = [[40, 41, 42], [50, 51]], BeamSearchParams(3, 5, ignore_eos=True)
    results = llm.beam_search([{"prompt_token_ids": each} for each in prompts], params)
    assert llm.beam_search(prompts, params, concurrency_limit=1) == results
    for prompt, result in zip(prompts, results, strict=True):
        options = {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 5}
        options |= {"eos_token_id": None, "output_scores": True, "return_dict_in_generate": True}
        theirs, beams = reference.generate(torch.tensor([prompt]), **options), result.sequences
        assert [each.tokens for each in beams] == theirs.sequences.tolist()
        scores = [each.cum_logprob / 5 for each in beams]
        assert scores == pytest.approx(theirs.sequences_scores.tolist(), rel=1e-4)
        assert beams[0].text == llm.get_tokenizer().decode(beams[0].tokens, True)


def test_the_settings_of_the_engine(tmp_path, caplog):
    flags = {"max_num_seqs": 3, "enable_prefix_caching": False, "data_parallel_size": 2}
    llm = LLM(save(random_model("llama"), tmp_path), threads=1, max_cpu_loras=8, **flags)
    assert "--max-cpu-loras has no effect: --enable-lora is not set." in caplog.messages
    assert (llm.get_world_size(), llm.get_world_size(include_dp=False)) == (2, 1)
    config = llm.llm_engine.vllm_config
    assert (config.cache_config.enable_prefix_caching, config.cache_config.block_size) == (
        False,
        16,
    )
    assert config.scheduler_config.max_num_seqs == 3
    assert config.scheduler_config.enable_chunked_prefill
    assert llm.llm_engine.tokenizer.encode("a b") == llm.get_tokenizer().encode("a b")
    llm.reset_mm_cache()  # trainers call it on any model


def test_the_config_of_a_model(tmp_path):
    folder = save(random_model("llama"), tmp_path)
    args = EngineArgs(folder, max_model_len=48, hf_overrides={"id2label": {"0": "a", "1": "b"}})
    llm = LLM.from_engine_args(args)
    config, theirs = llm.model_config, AutoConfig.from_pretrained(folder)
    assert llm.llm_engine.model_config is llm.llm_engine.vllm_config.model_config is config
    assert (config.model, config.max_model_len, config.runner_type) == (str(folder), 48, "generate")
    assert config.get_vocab_size() == theirs.vocab_size and config.embedding_size is None
    assert config.hf_text_config.hidden_size == theirs.hidden_size
    assert config.hf_config.to_dict()["architectures"] == theirs.architectures
    assert config.hf_config.id2label == {0: "a", 1: "b"}

    llm.generate("the", SamplingParams(max_tokens=2, n=2), use_tqdm=False)
    model = weakref.ref(inside(llm))
    del llm
    gc.collect()
    assert model() is None


def test_enqueued_prompts_outlast_a_sleep_and_come_back_in_order(llm):
    llm.sleep(level=0)
    ids = llm.enqueue(["xy", "z"], ONE) + llm.enqueue_chat(HI, ONE, add_generation_prompt=False)
    with pytest.raises(EngineError, match="asleep"):
        llm.wait_for_completion()
    llm.wake_up(["scheduling"])
    results = llm.wait_for_completion(use_tqdm=False)
    direct = llm.generate(["xy", "z"], ONE) + llm.chat(HI, ONE, add_generation_prompt=False)
    assert [each.request_id for each in results] == ids
    assert [(x.prompt, x.outputs) for x in results] == [(x.prompt, x.outputs) for x in direct]
    assert llm.wait_for_completion() == []


def test_enqueued_prompts_have_a_bar_and_one_type_of_result(llm, capsys):
    llm.enqueue("x", ONE, use_tqdm=False)
    assert capsys.readouterr().err == ""
    llm.enqueue_chat([HI, HI], ONE)
    assert "2/2" in capsys.readouterr().err
    with pytest.raises(RequestError, match="output_type must be RequestOutput"):
        llm.wait_for_completion(PoolingRequestOutput)
    assert len(llm.wait_for_completion((PoolingRequestOutput, RequestOutput))) == 3
    assert llm.wait_for_completion(RequestOutput) == []


def test_a_parameter_with_no_effect_says_so(llm, caplog):
    warn_once.cache_clear()
    for backend, interval, beams in (("guidance", 1, (0, False)), ("xgrammar", 2, (0.5, True))):
        assert "no effect" not in caplog.text
        structure = GuidedDecodingParams(regex="x+", backend=backend)
        llm.generate("x", replace(ONE, guided_decoding=structure, stream_interval=interval))
        search = BeamSearchParams(1, 1, temperature=beams[0], include_stop_str_in_output=beams[1])
        llm.beam_search("x", search)
    for name in ("backend", "stream_interval", "temperature", "include_stop_str_in_output"):
        assert f"{name} has no effect" in caplog.text
    with pytest.raises(TypeError, match="return_assistant_tokens_mask"):
        llm.get_tokenizer().apply_chat_template(HI, return_assistant_tokens_mask=True)


def test_a_template_comes_from_its_config_and_may_be_replaced(parrot, tmp_path):
    from stoker.renderers.chat_utils import ChatTemplateConfig

    (file := tmp_path / "mine.jinja").write_text("{{ messages[0].content[0].text }} {{ end }}")
    config = ChatTemplateConfig(file, default_chat_template_kwargs={"end": "there"})
    llm = LLM("parrot", chat_template_config=config)
    assert llm.chat_template == file.read_text()
    assert llm.chat(HI, ONE)[0].prompt == "hi there"
    llm.chat_template = "{{ end }} {{ messages[0].content }}"
    assert llm.chat(HI, ONE)[0].prompt == "there hi"
