"""The `/derender` routes: generated token ids, as a chat's or a completion's reply or chunk."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from hashlib import blake2b
from typing import Any, ClassVar

import msgspec
from starlette.responses import Response

from stoker.errors import RequestError
from stoker.llm.deltas import Delta
from stoker.server.api.common import Json
from stoker.server.api.common.transcript import holds_media
from stoker.server.api.openai.chat import ChatBody, ChatWriter, chat_choices
from stoker.server.api.openai.completions import (
    CompletionBody,
    CompletionWriter,
    completion_choices,
)
from stoker.server.api.openai.writer import NO_TIMINGS, Writer
from stoker.server.api.scale_out.generated import (
    Exchange,
    Generated,
    GeneratedChoice,
    Whole,
    check_count,
    check_tokens,
)
from stoker.server.api.scale_out.replay import Replay, ReplayContext, kept_replays
from stoker.server.context import RequestContext
from stoker.server.endpoint import post
from stoker.server.errors import SchemaError, notice
from stoker.server.http.body import AnyBody, Body, typed_body
from stoker.server.http.replies import JsonReply, encoded

_READ_AGAIN = (
    "A chunk for /derender came where its stream is not known, so all its earlier tokens were read "
    "again. Send a stream's chunks in order, each with the same request."
)


class StreamState(msgspec.Struct, forbid_unknown_fields=True):
    """What a client carries from one chunk of a choice to the next."""

    output_token_ids: list[int] = []
    num_reasoning_tokens: Whole = 0


class _Fields(Body, kw_only=True):
    """What the two bodies share."""

    keeps_nulls: ClassVar[frozenset[str]] = frozenset(("chat_request", "completion_request"))

    stream: bool = False
    generate_chunk: Generated | None = None
    stream_state: StreamState = msgspec.field(default_factory=StreamState)

    @property
    def request(self) -> Json:
        """The fields of the request that was rendered."""
        raise NotImplementedError

    @property
    def model_and_adapter(self) -> tuple[str | None, str | None]:
        """Its own `model`, or else those of that request."""
        if self.model:
            return self.model, None
        model, adapter = (self.request.get(name) for name in ("model", "lora_path"))
        return _if_text(model), _if_text(adapter)  # any other type is refused with the request

    def required(self, whole_name: str) -> Any:
        name = "generate_chunk" if self.stream else whole_name
        if not (value := getattr(self, name)):
            raise SchemaError(f"{name} is required.", name)
        return value

    def original(self, fields: Json, schema: type[AnyBody]) -> AnyBody:
        """The request that was rendered, read as its own route reads it."""
        present = {k: v for k, v in fields.items() if v is not None and k != "stream_options"}
        return typed_body(present | {"stream": self.stream}, schema)


class DerenderChatBody(_Fields, kw_only=True):
    """The body of /v1/chat/completions/derender."""

    generate_response: Generated | None = None
    prompt_tokens: Whole | None = None
    prompt_token_ids: list[int] | None = None
    chat_request: dict[str, Any] = {}  # noqa: RUF012

    @property
    def request(self) -> Json:
        return self.chat_request

    @property
    def has_media(self) -> bool:
        return holds_media(self.chat_request.get("messages"))

    @property
    def compiles(self) -> bool:
        return "chat_template" in self.chat_request


class DerenderCompletionBody(_Fields, kw_only=True):
    """The body of /v1/completions/derender. Unless it streams, it has a list for each field."""

    generate_responses: list[Generated] | None = None
    prompt_tokens: Whole | list[Whole] | None = None
    prompt_token_ids: list[int | list[int] | None] | None = None
    completion_request: dict[str, Any] = {}  # noqa: RUF012

    @property
    def request(self) -> Json:
        return self.completion_request

    def exchanges(self) -> list[Exchange]:
        given = self.required("generate_responses")
        if self.stream:
            return [Exchange(given, self.prompt_token_ids, self.prompt_tokens)]
        check_count("generate_responses", len(given))
        columns = [given]
        for name in ("prompt_token_ids", "prompt_tokens"):
            column = [None] * len(given) if (value := getattr(self, name)) is None else value
            if not isinstance(column, list) or len(column) != len(given):
                raise RequestError(f"{name} must have one entry for each response.", name)
            columns.append(column)
        return [Exchange(*each) for each in zip(*columns, strict=True)]


def _if_text(value: object) -> str | None:
    return value if isinstance(value, str) else None


def derender_chat(context: RequestContext, body: DerenderChatBody) -> Response:
    generated = body.required("generate_response")
    exchanges = [Exchange(generated, body.prompt_token_ids, body.prompt_tokens)]
    if context.model.can_think or context.model.info.args.tool_call_parser != "auto":
        # Without its ids, any chunk might have to render the prompt and fetch its pictures.
        for name in ("chat_request", "prompt_token_ids") if body.stream else ("chat_request",):
            if not getattr(body, name):
                raise SchemaError(f"{name} is required, as this model's replies are parsed.", name)

    def writer() -> Writer:
        request = body.original({"messages": []} | body.chat_request, ChatBody)
        choices = chat_choices(ReplayContext.of(context, exchanges), request)
        if not request.logprobs:  # so show as many as have come
            request.top_logprobs = -1 if body.stream else generated.num_best
        if request.prompt_logprobs is None:
            request.prompt_logprobs = -1
        return ChatWriter(choices, request)

    return _reply(context, body, exchanges, writer)


def derender_completion(context: RequestContext, body: DerenderCompletionBody) -> Response:
    exchanges = body.exchanges()

    def writer() -> Writer:
        request = body.original({"prompt": ""} | body.completion_request, CompletionBody)
        replaying = ReplayContext.of(context, exchanges, needs_text=request.echo)
        choices = completion_choices(replaying, request)
        if request.logprobs is None:
            request.logprobs = -1
        if request.prompt_logprobs is None and not request.echo:
            request.prompt_logprobs = -1
        return CompletionWriter(choices, request)

    return _reply(context, body, exchanges, writer)


def _reply(
    context: RequestContext,
    body: _Fields,
    exchanges: list[Exchange],
    new_writer: Callable[[], Writer],
) -> Response:
    context.model.tokenizer.require("Calls of /derender")
    named = body.request.get("logprob_token_ids")
    for each in exchanges:
        each.check(context.model, len(named) if isinstance(named, list) else 0)
    if body.stream:
        return JsonReply(_chunk(context, body, exchanges[0], new_writer))
    return JsonReply(_whole(context, new_writer(), exchanges))


def _whole(context: RequestContext, writer: Writer, exchanges: list[Exchange]) -> Json:
    deltas: list[Delta] = []
    given, num_reasoning_tokens = [], 0
    for number, (generated, *_) in enumerate(exchanges):
        if not generated.choices or not all(each.token_ids for each in generated.choices):
            raise RequestError("A whole reply needs choices, each with token_ids.", "token_ids")
        first_index = len(deltas)
        for choice in sorted(generated.choices, key=lambda each: each.index):
            choice.finish_reason = choice.finish_reason or "stop"
            replay = Replay(writer, number, first_index + choice.index)
            replay.score_prompt(generated)
            delta = replay.read(choice)
            assert delta is not None
            writer.choices.keep(delta)
            deltas.append(delta)
            given.append(choice)
            num_reasoning_tokens += replay.num_reasoning_tokens
    fields = writer.whole(deltas)
    fields["choices"] = list(map(encoded, map(_with_experts, fields["choices"], given)))
    usage = _usage(writer, exchanges, sum(len(x.token_ids) for x in deltas), num_reasoning_tokens)
    envelope = _envelope(context, writer, exchanges)
    if "metrics" in envelope:  # only a stream leaves out those that are unknown
        envelope["metrics"] = NO_TIMINGS | envelope["metrics"]
    return envelope | fields | usage


def _chunk(
    context: RequestContext, body: _Fields, exchange: Exchange, new_writer: Callable[[], Writer]
) -> Json:
    generated, state = exchange.generated, body.stream_state
    if len(generated.choices) > 1:
        message = "A chunk may hold one choice: send each with its own stream_state."
        raise RequestError(message, "generate_chunk")
    earlier = state.output_token_ids
    tokens = earlier + [each for choice in generated.choices for each in choice.token_ids]
    check_tokens(context.model, "stream_state.output_token_ids", tokens)
    fields: Json = {"choices": []}
    if not generated.choices:
        writer = new_writer()
    else:
        (choice,), kept = generated.choices, kept_replays(context.model)
        whose = type(body).__name__, body.request, exchange.ids, generated.request_id, choice.index
        key = blake2b(msgspec.json.encode(whose)).digest()
        if (replay := kept.take(context.tenant, key, earlier)) is None:
            replay = Replay(new_writer(), 0, choice.index)
            if earlier:
                notice(_READ_AGAIN)
        writer = replay.writer
        if not earlier and (choice.token_ids or choice.finish_reason):
            replay.score_prompt(generated)
        # What another server has written already only brings the writer up to date.
        missed = earlier[len(replay.token_ids) :]
        if missed and (delta := replay.read(GeneratedChoice(token_ids=missed))):
            writer.piece(delta)
        if delta := replay.read(choice):
            fields = writer.piece(delta)
            _with_experts(fields["choices"][0], choice)
        state = StreamState(tokens, replay.num_reasoning_tokens)
        if not choice.finish_reason:
            kept.put(context.tenant, key, replay)
    if generated.usage:
        count = generated.usage.completion_tokens
        # With several choices, the state is that of only one.
        num_reasoning_tokens = state.num_reasoning_tokens if count == len(tokens) else None
        fields |= _usage(writer, [exchange], count, num_reasoning_tokens)
    return {"chunk": _envelope(context, writer, [exchange]) | fields, "stream_state": state}


def _envelope(context: RequestContext, writer: Writer, exchanges: list[Exchange]) -> Json:
    first = exchanges[0].generated
    passed: Json = {"id": first.request_id, "weight_version": first.weight_version}
    passed["model"] = context.model_name
    if len(exchanges) == 1:  # these are about one prompt
        passed |= {"kv_transfer_params": first.kv_transfer_params, "metrics": first.metrics}
    return writer.envelope | {name: value for name, value in passed.items() if value}


def _with_experts(written: Json, given: GeneratedChoice) -> Json:
    if given.routed_experts is not None:
        written["routed_experts"] = given.routed_experts
    return written


def _usage(
    writer: Writer, exchanges: list[Exchange], count: int, num_reasoning_tokens: int | None
) -> Json:
    pairs = zip(exchanges, writer.choices.prompts, strict=True)
    num_read = sum(each.num_tokens(len(prompt.prompt_token_ids)) for each, prompt in pairs)
    is_known = writer.choices.may_reason and num_reasoning_tokens is not None
    reasoning = {"reasoning_tokens": num_reasoning_tokens} if is_known else None
    usage: Json = {
        "prompt_tokens": num_read,
        "completion_tokens": count,
        "total_tokens": num_read + count,
        "completion_tokens_details": reasoning,
    }
    details: Counter[str] = Counter()
    for given in filter(None, (each.generated.usage for each in exchanges)):
        details.update(given.prompt_tokens_details)
    return {"usage": usage | ({"prompt_tokens_details": details} if details else {})}


ROUTES = [
    post("/v1/completions/derender", DerenderCompletionBody, derender_completion),
    post("/v1/chat/completions/derender", DerenderChatBody, derender_chat),
]
