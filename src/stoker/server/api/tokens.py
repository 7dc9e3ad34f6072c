"""POST /tokenize and /detokenize"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import msgspec
from starlette.datastructures import Headers
from starlette.responses import Response

from stoker.errors import RequestError
from stoker.llm.prompts import TextPrompt
from stoker.sampling_params import checked_token_ids
from stoker.server.api.chat import ChatOptions
from stoker.server.endpoint import post
from stoker.server.http.body import Body
from stoker.server.http.replies import JsonReply
from stoker.server.service import Service

# No context bounds these routes, and tokenising takes a hundred times the text's memory.
MAX_TEXT_BYTES = 2**22
MAX_TOKENS = 2**20


class TokenizeBody(ChatOptions, kw_only=True):
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {"functions": ([],)}

    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None
    add_special_tokens: bool | None = None  # by default, true for a prompt and false for messages
    return_token_strs: bool = False


class DetokenizeBody(Body, kw_only=True):
    tokens: Annotated[list[int], msgspec.Meta(max_length=MAX_TOKENS)]


def tokenize(service: Service, body: TokenizeBody, _headers: Headers) -> Response:
    text: str | TextPrompt
    if body.prompt is not None and body.messages is None:
        text, param = body.prompt, "prompt"
    elif body.prompt is None and body.messages is not None:
        text, param = body.conversation(service, body.messages).prompt(service.llm.core), "messages"
    else:
        raise RequestError("Exactly one of prompt and messages is required.", "prompt")
    special = param == "prompt" if body.add_special_tokens is None else body.add_special_tokens
    ids = token_ids(service, text, param, special)
    spellings = service.tokenizer.convert_ids_to_tokens(ids) if body.return_token_strs else None
    return JsonReply(
        {
            "count": len(ids),
            "max_model_len": service.context,
            "tokens": ids,
            "token_strs": spellings,
        }
    )


def token_ids(
    service: Service, prompt: str | TextPrompt, param: str, add_special_tokens: bool
) -> list[int]:
    def encode(text: str) -> list[int]:
        if len(text.encode(errors="replace")) > MAX_TEXT_BYTES:
            raise RequestError(f"{param} may hold at most {MAX_TEXT_BYTES} bytes.", param)
        return service.tokenizer.encode(text, add_special_tokens=add_special_tokens)

    if isinstance(prompt, str):
        return encode(prompt)
    media, options = service.llm.core.media, prompt.get("mm_processor_kwargs")
    assert media is not None
    return media.expand(prompt["prompt"], prompt["multi_modal_data"], options, encode)[0]


def detokenize(service: Service, body: DetokenizeBody, _headers: Headers) -> Response:
    vocab_size = max(len(service.tokenizer), service.llm.core.planned.vocab_size)
    ids = checked_token_ids("tokens", body.tokens, vocab_size)
    return JsonReply({"prompt": service.tokenizer.decode(ids)})


ROUTES = [
    post("/tokenize", TokenizeBody, tokenize),
    post("/detokenize", DetokenizeBody, detokenize),
]
