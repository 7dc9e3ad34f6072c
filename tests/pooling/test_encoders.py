"""The encoders beyond BERT, and results for each token, against their own libraries."""

import json

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    AutoTokenizer,
)

from stoker import PoolingParams, RequestError, StartError
from stoker.checkpoint.tokenizer_folder import TokenizerFolder
from stoker.text.tokenizer import Tokenizer
from tests.pooling.test_models import forward, reference_embeddings
from tests.pooling.tiny import TEXTS, assert_close, embed, start, write, write_modules
from tests.support.checkpoints import SIZES, edit_config
from tests.support.running import KERNELS

GEMMA = {"use_bidirectional_attention": True, "sliding_window": 40}
TWO_WAY = [("mpnet", {}), ("modernbert", {}), ("gemma3_text", GEMMA)]
TOKENS = {"pooler_config": {"task": "token_embed"}}


def rows(llm, texts=TEXTS, **params):
    results = llm.encode(texts, PoolingParams(**params), use_tqdm=False)
    return np.concatenate([each.outputs.data for each in results])


def hidden_states(model, folder):
    return torch.cat([each.last_hidden_state[0] for each in forward(model, folder)])


@pytest.mark.parametrize("kernels", KERNELS, indirect=True)
@pytest.mark.parametrize(("family", "settings"), TWO_WAY)
def test_every_token_on_every_backend(tmp_path, family, settings, kernels):
    expected = hidden_states(write(tmp_path, family, **settings), tmp_path)
    assert_close(rows(start(tmp_path, **TOKENS, **kernels), use_activation=False), expected)


@pytest.mark.parametrize(("family", "settings"), TWO_WAY)
def test_the_same_bits_in_any_batch(tmp_path, family, settings):
    write(tmp_path, family, **settings)
    together = rows(start(tmp_path, dtype="bfloat16", **TOKENS), TEXTS * 2)
    llm = start(tmp_path, dtype="bfloat16", threads=2, **TOKENS)
    assert together.tobytes() == b"".join(rows(llm, each).tobytes() for each in TEXTS * 2)


@pytest.mark.slow
def test_ranks_take_their_own_heads_of_the_bias(tmp_path):
    expected = hidden_states(write(tmp_path, "mpnet"), tmp_path)
    llm = start(tmp_path, tensor_parallel_size=2, threads=2, **TOKENS)
    assert_close(rows(llm, use_activation=False), expected)


def test_modernbert_with_every_bias_and_the_published_spelling_of_its_keys(tmp_path):
    thetas = {"global_rope_theta": 300.0, "local_rope_theta": 20.0, "global_attn_every_n_layers": 2}
    biases = dict.fromkeys(["norm_bias", "attention_bias", "mlp_bias"], True)
    model = write(tmp_path, "modernbert", **thetas, **biases)
    edit_config(tmp_path, **thetas, rope_parameters=None, layer_types=None)
    found = rows(start(tmp_path, **TOKENS), use_activation=False)
    assert_close(found, hidden_states(model, tmp_path))


@pytest.mark.parametrize("is_whole", [False, True])
def test_embeddinggemma_2_alone_and_within_its_multimodal_config(tmp_path, is_whole):
    write(tmp_path, "llama")  # for its tokenizer
    own = {"head_dim": 16, "global_head_dim": 32, "sliding_window": 20, "embedding_dim": 40}
    text = SIZES | own | {"hidden_size_per_layer_input": 24, "pad_token_id": 0}
    config = AutoConfig.for_model("embedding_gemma2_text", **text)
    if is_whole:
        config = AutoConfig.for_model("embedding_gemma2", text_config=config)
    model = AutoModel.from_config(config).eval()
    for name, weight in model.state_dict().items():
        size = 0.5 if "q_norm" in name else 1.0  # which keeps the softmax from saturating
        weight.normal_(*((0, weight.shape[1] ** -0.5) if weight.ndim == 2 else (size, 0.1)))
    model.save_pretrained(tmp_path)
    llm = start(tmp_path, **TOKENS)
    results = llm.encode(TEXTS, PoolingParams(use_activation=False), use_tqdm=False)
    for each in results:
        with torch.no_grad():
            expected = model(torch.tensor([each.prompt_token_ids])).last_hidden_state[0]
        assert_close(each.outputs.data, expected)


@pytest.mark.slow
def test_embeddinggemma_as_sentence_transformers_saves_it(tmp_path):
    write(plain := tmp_path / "plain", "gemma3_text", **GEMMA)
    same = torch.nn.Identity()
    parts = [modules.Transformer(str(plain)), modules.Pooling(72, "mean")]
    parts += [modules.Dense(72, 99, False, same), modules.Dense(99, 72, False, same)]
    SentenceTransformer(modules=[*parts, modules.Normalize()], device="cpu").save(str(tmp_path))
    assert_close(embed(start(tmp_path), TEXTS), reference_embeddings(tmp_path))
    edit_config(plain, architectures=["Gemma3ForCausalLM"])
    with pytest.raises(StartError, match="encoder cannot generate"):
        start(plain, runner="generate")


@pytest.mark.parametrize("family", ["bert", "modernbert", "qwen3"])
def test_token_classifiers(tmp_path, family):
    model = write(tmp_path, family, AutoModelForTokenClassification, num_labels=5)
    logits = torch.cat([each.logits[0] for each in forward(model, tmp_path)])
    llm = start(tmp_path, max_num_seqs=2)
    assert_close(rows(llm, task="token_classify"), logits.softmax(-1))
    assert_close(rows(llm, use_activation=False), logits)  # and not from the prefix cache
    for call in (llm.classify, lambda text: llm.score(text, text)):
        with pytest.raises(RequestError, match=r"5 labels for each token\. Use /pooling"):
            call("a")


def test_a_decoder_that_classifies_sequences_can_score_each_token(tmp_path):
    model = write(tmp_path, "qwen3", AutoModelForSequenceClassification, num_labels=3)
    llm = start(tmp_path, pooler_config={"task": "token_classify"})
    expected = model.score(hidden_states(model.model, tmp_path)).detach()
    assert_close(rows(llm, use_activation=False), expected)


def test_each_token_is_cut_and_normalised(tmp_path):
    model = write(tmp_path, "distilbert")
    write_modules(tmp_path, "mean_tokens", "Normalize")
    expected = torch.nn.functional.normalize(hidden_states(model, tmp_path)[:, :9])
    llm = start(tmp_path, pooler_config={"pooling_type": "ALL"})
    assert_close(rows(llm, dimensions=9), expected)


def write_vocabulary(folder, model_type, **config):
    special = ["<s>", "<pad>", "</s>", "<mask>", "[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    words = [*special, "The", "the", "thé", "##s", "日", "本", ",", "a", "0", "\u2028", "end"]
    (folder / "vocab.txt").write_text("\n".join(words) + "\n")
    (folder / "added_tokens.json").write_text(json.dumps({"coal": len(words)}))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("config", [{}, {"do_lower_case": False}, {"strip_accents": False}])
@pytest.mark.parametrize("model_type", ["bert", "distilbert", "mpnet"])
def test_a_folder_with_only_a_vocab_txt(tmp_path, model_type, config):
    write_vocabulary(tmp_path, model_type, **config)
    ours, theirs = Tokenizer(TokenizerFolder(tmp_path)), AutoTokenizer.from_pretrained(tmp_path)
    text = "The thés, 日本 [MASK] <mask>a coal Coals zebra end"
    assert ours.encode(text) == theirs.encode(text)
    slots, pair = ours.frame(2), theirs("a", "a", return_token_type_ids=True)
    assert [slot.token_type for slot in slots] == pair["token_type_ids"]


@pytest.mark.parametrize(
    ("config", "sentence"),
    [
        ({"tokenizer_class": "BertJapaneseTokenizer"}, "this model has BertJapanese"),
        ({"cls_token": "[X]"}, "lacks the cls_token"),
    ],
)
def test_a_vocab_txt_that_cannot_be_followed(tmp_path, config, sentence):
    write_vocabulary(tmp_path, "bert", **config)
    with pytest.raises(StartError, match=sentence):
        TokenizerFolder(tmp_path).read()
