"""Every failure as a status and a body in the error shape of its route."""

from __future__ import annotations

import reprlib
from typing import Any

from stoker.errors import EngineError, RequestError, StokerError
from stoker.llm.control.state import is_for_lack_of_weights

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
_LONGEST_MESSAGE = 2000  # it may quote a name from the body, and that may be all of the body


class SchemaError(RequestError):
    """The body is not JSON of the right shape. vLLM gives these a type of their own."""


class HttpError(StokerError):
    """A failure whose status is not 400."""

    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.headers = {"connection": "close"} if status == 408 else {}


class TryLater(HttpError):
    """Nothing has run, so the client may send the same again, here or to another server."""

    def __init__(self, message: str) -> None:
        super().__init__(503, message)
        self.headers["retry-after"] = "1"


def describe(error: Exception, path: str = "") -> tuple[int, dict[str, Any]]:
    """The status and the body. The text of a bug of ours goes to the log, not to the client."""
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
    if "/v1/messages" in path:
        kind = _ANTHROPIC_TYPES.get(status, "invalid_request_error")
        kind = "overloaded_error" if isinstance(error, TryLater) else kind
        return status, {"type": "error", "error": {"type": kind, "message": message}}
    kind = (
        "Bad Request" if isinstance(error, SchemaError) else _TYPES.get(status, "BadRequestError")
    )
    return status, {"error": {"message": message, "type": kind, "param": param, "code": status}}


def quoted(name: str) -> str:
    return repr(name) if len(name) < 200 else reprlib.repr(name)


def _shortened(text: str) -> str:
    half = _LONGEST_MESSAGE // 2
    return text if len(text) <= _LONGEST_MESSAGE else f"{text[:half]}...{text[-half:]}"
