"""The fields of OpenAI's completions, which its other routes and Anthropic's take as well."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

import msgspec

from stoker.errors import RequestError
from stoker.llm.beams import NOT_SEARCHED
from stoker.llm.prompts import Prompt
from stoker.llm.request import ChatPrompt, GenerationRequest
from stoker.sampling_params import UNSUPPORTED_FIELDS
from stoker.server.admission import check_sequences
from stoker.server.api.common import Json
from stoker.server.api.common.sampling import SGLANG_UNSUPPORTED, joint_salt, one_value
from stoker.server.api.common.structured_outputs import StructureFields
from stoker.server.choices import Choices
from stoker.server.context import RequestContext, fields_named
from stoker.server.errors import notice
from stoker.server.http.body import Label, request_name

# Of `SamplingParams`. Only the reply of /inference/v1/generate has a place for what they ask.
SCORING_FIELDS = ("prompt_logprob_token_ids", "prompt_logprob_start")
# One field, as vLLM, llama.cpp (twice), Qwen's own API and SGLang spell it.
_BUDGETS = (
    *("thinking_token_budget", "thinking_budget_tokens", "reasoning_budget_tokens"),
    *("thinking_budget", "max_thinking_tokens"),
)


class StreamOptions(msgspec.Struct):
    """Whether a stream reports its usage at the end, and in every chunk."""

    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationBody(StructureFields, kw_only=True):
    """The body of a request that generates, but for its prompt."""

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **dict.fromkeys(UNSUPPORTED_FIELDS, ([], {})),
        **dict.fromkeys(SCORING_FIELDS, ([], {})),
        **SGLANG_UNSUPPORTED,
        **dict.fromkeys(("prompt_embeds", "audio", "web_search_options", "moderation"), ()),
        **dict.fromkeys(("stop_regex", "input_ids", "task"), ()),
        **dict.fromkeys(("vllm_xargs", "kv_transfer_params"), ({},)),
        **dict.fromkeys(("no_stop_trim", "flat_logprobs", "skip_clone"), (False,)),
        **dict.fromkeys(("tools", "functions"), ([],)),
        **dict.fromkeys(("tool_choice", "function_call"), ("none",)),
        "suffix": ("",),
        "modalities": (["text"],),
    }
    harmless: ClassVar[frozenset[str]] = frozenset(
        (
            *("metadata", "store", "safety_identifier", "service_tier", "prediction"),
            *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
        )
    )
    with_experts: ClassVar[bool] = False  # whether its reply has a place for routed experts

    model: str | None = None

    # More of `SamplingParams`, which SGLang's route lacks or spells otherwise.
    seed: int | None = None
    watermarking: bool | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    include_stop_str_in_output: bool | None = None
    prompt_logprobs: int | None = None
    logprob_token_ids: list[int] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    detokenize: bool | None = None
    stream_interval: int | None = None
    skip_reading_prefix_cache: bool | None = None
    routed_experts_prompt_start: int | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None

    thinking_token_budget: int | None = None
    thinking_budget_tokens: int | None = None
    reasoning_budget_tokens: int | None = None
    thinking_budget: int | None = None
    max_thinking_tokens: int | None = None

    stream: bool = False
    stream_options: StreamOptions | None = None
    echo: bool = False
    best_of: int = 1
    use_beam_search: bool = False
    length_penalty: float = 1.0
    priority: int = 0
    cache_salt: Label | None = None
    extra_key: Label | None = None
    request_id: Label | None = None
    user: str | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool | None = None
    lora_path: str | None = None

    @property
    def model_and_adapter(self) -> tuple[str | None, str | None]:
        return self.model, self.lora_path

    @property
    def num_samples(self) -> int:
        return self.n or 1

    def budgets(self) -> dict[str, int | None]:
        """Each field that may limit the thinking."""
        return {name: getattr(self, name) for name in _BUDGETS} | {
            "custom_params": self.custom_budget
        }

    def reply_id(self, context: RequestContext, prefix: str) -> str:
        """The id of the reply, which the client may choose."""
        return f"{prefix}-{request_name(context.headers, self.request_id)}"

    def prepare(
        self,
        context: RequestContext,
        request_id: str,
        prompts: Sequence[Prompt | ChatPrompt],
        sampling: Json,  # what the route makes of the fields, where that is more than a copy
        field_names: Mapping[str, str] | None = None,  # the route's, for errors
        **options: Any,  # of `GenerationRequest`
    ) -> Choices:
        """Make a `GenerationRequest` of each prompt, and have the model prepare it."""
        if self.stream_options is not None and not self.stream:
            raise RequestError("stream_options needs stream to be true.", "stream_options")
        if self.stream and self.prompt_logprobs:
            raise RequestError("prompt_logprobs above 0 cannot be streamed.", "prompt_logprobs")
        if self.best_of not in (1, self.n):
            raise RequestError("best_of is not supported; use n, and choose.", "best_of")
        given = self.given_sampling()
        if self.logprob_token_ids and (given | sampling).get("logprobs") is None:
            raise RequestError("logprob_token_ids needs logprobs.", "logprob_token_ids")
        penalty = None
        if self.use_beam_search:  # which draws nothing, and takes no penalty from a model's config
            given, penalty = NOT_SEARCHED | given | {"temperature": 1}, self.length_penalty
        elif self.length_penalty != 1:
            notice("length_penalty has no effect without use_beam_search.")
        structure_field, given["structured_outputs"] = self.structure() or ("", None)
        budget_field, given["thinking_token_budget"] = one_value(self.budgets())
        names = {"structured_outputs": structure_field, "thinking_token_budget": budget_field}
        salt = joint_salt(self.cache_salt, self.extra_key)
        with fields_named({**names, **(field_names or {})}):
            params = context.sampling_params(given | sampling)
            check_sequences(params.n * len(prompts), "n" if params.n > 1 else "prompt")
            options |= {"priority": self.priority, "cache_salt": salt, "length_penalty": penalty}
            options["truncation_side"] = self.truncation_side
            requests = [GenerationRequest(each, params, **options) for each in prompts]
            prepared = context.prepare(request_id, requests, with_experts=self.with_experts)
            return Choices(context, request_id, prepared)
