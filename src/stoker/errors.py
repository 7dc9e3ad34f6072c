"""Errors that a user can cause. Each message is a sentence with the cause and, if any, the fix."""

from __future__ import annotations


class StokerError(Exception):
    """The command line prints the message alone, with no traceback."""


class StartError(StokerError, ValueError):
    """The settings, the model or the machine do not allow a start."""


class RequestError(StokerError, ValueError):
    """One request is invalid. `param` names the field at fault, where there is one."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class EngineError(StokerError, RuntimeError):
    """The engine could not finish a valid request, or has stopped."""
