"""`LLM` and `AsyncLLM` on a model that pools, the flags, and what is refused."""

import asyncio
import json
import shutil

import numpy as np
import pytest
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from stoker import AsyncLLM, EngineArgs, EngineError, PoolingParams, RequestError, StartError
from stoker.llm.llm import ChatTemplateConfig
from stoker.loader.start import plan_model
from tests.pooling.tiny import (
    CONTEXT,
    TEXTS,
    assert_close,
    embed,
    score,
    start,
    text,
    write,
    write_modules,
)
from tests.support.checkpoints import edit_config, rewrite_tensors
from tests.support.internals import inside


@pytest.fixture(scope="module")
def llm(bert_folder):
    return start(bert_folder)


@pytest.fixture(scope="module")
def llama_folder(tmp_path_factory):
    write(folder := tmp_path_factory.mktemp("llama"), "llama", AutoModelForCausalLM)
    return folder


@pytest.fixture
def own_bert(bert_folder, tmp_path):
    return shutil.copytree(bert_folder, tmp_path / "bert")


def test_dimensions_are_cut_and_then_normalised(llm):
    params = [PoolingParams(dimensions=8), PoolingParams(normalize=False)]
    short, raw = (each.outputs for each in llm.embed([TEXTS[1]] * 2, pooling_params=params))
    assert (short.hidden_size, raw.hidden_size) == (8, 72) and np.linalg.norm(raw.embedding) > 2
    assert_close(short.embedding, raw.embedding[:8] / np.linalg.norm(raw.embedding[:8]))


def test_two_names_of_one_switch_must_agree():
    assert PoolingParams(normalize=False, use_activation=False).clone().use_activation is False
    with pytest.raises(RequestError, match="normalize contradicts use_activation"):
        PoolingParams(normalize=False, use_activation=True)


def test_a_watermark_has_no_effect(bert_folder, caplog):
    plan_model(EngineArgs(bert_folder, watermark_config={"key": 1}))
    assert "--watermark-config has no effect: this model generates no text." in caplog.messages


def test_an_embedder_scores_by_cosine(llm):
    vectors = embed(llm, TEXTS)
    assert_close(score(llm, TEXTS[0], TEXTS), vectors @ vectors[0])
    assert llm.score("a", []) == []
    assert_close(score(llm, TEXTS[:2], TEXTS[2:4]), (vectors[:2] * vectors[2:4]).sum(1))


@pytest.mark.parametrize(
    "wish",
    [
        {"truncate_prompt_tokens": 12},
        {"pooling_params": PoolingParams(truncate_prompt_tokens=12)},
        {"tokenization_kwargs": {"truncation": True, "max_length": 12}},
        {"tokenization_kwargs": {"truncate_prompt_tokens": 12}},
    ],
)
def test_truncation_keeps_the_start_and_the_special_tokens(llm, wish):
    [cut], [short] = llm.embed(text(10**5), **wish), llm.embed(text(10))
    assert cut.prompt_token_ids == short.prompt_token_ids
    [from_ids] = llm.embed({"prompt_token_ids": cut.prompt_token_ids})
    assert cut.outputs == short.outputs == from_ids.outputs


@pytest.mark.parametrize(
    ("call", "sentence"),
    [
        (lambda llm: llm.embed(["a", text(CONTEXT - 1)]), "has 301 tokens; shorten.*At index 1"),
        (lambda llm: llm.embed(text(10**5)), "has 100000 characters"),
        (lambda llm: llm.embed("a", truncate_prompt_tokens=301), "from 1 to the context"),
        (lambda llm: llm.embed("a", truncate_prompt_tokens=2), "more than the 2 special tokens"),
        (lambda llm: llm.embed("a", tokenization_kwargs={"padding": 1}), "tokenization_kwargs"),
        (lambda llm: llm.embed([[301]]), "in the vocabulary"),
        (lambda llm: llm.embed([[]]), "prompt is empty"),
        (lambda llm: llm.embed("\udc80"), "lone surrogate"),
        (lambda llm: llm.embed("a", pooling_params=PoolingParams(dimensions=73)), "at most .* 72"),
        (lambda llm: llm.embed("a", pooling_params=PoolingParams(dimensions=0)), "at least 1"),
        (lambda llm: llm.encode("a", pooling_task="plugin"), "one of embed, classify"),
        (lambda llm: llm.encode("a", pooling_task="token_embed"), "--pooler-config.task token_e"),
        (lambda llm: PoolingParams(extra_kwargs={"max_tokens": 1}), "max_tokens_per_doc"),
        (lambda llm: llm.encode("a", PoolingParams(task="classify")), "cannot classify"),
        (lambda llm: llm.score(["a", "b"], ["c"]), "data_1 has 2 entries and data_2 has 1"),
        (lambda llm: llm.score([], "a"), "data_1 has 0 entries"),
        (lambda llm: llm.classify("a"), "cannot classify: it gives embeddings of 72 values"),
        (lambda llm: llm.generate("a"), "cannot generate text.*/v1/embeddings"),
        (lambda llm: llm.chat([{"role": "user", "content": "a"}]), "cannot generate text"),
    ],
)
def test_refused_calls(llm, call, sentence):
    with pytest.raises(RequestError, match=sentence):
        call(llm)
    assert len(llm.embed(text(CONTEXT - 2))[0].prompt_token_ids) == CONTEXT


def test_truncation_tokenises_little_of_a_long_text(llm, monkeypatch):
    tokenizer, lengths = inside(llm).tokenizer, []
    encode = tokenizer.encode
    monkeypatch.setattr(
        tokenizer, "encode", lambda text, **how: lengths.append(len(text)) or encode(text, **how)
    )
    llm.embed(text(10**5), truncate_prompt_tokens=-1)
    assert sum(lengths) <= 16 * CONTEXT


def test_a_model_that_generates_does_not_embed(llama_folder):
    with pytest.raises(RequestError, match=r"generates text.*--runner pooling"):
        start(llama_folder).embed("a")


def test_a_vector_that_is_not_finite_is_an_error(own_bert):
    name = "embeddings.LayerNorm.bias"
    rewrite_tensors(own_bert, lambda tensors: tensors | {name: tensors[name] / 0})
    with pytest.raises(EngineError, match="not finite"):
        start(own_bert).embed("a")


def test_async_encode_and_its_abort(llm, bert_folder):
    engine = AsyncLLM(EngineArgs(bert_folder, dtype="float32", threads=1))

    async def encode(prompt, request_id):
        params = PoolingParams(task="embed", truncate_prompt_tokens=-1)
        return [each async for each in engine.encode(prompt, params, request_id)]

    async def main():
        long = encode(text(3000), "long")  # which is tokenised on another thread
        return await asyncio.gather(long, engine.abort("long"), encode(TEXTS[1], "kept"))

    aborted, _, [kept] = asyncio.run(main())
    engine.shutdown()
    assert aborted == [] and kept.request_id == "kept"
    assert kept.outputs.data.tobytes() == embed(llm, TEXTS[1]).tobytes()


@pytest.mark.parametrize(
    ("flags", "description"),
    [
        ({}, None),
        ({"task": "generate"}, None),
        ({"task": "embedding"}, "embeddings of 72 values, by last pooling"),
        ({"is_embedding": True}, "embeddings of 72 values, by last pooling"),
        (
            {"convert": "embed", "pooler_config": {"pooling_type": "MEAN", "dimensions": 9}},
            "embeddings of 9 values, by mean pooling",
        ),
        ({"convert": "classify", "load_format": "dummy"}, "classification into 2 labels"),
    ],
)
def test_flags_choose_the_task(llama_folder, flags, description):
    assert plan_model(EngineArgs(llama_folder, **flags)).summary.get("task") == description


def test_the_context_is_the_one_that_the_files_name_and_fits_in_a_step(own_bert, caplog):
    (own_bert / "sentence_bert_config.json").write_text('{"max_seq_length": 64}')
    assert plan_model(EngineArgs(own_bert)).limits.max_context == 64
    limits = plan_model(EngineArgs(own_bert, max_model_len=200, max_num_batched_tokens=90)).limits
    assert (limits.max_context, limits.max_tokens) == (200, 200)
    assert "--max-num-batched-tokens is 200" in caplog.text


def test_lower_case(own_bert, llm):
    (own_bert / "sentence_bert_config.json").write_text('{"do_lower_case": true}')
    assert (embed(start(own_bert), "CD") == embed(llm, "cd")).all()


def list_modules(*entries):
    return lambda folder: (folder / "modules.json").write_text(json.dumps(entries))


@pytest.mark.parametrize(
    ("damage", "flags", "sentence"),
    [
        (None, {"runner": "generate"}, "encoder cannot generate"),
        (None, {"max_model_len": 301}, "no further position"),
        (None, {"convert": "classify"}, "classifier.weight is missing"),
        (None, {"speculative_config": {"method": "ngram"}}, "drop --speculative-config"),
        (None, {"pooler_config": {"pooling_type": "STEP"}}, "one of cls, last, mean, max"),
        (None, {"pooler_config": {"task": "token_embed"}, "convert": "classify"}, "drop one"),
        (None, {"pooler_config": {"dimensions": 73}}, "cannot be cut to 73"),
        (None, {"pooler_config": {"max_embed_len": 9000}}, "needs enable_chunked_processing"),
        (
            None,
            {"pooler_config": {"pooling_type": "ALL", "enable_chunked_processing": True}},
            "for one embedding",
        ),
        (lambda f: write_modules(f, "weightedmean_tokens"), {}, "pools by weightedmean_tokens"),
        (lambda f: write_modules(f, "cls_token", "LSTM"), {}, "lists Transformer, Pooling, LSTM"),
        (lambda f: write_modules(f, "cls_token", "Dense"), {}, "lacks Dense/config.json"),
        (list_modules({"type": "Pooling", "path": "../x"}), {}, "outside the model's folder"),
        (list_modules(7), {}, "must hold a JSON list of objects"),
        (lambda f: edit_config(f, position_embedding_type="rotary"), {}, 'must be "absolute"'),
        (
            lambda f: edit_config(f, architectures=["BertForQuestionAnswering"]),
            {},
            "head of BertForQuestionAnswering",
        ),
    ],
)
def test_refused_starts(own_bert, damage, flags, sentence):
    if damage:
        damage(own_bert)
    with pytest.raises(StartError, match=sentence):
        plan_model(EngineArgs(own_bert, **flags))


def test_special_tokens_may_be_left_out(llm):
    [framed] = llm.embed(text(5))
    [bare] = llm.embed(text(5), tokenization_kwargs={"add_special_tokens": False})
    assert bare.prompt_token_ids == framed.prompt_token_ids[1:-1]
    assert llm.model_config.embedding_size == 72


def test_embed_gives_the_rows_of_a_model_that_embeds_each_token(bert_folder):
    [result] = start(bert_folder, pooler_config={"task": "token_embed"}).embed(text(5))
    assert result.outputs.data.shape == (7, 72)


def test_a_pair_is_scored_in_the_template_of_the_start_or_an_assigned_one(tmp_path):
    write(tmp_path, "llama", AutoModelForSequenceClassification, num_labels=1)
    body = "{{ word }}{% for message in messages %}{{ (message.content | first).text }}{% endfor %}"
    config = ChatTemplateConfig(body, "openai", {"word": "A"})
    reranker = start(tmp_path, chat_template_config=config)

    def prompt(**options):
        [result] = reranker.score("C", "D", **options)
        return reranker.get_tokenizer().decode(result.prompt_token_ids)

    assert prompt() == prompt(tokenization_kwargs={"add_special_tokens": False}) == "ACD"
    reranker.chat_template = body + "!"
    params = PoolingParams(extra_kwargs={"chat_template_kwargs": {"word": "B"}})
    assert prompt(pooling_params=params) == "BCD!"


def test_a_pair_is_scored_in_the_template_of_a_call(llm, tmp_path):
    write(tmp_path, "llama", AutoModelForSequenceClassification, num_labels=1)
    reranker = start(tmp_path)
    plain = score(reranker, "C", "D")
    [expected] = reranker.classify("C.D.", tokenization_kwargs={"add_special_tokens": False})
    each = "{% for message in messages %}BODY.{% endfor %}"
    for body, form in [
        ("{{ message.content }}", "auto"),
        ("{% for part in message.content %}{{ part.text }}{% endfor %}", "auto"),
        ("{% for letter in message.content %}{{ letter }}{% endfor %}", "string"),
        ("{{ (message.content | first).text }}", "openai"),
    ]:
        options = {
            "chat_template": each.replace("BODY", body),
            "chat_template_content_format": form,
        }
        assert score(reranker, "C", "D", **options) == expected.outputs.probs != plain
    assert score(reranker, "C", "D") == plain
    for model, template, sentence in [
        (reranker, "{{ messages[0].content }}", "drops one"),
        (reranker, "{% if %}", "cannot be used"),
        (llm, each, "embeds each text alone"),
    ]:
        with pytest.raises(RequestError, match=sentence):
            model.score("C", "D", chat_template=template)
