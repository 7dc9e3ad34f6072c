"""POST /generate, the route of SGLang's own dialect"""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar

import msgspec
from starlette.responses import Response

from stoker.errors import RequestError
from stoker.llm.request import GenerationRequest
from stoker.sampling_params import StructuredOutputsParams
from stoker.server.admission import MAX_SEQUENCES, check_sequences
from stoker.server.api.common import Json
from stoker.server.api.common.sampling import (
    SGLANG_UNSUPPORTED,
    SamplingFields,
    joint_salt,
    one_value,
)
from stoker.server.api.sglang.reply import GenerateWriter
from stoker.server.choices import Choices
from stoker.server.context import RequestContext, fields_named
from stoker.server.endpoint import post
from stoker.server.http.body import Body, Label

_DEFAULT_MAX_TOKENS = 128
_RENAMED = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "sampling_seed": "seed",
    "no_stop_trim": "include_stop_str_in_output",
}
_STRUCTURES = {
    "json_schema": "json",
    "regex": "regex",
    "ebnf": "grammar",
    "structural_tag": "structural_tag",
}

Count = Annotated[int, msgspec.Meta(ge=0)]
Start = Annotated[int, msgspec.Meta(ge=-1)]
Media = str | list[str | list[str] | None] | None


class Sampling(SamplingFields, kw_only=True, forbid_unknown_fields=True):
    """SGLang's `sampling_params`."""

    max_new_tokens: Count | msgspec.UnsetType | None = msgspec.UNSET  # null fills the context
    min_new_tokens: int | None = None
    sampling_seed: int | None = None
    no_stop_trim: bool | None = None
    json_schema: str | dict[str, Any] | None = None
    regex: str | None = None
    ebnf: str | None = None
    structural_tag: str | None = None
    stop_regex: Any = None

    @property
    def structures(self) -> list[str]:
        return [name for name in _STRUCTURES if getattr(self, name) not in (None, "")]

    def translate(self, max_model_len: int) -> Json:
        """Fields of `SamplingParams`."""
        if self.stop_regex:
            raise RequestError("stop_regex is not supported; leave it out.", "stop_regex")
        renamed = {ours: getattr(self, theirs) for theirs, ours in _RENAMED.items()}
        fields = self.given_sampling() | {k: v for k, v in renamed.items() if v is not None}
        limit = self.max_new_tokens
        is_unset = limit is msgspec.UNSET
        fields["max_tokens"] = (
            min(_DEFAULT_MAX_TOKENS, max_model_len) if is_unset else limit or None
        )
        if names := self.structures:
            if names[1:]:
                raise RequestError(f"{' and '.join(names)} cannot be combined; give one.", names[0])
            kind = {_STRUCTURES[names[0]]: getattr(self, names[0])}
            fields["structured_outputs"] = StructuredOutputsParams(**kind)
        return fields


Samplings = Annotated[list[Sampling], msgspec.Meta(max_length=MAX_SEQUENCES)]


class GenerateBody(Body, kw_only=True):
    """The body of /generate. A field that is a list holds one value for each prompt."""

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **SGLANG_UNSUPPORTED,
        **dict.fromkeys(("audio_data", "input_embeds", "positional_embed_overrides"), ([],)),
        **dict.fromkeys(("token_ids_logprob", "token_ids_logprob_rows"), ([],)),
        **dict.fromkeys(("image_max_dynamic_patch", "video_max_dynamic_patch"), ()),
        **dict.fromkeys(("require_reasoning", "return_entropy"), (False,)),
    }
    harmless: ClassVar[frozenset[str]] = frozenset(
        ("log_metrics", "no_logs", "custom_labels", "modalities", "conversation_id", "routing_key")
    )
    keeps_nulls: ClassVar[frozenset[str]] = frozenset(("sampling_params",))

    text: str | list[str] | None = None
    input_ids: list[int | list[int]] | None = None
    image_data: Media = None
    video_data: Media = None
    mm_processor_kwargs: dict[str, Any] | None = None
    sampling_params: Sampling | Samplings = msgspec.field(default_factory=Sampling)
    rid: Label | list[Label] | None = None
    lora_path: str | list[str | None] | None = None
    return_logprob: bool | list[bool] = False
    logprob_start_len: Start | list[Start] = -1
    top_logprobs_num: Count | list[Count] = 0
    return_text_in_logprobs: bool = False
    stream: bool = False
    priority: int = 0
    cache_salt: Label | list[Label] | None = None
    extra_key: Label | list[Label] | None = None
    max_thinking_tokens: int | None = None

    @property
    def compiles(self) -> bool:
        return any(each.structures for each in self._samplings)

    @property
    def has_media(self) -> bool:
        return bool(self.image_data or self.video_data)

    @property
    def num_samples(self) -> int:
        return max((each.n or 1 for each in self._samplings), default=1)

    @property
    def _samplings(self) -> list[Sampling]:
        given = self.sampling_params
        return given if isinstance(given, list) else [given]

    def prompts(self) -> tuple[list[Any], bool]:
        """The prompts, and whether they came as a batch."""
        if (self.text is None) == (self.input_ids is None):
            raise RequestError("Exactly one of text and input_ids is required.", "text")
        given = self.input_ids or self.text or ""
        kinds = set(map(type, given)) if isinstance(given, list) else {int}
        if len(kinds) > 1:
            raise RequestError("input_ids must hold ids or lists of ids, not a mix.", "input_ids")
        return ([given], False) if int in kinds else (list(given), True)

    def with_media(self, prompt: Any, number: int, count: int) -> Any:
        """A prompt with its images and videos. For a lone prompt, a list holds its several."""
        media = {}
        for kind in ("image", "video"):
            if given := getattr(self, name := f"{kind}_data"):
                is_batch = count > 1 or not isinstance(given[0], str)
                if own := self.value(name, number, count) if is_batch else given:
                    media[kind] = own
        key = "prompt" if isinstance(prompt, str) else "prompt_token_ids"
        options = self.mm_processor_kwargs or {}
        fields = {key: prompt, "multi_modal_data": media, "mm_processor_kwargs": options}
        return fields if media else prompt

    def value(self, name: str, number: int, count: int) -> Any:
        given = getattr(self, name)
        if isinstance(given, list) and len(given) != count:
            raise RequestError(f"{name} has {len(given)} values for {count} prompts.", name)
        return given[number] if isinstance(given, list) else given


def generate(context: RequestContext, body: GenerateBody) -> Response:
    prompts, is_batch = body.prompts()
    check_sequences(len(prompts), "text" if body.text else "input_ids")
    writer = GenerateWriter(is_batch=is_batch, with_text=body.return_text_in_logprobs)
    for number, prompt in enumerate(prompts):
        choices = _prepare(context, body, prompt, number, len(prompts))
        writer.add(choices, body.value("logprob_start_len", number, len(prompts)))
    return writer.reply(body.stream)


def _prepare(
    context: RequestContext, body: GenerateBody, prompt: Any, number: int, count: int
) -> Choices:
    """Prepare one prompt of `count`, each of which may have its own sampling and adapter."""
    if lora_path := body.value("lora_path", number, count) if body.lora_path else None:
        context = replace(context, adapter=context.served.find_adapter(None, lora_path))
    asked: Sampling = body.value("sampling_params", number, count)
    sampling = asked.translate(context.model.info.max_model_len)
    if body.value("return_logprob", number, count):
        sampling["logprobs"] = body.value("top_logprobs_num", number, count)
        if body.value("logprob_start_len", number, count) >= 0:
            sampling["prompt_logprobs"] = sampling["logprobs"]
    budgets = {
        "max_thinking_tokens": body.max_thinking_tokens,
        "custom_params": asked.custom_budget,
    }
    budget_field, sampling["thinking_token_budget"] = one_value(budgets)
    salts = (body.value(each, number, count) for each in ("cache_salt", "extra_key"))
    name = body.value("rid", number, count) or os.urandom(16).hex()
    request_id = f"{name}_{number}" if count > 1 and isinstance(body.rid, str) else name
    prompt, salt = body.with_media(prompt, number, count), joint_salt(*salts)
    field_names = {
        **{ours: theirs for theirs, ours in _RENAMED.items()},
        **dict.fromkeys(("prompt", "prompt_token_ids"), "text" if body.text else "input_ids"),
        **dict.fromkeys(("logprobs", "prompt_logprobs"), "top_logprobs_num"),
        "structured_outputs": "".join(asked.structures),
        "thinking_token_budget": budget_field,
    }
    with fields_named(field_names):
        request = GenerationRequest(
            prompt,
            context.sampling_params(sampling),
            priority=body.priority,
            cache_salt=salt,
            score_only=asked.max_new_tokens == 0,
        )
        return Choices(context, request_id, context.prepare(request_id, [request]))


ROUTES = [post("/generate", GenerateBody, generate)]
ROUTES[0].methods = {"POST", "PUT"}
