"""tiktoken.model and tekken.json, against tiktoken itself."""

import base64
import json
import random
import re

import pytest
import tiktoken
import tokenizers

from stoker.checkpoint.hf import HfCheckpoint
from stoker.checkpoint.pre_tokenizers import KIMI, LETTER_OF_BYTE, TEKKEN
from stoker.config.nested import StructuredOutputsConfig
from stoker.errors import StartError
from stoker.llm.grammars import GrammarCompiler
from stoker.sampling_params import StructuredOutputsParams
from stoker.text.chat.formats import ModelFormats
from stoker.text.detokenizer import Detokenizer
from stoker.text.tokenizer import Tokenizer
from tests.text.stand_in import allowed
from tests.text.test_formats import USER, calling, prompt

WORDS = [*"aab  \n\t'/{", "the", "The", "'s", "'LL", "12", "345", "é", "東京", "の", "🙂", "\r\n"]
SPECIAL = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[TOOL_CALLS]", "[ARGS]", "[THINK]"]


def texts(seed, count):
    rng = random.Random(seed)
    return ["".join(rng.choices(WORDS, k=rng.randrange(40))) for _ in range(count)]


@pytest.fixture(scope="module")
def ranks():
    """A trained vocabulary, with some tokens that no merge makes."""
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(texts(0, 300), vocab_size=700, show_progress=False)
    spelt = sorted(trained.get_vocab(), key=trained.token_to_id)
    tokens = [bytes(map(LETTER_OF_BYTE.index, each)) for each in spelt] + [b"xyz", b" xyz"]
    return {token: rank for rank, token in enumerate(tokens)}


def write_kimi(folder, ranks):
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items())
    (folder / "tiktoken.model").write_text("".join(lines))
    added = {0: ("[BOS]", True), 1: ("[EOS]", True), 5: ("<think>", False)}
    config = {
        "added_tokens_decoder": {
            len(ranks) + key: {"content": text, "special": special}
            for key, (text, special) in added.items()
        },
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "eos_token": "[EOS]",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def write_tekken(folder, ranks, version="v13"):
    """Its last token is beyond the size that the model uses."""
    config = {"pattern": TEKKEN, "default_num_special_tokens": 20, "version": version}
    content = {
        "config": config | {"default_vocab_size": len(ranks) + 20},
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(token).decode(), "token_str": None}
            for token, rank in (ranks | {b"xy": len(ranks)}).items()
        ],
        "special_tokens": [{"rank": i, "token_str": each} for i, each in enumerate(SPECIAL)],
    }
    (folder / "tekken.json").write_text(json.dumps(content))
    return folder


def opened(folder):
    checkpoint = HfCheckpoint(str(folder))
    checkpoint.check_tokenizer()
    return Tokenizer(checkpoint.tokenizer())


@pytest.mark.parametrize(
    ("write", "pattern", "first"), [(write_kimi, KIMI, 0), (write_tekken, TEKKEN, 20)], ids="kt"
)
def test_ids_streams_and_grammars_follow_tiktoken(tmp_path, ranks, write, pattern, first):
    theirs = tiktoken.Encoding("test", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    tokenizer = opened(write(tmp_path, ranks))
    ends = {tokenizer.eos_token_id}
    compiler = GrammarCompiler(tokenizer, len(tokenizer), ends, StructuredOutputsConfig())
    for text in [*texts(1, 200), "xyz xyz xy axyz"]:
        ids = tokenizer.encode(text, add_special_tokens=False)
        assert ids == [first + each for each in theirs.encode(text)]
        assert "".join(map(Detokenizer(tokenizer).push, ids)) == text
    follower = compiler.constrain(StructuredOutputsParams(regex="[東京🙂]{3}"), None, ())()
    rng, ids = random.Random(0), []
    while not follower.must_end:
        ids.append(rng.choice([x for x in range(len(tokenizer)) if allowed(follower, x)]))
        follower.advance(ids[-1:])
    assert re.fullmatch("[東京🙂]{3}", theirs.decode([each - first for each in ids]))


def test_kimis_special_tokens_follow_its_ranks(tmp_path, ranks):
    tokenizer, size = opened(write_kimi(tmp_path, ranks)), len(ranks)
    ids = tokenizer.encode("[BOS]<think>[EOS]")
    assert ids == [size, size + 5, size + 1] and tokenizer.eos_token_id == size + 1
    assert tokenizer.decode([*ids, size + 2], skip_special_tokens=True) == "<think>"


def test_tekkens_special_tokens_come_first(tmp_path, ranks):
    tokenizer = opened(write_tekken(tmp_path, ranks))
    assert tokenizer.encode("[INST]<SPECIAL_19>") == [1, 3, 19] and tokenizer.eos_token_id == 2


_TOOLS = (
    '[AVAILABLE_TOOLS][{"type": "function", "function": {"name": "f", "description": "", '
    '"parameters": {"type": "object"}}}][/AVAILABLE_TOOLS]'
)


@pytest.mark.parametrize(
    ("version", "written"),
    [
        ("v7", '[{"name": "f", "arguments": {"a": 1}, "id": "abcdefgh0"}]'),
        ("v11", 'f[CALL_ID]abcdefgh0[ARGS]{"a": 1}'),
        ("v13", 'f[ARGS]{"a": 1}'),
    ],
)
def test_a_tekken_model_needs_no_template(tmp_path, ranks, version, written):
    tokenizer = opened(write_tekken(tmp_path, ranks, version))
    text = prompt(ModelFormats(tokenizer), [USER, *calling({"a": 1}), USER | {"content": "</s>"}])
    first, last = (_TOOLS, "") if version == "v13" else ("", _TOOLS)
    result = "got" if version == "v13" else "abcdefgh0[TOOL_CONTENT]got"
    assert text == (
        f"<s>{first}[INST]Hi[/INST][TOOL_CALLS]{written}</s>"
        f"[TOOL_RESULTS]{result}[/TOOL_RESULTS]{last}[INST]</s>[/INST]"
    )
    assert tokenizer.encode(text, add_special_tokens=False).count(2) == 1


@pytest.mark.parametrize(
    ("name", "change", "problem"),
    [
        ("tiktoken.model", lambda x: x[: x.rindex("\n", 0, -1)], "and the config's next is"),
        ("tiktoken.model", lambda x: x.replace(" 300\n", " 301\n"), "one token of rank 300"),
        ("tiktoken.model", lambda x: x.replace("IQ== 0", "eHl6 0"), "is there twice"),
        ("tiktoken.model", lambda x: "!" + x, "is damaged"),
        ("tiktoken.model", lambda x: "version https://git-lfs", "Git LFS pointer"),
        ("tokenizer_config.json", lambda x: x.replace("_kimi", "_own"), "does not name Kimi's"),
        ("tekken.json", lambda x: x[:-9], "cut short"),
        ("tekken.json", lambda x: x.replace('"pattern": "', '"pattern": "('), "pattern is not"),
        ("tekken.json", lambda x: x.replace('tokens": 20', 'tokens": 2'), "not as many"),
        ("tekken.json", lambda x: x.replace('"vocab"', '"words"'), "field `vocab`"),
    ],
)
def test_a_damaged_file_is_refused_with_the_cause(tmp_path, ranks, name, change, problem):
    path = (write_tekken if name == "tekken.json" else write_kimi)(tmp_path, ranks) / name
    path.write_text(change(path.read_text()))
    with pytest.raises(StartError, match=problem):
        opened(tmp_path)
