"""The settings that are the keys of one JSON flag, such as `--speculative-config`."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any, Literal

from stoker.config import types
from stoker.config.compat import NO_PLUGINS, ONE_GRAMMAR_BACKEND, OUR_GRAMMAR_BACKEND
from stoker.config.flags import NoEffect, Refused, Settings, option
from stoker.config.parsers import REASONING_PARSER
from stoker.config.types import ANY, SWITCH
from stoker.errors import StartError

log = logging.getLogger("stoker")

_POOLING = types.choice("cls", "last", "mean", "max", "all")
_NO_STEPS = "take the rows that you want from those of every token"


class PoolerConfig(Settings):
    """The keys of `--pooler-config`. What is absent is taken from the model's own files."""

    compat_flags = (
        Refused("step_tag_id returned_token_ids", ANY, _NO_STEPS),
        Refused("enable_chunked_processing max_embed_len", ANY, "split long inputs yourself"),
        Refused("logit_bias logit_mean", ANY, "logits are the model's own", neutral="0 0.0"),
        Refused("logit_scale logit_sigma", ANY, "logits are the model's own", neutral="1 1.0"),
    )

    task: Literal["embed", "classify", "token_embed", "token_classify"] | None = option(
        types.choice("embed", "classify", "token_embed", "token_classify"),
        None,
        "What the model gives: a result for each input, or for each token.",
    )
    pooling_type: Literal["cls", "last", "mean", "max", "all"] | None = option(
        _POOLING,
        None,
        "How an input's tokens become one vector. ALL keeps a row for each.",
        also="seq_pooling_type tok_pooling_type",
    )
    use_activation: bool | None = option(
        SWITCH,
        None,
        "Normalise an embedding, or turn a classifier's logits into probabilities.",
        also="normalize activation softmax",
    )
    dimensions: int | None = option(types.COUNT, None, "Keep only the first values of embeddings.")


class StructuredOutputsConfig(Settings):
    """The keys of `--structured-outputs-config`, which hold for every request."""

    compat_flags = (
        NoEffect("backend", ANY, ONE_GRAMMAR_BACKEND, neutral=OUR_GRAMMAR_BACKEND),
        NoEffect("disable_fallback", SWITCH, ONE_GRAMMAR_BACKEND, neutral="true false"),
        Refused("reasoning_parser_plugin", ANY, NO_PLUGINS),
    )

    enable_in_reasoning: bool = option(
        SWITCH, False, "Structured output holds from the first token."
    )
    reasoning_parser: str = option(REASONING_PARSER, "auto", "The same as --reasoning-parser.")
    disable_any_whitespace: bool = option(SWITCH, False, "JSON has no optional white space.")
    disable_additional_properties: bool = option(
        SWITCH, False, "An object has only the properties that its schema names."
    )
    whitespace_pattern: str | None = option(
        types.TEXT, None, "A regex for the white space in JSON, unless a request has its own."
    )


_LACKING = ("eagle", "medusa", "mlp_speculator", "dflash", "dspark")  # kinds of trained head
_METHOD = types.choice(
    *("ngram", "suffix", "draft_model", "mtp", "eagle3", "none"),
    ngram_gpu="ngram",
    standalone="draft_model",
    nextn="mtp",
)
_BACKS_OFF = "drafting backs off by itself when it does not pay"
_LIKE_TARGET = "a draft model runs as the model itself does"
_OWN_SUFFIXES = "stoker sizes its own suffix lookup"
_LOOKUPS = ("ngram", "suffix")
_LOOKUP_KEYS = ("prompt_lookup_min", "prompt_lookup_max")


class SpeculativeConfig(Settings):
    """The keys of `--speculative-config`: where draft tokens come from, and how many."""

    compat_flags = (
        NoEffect("disable_by_batch_size", ANY, _BACKS_OFF),
        NoEffect("disable_padded_drafter_batch", ANY, "drafts are never padded"),
        NoEffect("draft_tensor_parallel_size", ANY, _LIKE_TARGET, neutral="1"),
        NoEffect("enforce_eager", ANY, _LIKE_TARGET),
        NoEffect("max_model_len", ANY, _LIKE_TARGET),
        NoEffect("attention_backend moe_backend kv_cache_dtype", ANY, _LIKE_TARGET),
        NoEffect("num_speculative_tokens_per_batch_size", ANY, _BACKS_OFF),
        NoEffect("parallel_drafting", SWITCH, "each draft is made from the one before"),
        NoEffect("draft_sample_method", ANY, "drafts take the request's own random numbers"),
        NoEffect("rejection_sample_method", ANY, "drafts never change the output", "standard"),
        NoEffect("suffix_decoding_max_tree_depth", ANY, _OWN_SUFFIXES),
        NoEffect("suffix_decoding_max_cached_requests", ANY, _OWN_SUFFIXES),
        NoEffect("suffix_decoding_max_spec_factor", ANY, _OWN_SUFFIXES),
        NoEffect("suffix_decoding_min_token_prob", ANY, _OWN_SUFFIXES),
    )

    method: Literal["ngram", "suffix", "draft_model", "mtp", "eagle3", "none"] = option(
        _METHOD, None, "Where drafts come from. A model implies draft_model."
    )
    model: str | None = option(types.PATH, None, "The draft model or head, on the hub or here.")
    revision: str | None = option(types.TEXT, None, "The draft model's branch, tag or commit.")
    quantization: str | None = option(types.TEXT, None, "The draft model's --quantization.")
    num_speculative_tokens: int = option(types.integer(1, 64), 16, "The most drafts in a step.")
    prompt_lookup_min: int = option(types.integer(1, 64), None, "The shortest match that drafts.")
    prompt_lookup_max: int = option(types.integer(1, 64), None, "The longest match looked for.")

    def __init__(self, /, **keywords: Any) -> None:
        super().__init__(**keywords)
        values = vars(self)
        if self.model in ("ngram", "[ngram]", "suffix"):  # older scripts name the method so
            values.update(method=self.method or self.model.strip("[]"), model=None)
        if not (self.method or self.model):
            raise StartError("give a method (ngram, mtp or none), or a draft model as model.")
        values["method"] = self.method or "draft_model"
        if self.method in ("draft_model", "eagle3") and not self.model:
            raise StartError(f"the method {self.method} needs a model.")
        if self.method in (*_LOOKUPS, "none") and self.model:
            raise StartError(f"the method {self.method} takes no model: drop one of the two.")
        shortest = self.prompt_lookup_min or min(2, self.prompt_lookup_max or 2)
        longest = self.prompt_lookup_max or max(12, shortest)
        if shortest > longest:
            raise StartError(f"prompt_lookup_min {shortest} is above prompt_lookup_max {longest}.")
        values.update(prompt_lookup_min=shortest, prompt_lookup_max=longest)


def read_speculation(config: Mapping[str, Any], strict: bool) -> SpeculativeConfig | None:
    """Checks `--speculative-config`. None leaves the choice to the start.

    Drafts change only the speed, so a method that stoker lacks need not stop the start.
    """
    method = str(config.get("method")).lower()
    # vLLM once had a name for each family's MTP, and SGLang runs a model's own head as EAGLE.
    if method.endswith("_mtp") or (method == "eagle" and not config.get("model")):
        config = {**config, "method": "mtp"}
    elif method in _LACKING:
        fix = "use the method ngram, mtp, eagle3 or draft_model"
        if strict:
            raise StartError(f"Speculative decoding by {method} is not supported: {fix}.")
        log.warning(f"Speculative decoding by {method} has no effect: {fix}.")
        return None
    if not config:
        return None
    speculation = SpeculativeConfig.within("--speculative-config", config)
    idle = ["quantization"] if speculation.method in _LOOKUPS else [*_LOOKUP_KEYS]
    if speculation.method == "none":
        idle += ["quantization", "num_speculative_tokens"]
    for key in idle if speculation.model else [*idle, "revision"]:
        if config.get(key) is not None:
            log.warning(
                f"--speculative-config: {key} has no effect with the method {speculation.method}."
            )
    return speculation
