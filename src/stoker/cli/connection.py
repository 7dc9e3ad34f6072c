"""A blocking HTTP client of an OpenAI-compatible server, for `bench`, `chat` and `complete`."""

from __future__ import annotations

import http.client
import json
import re
import ssl
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from stoker.errors import StartError, StokerError


class RequestFailed(StokerError):
    """A failed request. Its message is a phrase, the same for all that failed alike."""


class Connection:
    """The routes under a server's /v1. Each request has a socket of its own."""

    def __init__(
        self,
        url: str,
        api_key: str | None,
        timeout: float,
        *,
        headers: Mapping[str, str] | None = None,
        insecure: bool = False,
    ) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            host, port = parts.hostname, parts.port
        except ValueError as error:
            raise StartError(f"--url is not a valid address: {error}.") from None
        if parts.scheme not in ("http", "https") or not host or parts.username or parts.query:
            raise StartError("--url must look like http://HOST:PORT or https://HOST/PATH.")
        self._connect = partial(http.client.HTTPConnection, host, port or 80, timeout=timeout)
        if parts.scheme == "https":
            context = ssl._create_unverified_context() if insecure else ssl.create_default_context()
            self._connect = partial(
                http.client.HTTPSConnection, host, port or 443, timeout=timeout, context=context
            )
        self._root = re.sub(r"(/v1(/chat)?(/completions)?)?/*$", "", parts.path, count=1)
        self.url = f"{parts.scheme}://{parts.netloc}{self._root}/v1"
        own = {"Content-Type": "application/json"}
        if api_key:
            own["Authorization"] = f"Bearer {api_key}"
        self._headers = own | {name.title(): value for name, value in (headers or {}).items()}
        if not all(text.isascii() and text.isprintable() for text in self._headers.values()):
            raise StartError("--api-key, and each header, must be one line of ASCII text.")

    def first_model(self) -> str:
        try:
            with self.open("/models") as response:
                return str(json.loads(response.read())["data"][0]["id"])
        except (ValueError, LookupError, TypeError):
            cause = "the answer lists no model"
        except RequestFailed as failure:
            cause = str(failure)
        raise RequestFailed(f"Cannot read {self.url}/models: {cause}.")

    @contextmanager
    def open(
        self, route: str, body: str | None = None, *, under: str = "/v1"
    ) -> Iterator[http.client.HTTPResponse]:
        path = self._root + under + route
        try:
            with closing(self._connect()) as link:
                link.request("POST" if body else "GET", path, body, self._headers)
                response = link.getresponse()
                if response.status != 200:
                    reason = _error_text(response.read(4096)) or response.reason
                    raise RequestFailed(f"HTTP {response.status}: {reason}")
                yield response
        except (OSError, http.client.HTTPException, UnicodeError) as error:
            raise RequestFailed(getattr(error, "strerror", None) or str(error)) from None


def read_event(line: bytes) -> dict[str, Any]:
    """What a line of a stream holds, which may be nothing. Raises if that is an error."""
    if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
        return {}
    event: dict[str, Any] = json.loads(line[5:])
    if event.get("error"):
        raise RequestFailed(f"error in the stream: {_error_text(line[5:])}")
    return event


@contextmanager
def reading_events() -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError):
        raise RequestFailed("the stream is not in OpenAI's format") from None


def _error_text(body: bytes) -> str:
    try:
        error = json.loads(body)["error"]
        text = str(error["message"] if isinstance(error, dict) else error)
    except (ValueError, LookupError, TypeError):
        text = body.decode(errors="replace")
    return " ".join(text.split())[:300].rstrip(".")
