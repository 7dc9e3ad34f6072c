"""Every failure as a status and a body in OpenAI's error shape."""

from __future__ import annotations

from typing import Any

from stoker.errors import EngineError, RequestError, StokerError

_TYPES = {
    404: "NotFoundError",
    405: "MethodNotAllowedError",
    500: "InternalServerError",
    503: "ServiceUnavailableError",
}


class SchemaError(RequestError):
    """The body is not JSON of the right shape. vLLM gives these a type of their own."""


class HttpError(StokerError):
    """A failure whose status is not 400."""

    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """The status and the body. The text of a bug of ours goes to the log, not to the client."""
    message, param = str(error), None
    if isinstance(error, HttpError):
        status, param = error.status, error.param
    elif isinstance(error, RequestError):
        status, param = 400, error.param
    else:
        status = 500
        if not isinstance(error, EngineError):
            message = "The server failed on this request; its log has the cause."
    kind = (
        "Bad Request" if isinstance(error, SchemaError) else _TYPES.get(status, "BadRequestError")
    )
    return status, {"error": {"message": message, "type": kind, "param": param, "code": status}}
