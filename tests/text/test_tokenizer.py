import json
import random
from pathlib import Path

import pytest
import tokenizers
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer

from stoker.errors import RequestError, StartError
from stoker.text.public_tokenizer import PublicTokenizer
from tests.text.vocabularies import BOS, EOS, byte_level, read_tokenizer, sentencepiece

TEXTS = [
    "the cat",
    " the  cab ",
    "a</s>the<s> b",
    "naïve 😀 日本語\n\n\tin 2024, 12345",
    "<tool>x<pad>the<|im_end|> <extra>",
    "long enough to go without the GIL. " * 20,
    "",
]
ROLES = [
    f"{role}_token{suffix}"
    for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
    for suffix in ("", "_id")
]
LISTED = {"300": {"content": "<tool>", "special": False, "normalized": False}}


def assert_same_as_transformers(folder):
    ours, theirs = PublicTokenizer(read_tokenizer(folder)), AutoTokenizer.from_pretrained(folder)
    for text in TEXTS:
        for special in (True, False):
            ids = theirs.encode(text, add_special_tokens=special)
            assert ours.encode(text, add_special_tokens=special) == ids
            assert ours.decode(ids, special) == theirs.decode(ids, skip_special_tokens=special)
        assert ours.convert_ids_to_tokens(ids) == theirs.convert_ids_to_tokens(ids)
        assert ours.tokenize(text) == (tokens := theirs.tokenize(text))
        assert ours.convert_tokens_to_string(tokens) == theirs.convert_tokens_to_string(tokens)
    assert ours(TEXTS)["input_ids"] == theirs(TEXTS)["input_ids"]
    assert ours(TEXTS[0]).input_ids == theirs(TEXTS[0]).input_ids
    assert (len(ours), ours.get_vocab()) == (len(theirs), theirs.get_vocab())
    assert ours.get_added_vocab() == theirs.get_added_vocab()
    for name in ("vocab_size", "all_special_tokens", "all_special_ids", *ROLES):
        assert getattr(ours, name) == getattr(theirs, name), name


def test_a_real_tokenizer_matches_transformers():
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    for name in ("config.json", "tokenizer_config.json", "tokenizer.json"):
        try:
            path = hf_hub_download(model, name, local_files_only=True)
        except FileNotFoundError:
            path = hf_hub_download(model, name)
    assert_same_as_transformers(Path(path).parent)

    # transformers 5 drops this file's rule for digits, which the model was trained with.
    tokenizer = read_tokenizer(Path(path).parent)
    assert tokenizer.convert_ids_to_tokens(tokenizer.encode("\n\n1")) == ["ĊĊ", "1"]


@pytest.mark.parametrize("write", [byte_level, sentencepiece])
@pytest.mark.parametrize(
    "config",
    [
        {},
        {"added_tokens_decoder": LISTED},
        {"pad_token": "<pad>", "additional_special_tokens": ["<extra>"]},
        {"split_special_tokens": True},
        {"add_bos_token": False},
    ],
)
def test_the_config_is_read_as_transformers_reads_it(tmp_path, write, config):
    assert_same_as_transformers(write(tmp_path, **config))


@pytest.mark.parametrize("model_type", ["gpt2", "roberta"])
def test_a_class_supplies_the_special_tokens_that_a_config_leaves_out(tmp_path, model_type):
    path = str(byte_level(tmp_path) / "tokenizer.json")
    backend = tokenizers.Tokenizer.from_file(path)
    backend.add_special_tokens(["<|endoftext|>", "<pad>", "<mask>"])
    backend.save(path)
    (tmp_path / "tokenizer_config.json").write_text("{}")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    ours = PublicTokenizer(read_tokenizer(tmp_path))
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    assert ours.special_tokens_map == theirs.special_tokens_map
    assert ours.all_special_ids == theirs.all_special_ids != []


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
@pytest.mark.parametrize("legacy", [True, False])
def test_sentencepiece_spacing_matches_transformers(tmp_path, model_type, legacy):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    sentencepiece(tmp_path, tokenizer_class="LlamaTokenizer", legacy=legacy)
    assert_same_as_transformers(tmp_path)


@pytest.mark.parametrize(("write", "opening"), [(byte_level, ""), (sentencepiece, " ")])
def test_token_bytes_add_up_to_the_text(tmp_path, write, opening):
    tokenizer = read_tokenizer(write(tmp_path))
    rng = random.Random(0)
    for _ in range(100):
        text = "".join(rng.choices(" the ab\n\0é¬\xad😀日\ufffd", k=12))
        ids = tokenizer.encode(text, add_special_tokens=False)
        assert b"".join(map(tokenizer.token_bytes, ids)) == (opening + text).encode()


def test_ids_past_the_vocabulary_decode_to_nothing(tmp_path):
    tokenizer = read_tokenizer(byte_level(tmp_path))
    assert tokenizer.decode([9999, *tokenizer.encode("a"), 9999, EOS]) == "<s>a</s>"
    assert tokenizer.token_bytes(9999) == b""


def test_bad_input_is_a_request_error(tmp_path):
    tokenizer = read_tokenizer(byte_level(tmp_path))
    with pytest.raises(RequestError, match="lone surrogate U\\+D800"):
        tokenizer.encode("a\ud800")
    for ids in ([-1], [2**40], ["a"], [True]):
        with pytest.raises(RequestError):
            tokenizer.decode(ids)


def test_a_byte_order_mark_changes_nothing(tmp_path):
    for path in byte_level(tmp_path).iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    tokenizer = read_tokenizer(tmp_path)
    assert (tokenizer.encode(""), tokenizer.eos_token_id) == ([BOS], EOS)


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("tokenizer.json", None, "no tokenizer.json"),
        ("tokenizer.json", b'{"version": "1.', "damaged"),
        ("tokenizer.json", b"\xff\x80", "not UTF-8"),
        ("tokenizer_config.json", b"{", "not valid JSON"),
        ("tokenizer_config.json", b"[]", "JSON object"),
        ("tokenizer_config.json", b'{"added_tokens_decoder": {"3": {}}}', "damaged"),
        ("tokenizer_config.json", b'{"chat_template": 3}', "chat template"),
    ],
)
def test_damaged_files_end_in_a_sentence(tmp_path, name, content, complaint):
    path = byte_level(tmp_path) / name
    path.unlink()
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(StartError, match=complaint):
        read_tokenizer(tmp_path)
