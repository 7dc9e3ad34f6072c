"""The settings that are the keys of one JSON flag, such as `--speculative-config`."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from stoker.config import types
from stoker.config.parsers import REASONING_PARSER
from stoker.config.settings import Settings, option
from stoker.config.types import SWITCH
from stoker.errors import StartError

log = logging.getLogger("stoker")

_POOLING = types.choice("cls", "last", "mean", "max", "all")


class PoolerConfig(Settings):
    """The keys of `--pooler-config`. What is absent is taken from the model's own files."""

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
    enable_chunked_processing: bool = option(
        SWITCH, False, "Embed an input that is longer than the context as the mean of its chunks."
    )
    max_embed_len: int | None = option(
        types.COUNT, None, "The most tokens of such an input. By default, 32 contexts."
    )


class StructuredOutputsConfig(Settings):
    """The keys of `--structured-outputs-config`, which hold for every request."""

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


class WatermarkConfig(Settings):
    """The keys of `--watermark-config`. A detector needs the same key and context width."""

    key: str = option(types.WATERMARK_KEY, None, "The secret, which no `repr` shows.")
    key_file: str | None = option(types.PATH, None, "A file that holds the key.")
    algorithm: str = option(types.choice("gumbel"), "gumbel", "How tokens are marked.")
    prf: str = option(types.choice("philox"), "philox", "The pseudorandom function.")
    context_width: int = option(types.integer(1, 1024), 4, "So many tokens key the next one.")
    deduplicate_contexts: Literal["none", "single_turn", "all"] = option(
        types.choice("none", "single_turn", "all"),
        "single_turn",
        "Where a context must be new to be marked: nowhere, in the output, or in the prompt too.",
    )
    deduplicate_contexts_max_history: int = option(
        types.COUNT, 8192, "How many positions back that holds; null for all."
    )
    enforce: bool = option(SWITCH, False, "Mark even the requests that ask for no watermark.")
    allow_target_only_watermarking: bool = option(
        SWITCH, False, "Changes nothing, as accepted drafts are marked like any token."
    )

    def __init__(self, /, **keywords: Any) -> None:
        try:
            super().__init__(**keywords)
            vars(self)["key"] = self._given_key()
        except StartError as error:  # which may quote a key that is in the wrong place
            hidden = (re.sub(r"\d{8,}", "<hidden>", each) for each in error.problems)
            raise StartError(*hidden) from None
        if keywords.get("deduplicate_contexts_max_history", 0) is None:
            vars(self)["deduplicate_contexts_max_history"] = 2**63 - 1
        if self.allow_target_only_watermarking:
            log.warning(
                "--watermark-config: allow_target_only_watermarking has no effect: "
                "accepted drafts are marked like any token."
            )

    def _given_key(self) -> str:
        if (self.key is None) == (self.key_file is None):
            raise StartError("give either key or key_file.")
        if self.key_file is None:
            return self.key
        try:
            text = Path(self.key_file).read_text("utf-8-sig", errors="replace")
        except OSError as error:
            raise StartError(f"key_file cannot be read: {error}.") from None
        key: str = types.WATERMARK_KEY.read("the text of key_file", text)
        return key


class AuxOutputConfig(Settings):
    """The keys of `--aux-output-config`: what a reply has from inside the model."""

    enable_return_routed_experts: bool = option(SWITCH, False, "The same as the flag.")
    compact_layers: bool = option(SWITCH, False, "Leave out the layers that have no experts.")

    def __init__(self, /, **keywords: Any) -> None:
        super().__init__(**keywords)
        if self.compact_layers and not self.enable_return_routed_experts:
            log.warning(
                "--aux-output-config: compact_layers has no effect: "
                "--enable-return-routed-experts is not set."
            )


# Kinds of trained head.
_LACKING = ("eagle", "medusa", "mlp_speculator", "dflash", "dfly", "dspark", "uno")
_METHOD = types.choice(
    *("ngram", "suffix", "draft_model", "mtp", "eagle3", "none"),
    ngram_gpu="ngram",
    standalone="draft_model",
    nextn="mtp",
)
_LOOKUPS = ("ngram", "suffix")
_LOOKUP_KEYS = ("prompt_lookup_min", "prompt_lookup_max")


class SpeculativeConfig(Settings):
    """The keys of `--speculative-config`: where draft tokens come from, and how many."""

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
