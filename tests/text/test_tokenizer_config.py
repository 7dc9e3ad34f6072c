"""The settings of each tokenizer class, which in transformers win over tokenizer.json."""

import json

import pytest
import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer, Qwen2Tokenizer

from tests.text.vocabularies import byte_level, read_tokenizer, sentencepiece

TEXTS = ["The cAb", " the cab", "a</s>the<s> b", "thé 日本 ab/\n", "कि the\u0301"]


def written(folder, tokenizer, config):
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def wordpiece(folder, **config):
    words = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "[MASK]", "The", "the", "thé", "日", "日本"]
    tokenizer = tokenizers.Tokenizer(models.WordPiece({w: i for i, w in enumerate(words)}))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=True)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece(cleanup=True)
    written(folder, tokenizer, config)


def unigram(folder, **config):
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "▁the", *"▁Tthecab"]
    tokenizer = tokenizers.Tokenizer(models.Unigram([(each, -1.0) for each in pieces], 3))
    steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.add_special_tokens(pieces[:5])
    written(folder, tokenizer, config)


def tekken(folder, **config):
    """transformers mends only a large vocabulary."""
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "cA", *map(str, range(10, 100_010))]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, [("c", "A")]))
    words = pre_tokenizers.Split(Regex(r" ?\p{L}+"), "isolated")
    letters = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, letters])
    tokenizer.decoder = decoders.ByteLevel()
    written(folder, tokenizer, config)


def qwen2(folder, **config):
    """Its pre-tokenizer parts a letter from a mark, and one token joins the two."""
    joining = ("ķ", "à")  # the last byte of क and the first of its vowel sign
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "".join(joining)]
    tokenizer = Qwen2Tokenizer({token: index for index, token in enumerate(tokens)}, [joining])
    written(folder, tokenizer.backend_tokenizer, config)


LLAMA = {"tokenizer_class": "LlamaTokenizer"}


@pytest.mark.parametrize(
    ("model_type", "write", "config"),
    [
        ("mixtral", sentencepiece, LLAMA | {"legacy": False}),
        ("smolvlm", sentencepiece, LLAMA | {"legacy": False}),
        ("llama", sentencepiece, LLAMA | {"add_prefix_space": False}),
        ("phi3", sentencepiece, LLAMA | {"legacy": False}),
        ("mistral", tekken, {"fix_mistral_regex": True}),
        ("mistral3", tekken, {"fix_mistral_regex": True}),
        ("olmo2", qwen2, {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}),
        ("qwen4", qwen2, {}),
        ("gpt2", byte_level, {"tokenizer_class": "GPT2TokenizerFast", "add_prefix_space": True}),
        ("gpt2", byte_level, {"add_prefix_space": True}),  # the class that takes the file as it is
        ("roberta", byte_level, {"tokenizer_class": None, "add_prefix_space": True}),
        ("qwen3_5", qwen2, {"tokenizer_class": "Qwen2Tokenizer"}),
        ("qwen3_5_moe_text", qwen2, {"tokenizer_class": "TokenizersBackend"}),
        ("qwen3_5_text", qwen2, {"add_prefix_space": True}),
        ("qwen3_5_text", qwen2, {"tokenizer_class": "TokenizersBackend"}),
        ("qwen3_next", qwen2, {"add_prefix_space": True}),
        ("granitemoehybrid", qwen2, {"tokenizer_class": "GPT2Tokenizer"}),
        ("bert", wordpiece, {}),
        ("bert", wordpiece, {"do_lower_case": False}),
        ("bert", wordpiece, {"strip_accents": False, "tokenize_chinese_chars": False}),
        ("xlm-roberta", unigram, {}),
        ("xlm-roberta", unigram, {"add_prefix_space": False}),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_the_ids_are_those_of_transformers(model_type, write, config, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    write(tmp_path, **config)
    ours, theirs = read_tokenizer(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    for text in TEXTS:
        ids = theirs.encode(text, add_special_tokens=False)
        assert ours.encode(text, add_special_tokens=False) == ids
        assert ours.decode(ids) == theirs.decode(ids)
