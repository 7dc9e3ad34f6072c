"""The keys of `--speculative-config`."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any, Literal

from stoker.config import kinds
from stoker.config.flags import NoEffect, Settings, option
from stoker.config.kinds import ANY
from stoker.errors import StartError

log = logging.getLogger("stoker")

# These need weights or heads that are trained for one model.
_TRAINED = ("eagle", "eagle3", "mtp", "nextn", "medusa", "mlp_speculator")
_METHOD = kinds.choice(
    "ngram", "suffix", "draft_model", ngram_gpu="ngram", standalone="draft_model"
)
_BACKS_OFF = "drafting backs off by itself when it does not pay"
_LIKE_TARGET = "a draft model runs as the model itself does"
_OWN_SUFFIXES = "stoker sizes its own suffix lookup"
_LOOKUP_KEYS = ("prompt_lookup_min", "prompt_lookup_max")
_DRAFT_MODEL_KEYS = ("revision", "quantization")


class Speculation(Settings):
    foreign = (
        NoEffect("disable_by_batch_size", ANY, _BACKS_OFF),
        NoEffect("disable_padded_drafter_batch", ANY, "drafts are never padded"),
        NoEffect("draft_tensor_parallel_size", ANY, _LIKE_TARGET, neutral="1"),
        NoEffect("enforce_eager", ANY, _LIKE_TARGET),
        NoEffect("max_model_len", ANY, _LIKE_TARGET),
        NoEffect("suffix_decoding_max_tree_depth", ANY, _OWN_SUFFIXES),
        NoEffect("suffix_decoding_max_cached_requests", ANY, _OWN_SUFFIXES),
        NoEffect("suffix_decoding_max_spec_factor", ANY, _OWN_SUFFIXES),
        NoEffect("suffix_decoding_min_token_prob", ANY, _OWN_SUFFIXES),
    )

    method: Literal["ngram", "suffix", "draft_model"] = option(
        _METHOD, None, "Where drafts come from. A model implies draft_model."
    )
    model: str | None = option(kinds.PATH, None, "The draft model: a name on the hub, or a folder.")
    revision: str | None = option(kinds.TEXT, None, "The draft model's branch, tag or commit.")
    quantization: str | None = option(kinds.TEXT, None, "The draft model's --quantization.")
    num_speculative_tokens: int = option(kinds.integer(1, 64), 16, "The most drafts in a step.")
    prompt_lookup_min: int = option(kinds.integer(1, 64), None, "The shortest match that drafts.")
    prompt_lookup_max: int = option(kinds.integer(1, 64), None, "The longest match looked for.")

    def __init__(self, /, **keywords: Any) -> None:
        super().__init__(**keywords)
        values = vars(self)
        if self.model in ("ngram", "[ngram]", "suffix"):  # older scripts name the method so
            values.update(method=self.method or self.model.strip("[]"), model=None)
        if not (self.method or self.model):
            raise StartError("give a method (ngram or suffix), or a draft model as model.")
        values["method"] = self.method or "draft_model"
        if self.method == "draft_model" and not self.model:
            raise StartError("the method draft_model needs a model.")
        if self.method != "draft_model" and self.model:
            raise StartError(f"the method {self.method} takes no model: drop one of the two.")
        shortest = self.prompt_lookup_min or min(2, self.prompt_lookup_max or 2)
        longest = self.prompt_lookup_max or max(12, shortest)
        if shortest > longest:
            raise StartError(f"prompt_lookup_min {shortest} is above prompt_lookup_max {longest}.")
        values.update(prompt_lookup_min=shortest, prompt_lookup_max=longest)


def read_speculation(config: Mapping[str, Any], strict: bool) -> Speculation | None:
    """Drafts change only the speed, so a method that stoker lacks need not stop the start."""
    method = str(config.get("method")).lower()
    if method in _TRAINED or method.endswith("_mtp"):
        fix = "use the method ngram, suffix or draft_model"
        if strict:
            raise StartError(f"Speculative decoding by {method} is not supported: {fix}.")
        log.warning(
            f"Speculative decoding by {method} has no effect: to decode speculatively, {fix}."
        )
        return None
    if not config:
        return None
    speculation = Speculation.within("--speculative-config", config)
    for key in _DRAFT_MODEL_KEYS if speculation.model is None else _LOOKUP_KEYS:
        if config.get(key) is not None:
            log.warning(
                f"--speculative-config: {key} has no effect with the method {speculation.method}."
            )
    return speculation
