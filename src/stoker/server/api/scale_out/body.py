"""The body of /inference/v1/generate, which is a chat completion whose prompt is rendered."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields
from typing import Annotated, Any, ClassVar, Literal

import msgspec

from stoker.sampling_params import SamplingParams
from stoker.server.api.common.generation_body import SCORING_FIELDS, StreamOptions
from stoker.server.api.common.sampling import joint_salt
from stoker.server.api.openai.chat import ChatBody
from stoker.server.api.scale_out.media import ContentPart, Features
from stoker.server.http.body import Body, Label, typed_body
from stoker.text.parsers.parser import Phase

_SAMPLING = frozenset(each.name for each in fields(SamplingParams))
# vLLM's /render may write these.
_INTERNAL = ("output_kind", "output_text_buffer_length", "skip_clone", "flat_logprobs")
_PASSED_ON = (
    *("stream", "priority", "cache_salt", "extra_key"),
    *("return_token_ids", "mm_processor_kwargs"),
)


class TemplateVariables(msgspec.Struct):
    """Those with which the prompt was rendered."""

    chat_template_kwargs: dict[str, Any] | None = None


class ParseContext(TemplateVariables):
    """What a rendered chat's reply is held to and parsed by. These are a chat's own fields."""

    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = "none"
    parallel_tool_calls: bool | None = None
    include_reasoning: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    reasoning_open: bool = False  # the prompt ends within a continued message's reasoning


class TokensChat(ChatBody, kw_only=True):
    """The same request in the fields of a chat completion."""

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **{k: v for k, v in ChatBody.unsupported.items() if k not in SCORING_FIELDS},
        "guided_decoding": (),
        "sampling_params.best_of": (1,),
        "sampling_params.use_beam_search": (False,),
    }
    harmless: ClassVar[frozenset[str]] = frozenset(("reasoning_open",))

    num_logprobs: int | None = msgspec.field(default=None, name="sampling_params.logprobs")
    prompt_logprob_token_ids: list[list[int]] | None = None
    prompt_logprob_start: int | None = None


class TokensBody(Body, kw_only=True):
    """The body of /inference/v1/generate. `sampling_params` has the fields of `SamplingParams`."""

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **dict.fromkeys(("kv_transfer_params", "ec_transfer_params", "media_io_kwargs"), ({},)),
        "encode_media_fragment": (False,),
    }
    keeps_nulls: ClassVar[frozenset[str]] = frozenset(("sampling_params", "parse_context"))
    harmless: ClassVar[frozenset[str]] = frozenset(("token_offsets",))

    token_ids: list[int]
    sampling_params: dict[str, Any]
    output_mode: Literal["tokens", "text", "derender"] = "tokens"
    request_id: Label | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    priority: Annotated[int, msgspec.Meta(ge=-(2**31), lt=2**31)] = 0
    cache_salt: Label | None = None
    extra_key: Label | None = None
    lora_path: str | None = None
    return_token_ids: bool = False
    return_prompt_features: bool = False

    content_parts: list[ContentPart] = []  # noqa: RUF012 (msgspec copies it)
    features: Features | None = None
    mm_processor_kwargs: dict[str, Any] | None = None

    parse_context: ParseContext | None = None
    reasoning_parser_kwargs: TemplateVariables | None = None
    reasoning_ended: bool = False

    @property
    def model_and_adapter(self) -> tuple[str | None, str | None]:
        return self.model, self.lora_path

    @property
    def has_media(self) -> bool:
        return bool(self.content_parts or self.features)

    @property
    def compiles(self) -> bool:
        has_tools = self.parse_context and self.parse_context.tools
        return bool(has_tools or self.sampling_params.get("structured_outputs"))

    @property
    def num_samples(self) -> int:
        count = self.sampling_params.get("n")
        return int(count) if isinstance(count, int | float) else 1

    @property
    def salt(self) -> str | None:
        return joint_salt(self.cache_salt, self.extra_key)

    @property
    def phase(self) -> Phase | None:
        """In which the prompt leaves the reply, if its last tokens need not say so."""
        if self.parse_context and self.parse_context.reasoning_open:
            return Phase.THINKING
        return Phase.ANSWER if self.reasoning_ended else None

    def as_chat(self) -> TokensChat:
        """Raises `RequestError`. A key of `sampling_params` that is unknown gets a notice."""
        given = {
            name if name in _SAMPLING and name != "logprobs" else f"sampling_params.{name}": value
            for name, value in self.sampling_params.items()
            if name not in _INTERNAL
        }
        if isinstance(structure := given.get("structured_outputs"), dict):  # as with `_backend`
            given["structured_outputs"] = {k: v for k, v in structure.items() if k[:1] != "_"}
        for part in filter(None, (self.reasoning_parser_kwargs, self.parse_context)):
            given |= {k: v for k, v in msgspec.structs.asdict(part).items() if v is not None}
        given |= {name: getattr(self, name) for name in _PASSED_ON} | {"messages": []}
        chat = typed_body({k: v for k, v in given.items() if v is not None}, TokensChat)
        chat.return_token_ids |= self.return_prompt_features
        chat.stream_options = self.stream_options
        chat.logprobs = chat.num_logprobs is not None or bool(chat.logprob_token_ids)
        chat.top_logprobs = chat.num_logprobs or 0
        if self.output_mode != "derender":  # nothing is parsed out, or hidden
            chat.include_reasoning = True
        return chat
