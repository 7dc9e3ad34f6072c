"""Every failure as a status and a body in the error shape of its route."""

from __future__ import annotations

import logging
import reprlib
from collections.abc import Sequence
from typing import Any

from stoker.errors import ContextOverflow, EngineError, RequestError, StokerError
from stoker.llm.control.state import is_for_lack_of_weights

OLLAMA_PREFIX = "/api/"

_TYPES = {
    401: "AuthenticationError",
    403: "PermissionDeniedError",
    404: "NotFoundError",
    405: "MethodNotAllowedError",
    408: "RequestTimeoutError",
    500: "InternalServerError",
    503: "ServiceUnavailableError",
}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    500: "api_error",
    503: "api_error",
}
_COHERE_CHAT = ("/v2/chat", "/v2/chat/render")
_LONGEST_MESSAGE = 2000  # it may quote a name from the body, and that may be all of the body
_MAX_NOTICES = 256  # clients choose their words

_noticed: set[str] = set()


class SchemaError(RequestError):
    """The body is not JSON of the right shape. vLLM gives these a type of their own."""


class UnsupportedThreadError(RequestError):
    """A request to /v1/messages holds only the end of its conversation."""


class HttpError(StokerError):
    """A failure whose status is not 400."""

    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.headers = {"connection": "close"} if status == 408 else {}


class TryLater(HttpError):
    """A refusal before anything has run, so the client may retry here or elsewhere."""

    def __init__(self, message: str) -> None:
        super().__init__(503, message)
        self.headers["retry-after"] = "1"


def describe(error: Exception, path: str = "") -> tuple[int, dict[str, Any]]:
    """An error's status and body. The text of a bug of ours goes to the log, not to the client."""
    message, param = str(error), None
    if isinstance(error, HttpError):
        status, param = error.status, error.param
    elif isinstance(error, RequestError):
        status, param = 400, error.param
    elif isinstance(error, EngineError) and is_for_lack_of_weights(error):
        status = 503
    else:
        status = 500
        if not isinstance(error, EngineError):
            message = "The server failed on this request; its log has the cause."
    message, param = _shortened(message), param and _shortened(param)
    if path.startswith(OLLAMA_PREFIX):
        return status, {"error": message}
    if path.endswith(_COHERE_CHAT):
        return status, {"message": message}
    if "/v1/messages" in path:
        return status, {"type": "error", "error": _in_anthropics_terms(error, status, message)}
    kind = (
        "Bad Request" if isinstance(error, SchemaError) else _TYPES.get(status, "BadRequestError")
    )
    is_chat = path.endswith(("/v1/chat/completions", "/v1/responses"))
    code = "context_length_exceeded" if is_chat and isinstance(error, ContextOverflow) else status
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


def _in_anthropics_terms(error: Exception, status: int, message: str) -> dict[str, Any]:
    """An error in Anthropic's shape and words.

    Agents recover by themselves from those errors that they find in the very same form.
    """
    fields = {"type": _ANTHROPIC_TYPES.get(status, "invalid_request_error"), "message": message}
    match error:
        case TryLater():
            return fields | {"type": "overloaded_error"}
        case ContextOverflow(num_tokens=size, context=context):
            excess = f"prompt is too long: {size} tokens > {context - 1} maximum"
            return fields | {"message": f"{excess}. {message}"}
        case UnsupportedThreadError():
            return fields | {"details": {"error_code": "thread_unsupported_request"}}
    return fields


def notice(text: str) -> None:
    """Logs a warning once, since agents send the same fields with every request."""
    if text not in _noticed and len(_noticed) < _MAX_NOTICES:
        _noticed.add(text)
        last = " Further notices of requests are not logged." * (len(_noticed) == _MAX_NOTICES)
        logging.getLogger("stoker").warning("%s%s", text, last)


def quoted(name: str) -> str:
    return repr(name) if len(name) < 200 else reprlib.repr(name)


def listed(names: Sequence[str]) -> str:
    return ", ".join(map(quoted, names[:20])) + ", or another of /v1/models" * (len(names) > 20)


def _shortened(text: str) -> str:
    half = _LONGEST_MESSAGE // 2
    return text if len(text) <= _LONGEST_MESSAGE else f"{text[:half]}...{text[-half:]}"
