"""Tiny embedders and classifiers against sentence-transformers and transformers."""

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer
from transformers import AutoModelForSequenceClassification as Classifier

from stoker import PoolingParams, RequestError
from tests.pooling.tiny import TEXTS, assert_close, embed, score, start, text, write, write_modules
from tests.support.checkpoints import rewrite_tensors
from tests.support.running import KERNELS


def reference_embeddings(folder, texts=TEXTS):
    return SentenceTransformer(str(folder), device="cpu").encode(texts, batch_size=1)


@torch.no_grad()
def forward(model, folder, texts=TEXTS):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return [model(**tokenizer(each, return_tensors="pt")) for each in texts]


@pytest.mark.parametrize("kernels", KERNELS, indirect=True)
def test_bert_on_every_backend(bert_folder, kernels):
    assert_close(embed(start(bert_folder, **kernels), TEXTS), reference_embeddings(bert_folder))


@pytest.mark.parametrize(
    ("family", "pooling", "later", "settings"),
    [
        ("bert", "cls_token", (), {"hidden_act": "relu"}),
        ("bert", "max_tokens", ("Normalize",), {}),
        ("xlm-roberta", "mean_tokens", (), {"type_vocab_size": 1}),
        ("mpnet", "mean_tokens", ("Normalize",), {}),
        ("qwen3", "lasttoken", ("Normalize",), {}),
        ("mistral", "mean_tokens", (), {"sliding_window": 20}),
        ("llama", "mean_tokens", (), {"is_causal": False}),
        ("mixtral", "cls_token", (), {}),
        ("lfm2", "mean_tokens", (), {}),
    ],
)
def test_pooling_follows_the_sentence_transformers_files(
    tmp_path, family, pooling, later, settings
):
    write(tmp_path, family, **settings)
    write_modules(tmp_path, pooling, *later)
    assert_close(embed(start(tmp_path), TEXTS), reference_embeddings(tmp_path))


def test_a_model_as_sentence_transformers_saves_it_now(bert_folder, tmp_path):
    parts = [modules.Transformer(str(bert_folder), max_seq_length=50), modules.Pooling(72, "cls")]
    parts += [modules.Dense(72, 40), modules.Dense(40, 24, False, torch.nn.Identity())]
    SentenceTransformer(modules=[*parts, modules.Normalize()], device="cpu").save(str(tmp_path))
    found = embed(start(tmp_path), TEXTS, truncate_prompt_tokens=-1)
    assert_close(found, reference_embeddings(tmp_path))


def test_a_pretrained_encoder_with_older_names_gives_its_first_token(tmp_path):
    model = write(tmp_path, "bert", AutoModelForMaskedLM)
    expected = [each.last_hidden_state[0, 0] for each in forward(model.bert, tmp_path)]

    def older(name):
        return name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")

    rewrite_tensors(tmp_path, lambda tensors: {older(k): v for k, v in tensors.items()})
    assert_close(
        embed(start(tmp_path), TEXTS), torch.nn.functional.normalize(torch.stack(expected))
    )


@pytest.mark.parametrize("family", ["gpt2", "gemma4_text", "qwen3_next"])
def test_a_language_model_embeds_by_its_last_token_in_chunks_and_from_the_cache(tmp_path, family):
    model = write(tmp_path, family, AutoModelForCausalLM)
    expected = [each.last_hidden_state[0, -1] for each in forward(model.base_model, tmp_path)]
    llm = start(tmp_path, runner="pooling", max_num_batched_tokens=50)
    raw = PoolingParams(use_activation=False)
    first = embed(llm, TEXTS, pooling_params=raw)
    assert_close(first, torch.stack(expected))
    [again] = llm.encode(TEXTS[3], raw, use_tqdm=False)
    assert again.num_cached_tokens == 272
    assert again.outputs.data.tobytes() == first[3].tobytes()
    [anew] = llm.encode(TEXTS[3], PoolingParams(skip_reading_prefix_cache=True), use_tqdm=False)
    assert anew.num_cached_tokens == 0


@pytest.mark.parametrize("family", ["bert", "xlm-roberta", "mpnet", "modernbert", "llama"])
def test_cross_encoders_cut_and_score_pairs_as_the_reference_does(tmp_path, family):
    write(tmp_path, family, Classifier, num_labels=1)
    lengths = [(5, 9), (5, 70), (70, 5), (60, 60), (30, 61), (61, 30), (19, 19), (20, 19)]
    queries, documents = ([text(pair[i], i) for pair in lengths] for i in (0, 1))
    reference = CrossEncoder(str(tmp_path), device="cpu", max_length=42)
    expected = reference.predict(list(zip(queries, documents, strict=True)), batch_size=1)
    assert np.ptp(expected) > 0.01
    assert_close(score(start(tmp_path), queries, documents, truncate_prompt_tokens=42), expected)


@pytest.mark.parametrize(
    ("family", "problem", "activation"),
    [
        ("bert", None, lambda logits: logits.softmax(-1)),
        ("xlm-roberta", "multi_label_classification", torch.sigmoid),
        ("distilbert", None, lambda logits: logits.softmax(-1)),
        ("qwen2", "regression", lambda logits: logits),
        ("qwen3_5_text", None, lambda logits: logits.softmax(-1)),
    ],
)
def test_classifiers(tmp_path, family, problem, activation):
    model = write(tmp_path, family, Classifier, num_labels=3, problem_type=problem)
    expected = activation(torch.cat([each.logits for each in forward(model, tmp_path)]))
    results = start(tmp_path).classify(TEXTS, use_tqdm=False)
    assert_close([each.outputs.probs for each in results], expected)


def test_modernbert_classifies_by_the_mean_if_its_config_says_so(tmp_path):
    own = {"classifier_pooling": "mean", "classifier_bias": True, "classifier_activation": "silu"}
    model = write(tmp_path, "modernbert", Classifier, num_labels=3, **own)
    expected = torch.cat([each.logits for each in forward(model, tmp_path)]).softmax(-1)
    assert_close([each.outputs.probs for each in start(tmp_path).classify(TEXTS)], expected)


def test_a_language_model_reranks_by_two_of_its_tokens(tmp_path):
    model = write(tmp_path, "qwen3", AutoModelForCausalLM)
    label_tokens = AutoTokenizer.from_pretrained(tmp_path).convert_tokens_to_ids(["n", "y"])
    results = forward(model, tmp_path, ["Q" + each for each in TEXTS])
    expected = [each.logits[0, -1, label_tokens].softmax(0)[1] for each in results]
    overrides = {"architectures": ["Qwen3ForSequenceClassification"]}
    llm = start(tmp_path, hf_overrides=overrides | {"classifier_from_token": ["n", "y"]})
    assert_close(score(llm, "Q", TEXTS), expected)


@pytest.mark.parametrize("settings", [{}, {"quantization": "int8"}, {"load_format": "dummy"}])
def test_the_same_bits_in_any_batch(bert_folder, settings):
    together = embed(start(bert_folder, dtype="bfloat16", **settings), TEXTS * 3)
    llm = start(bert_folder, dtype="bfloat16", threads=2, **settings)
    assert together.tobytes() == np.concatenate([embed(llm, each) for each in TEXTS] * 3).tobytes()
    assert len(np.unique(together, axis=0)) == len(TEXTS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "pooling"), [("tensor_parallel_size", "cls"), ("pipeline_parallel_size", "mean")]
)
def test_over_ranks(bert_folder, layout, pooling, caplog):
    settings = {"pooler_config": {"pooling_type": pooling}}
    expected = embed(start(bert_folder, **settings), TEXTS)
    assert_close(embed(start(bert_folder, **settings | {layout: 2, "threads": 2}), TEXTS), expected)
    assert "cannot be split" not in caplog.text


def test_roberta_refuses_a_pad_token_within_an_input(tmp_path):
    write(tmp_path, "xlm-roberta")
    with pytest.raises(RequestError, match="holds the pad token"):
        start(tmp_path).embed({"prompt_token_ids": [20, 0, 21]})
