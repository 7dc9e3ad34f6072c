"""Tokenizers that are stored as tiktoken's ranks: Kimi's tiktoken.model and Mistral's tekken.json.

tiktoken joins the pair that makes the token of the lowest rank, so every cut of a token is a merge.
"""

from __future__ import annotations

from base64 import b64decode
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors

from stoker.checkpoint.merges import merges_of
from stoker.checkpoint.pre_tokenizers import KIMI, LETTER_OF_BYTE
from stoker.checkpoint.reading import read_text
from stoker.errors import StartError

_MAX_SPECIAL = 2**16
_KIMI_CODE = ("tokenization_kimi.", "tokenization_moonshot.")
# Files before version 11 may not list them.
_TEKKEN_SPECIAL = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] "
    "[/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] "
    "[SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]"
)


def read_tiktoken(path: Path, config: Mapping[str, Any]) -> Tokenizer:
    """The file has only ranks. The special tokens are in the config, and the pattern in code."""
    if not any(each in str(config.get("auto_map")) for each in _KIMI_CODE):
        raise StartError(
            f"{path} does not say how text is parted into words, and tokenizer_config.json does "
            "not name Kimi's tokenizer; name a folder that has a tokenizer.json with --tokenizer."
        )
    lines = read_text(path).splitlines()
    try:
        pairs = (line.split() for line in lines if line.strip())
        tokens = _in_order([(int(rank), b64decode(x, validate=True)) for x, rank in pairs])
        listed = {int(key): each for key, each in config["added_tokens_decoder"].items()}
        if min(listed) != len(tokens) or max(listed) >= len(tokens) + _MAX_SPECIAL:
            raise ValueError(f"it has {len(tokens)} tokens, and the config's next is {min(listed)}")
        named = {key: each["content"] for key, each in listed.items()}
        ids = range(len(tokens), max(listed) + 1)
        special = {named.get(key, f"<|reserved_token_{key}|>"): key for key in ids}
        plain = {named[key] for key, each in listed.items() if each.get("special") is False}
        return _tokenizer(tokens, 0, special, KIMI, plain)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise _damaged(f"{path} or its tokenizer_config.json", error) from None


class _Config(msgspec.Struct):
    pattern: str
    default_vocab_size: int
    default_num_special_tokens: int
    version: str


class _Token(msgspec.Struct):
    rank: int
    token_bytes: bytes


class _Special(msgspec.Struct):
    rank: int
    token_str: str


class Tekken(msgspec.Struct):
    """The content of a tekken.json. Its special tokens take the first ids."""

    config: _Config
    vocab: msgspec.Raw
    special_tokens: list[_Special] | None = None

    @staticmethod
    def read(path: Path) -> Tekken:
        text = read_text(path)
        try:
            return msgspec.json.decode(text, type=Tekken)
        except (ValueError, RecursionError) as error:
            raise _damaged(path, error) from None

    @property
    def special(self) -> dict[int, str]:
        if self.special_tokens is None:
            return dict(enumerate(_TEKKEN_SPECIAL.split()))
        return {each.rank: each.token_str for each in self.special_tokens}

    def tokenizer(self, path: Path) -> Tokenizer:
        first, named = self.config.default_num_special_tokens, self.special
        size = self.config.default_vocab_size - first
        try:
            stored = msgspec.json.decode(self.vocab, type=list[_Token])
            tokens = _in_order([(each.rank, each.token_bytes) for each in stored])[:size]
            if len(tokens) != size or not all(0 <= key < first <= _MAX_SPECIAL for key in named):
                raise ValueError("its tokens are not as many as its config says")
            special = {named.get(key, f"<SPECIAL_{key}>"): key for key in range(first)}
            backend = _tokenizer(tokens, first, special, self.config.pattern, set())
            backend.post_processor = processors.TemplateProcessing(
                single="<s> $A", pair="<s> $A <s>:1 $B:1", special_tokens=[("<s>", special["<s>"])]
            )
        except (ValueError, KeyError, RecursionError) as error:
            raise _damaged(path, error) from None
        return backend


def _in_order(ranked: list[tuple[int, bytes]]) -> list[bytes]:
    ranked.sort()
    if gap := next((x for x in enumerate(ranked) if x[0] != x[1][0]), None):
        raise ValueError(f"it has not exactly one token of rank {min(gap[0], gap[1][0])}")
    return [token for _, token in ranked]


def _tokenizer(
    tokens: list[bytes], first_id: int, special: dict[str, int], pattern: str, plain: set[str]
) -> Tokenizer:
    """`plain` are those of the special tokens that a decoder never skips."""
    spelt = [each.decode("latin-1").translate(LETTER_OF_BYTE) for each in tokens]
    ids = {token: first_id + rank for rank, token in enumerate(spelt)} | special
    if "" in ids or max(ids.values()) + 1 != len(ids) or not ids.keys() >= {*LETTER_OF_BYTE}:
        raise ValueError("a token is empty or is there twice, or a byte has none")
    merges = merges_of(spelt, np.arange(len(spelt)))
    backend = Tokenizer(models.BPE(ids, merges, ignore_merges=True))
    try:
        words = pre_tokenizers.Split(Regex(pattern), "isolated")
    except Exception as error:  # the library has no narrower type
        raise ValueError(f"its pattern is not valid: {error}") from None
    letters = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, letters])
    backend.decoder = decoders.ByteLevel()
    backend.add_tokens([AddedToken(x, special=x not in plain, normalized=False) for x in special])
    return backend


def _damaged(what: object, error: Exception) -> StartError:
    why = f"{error} is missing" if isinstance(error, KeyError) else error
    return StartError(f"{what} is damaged ({why!s:.200}); fetch it again.")
