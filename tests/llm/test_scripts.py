"""What scripts written for vLLM read and pass, beside prompts and sampling parameters."""

import asyncio
import gc
import weakref

import pytest
from transformers import AutoConfig

from stoker import LLM, EngineArgs, RequestError, SamplingParams
from tests.llm.parrot import CONTEXT
from tests.support.checkpoints import random_model, save
from tests.support.internals import inside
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
    for prompt in (text, whole):
        assert prompt_ids(llm, prompt, truncate_prompt_tokens=6) == whole[-6:]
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
        ({"padding": "max_length"}, "padding must be False or 'do_not_pad'"),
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
    assert not llm.llm_engine.has_unfinished_requests()
    model = weakref.ref(inside(llm))
    del llm
    gc.collect()
    assert model() is None
