"""POST /tokenize and /detokenize, and GET /tokenizer_info"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from stoker.config.server import ServerArgs
from stoker.errors import RequestError
from stoker.llm.request import ChatPrompt
from stoker.sampling_params import checked_token_ids
from stoker.server.api.common.counting import MAX_TEXT_BYTES, check_count
from stoker.server.api.common.transcript import holds_media
from stoker.server.api.openai.chat import ChatOptions
from stoker.server.context import RequestContext
from stoker.server.endpoint import model_in_query, post, service_of
from stoker.server.errors import HttpError
from stoker.server.http.body import Body
from stoker.server.http.replies import JsonReply

MAX_TOKENS = 2**20


class TokenizeBody(ChatOptions, kw_only=True):
    """The body of /tokenize: a prompt, or a chat."""

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {}

    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None
    add_special_tokens: bool | None = None  # by default, true for a prompt and false for messages
    return_token_strs: bool = False

    @property
    def has_media(self) -> bool:
        return holds_media(self.messages)


class DetokenizeBody(Body, kw_only=True):
    """The body of /detokenize."""

    tokens: Annotated[list[int], msgspec.Meta(max_length=MAX_TOKENS)]


def tokenize(context: RequestContext, body: TokenizeBody) -> Response:
    prompt: str | ChatPrompt
    if body.prompt is not None and body.messages is None:
        prompt = body.prompt
    elif body.prompt is None and body.messages is not None:
        prompt = body.to_chat(context, body.messages)
    else:
        raise RequestError("Exactly one of prompt and messages is required.", "prompt")
    special = body.messages is None if body.add_special_tokens is None else body.add_special_tokens
    ids = context.tokenize(prompt, add_special_tokens=special, max_bytes=MAX_TEXT_BYTES)
    check_count(context, len(ids))
    spellings = (
        context.model.tokenizer.convert_ids_to_tokens(ids) if body.return_token_strs else None
    )
    return JsonReply(
        {
            "count": len(ids),
            "max_model_len": context.model.info.max_model_len,
            "tokens": ids,
            "token_strs": spellings,
        }
    )


def detokenize(context: RequestContext, body: DetokenizeBody) -> Response:
    context.model.tokenizer.require("Calls of /detokenize", "tokens")
    vocab_size = max(len(context.model.tokenizer), context.model.info.vocab_size)
    ids = checked_token_ids("tokens", body.tokens, vocab_size)
    check_count(context, len(ids))
    return JsonReply({"prompt": context.model.tokenizer.decode(ids)})


async def tokenizer_info(request: Request) -> Response:
    """Fields of a `tokenizer_config.json`, for the tokenizer as it is served."""
    args = service_of(request).args
    if not (isinstance(args, ServerArgs) and args.enable_tokenizer_info_endpoint):
        raise HttpError(404, "The route /tokenizer_info needs --enable-tokenizer-info-endpoint.")
    async with model_in_query(request) as served:
        tokenizer = served.model.tokenizer
        tokenizer.require("Calls of /tokenizer_info")
        return JsonReply(
            {
                "tokenizer_class": "PreTrainedTokenizerFast",  # which reads any tokenizer.json
                "name_or_path": served.card.args.tokenizer or served.card.args.model,
                "model_max_length": served.card.max_model_len,
                "added_tokens_decoder": tokenizer.added_tokens,
                "chat_template": tokenizer.chat_template,
                **tokenizer.special_tokens_map,
            }
        )


ROUTES = [
    Route("/tokenizer_info", tokenizer_info),
    post("/tokenize", TokenizeBody, tokenize),
    post("/detokenize", DetokenizeBody, detokenize),
]
