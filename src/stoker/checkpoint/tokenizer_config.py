"""What tokenizer_config.json changes in the tokenizer that tokenizer.json describes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers

from stoker.checkpoint.pre_tokenizers import QWEN3_5, TEKKEN
from stoker.checkpoint.tokenizer import StoredTokenizer

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_USUAL_CLASSES = {
    "bert": "Bert",
    "camembert": "Camembert",
    "distilbert": "DistilBert",
    "gpt2": "GPT2",
    "mpnet": "MPNet",
    "roberta": "Roberta",
    "xlm-roberta": "XLMRoberta",
    "starcoder2": "GPT2",
    **dict.fromkeys(["qwen2_moe", "qwen3", "qwen3_moe", "qwen3_next"], "Qwen2"),
    **dict.fromkeys(["qwen3_vl", "qwen3_vl_moe"], "Qwen2"),
    **dict.fromkeys(["qwen3_5_text", "qwen4", "qwen4_moe"], "Qwen3_5"),
}
_MISTRALS = ("mistral", "mistral3", "ministral", "ministral3")
_FORCED_CLASSES = {  # whatever the config names. With none, the file is taken as it is.
    **dict.fromkeys([*_MISTRALS, "mixtral", "smolvlm", "granite", "granitemoehybrid", "phi3"], ""),
    **dict.fromkeys(["olmo2", "olmo3", "glm4_moe", "glm4_moe_lite", "minimax_m2"], ""),
    **dict.fromkeys(["kimi_k25", "kimi_linear"], ""),
    "qwen2": "Qwen2",
    **dict.fromkeys(["qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text", "qwen4_exp"], "Qwen3_5"),
}
_BERT_ROLES = {f"{x}_token": f"[{x.upper()}]" for x in ("unk", "sep", "pad", "cls", "mask")}
_ROBERTA_ROLES = {
    **dict.fromkeys(["bos_token", "cls_token"], "<s>"),
    **dict.fromkeys(["eos_token", "sep_token"], "</s>"),
    **{f"{x}_token": f"<{x}>" for x in ("unk", "pad", "mask")},
}
# Each class's special tokens, which older configs leave out.
USUAL_ROLES: dict[str, Mapping[str, str | None]] = {
    **dict.fromkeys(["Bert", "DistilBert"], _BERT_ROLES),
    **dict.fromkeys(["Camembert", "Roberta", "XLMRoberta"], _ROBERTA_ROLES),
    "GPT2": {f"{x}_token": "<|endoftext|>" for x in ("bos", "eos", "unk")} | {"pad_token": None},
    "Llama": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "Qwen2": dict.fromkeys(["eos_token", "unk_token", "pad_token"], "<|endoftext|>"),
    "MPNet": _ROBERTA_ROLES | {"unk_token": "[UNK]"},
}


def apply_config(
    tokenizer: Tokenizer, config: Mapping[str, Any], model_type: str | None
) -> StoredTokenizer:
    """Applies the config to the tokenizer, and finds its special tokens."""
    name = class_name(config, model_type)
    if follow := _CLASSES.get(name):
        follow(tokenizer, config)
    if config.get("fix_mistral_regex") and model_type in _MISTRALS:
        _split_as_tekken(tokenizer)
    padding = tokenizer.padding or {}
    tokenizer.no_padding()  # some files keep these from training
    tokenizer.no_truncation()
    tokenizer.encode_special_tokens = bool(config.get("split_special_tokens"))

    listed = config.get("added_tokens_decoder") or {}
    tokenizer.add_tokens([_added_token(listed[key]) for key in sorted(listed, key=int)])

    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    usual = {"pad_token": padding.get("pad_token"), **USUAL_ROLES.get(name, {})}
    usual = {role: token for role, token in usual.items() if token in known}
    named = {**usual, **config, **(extra if isinstance(extra, Mapping) else {})}
    roles = {
        role: _added_token(token, special=True)
        for role, token in named.items()
        if role.endswith("_token") and isinstance(token, str | Mapping)
    }
    unnamed = [] if isinstance(extra, Mapping) else [_added_token(x, special=True) for x in extra]
    tokenizer.add_tokens(
        [token for token in (*roles.values(), *unnamed) if token.content not in known]
    )
    by_role = {role: token.content for role, token in roles.items()}
    return StoredTokenizer(tokenizer, by_role, model_type, tuple(x.content for x in unnamed))


def _added_token(entry: str | Mapping[str, Any], **flags: bool) -> AddedToken:
    if isinstance(entry, str):
        return AddedToken(entry, **flags)
    stored = {flag: entry[flag] for flag in _TOKEN_FLAGS if flag in entry}
    return AddedToken(entry["content"], **(stored | flags))


def class_name(config: Mapping[str, Any], model_type: object) -> str:
    """The class that transformers chooses. Each has settings that win over tokenizer.json."""
    if str(model_type) in _FORCED_CLASSES:
        return _FORCED_CLASSES[str(model_type)]
    named = config.get("tokenizer_class") or _USUAL_CLASSES.get(str(model_type), "")
    return str(named).removesuffix("Fast").removesuffix("Tokenizer")


def _follow_llama(tokenizer: Tokenizer, config: Mapping[str, Any]) -> None:
    """Corrects older sentencepiece files, which put a space after every special token."""
    if not getattr(tokenizer.model, "byte_fallback", False):
        return
    scheme = "always" if config.get("legacy") else "first"
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if config.get("add_prefix_space") is False:
        scheme = "never"
    else:
        steps.append(decoders.Strip(" ", 1))
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    tokenizer.decoder = decoders.Sequence(steps)


def _follow_bert(tokenizer: Tokenizer, config: Mapping[str, Any]) -> None:
    if isinstance(normalizer := tokenizer.normalizer, normalizers.BertNormalizer):
        normalizer.lowercase = config.get("do_lower_case", True)
        normalizer.strip_accents = config.get("strip_accents")
        normalizer.handle_chinese_chars = config.get("tokenize_chinese_chars", True)


def _follow_byte_level(tokenizer: Tokenizer, config: Mapping[str, Any]) -> None:
    for step in _steps(tokenizer):
        if isinstance(step, pre_tokenizers.ByteLevel):
            step.add_prefix_space = bool(config.get("add_prefix_space"))


def _follow_qwen3_5(tokenizer: Tokenizer, config: Mapping[str, Any]) -> None:
    """Corrects files that were saved through Qwen2's class, which parts a letter from its marks."""
    if not any(isinstance(step, pre_tokenizers.ByteLevel) for step in _steps(tokenizer)):
        return
    words = pre_tokenizers.Split(Regex(QWEN3_5), "isolated")
    has_space = bool(config.get("add_prefix_space"))
    letters = pre_tokenizers.ByteLevel(add_prefix_space=has_space, use_regex=False)
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, letters])


def _follow_unigram(tokenizer: Tokenizer, config: Mapping[str, Any]) -> None:
    for step in (*_steps(tokenizer), tokenizer.decoder):
        if isinstance(step, pre_tokenizers.Metaspace | decoders.Metaspace):
            step.prepend_scheme = "always" if config.get("add_prefix_space", True) else "never"


def _split_as_tekken(tokenizer: Tokenizer) -> None:
    """Corrects the pre-tokenizer of Mistral files that were converted with another's."""
    steps = _steps(tokenizer)
    if isinstance(steps[0], pre_tokenizers.Split):
        words = pre_tokenizers.Split(Regex(TEKKEN), "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, *steps[1:]])


def _steps(tokenizer: Tokenizer) -> list[Any]:
    """The steps of the pre-tokenizer. A change to one reaches the tokenizer."""
    whole: Any = tokenizer.pre_tokenizer
    is_sequence = isinstance(whole, pre_tokenizers.Sequence)
    return list(whole) if is_sequence else [whole]


_CLASSES = {
    "Llama": _follow_llama,
    **dict.fromkeys(["Bert", "DistilBert", "MPNet"], _follow_bert),
    "Qwen3_5": _follow_qwen3_5,
    **dict.fromkeys(["GPT2", "Qwen2", "Roberta"], _follow_byte_level),
    **dict.fromkeys(["Camembert", "XLMRoberta"], _follow_unigram),
}
