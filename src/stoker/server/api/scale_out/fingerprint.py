"""GET /inference/v1/render_fingerprint, by which a router sees that two servers render alike."""

from __future__ import annotations

import asyncio
from hashlib import sha256

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from stoker import __version__
from stoker.llm.grammars import named_reasoning_parser
from stoker.server.endpoint import model_in_query, service_of
from stoker.server.errors import HttpError
from stoker.server.http.replies import JsonReply

# The engine's flags that change a prompt's tokens, or how a reply is parsed.
_FLAGS = (
    *("default_chat_template_kwargs", "trust_request_special_tokens", "tool_call_parser"),
    *("hf_overrides", "language_model_only", "mm_processor_kwargs", "max_video_frames"),
)


async def fingerprint(request: Request) -> Response:
    async with model_in_query(request) as served:
        tokenizer, args = served.model.tokenizer, served.card.args
        if tokenizer.is_absent:
            raise HttpError(501, "A server with no tokenizer renders nothing, so it has none.")
        flags = {name: getattr(args, name) for name in _FLAGS} | {
            "chat_template": tokenizer.chat_template,
            "reasoning_parser": named_reasoning_parser(args),
            "reasoning_effort_map": service_of(request).args.reasoning_effort_map,
        }
        manifest = {"tokenizer": await asyncio.to_thread(lambda: tokenizer.digest), "flags": flags}
    digest = sha256(msgspec.json.encode(manifest, order="sorted")).hexdigest()
    whole = f"rf1:{digest}:stoker/{__version__}"
    return JsonReply({"render_fingerprint": whole, "manifest": manifest})


ROUTES = [Route("/inference/v1/render_fingerprint", fingerprint)]
