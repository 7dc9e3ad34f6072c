"""How byte-level BPE parts a text into words, by the name that is all a GGUF file holds of it.

The patterns are the publishers' own. llama.cpp rewrites them for its regular expressions.
"""

from __future__ import annotations

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    """What a name in `tokenizer.ggml.pre` stands for."""

    patterns: tuple[str, ...]  # each parts the pieces of the one before, and keeps all the text
    nfc: bool = False
    ignore_merges: bool = False  # a word that is a token is taken whole, as in tiktoken
    add_bos: bool = False  # in older files, which do not say


# Byte-level vocabularies write a printable Latin-1 byte as itself, and the others from U+0100 up.
_PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_OTHERS = sorted({*range(256)} - _PRINTABLE)
LETTER_OF_BYTE = [chr(x if x in _PRINTABLE else 0x100 + _OTHERS.index(x)) for x in range(256)]

_ENDING = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}", r"\p{Ll}\p{Lm}\p{Lo}\p{M}"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"  # threes, from the right


def _cl100k(digits: str) -> str:
    return rf"{_ENDING}|{_LEAD}\p{{L}}+|{digits}|{_SIGNS}[\r\n]*|{_SPACES}"


def _cased_words(ending: str, but: str = "") -> str:
    upper, lower = f"[{_UPPER}{but}]", f"[{_LOWER}{but}]"
    return f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"


def _o200k(digits: str, ending: str = "") -> str:
    return rf"{_cased_words(ending)}|{digits}|{_SIGNS}[\r\n/]*|{_SPACES}"


TEKKEN = _o200k(_DIGIT)
QWEN3_5 = (
    rf"{_ENDING}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
)
_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|\s+(?!\S)|\s+"
_GPT4 = _cl100k(_THREE_DIGITS)
_GPT4O = _o200k(_THREE_DIGITS, f"{_ENDING}?")
KIMI = "|".join(
    [
        r"\p{Han}+",
        _cased_words(f"{_ENDING}?", but=r"&&[^\p{Han}]"),
        rf"{_THREE_DIGITS}|{_SIGNS}[\r\n]*|{_SPACES}",
    ]
)
_CJK = r"[\u0800-\u9fa5\uac00-\ud7ff]+"
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _DIGIT)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    r"\s?[\p{LC}&&[^\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\uab68"
    r"\x{10570}-\x{105bc}\x{10d50}-\x{10d85}\x{16e40}-\x{1df2a}]]+",  # most cased letters
    r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+\z",
    _CJK,
    r"\p{N}+",
)
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    r"[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
    rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
)

_BY_NAMES = {
    "gpt-2 phi-2 roberta-bpe granite-docling mellum exaone4": PreTokenizer((_GPT2,)),
    "mpt olmo": PreTokenizer((_GPT2,), nfc=True),
    "smollm starcoder refact": PreTokenizer((_DIGIT, _GPT2)),
    "command-r": PreTokenizer((_DIGIT, _GPT2), nfc=True),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "dbrx chatglm-bpe": PreTokenizer((_GPT4,)),
    "smaug-bpe glm4 glm5": PreTokenizer((_GPT4,), ignore_merges=True),
    "llama-bpe llama3 llama-v3 lfm2": PreTokenizer((_GPT4,), ignore_merges=True, add_bos=True),
    "qwen2 deepseek-r1-qwen": PreTokenizer((_cl100k(_DIGIT),), nfc=True),
    "qwen35": PreTokenizer((QWEN3_5,), nfc=True),
    "gpt-4o llama4": PreTokenizer((_GPT4O,), ignore_merges=True),
    "minimax-m2": PreTokenizer((_GPT4O,), nfc=True),
    "tiny_aya cohere2moe": PreTokenizer((r"\d{1,3}(?=(?:\d{3})*\b)", _GPT4O)),
    "tekken pixtral": PreTokenizer((TEKKEN,), ignore_merges=True, add_bos=True),
    "tekken-num3": PreTokenizer((_o200k(_THOUSANDS),), ignore_merges=True, add_bos=True),
    "kimi-k2": PreTokenizer((KIMI,), ignore_merges=True),
    "deepseek-coder": PreTokenizer(_DEEPSEEK_CODER),
    "deepseek-llm": PreTokenizer(_DEEPSEEK_LLM),
    "deepseek-v3": PreTokenizer(_DEEPSEEK_V3),
}
PRE_TOKENIZERS = {name: each for names, each in _BY_NAMES.items() for name in names.split()}
