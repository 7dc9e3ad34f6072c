"""The ASGI application: all routes over one service, and one shape for all errors."""

from __future__ import annotations

import re
from collections.abc import Mapping

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from stoker.errors import StokerError
from stoker.server.api import (
    cohere,
    control,
    decisions,
    label_scores,
    lora,
    ollama,
    openapi,
    page,
    pooling,
    sagemaker,
    status,
    tokens,
)
from stoker.server.api.anthropic import messages
from stoker.server.api.openai import chat, completions
from stoker.server.api.openai.responses import routes as responses
from stoker.server.api.scale_out import derender, fingerprint, render
from stoker.server.api.scale_out import generate as scale_out
from stoker.server.api.sglang import generate
from stoker.server.errors import HttpError, describe
from stoker.server.http.replies import JsonReply
from stoker.server.service import Service

_MODULES = (
    *(completions, chat, responses, messages, generate, pooling, label_scores, tokens),
    *(scale_out, render, derender, fingerprint),
    *(cohere, decisions, ollama, sagemaker, status, control, lora, openapi, page),
)
ROUTES = [route for module in _MODULES for route in module.ROUTES]
# The routes that need no weights.
_WEIGHTLESS = re.compile(
    r".*/((de)?render|render_fingerprint|count_tokens|input_tokens)|/v1/models.*"
    r"|/(tokenize|detokenize|tokenizer_info|health|ping|load|version|metrics|openapi\.json)"
)


def create_app(service: Service) -> Starlette:
    app = Starlette(
        routes=[x for x in ROUTES if not service.only_renders or _WEIGHTLESS.fullmatch(x.path)],
        # Only what reaches the handler for `Exception` is also logged, with its traceback.
        exception_handlers=dict.fromkeys(
            (HTTPException, ClientDisconnect, StokerError, Exception), _handle
        ),
    )
    app.router.redirect_slashes = False
    app.state.service = service
    return app


def error_reply(path: str, error: Exception, headers: Mapping[str, str] | None = None) -> Response:
    status_code, content = describe(error, path)
    return JsonReply(content, status_code, headers)


async def _handle(request: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=400)  # which nobody reads
    path = request.scope["path"]
    headers: Mapping[str, str] | None = error.headers if isinstance(error, HttpError) else None
    if isinstance(error, HTTPException):  # from the router
        headers = error.headers
        hint = f"; use {headers['Allow']}" if headers else ""
        error = HttpError(error.status_code, f"There is no route {request.method} {path}{hint}.")
    return error_reply(path, error, headers)
