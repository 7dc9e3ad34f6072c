"""Embedders, classifiers and draft heads in GGUF files."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from stoker import StartError
from stoker.backends.drafting import DraftingRunner
from stoker.engine.spec_decode import speculator
from tests.drafts.heads import drafting, mtp
from tests.drafts.test_heads import Spy
from tests.pooling.tiny import assert_close, embed, score, start, write
from tests.support.checkpoints import VOCAB_SIZE, random_tokens
from tests.support.gguf_files import converted
from tests.support.running import all_logprobs
from tests.support.tiers import slow

TOKENS = random_tokens(30)
PROMPTS = [{"prompt_token_ids": TOKENS}]
MEAN, FIRST, LAST, RANK = range(1, 5)


@torch.no_grad()
def hidden_states(model, tokens=TOKENS):
    return model.base_model(torch.tensor([tokens])).last_hidden_state[0]


@pytest.mark.parametrize(
    ("family", "pooling"),
    [("bert", MEAN), ("qwen3", LAST), pytest.param("xlm-roberta", FIRST, marks=slow)],
)
def test_an_embedder_pools_as_its_file_says(family, pooling, tmp_path):
    is_decoder = family == "qwen3"
    model = write(tmp_path, family, *[AutoModelForCausalLM] * is_decoder)
    path = converted(tmp_path).set(pooling_type=pooling).write(tmp_path / "model.gguf")
    rows = hidden_states(model)
    expected = {MEAN: rows.mean(0), FIRST: rows[0], LAST: rows[-1]}[pooling]
    assert_close(embed(start(path), PROMPTS)[0], expected / expected.norm())


def test_an_encoder_classifies_if_its_file_has_a_head(tmp_path):
    head = AutoModelForSequenceClassification
    model = write(tmp_path, "xlm-roberta", head, num_labels=1, type_vocab_size=1)
    file = converted(tmp_path)
    for name in ("cls.output.weight", "token_types.weight"):  # as llama-quantize leaves one row
        file.tensors[name] = file.tensors[name][0]
    [result] = start(file.write(tmp_path / "model.gguf")).classify(PROMPTS, use_tqdm=False)
    assert_close(result.outputs.probs, model(torch.tensor([TOKENS])).logits[0].sigmoid().detach())

    del file.tensors["cls.weight"], file.tensors["cls.bias"]
    with pytest.raises(StartError, match="drops BERT's pooler"):
        start(file.write(tmp_path / "bare.gguf"))


def test_a_reranker_weighs_yes_against_no_in_its_own_template(tmp_path):
    model = write(tmp_path, "qwen3", AutoModelForCausalLM)
    file = converted(tmp_path).set(pooling_type=RANK, classifier__output_labels=["yes", "no"])
    rows = file.tensors["cls.output.weight"] = file.tensors.pop("output.weight")[[7, 9]]
    file.keys["tokenizer.chat_template.rerank"] = "<s>Q:{query}\nD:{document}</s>\n"
    llm = start(file.write(tmp_path / "model.gguf"))
    tokens = llm.get_tokenizer().encode("<s>Q:CD\nD:fg</s>\n", add_special_tokens=False)
    expected = (torch.from_numpy(rows) @ hidden_states(model, tokens)[-1]).softmax(0)[0]
    assert_close(score(llm, "CD", "fg"), [expected])


@pytest.mark.parametrize(
    "family", ["qwen3_5", *(pytest.param(name, marks=slow) for name in ("qwen3_next", "glm4_moe"))]
)
def test_a_head_in_the_file_matches_plain_torch(family, tmp_path, monkeypatch):
    made, found, draft = mtp(tmp_path, family), [], DraftingRunner.draft

    def spied(runner, batch):
        with monkeypatch.context() as patch:
            patch.setattr(runner, "_head", spy := Spy(runner._head, VOCAB_SIZE))
            drafts = draft(runner, batch)
        found.append((list(batch[0].tokens), spy.rows[0]))
        return drafts

    monkeypatch.setattr(speculator, "_MARGIN", 0)
    monkeypatch.setattr(DraftingRunner, "draft", spied)
    path = converted(made.folder).write(tmp_path / "model.gguf")
    tokens, _ = all_logprobs(drafting(made._replace(folder=path), 1), TOKENS, new=4)
    assert found
    for known, row in found:
        assert_close(row, made.logits(known, []).log_softmax(-1))
    assert all_logprobs(start(path, max_logprobs=-1), TOKENS, new=4)[0] == tokens  # with no head
