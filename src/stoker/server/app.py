"""The ASGI application: all routes over one service, and one shape for all errors."""

from __future__ import annotations

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from stoker.errors import StokerError
from stoker.llm.async_llm import AsyncLLM
from stoker.server.errors import HttpError, describe
from stoker.server.replies import JsonReply
from stoker.server.routes import chat, completions, status, tokens
from stoker.server.service import Service
from stoker.settings.server import ServerArgs


def create_app(llm: AsyncLLM, args: ServerArgs) -> Starlette:
    app = Starlette(
        routes=[route for each in (completions, chat, tokens, status) for route in each.ROUTES],
        # Only what reaches the handler for `Exception` is also logged, with its traceback.
        exception_handlers=dict.fromkeys((HTTPException, StokerError, Exception), _error_reply),
    )
    app.router.redirect_slashes = False
    app.state.service = Service(llm, args)
    return app


async def _error_reply(request: Request, error: Exception) -> Response:
    headers = None
    if isinstance(error, HTTPException):  # from the router
        headers = error.headers
        hint = f"; use {headers['Allow']}" if headers else ""
        message = f"There is no route {request.method} {request.scope['path']}{hint}."
        error = HttpError(error.status_code, message)
    status_code, content = describe(error)
    return JsonReply(content, status_code, headers)
