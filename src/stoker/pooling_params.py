"""How a request for an embedding, a classification or a score is answered."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from stoker.errors import RequestError
from stoker.sampling_params import checked_integer, invalid

__all__ = ["LateChunkingParams", "PoolingParams"]

TEXT_LIMITS = ("max_tokens_per_query", "max_tokens_per_doc")
VARIABLES = "chat_template_kwargs"


@dataclass
class LateChunkingParams:
    """Asks for the mean of each run of so many tokens, after the model has read them all."""

    chunk_size: int


@dataclass(kw_only=True)
class PoolingParams:
    """The options of a pooling request.

    None takes the model's default. A bad value raises `RequestError`.
    """

    dimensions: int | None = None  # keep the first values of an embedding, then normalise it
    use_activation: bool | None = None  # normalise an embedding; give probabilities, not logits
    normalize: bool | None = None  # another name for that, to which its value moves
    truncate_prompt_tokens: int | None = None  # keep the start of a longer input; -1 is the context
    truncation_side: str | None = None  # "left" keeps the end instead
    prompt_name: str | None = None  # one of the model's prompts, to go before the text; "" for none
    task: str | None = None  # such as "embed" or "token_classify", which must be the model's
    # To score: `max_tokens_per_query` and `max_tokens_per_doc`, which keep the start of each text,
    # and `chat_template_kwargs`.
    extra_kwargs: dict[str, Any] | None = None
    late_chunking_params: LateChunkingParams | None = None  # for the task "token_embed"
    skip_reading_prefix_cache: bool | None = None

    def __post_init__(self) -> None:
        if self.dimensions is not None:
            self.dimensions = checked_integer("dimensions", self.dimensions, 1)
        if (length := self.truncate_prompt_tokens) is not None:
            self.truncate_prompt_tokens = checked_integer("truncate_prompt_tokens", length, -1)
        for name in ("use_activation", "normalize", "skip_reading_prefix_cache"):
            if not isinstance(getattr(self, name), bool | None):
                raise invalid(name, "true or false", getattr(self, name))
        if self.truncation_side not in (None, "left", "right"):
            raise invalid("truncation_side", "'left' or 'right'", self.truncation_side)
        if not isinstance(self.prompt_name, str | None):
            raise invalid("prompt_name", "a string", self.prompt_name)
        extra = {} if self.extra_kwargs is None else self.extra_kwargs
        if not isinstance(extra, dict) or not extra.keys() <= {*TEXT_LIMITS, VARIABLES}:
            raise invalid(
                "extra_kwargs", f"a dict of {', '.join(TEXT_LIMITS)} and {VARIABLES}", extra
            )
        for name in TEXT_LIMITS:
            checked_integer(name, extra.get(name, 0), 0)
        if not isinstance(extra.get(VARIABLES), dict | None):
            raise invalid(VARIABLES, "a dict", extra[VARIABLES])
        if (late := self.late_chunking_params) is not None:
            if not isinstance(late, LateChunkingParams):
                raise invalid("late_chunking_params", "a LateChunkingParams", late)
            if type(late.chunk_size) is not int or not 0 < late.chunk_size < 2**63:
                raise invalid("chunk_size", "a positive integer below 2**63", late.chunk_size)
        if self.normalize is not None:
            if self.use_activation not in (None, self.normalize):
                message = "normalize contradicts use_activation, its other name: give one of them."
                raise RequestError(message, "normalize")
            self.use_activation, self.normalize = self.normalize, None

    def clone(self) -> PoolingParams:
        return replace(self)
