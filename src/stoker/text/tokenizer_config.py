"""What tokenizer_config.json changes in the tokenizer that tokenizer.json describes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Tokenizer, pre_tokenizers

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def apply_config(
    tokenizer: Tokenizer, config: Mapping[str, Any], model_type: object
) -> dict[str, str]:
    """Returns the special tokens by role, such as "eos_token"."""
    if config.get("tokenizer_class") in ("LlamaTokenizer", "LlamaTokenizerFast"):
        _follow_llama_spacing(tokenizer, config, model_type)
    tokenizer.encode_special_tokens = bool(config.get("split_special_tokens"))

    listed = config.get("added_tokens_decoder") or {}
    tokenizer.add_tokens([_added_token(listed[key]) for key in sorted(listed, key=int)])

    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    named = {**config, **extra} if isinstance(extra, Mapping) else config
    roles = {
        role: _added_token(token, special=True)
        for role, token in named.items()
        if role.endswith("_token") and isinstance(token, str | Mapping)
    }
    unnamed = [] if isinstance(extra, Mapping) else [_added_token(x, special=True) for x in extra]
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    tokenizer.add_tokens(
        [token for token in (*roles.values(), *unnamed) if token.content not in known]
    )
    return {role: token.content for role, token in roles.items()}


def _added_token(entry: str | Mapping[str, Any], **flags: bool) -> AddedToken:
    if isinstance(entry, str):
        return AddedToken(entry, **flags)
    stored = {flag: entry[flag] for flag in _TOKEN_FLAGS if flag in entry}
    return AddedToken(entry["content"], **(stored | flags))


def _follow_llama_spacing(
    tokenizer: Tokenizer, config: Mapping[str, Any], model_type: object
) -> None:
    """Older sentencepiece files put a space after every special token, whatever the config says.

    transformers lets the config decide, except for Mistral models, so these do the same.
    """
    if model_type == "mistral" or not getattr(tokenizer.model, "byte_fallback", False):
        return
    scheme = "always" if config.get("legacy") else "first"
    if config.get("add_prefix_space") is False:
        scheme = "never"
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
