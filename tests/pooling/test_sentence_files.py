"""Each key of sentence-transformers' files gives that library's result, or is refused by name."""

import json
import shutil

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer import modules
from transformers import AutoModelForCausalLM
from transformers import AutoModelForSequenceClassification as Classifier

from stoker import EngineArgs, PoolingParams, RequestError, StartError
from stoker.loader.start import plan_model
from tests.pooling.tiny import assert_close, embed, score, start, text, write, write_modules
from tests.server.harness import STOKER, launch
from tests.text.vocabularies import EOS

TEXTS = [text(5), text(17, 1), text(90, 2)]
MODEL, TRANSFORMER = "config_sentence_transformers.json", "sentence_bert_config.json"
TOKENIZER, POOLING = "tokenizer_config.json", "1_Pooling/config.json"
TOKENS = {"module_input_name": "token_embeddings"}
PROMPTS = {"prompts": {"query": "Ask: ", "document": "Doc: ", "sts": "Same: "}}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}:{{ CONTENT }}</s>{% endfor %}"
    "{{ style }}{{ instruction }}{% if add_generation_prompt %}<s>so:{% endif %}"
)


def edit(folder, changes):
    for name, keys in changes.items():
        path = folder / name
        path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | keys))
    return folder


def in_messages(form="flat", output="last_hidden_state", name="token_embeddings", **options):
    call = {"method": "forward", "method_output_name": output}
    content = "m.content" if form == "flat" else "m.content[0].text"
    return {
        TOKENIZER: {"chat_template": TEMPLATE.replace("CONTENT", content)},
        TRANSFORMER: {
            "modality_config": {"text": call, "message": call | {"format": form}},
            "module_output_name": name,
            "processing_kwargs": {"chat_template": options},
            "max_seq_length": 64,
        },
    }


CHATTY = in_messages(add_generation_prompt=True, style="plain") | {
    MODEL: PROMPTS | {"default_prompt_name": "sts"}
}


@pytest.fixture
def folder(bert_folder, tmp_path):
    return shutil.copytree(bert_folder, tmp_path / "bert")


def reference(folder):
    return SentenceTransformer(str(folder), device="cpu")


def assert_same_embeddings(folder, texts=TEXTS):
    found = embed(start(folder), texts, truncate_prompt_tokens=-1)
    assert_close(found, reference(folder).encode(texts, batch_size=1))


def assert_same_scores(folder):
    pairs = [(text(4, 9), each) for each in TEXTS]
    expected = CrossEncoder(str(folder), device="cpu").predict(pairs, batch_size=1)
    assert np.ptp(expected) > 0.002
    assert_close(score(start(folder), pairs[0][0], TEXTS, truncate_prompt_tokens=-1), expected)


@pytest.mark.parametrize(
    "changes",
    [
        {MODEL: PROMPTS | {"default_prompt_name": "query"}},
        {MODEL: {"truncate_dim": 16}},
        CHATTY,
        in_messages("structured", restore_suffix=False),
        {TOKENIZER: {"truncation_side": "left", "model_max_length": 20}},
        {TRANSFORMER: {"tokenizer_args": {"model_max_length": 12}, "max_seq_length": 30}},
        {TRANSFORMER: {"processing_kwargs": {"text": {"add_special_tokens": False}}}},
        {TRANSFORMER: {"processing_kwargs": {"common": {"max_length": 9}}}},
        {"sentence_roberta_config.json": {"max_seq_length": 10}},
        {POOLING: {"pooling_mode_mean_tokens": False, "include_prompt": False}},
        {"config.json": {"architectures": ["BertForSequenceClassification"]}},
    ],
    ids=lambda changes: str(changes)[-50:],
)
def test_embeddings_follow_the_files(folder, changes):
    assert_same_embeddings(edit(folder, changes))


def test_lower_case_spares_the_special_tokens(folder):
    edit(folder, {TRANSFORMER: {"do_lower_case": True}})
    assert_same_embeddings(folder, ["CD ΟΔΟΣ", "<S>"])


def test_named_prompts(folder):
    edit(folder, {MODEL: PROMPTS | {"default_prompt_name": "sts", "similarity_fn_name": "cosine"}})
    llm, model = start(folder), reference(folder)
    query, none = PoolingParams(prompt_name="query"), PoolingParams(prompt_name="")
    assert_close(embed(llm, TEXTS, pooling_params=query), model.encode(TEXTS, prompt_name="query"))
    assert_close(embed(llm, TEXTS, pooling_params=none), model.encode(TEXTS, prompt=""))
    expected = model.similarity(model.encode_query(TEXTS[0]), model.encode_document(TEXTS))[0]
    assert_close(score(llm, TEXTS[0], TEXTS, pooling_params=query), expected)
    with pytest.raises(RequestError, match="Token ids are taken as they are"):
        llm.embed([[5]], pooling_params=query)


def test_a_prompt_that_the_pooling_must_leave_out_is_refused(folder):
    llm = start(edit(folder, {MODEL: PROMPTS, POOLING: {"include_prompt": False}}))
    with pytest.raises(RequestError, match="include_prompt"):
        llm.embed("a", pooling_params=PoolingParams(prompt_name="query"))


def test_a_text_in_the_template_stays_text(folder):
    [result] = start(edit(folder, in_messages())).embed("a</s>b")
    assert result.prompt_token_ids.count(EOS) == 1


@pytest.mark.parametrize("name", ["dot", "euclidean", "manhattan"])
def test_an_embedder_scores_by_its_own_similarity(folder, name):
    write_modules(folder, "mean_tokens")
    model = reference(edit(folder, {MODEL: {"similarity_fn_name": name}}))
    expected = model.similarity(model.encode(TEXTS[0]), model.encode(TEXTS[1:]))[0]
    np.testing.assert_allclose(score(start(folder), TEXTS[0], TEXTS[1:]), expected, rtol=1e-4)


def saved(source, target, *later, kind=SentenceTransformer, **options):
    parts = [modules.Transformer(str(source), **options), *later]
    kind(modules=parts, device="cpu").save(str(target))
    return target


def mean():
    return modules.Pooling(72)


def layer_norm(width):
    layer = modules.LayerNorm(width)
    for weight in layer.parameters():
        torch.nn.init.normal_(weight)
    return layer


HEADS = {
    "on tokens after the pooling": lambda: [mean(), modules.Dense(72, 72, **TOKENS)],
    "into another value": lambda: [mean(), modules.Dense(72, 8, module_output_name="other")],
    "affine on tokens": lambda: [modules.Dense(72, 72, True, None, **TOKENS), mean()],
    "any on the first token": lambda: [
        *(modules.Dense(72, 72, **TOKENS), modules.Normalize(**TOKENS)),
        modules.Pooling(72, "cls"),
    ],
    "normalised tokens after the pooling": lambda: [mean(), modules.Normalize(**TOKENS)],
    "residuals and norms": lambda: [
        *(mean(), modules.Normalize(), modules.Dense(72, 72, use_residual=True)),
        *(modules.Dense(72, 20, use_residual=True), layer_norm(20)),
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", HEADS)
def test_modules_work_on_the_values_that_they_name(bert_folder, tmp_path, name):
    torch.manual_seed(0)
    assert_same_embeddings(saved(bert_folder, tmp_path, *HEADS[name]()))


def test_a_layer_on_tokens_that_a_mean_would_change_is_refused(bert_folder, tmp_path):
    saved(bert_folder, tmp_path, modules.Dense(72, 72, **TOKENS), mean())
    with pytest.raises(StartError, match=r"Dense module on token_embeddings.*pools by mean"):
        plan_model(EngineArgs(tmp_path))


def test_a_cross_encoder_whose_head_is_modules(bert_folder, tmp_path):
    torch.manual_seed(0)
    head = mean(), layer_norm(72), modules.Dense(72, 1, True, None, module_output_name="scores")
    saved(bert_folder, tmp_path, *head, kind=CrossEncoder)
    assert_same_scores(edit(tmp_path, {MODEL: PROMPTS | {"default_prompt_name": "query"}}))


@pytest.mark.parametrize("false_token", [None, 70])
def test_a_language_model_that_scores_pairs_in_its_template(tmp_path, false_token):
    write(source := tmp_path / "source", "qwen3", AutoModelForCausalLM)
    head, options = LogitScore(60, false_token), {"transformer_task": "text-generation"}
    folder = saved(source, tmp_path / "saved", head, kind=CrossEncoder, **options)
    changes = in_messages("flat", "logits", "causal_logits", add_generation_prompt=True)
    assert_same_scores(edit(folder, changes | {MODEL: PROMPTS | {"default_prompt_name": "query"}}))


def test_a_pair_has_no_token_types_if_its_tokenizer_gives_none(tmp_path):
    write(tmp_path, "bert", Classifier, num_labels=1)
    names = {"model_input_names": ["input_ids", "attention_mask"]}
    assert_same_scores(edit(tmp_path, {TOKENIZER: names}))


def test_a_decoder_classifies_by_its_last_token_that_is_not_padding(tmp_path):
    write(tmp_path, "llama", Classifier, num_labels=1, pad_token_id=EOS)
    assert_same_scores(tmp_path)

    template = "{{ messages[1].content }}?{{ messages[0].content }}"
    llm = start(tmp_path, chat_template=template)
    assert llm.score("C", "D")[0].prompt_token_ids == llm.get_tokenizer().encode("D?C")[:-1]


def of_transformer(**keys):
    return {TRANSFORMER: keys}


def test_each_chunk_of_a_long_input_is_in_the_template(folder):
    llm = start(edit(folder, CHATTY), pooler_config={"enable_chunked_processing": True})
    room = 64 - len(llm.embed("")[0].prompt_token_ids)
    halves = [text(room, seed) for seed in range(2)]
    [found] = embed(llm, "".join(halves), pooling_params=PoolingParams(normalize=False))
    unnormalised = reference(folder)
    del unnormalised[2]
    assert_close(found, unnormalised.encode(halves).mean(0))


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        (of_transformer(transformer_task="fill-mask"), "transformer_task"),
        (in_messages(output="pooler_output"), "method_output_name"),
        (in_messages(name="sentence_embedding"), "module_output_name"),
        (in_messages(continue_final_message=True), "continue_final_message"),
        (in_messages() | {TOKENIZER: {}}, "no default chat template"),
        (in_messages() | {TOKENIZER: {"chat_template": "{{ 1 }}"}}, "drops it"),
        (of_transformer(modality_config={"image": {}}), "modality_config"),
        (of_transformer(config_args={"num_hidden_layers": 1}), "num_hidden_layers"),
        (of_transformer(model_kwargs={"variant": "fp16"}), "variant"),
        (of_transformer(processor_kwargs={"do_lower_case": False}), "do_lower_case"),
        (of_transformer(tokenizer_name_or_path="org/other"), "tokenizer_name_or_path"),
        (of_transformer(query_expansion={"strategy": "fixed"}), "query_expansion"),
        (of_transformer(processing_kwargs={"text": {"truncation": "only_first"}}), "truncation"),
        (of_transformer(processing_kwargs={"text": {"stride": 2}}), "stride"),
        ({MODEL: {"default_prompt_name": "absent"}}, "default_prompt_name"),
        ({MODEL: {"model_type": "SparseEncoder"}}, "model_type"),
        ({MODEL: {"similarity_fn_name": "maxsim"}}, "similarity_fn_name"),
        (
            {MODEL: PROMPTS | {"default_prompt_name": "sts"}, POOLING: {"include_prompt": False}},
            "include_prompt",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_followed_is_refused_by_name(folder, changes, key):
    with pytest.raises(StartError, match=key):
        start(edit(folder, changes))


@pytest.mark.parametrize(
    ("key", "value"), [("type", "custom_st.Transformer"), ("path", "0_Transformer")]
)
def test_another_transformer_module_is_refused(folder, key, value):
    first, *others = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps([first | {key: value}, *others]))
    with pytest.raises(StartError, match=value):
        plan_model(EngineArgs(folder))


def test_the_routes_take_prompts_and_the_template(folder):
    model, given = reference(edit(folder, CHATTY)), TEXTS[0]
    with launch(STOKER, folder, "--dtype", "float32", "--threads", "1") as server:
        server.wait_until_ready()

        def vector(**body):
            return server.json("/v1/embeddings", body)["data"][0]["embedding"]

        assert_close(vector(input=given), model.encode(given))
        expected = model.encode(given, prompt_name="query")
        assert_close(vector(input=given, prompt_name="query"), expected)
        assert_close(vector(input=given, task="retrieval.query"), expected)
        assert_close(
            vector(input=given, task_type="RETRIEVAL_QUERY", padding="do_not_pad"), expected
        )
        padded = server.json("/v1/embeddings", {"input": given, "padding": "max_length"})
        assert padded["usage"]["prompt_tokens"] == 64
        assert_close(
            vector(input=given, input_type="search_document"), model.encode_document(given)
        )
        assert len(vector(input=given, output_dimension=4)) == 4
        for field, value in [("input_type", "clustering"), ("output_dtype", "int8")]:
            status, data = server.request("/v1/embeddings", {"input": given, field: value})
            assert (status, json.loads(data)["error"]["param"]) == (400, field)
        messages = [{"role": "user", "content": given}]
        assert_close(vector(messages=messages, prompt_name="query"), expected)
        written = f"<s>system:Ask: </s>user:{given}</s>plain<s>so:"
        assert_close(vector(input=written, prompt_name="", add_special_tokens=False), expected)
        style = {"style": "bold"}
        expected = model.encode(given, processing_kwargs={"chat_template": style})
        assert_close(vector(input=given, chat_template_kwargs=style), expected)
        pair = {"queries": given, "documents": TEXTS[1:2], "max_tokens_per_doc": 9}
        [scored] = server.json("/score", pair | {"instruction": "Find."})["data"]
        told = {"chat_template": {"instruction": "Find."}}
        sides = model.encode([given, TEXTS[1][:9]], processing_kwargs=told)
        assert_close(scored["score"], model.similarity(*sides).item())
        long = [{"role": "user", "content": TEXTS[2]}]
        assert_close(vector(messages=long, truncate_prompt_tokens=-1), model.encode(TEXTS[2]))
