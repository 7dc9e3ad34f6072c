"""POST /v1/chat/completions"""

from __future__ import annotations

from itertools import islice
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import Response

from stoker.errors import RequestError
from stoker.outputs import Logprob, PositionLogprobs
from stoker.server.endpoint import post
from stoker.server.routes.openai import GenerationBody, Json, Writer, floored
from stoker.server.running import Piece, Run
from stoker.server.service import Service
from stoker.text.messages import normalise_messages


class ChatOptions(GenerationBody, kw_only=True):
    """How messages become a prompt."""

    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = {}  # noqa: RUF012 (msgspec copies it)
    reasoning_effort: str | None = None
    documents: list[dict[str, Any]] | None = None

    def render(self, service: Service, messages: list[Json]) -> str:
        if self.chat_template is not None and not service.args.trust_request_chat_template:
            raise RequestError(
                "chat_template needs a server started with --trust-request-chat-template.",
                "chat_template",
            )
        variables: Json = {} if self.documents is None else {"documents": self.documents}
        if self.reasoning_effort is not None:
            variables["reasoning_effort"] = self.reasoning_effort
            variables["enable_thinking"] = self.reasoning_effort != "none"
        opens_turn = self.add_generation_prompt
        return service.llm.core.chat_prompt(
            messages,
            chat_template=self.chat_template,
            add_generation_prompt=(
                not self.continue_final_message if opens_turn is None else opens_turn
            ),
            continue_final_message=self.continue_final_message,
            chat_template_kwargs=variables | self.chat_template_kwargs,
        )


class ChatBody(ChatOptions, kw_only=True):
    messages: list[dict[str, Any]]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    add_special_tokens: bool = False


def chat(service: Service, body: ChatBody, headers: Headers) -> Response:
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    sampling: Json = {"logprobs": body.top_logprobs if body.logprobs else None}
    field_names = {"prompt": "messages", "logprobs": "top_logprobs"}
    if body.max_completion_tokens is not None:
        sampling["max_tokens"] = body.max_completion_tokens
        field_names["max_tokens"] = "max_completion_tokens"
    elif body.max_tokens is None:
        sampling["max_tokens"] = service.llm.core.default_sampling.get("max_tokens")
    order = body.order(
        "chatcmpl",
        headers,
        [body.render(service, body.messages)],
        sampling,
        add_special_tokens=body.add_special_tokens,
        field_names=field_names,
    )
    return _ChatWriter(Run(service, order), body).reply()


class _ChatWriter(Writer):
    object_name = "chat.completion"
    chunk_object_name = "chat.completion.chunk"

    def __init__(self, run: Run, body: ChatBody) -> None:
        super().__init__(run, body)
        self._num_best = None if body.top_logprobs == -1 else body.top_logprobs
        self._echo = ""
        if body.echo and body.messages[-1]["role"] == "assistant":
            self._echo = normalise_messages(body.messages[-1:], keep_parts=False)[0]["content"]

    def whole(self, choices: list[Piece]) -> Json:
        written = [
            self._choice(
                piece,
                "message",
                {"role": "assistant", "content": self._echo + piece.text, "reasoning": None},
            )
            for piece in choices
        ]
        return {"choices": written, **self.prompt_fields(choices[0].prompt)}

    def chunks(self, piece: Piece) -> bytes:
        opening, text = b"", piece.text
        if not piece.start:
            empty = Piece(piece.index, piece.prompt, 0, "", [], None)
            role = self._choice(empty, "delta", {"role": "assistant", "content": ""})
            fields = {"choices": [role], **self.prompt_fields(piece.prompt)}
            opening, text = self.chunk(fields, piece.prompt, 0), self._echo + text
        fields = {"choices": [self._choice(piece, "delta", {"content": text})]}
        return opening + self.chunk(fields, piece.prompt, piece.start + len(piece.token_ids))

    def _choice(self, piece: Piece, key: str, message: Json) -> Json:
        logprobs = None
        if piece.logprobs is not None:
            logprobs = {"content": list(map(self._position, piece.logprobs))}
        return {
            "index": piece.index,
            key: message,
            "logprobs": logprobs,
            "finish_reason": piece.finish_reason,
            "stop_reason": piece.stop_reason,
            "token_ids": piece.token_ids if self.body.return_token_ids else None,
        }

    def _position(self, position: PositionLogprobs) -> Json:
        top = [self._token(*each) for each in islice(position.items(), self._num_best)]
        return self._token(*next(iter(position.items()))) | {"top_logprobs": top}

    def _token(self, token_id: int, entry: Logprob) -> Json:
        text = f"token_id:{token_id}" if self.tokens_as_ids else self.tokenizer.token_text(token_id)
        spelling = list(self.tokenizer.token_bytes(token_id))
        return {"token": text, "logprob": floored(entry), "bytes": spelling}


ROUTES = [post("/v1/chat/completions", ChatBody, chat)]
