"""The `/render` routes: a request in any dialect, as the body of /inference/v1/generate."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Literal

import msgspec
from starlette.responses import Response
from starlette.routing import Route

from stoker.errors import RequestError
from stoker.llm.request import ChatPrompt, GenerationRequest, PreparedRequest
from stoker.server.api.anthropic import messages
from stoker.server.api.common import Json
from stoker.server.api.common.generation_body import GenerationBody
from stoker.server.api.openai import chat, completions
from stoker.server.api.openai.responses import routes as responses
from stoker.server.api.scale_out.media import keep_by_hash, places_of
from stoker.server.context import RequestContext
from stoker.server.endpoint import Handler, post
from stoker.server.http.replies import JsonReply
from stoker.text.parsers.parser import Phase
from stoker.text.parsers.tools import ToolChoice

# What a render route takes beyond its dialect's fields.
_OWN_FIELDS = (
    ("return_token_offsets", bool, False),
    ("mm_payload", Literal["tensors", "none"], "tensors"),
)
_NOT_CARRIED = {
    "use_beam_search": "a rendered request only samples",
    "previous_response_id": "rendering keeps no conversation, so send all of it as input",
    "background": "rendering runs nothing",
}
# Fields of `SamplingParams` that have done their work, or that mean nothing over HTTP.
_NOT_SENT = ("truncate_prompt_tokens", "output_kind", "stream_interval")


class _Recording(RequestContext, kw_only=True):
    """A context that keeps what a dialect has had prepared."""

    recorded: list[tuple[str, GenerationRequest, PreparedRequest]]
    with_offsets: bool

    def prepare(
        self, request_id: str, requests: Sequence[GenerationRequest], *, with_experts: bool = False
    ) -> list[PreparedRequest]:
        if requests[0].score_only:
            raise RequestError("max_tokens must be at least 1 to be rendered.", "max_tokens")
        requests = [replace(each, with_offsets=self.with_offsets) for each in requests]
        prompts = super().prepare(request_id, requests)
        for number, pair in enumerate(zip(requests, prompts, strict=True)):
            name = request_id if len(prompts) == 1 else f"{request_id}-{number}"
            self.recorded.append((name, *pair))
        return prompts


def render(handler: Handler[Any], context: RequestContext, body: Any) -> Response:
    """The dialect's own handler does the work. Its reply is never sent, so nothing runs."""
    for name, why in _NOT_CARRIED.items():
        if getattr(body, name, None):
            raise RequestError(f"{name} cannot be rendered: {why}.", name)
    recording = _Recording(**vars(context), recorded=[], with_offsets=body.return_token_offsets)
    # Responses would report an overflow within its stream.
    handler(recording, msgspec.structs.replace(body, stream=False, stream_options=None))
    written = [_written(context, body, *each) for each in recording.recorded]
    return JsonReply(written if isinstance(body, completions.CompletionBody) else written[0])


def _written(
    context: RequestContext,
    body: Any,
    request_id: str,
    request: GenerationRequest,
    prepared: PreparedRequest,
) -> Json:
    if body.stream and prepared.params.prompt_logprobs:
        name = "prompt_logprobs" if body.prompt_logprobs else "logprobs"
        raise RequestError(f"{name} must be 0 where a rendered stream scores its prompt.", name)
    if body.return_token_offsets and prepared.offsets is None:
        raise RequestError(
            "return_token_offsets needs a prompt of text, with no images, and with no special "
            "token typed in a message.",
            "return_token_offsets",
        )
    fields = {
        "request_id": request_id,
        "model": context.model_name,
        "token_ids": prepared.prompt_token_ids,
        "token_offsets": prepared.offsets,
        "features": None,
        "sampling_params": _sampling_fields(request, prepared),
        "stream": body.stream,
        "stream_options": body.stream_options if body.stream else None,
        "return_token_ids": body.return_token_ids,
        "cache_salt": request.cache_salt,
        "priority": prepared.requests[0].priority,
    }
    if isinstance(prompt := request.prompt, ChatPrompt):
        fields["parse_context"] = parse_context = _parse_context(body, prompt)
        if prepared.params.thinking_token_budget != request.params.thinking_token_budget:
            # Thinking is off. A worker with no tokenizer would refuse that as a budget of 0.
            parse_context["chat_template_kwargs"]["enable_thinking"] = False
        if (parsing := prepared.parser_config) and parsing.reasoning:
            fields["reasoning_ended"] = parsing.phase is Phase.ANSWER
            # Otherwise the prompt's last tokens say so.
            if parsing.phase is Phase.THINKING and prompt.continue_final_message:
                parse_context["reasoning_open"] = True
        if prepared.requests[0].media:
            fields |= _media_fields(prompt, prepared, with_sources=body.mm_payload != "none")
            keep_by_hash(context, prepared, request.cache_salt, prompt.mm_processor_kwargs)
    return fields


def _sampling_fields(request: GenerationRequest, prepared: PreparedRequest) -> Json:
    """Defaults are spelt out too, as the server that generates may have others."""
    first = prepared.requests[0]
    given = asdict(prepared.params) | {"max_tokens": first.max_tokens}
    given["min_tokens"] = first.min_tokens
    given["thinking_token_budget"] = request.params.thinking_token_budget
    return {name: x for name, x in given.items() if x is not None and name not in _NOT_SENT}


def _parse_context(body: GenerationBody, prompt: ChatPrompt) -> Json:
    """What the server that generates needs for the grammar of calls, and to parse the reply."""
    fields = _tool_fields(prompt.tool_use or ToolChoice())
    fields["chat_template_kwargs"] = dict(prompt.chat_template_kwargs or {})
    if isinstance(body, chat.ChatBody):
        fields["include_reasoning"] = body.include_reasoning and not body.reasoning.exclude
        if body.tools:  # these also say which tools are custom, and whether one was named
            fields |= {"tools": body.tools, "tool_choice": body.tool_choice}
    if body.return_tokens_as_token_ids is not None:
        fields["return_tokens_as_token_ids"] = body.return_tokens_as_token_ids
    return fields


def _tool_fields(use: ToolChoice) -> Json:
    """In the form of a chat completion, whichever dialect they came in."""
    functions = (
        {"name": name, "parameters": schema, "strict": name in use.strict}
        for name, schema in use.schemas.items()
    )
    return {
        "tools": [{"type": "function", "function": each} for each in functions],
        "tool_choice": "required" if use.required else "auto" if use.schemas else "none",
        "parallel_tool_calls": use.parallel,
    }


def _media_fields(prompt: ChatPrompt, prepared: PreparedRequest, *, with_sources: bool) -> Json:
    """Pictures travel as the URLs that they came by, where vLLM sends tensors."""
    from stoker.multimodal.parts import SharedItem, take_media

    sources = {
        kind: [each.source if isinstance(each, SharedItem) else each for each in items]
        for kind, items in take_media(prompt.messages, str)[1].items()
    }
    features = places_of(prepared) | {"kwargs_data": sources if with_sources else None}
    return {"features": features, "mm_processor_kwargs": prompt.mm_processor_kwargs}


def _route(path: str, schema: type[GenerationBody], handler: Handler[Any]) -> Route:
    name = f"Render{schema.__name__}"
    body: Any = msgspec.defstruct(name, _OWN_FIELDS, bases=(schema,), kw_only=True)
    return post(f"{path}/render", body, partial(render, handler))


ROUTES = [
    _route("/v1/completions", completions.CompletionBody, completions.complete),
    _route("/v1/chat/completions", chat.ChatBody, chat.chat),
    _route("/v1/responses", responses.ResponsesBody, responses.respond),
    _route("/v1/messages", messages.MessagesBody, messages.create),
]
