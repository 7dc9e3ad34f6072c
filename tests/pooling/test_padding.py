"""`padding="max_length"`, against transformers with no attention mask."""

import json

import pytest
import torch
from transformers import AutoModel, AutoTokenizer
from transformers import AutoModelForSequenceClassification as Classifier

from stoker import PoolingParams, RequestError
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

PADDED = {"padding": "max_length"}


@torch.no_grad()
def unmasked(model, folder, *texts, **options):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    options = PADDED | {"max_length": CONTEXT, "return_attention_mask": False} | options
    return model(**tokenizer(*texts, return_tensors="pt", **options))


@pytest.mark.parametrize(("family", "side"), [("bert", "right"), ("llama", "left")])
def test_an_embedder_attends_to_its_padding(tmp_path, family, side):
    model = write(tmp_path, family, AutoModel)
    write_modules(tmp_path, "mean_tokens")
    path = tmp_path / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"padding_side": side}))
    llm = start(tmp_path)
    for options in ({}, {"max_length": 20, "truncation": True}):
        found = embed(llm, TEXTS[:3], tokenization_kwargs=PADDED | options)
        assert_close(found, unmasked(model, tmp_path, TEXTS[:3], **options)[0].mean(1))
    [long] = llm.embed(text(30), tokenization_kwargs=PADDED | {"max_length": 20})
    assert long.outputs == llm.embed(text(30))[0].outputs
    with pytest.raises(RequestError, match=r"at most the context \(300\)"):
        llm.embed("a", tokenization_kwargs=PADDED | {"max_length": CONTEXT + 1})
    with pytest.raises(RequestError, match="send fewer"):
        llm.embed(["a"] * 30_000, tokenization_kwargs=PADDED)


def test_a_pair_is_padded_with_its_token_types(tmp_path):
    model = write(tmp_path, "bert", Classifier, num_labels=1)
    raw = PoolingParams(use_activation=False)
    found = score(start(tmp_path), *TEXTS[1:3], pooling_params=raw, tokenization_kwargs=PADDED)
    assert_close(found, unmasked(model, tmp_path, *TEXTS[1:3]).logits[0])


def test_a_pad_token_with_no_position_is_refused(tmp_path):
    write(tmp_path, "xlm-roberta", type_vocab_size=1)
    with pytest.raises(RequestError, match="pad token has no position; leave out padding"):
        start(tmp_path).embed("a", tokenization_kwargs=PADDED)
