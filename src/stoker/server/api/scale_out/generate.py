"""POST /inference/v1/generate, and the route that aborts its requests"""

from __future__ import annotations

from dataclasses import replace

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from stoker.errors import RequestError
from stoker.llm.deltas import Delta
from stoker.llm.prompts import TokensPrompt
from stoker.llm.request import ChatPrompt
from stoker.llm.request_state import RequestState
from stoker.outputs import PositionLogprobs
from stoker.sampling_params import SamplingParams, invalid
from stoker.server.api.common import Json
from stoker.server.api.common.logprobs import floored
from stoker.server.api.openai.chat import ChatWriter, limit_of
from stoker.server.api.openai.writer import npy_text
from stoker.server.api.scale_out.body import TokensBody, TokensChat
from stoker.server.api.scale_out.media import check_places, keep_by_hash, media_of, places_of
from stoker.server.choices import Choices, abort_key
from stoker.server.context import RequestContext
from stoker.server.endpoint import post, service_of, short_body, tenant_of
from stoker.server.errors import HttpError, notice
from stoker.server.http.body import BaseBody, request_name
from stoker.server.http.replies import encoded

_ID_PREFIX = "generate-tokens-"


class AbortBody(BaseBody, kw_only=True):
    """The body of /inference/v1/abort_requests."""

    request_ids: str | list[str]


def generate(context: RequestContext, body: TokensBody) -> Response:
    chat = body.as_chat()
    _check_mode(context, body, chat)
    if not body.token_ids:
        raise RequestError("token_ids must not be empty.", "token_ids")
    if body.stream and getattr(chat, name := "prompt_logprob_token_ids") is not None:
        raise RequestError(f"{name} cannot be streamed.", name)
    choices = chat.prepare(
        context,
        _ID_PREFIX + request_name(context.headers, body.request_id),
        [_prompt(context, body, chat)],
        _sampling(context, chat),
        {"prompt": "token_ids"},
        clamp_max_tokens=True,
        with_masks=True,
    )
    if body.features:
        check_places(body.features, choices.prompts[0])
    if (room := choices.prompts[0].requests[0].max_tokens) < (chat.min_tokens or 0):
        raise invalid("min_tokens", f"at most the longest reply ({room})", chat.min_tokens)
    if chat.return_token_ids:
        keep_by_hash(context, choices.prompts[0], body.salt, body.mm_processor_kwargs)
    return _TokensWriter(choices, chat, body).reply()


def _check_mode(context: RequestContext, body: TokensBody, chat: TokensChat) -> None:
    mode, model = body.output_mode, context.model
    if mode != "tokens" and (model.tokenizer.is_absent or chat.detokenize is False):
        problem = f"output_mode {mode!r} requires a tokenizer, and detokenize to be true"
        raise RequestError(f"{problem}; use 'tokens'.", "output_mode")
    if mode == "derender" and not body.parse_context and model.info.args.tool_call_parser != "auto":
        problem = "Without parse_context, --tool-call-parser knows no tools and finds no calls"
        raise RequestError(f"{problem}; send the one that /render gave.", "parse_context")


def _sampling(context: RequestContext, chat: TokensChat) -> Json:
    """The generation config gives only the limit: its `top_k` would bias a trainer's samples."""
    plain = SamplingParams()
    absent = context.model.info.default_sampling.keys() - chat.given_sampling().keys()
    return {
        **{name: getattr(plain, name) for name in absent},
        "max_tokens": limit_of(context, chat),
        "logprobs": chat.top_logprobs if chat.logprobs else None,
    }


def _prompt(
    context: RequestContext, body: TokensBody, chat: TokensChat
) -> TokensPrompt | ChatPrompt:
    """A rendered chat is held to its tools in every `output_mode`, so all give the same tokens."""
    owner = context.tenant, body.salt
    tokens: TokensPrompt = {
        "prompt_token_ids": body.token_ids,
        "multi_modal_data": media_of(body.features, body.content_parts, owner),
        "mm_processor_kwargs": body.mm_processor_kwargs or {},
    }
    is_parsed = body.parse_context is not None or body.output_mode == "derender"
    if not (is_parsed or body.phase or body.reasoning_parser_kwargs):
        return tokens
    prompt = replace(chat.to_chat(context, []), rendered=tokens, phase=body.phase)
    if not context.model.tokenizer.is_absent:
        return prompt if is_parsed else replace(prompt, tool_use=None)
    if prompt.tool_use and prompt.tool_use.required:
        context.model.tokenizer.require("Required tool calls", "tool_choice")
    notice("With no tokenizer, parse_context has no effect: calls are not held to their schemas.")
    return tokens


class _TokensWriter(ChatWriter):
    """Writes each choice as token ids: alone, with their text, or with a chat's message."""

    def __init__(self, choices: Choices, body: TokensChat, given: TokensBody) -> None:
        super().__init__(choices, body)
        self._mode = mode = given.output_mode
        self._shows_features = given.return_prompt_features
        self._shows_ids = not self._hides_tokens
        self._has_begun = False
        self._has_prompts |= body.prompt_logprob_token_ids is not None
        if mode == "text":
            self._num_best = None
        kept = {name: self._fixed[name] for name in ("created", "model")}
        self._fixed = {"request_id": choices.id, **kept, "output_mode": mode}

    def prompt_fields(self, state: RequestState) -> Json:
        places = places_of(state.prepared) if self.body.return_token_ids else {}
        if self._shows_features:
            places["features"] = places | {"kwargs_data": None} if places else None
        scores = {"prompt_token_id_logprobs": npy_text(state.candidate_scores)}
        return super().prompt_fields(state) | scores | places

    def whole(self, choices: list[Delta]) -> Json:
        written = [self._written(each) for each in choices]
        return {"choices": written} | self.prompt_fields(choices[0].state)

    def chunks(self, delta: Delta) -> bytes:
        fields: Json = {"choices": [self._written(delta)]}
        if not self._has_begun:
            fields |= self.prompt_fields(delta.state)
            self._has_begun = True
        return self.chunk(fields, delta.state, delta.start + len(delta.token_ids))

    def _written(self, delta: Delta) -> Json:
        if self._mode != "derender":
            choice = self._choice(delta) | {"finish_reason": delta.finish_reason}
            if self._mode == "text":
                choice["text"] = self._text(delta)
        elif self.body.stream:
            role = {} if delta.start else {"role": self._role}
            choice = self._choice(delta, delta=role | self._fields(delta))
        else:
            choice = self._choice(delta, message=self._message(delta))
        if delta.masks is not None:
            choice["sampling_mask"] = (
                None if self._hides_tokens else list(map(encoded, delta.masks))
            )
        if delta.finish_reason:  # an update of the weights ends a request, so it has one version
            end = delta.start + len(delta.token_ids)
            span = {"version": self.choices.weight_version, "start": 0, "end": end}
            choice["weight_versions"] = [span] if end else []
        return choice

    def _text(self, delta: Delta) -> str:
        if self._parser_config is None:
            return delta.text
        skips = delta.state.prepared.params.skip_special_tokens
        return self._parser_config.marks.spell(delta.text, skips)

    def _position(self, position: PositionLogprobs) -> Json:
        if self._mode != "tokens":
            return super()._position(position)
        entries = [
            {"token_id": token_id, "logprob": floored(entry), "rank": entry.rank}
            for token_id, entry in position.items()
        ]
        return entries[0] | {"top_logprobs": entries}


async def abort(request: Request) -> Response:
    """Ends the caller's own requests of this dialect, whose replies then finish with `abort`."""
    given = (await short_body(request, AbortBody)).request_ids
    ids = [given] if isinstance(given, str) else given
    if others := [each for each in ids if not each.startswith(_ID_PREFIX)]:
        raise invalid("request_ids", f"those of replies, which begin with {_ID_PREFIX}", others)
    for served in service_of(request).loaded:
        served.model.client.aborts.abort(abort_key(tenant_of(request), each) for each in ids)
    return Response()


async def _abort_without_tokenizer(request: Request) -> Response:
    """vLLM's earlier path, which it has only with --tokens-only."""
    if not any(each.card.args.skip_tokenizer_init for each in service_of(request).models):
        raise HttpError(404, "/abort_requests needs --tokens-only; use that under /inference/v1.")
    return await abort(request)


ROUTES = [
    post("/inference/v1/generate", TokensBody, generate),
    Route("/inference/v1/abort_requests", abort, methods=["POST"]),
    Route("/abort_requests", _abort_without_tokenizer, methods=["POST"]),
]
