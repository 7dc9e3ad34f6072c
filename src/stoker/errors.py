"""Errors that a user can cause. Each message is a sentence with the cause and, if any, the fix."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache


class StokerError(Exception):
    """The base of all errors. The command line prints the message alone, with no traceback."""


class StartError(StokerError, ValueError):
    """The settings, the model or the machine do not allow a start. It has one or more problems."""

    @property
    def problems(self) -> list[str]:
        return list(self.args)

    def __str__(self) -> str:
        if len(self.args) == 1:
            return str(self.args[0])
        return "\n- ".join([f"{len(self.args)} problems stop the start:", *self.args])


class Problems(list[str]):
    """Gathers all that is wrong, so that nobody has to start again to hear of the next thing."""

    @contextmanager
    def gathering(self) -> Iterator[None]:
        """A `StartError` ends the block, and the code after it goes on."""
        try:
            yield
        except StartError as error:
            self.extend(problem for problem in error.problems if problem not in self)

    def raise_if_any(self) -> None:
        if self:
            raise StartError(*self)


class RequestError(StokerError, ValueError):
    """One request is invalid. `param` names the field at fault, where there is one."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class ContextOverflow(RequestError):
    """A prompt leaves no room for an answer. Agents shorten their conversation on hearing it."""

    def __init__(self, message: str, num_tokens: int = 0, context: int = 0) -> None:
        super().__init__(message, "prompt")
        self.num_tokens = num_tokens  # of the prompt, or a lower bound if it was not read whole
        self.context = context


class TextTooLong(RequestError):
    """A text has too many bytes for its tokens even to be counted."""


class MediaRefused(RequestError):
    """A prompt has a picture, or another part, of a kind that the model does not take."""


class EngineError(StokerError, RuntimeError):
    """The engine could not finish a valid request, or has stopped."""


@lru_cache(maxsize=256)
def warn_once(text: str) -> None:
    """Logs a notice that request after request may give cause for."""
    logging.getLogger("stoker").warning("%s", text)


@contextmanager
def each_notice_once() -> Iterator[None]:
    """Drops repeated log lines, where several models or processes go through the same checks."""
    log = logging.getLogger("stoker")
    seen: dict[str, logging.LogRecord] = {}

    def is_new(record: logging.LogRecord) -> bool:
        return seen.setdefault(record.getMessage(), record) is record

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)
