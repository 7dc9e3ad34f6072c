"""Times one streamed request to an OpenAI-compatible server.

The client often shares its cores with the server, so it only notes when each line arrives, and
parses the lines once the whole load is over.
"""

from __future__ import annotations

import http.client
import json
import re
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from stoker.errors import StartError, StokerError

Prompt = list[int] | str  # token ids for the completions route, or words for the chat route


class RequestFailed(StokerError):
    """A failed request. Its message is a phrase, the same for all that failed alike."""


@dataclass
class Recording:
    """The raw lines of one stream, each with the time at which it came."""

    sent_at: float
    lines: list[tuple[float, bytes]] = field(default_factory=list)
    failure: str | None = None


@dataclass(frozen=True)
class Reply:
    """The timings of a whole reply, and the server's own token counts from `usage`."""

    sent_at: float
    arrivals: list[float]  # of each piece of the reply
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int


class Client:
    """A blocking HTTP client of an OpenAI-compatible server."""

    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            self._host, self._port = parts.hostname or "", parts.port
        except ValueError as error:
            raise StartError(f"--url is not a valid address: {error}.") from None
        if parts.scheme not in ("http", "https") or not self._host or parts.username or parts.query:
            raise StartError("--url must look like http://HOST:PORT or https://HOST/PATH.")
        self._secure = parts.scheme == "https"
        self._root = re.sub(r"(/v1(/chat)?(/completions)?)?/*$", "", parts.path, count=1) + "/v1"
        self.url = f"{parts.scheme}://{parts.netloc}{self._root}"
        self._timeout = timeout
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            if not (api_key.isascii() and api_key.isprintable()):
                raise StartError("--api-key must be one line of ASCII text.")
            self._headers["Authorization"] = f"Bearer {api_key}"

    def first_model(self) -> str:
        with self._open("/models") as response:
            body = response.read()
        try:
            return str(json.loads(body)["data"][0]["id"])
        except (ValueError, LookupError, TypeError):
            raise RequestFailed("the answer lists no model") from None

    def record(self, model: str, prompt: Prompt, output_tokens: int) -> Recording:
        body = {
            "model": model,
            "max_tokens": output_tokens,
            "ignore_eos": True,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if isinstance(prompt, str):
            route, body["messages"] = "/chat/completions", [{"role": "user", "content": prompt}]
        else:
            route, body["prompt"] = "/completions", prompt
        payload = json.dumps(body)
        recording = Recording(time.perf_counter())
        try:
            with self._open(route, payload) as response:
                recording.lines = [(time.perf_counter(), line) for line in response]
        except RequestFailed as failure:
            recording.failure = str(failure)
        return recording

    @contextmanager
    def _open(self, route: str, body: str | None = None) -> Iterator[http.client.HTTPResponse]:
        connect = http.client.HTTPSConnection if self._secure else http.client.HTTPConnection
        port = self._port or connect.default_port
        try:
            with closing(connect(self._host, port, timeout=self._timeout)) as link:
                link.request("POST" if body else "GET", self._root + route, body, self._headers)
                response = link.getresponse()
                if response.status != 200:
                    reason = _error_text(response.read(4096)) or response.reason
                    raise RequestFailed(f"HTTP {response.status}: {reason}")
                yield response
        except (OSError, http.client.HTTPException, UnicodeError) as error:
            raise RequestFailed(getattr(error, "strerror", None) or str(error)) from None


def read_reply(recording: Recording) -> Reply:
    """Parses a recording. Raises `RequestFailed` unless the stream is a whole reply."""
    if recording.failure is not None:
        raise RequestFailed(recording.failure)
    try:
        return _read_events(recording)
    except (ValueError, LookupError, TypeError, AttributeError):
        raise RequestFailed("the stream is not in OpenAI's format") from None


def _read_events(recording: Recording) -> Reply:
    arrivals: list[float] = []
    usage: dict[str, Any] = {}
    finish_reason = None
    for arrival, line in recording.lines:
        if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
            continue
        event = json.loads(line[5:])
        if event.get("error"):
            raise RequestFailed(f"error in the stream: {_error_text(line[5:])}")
        usage = event.get("usage") or usage
        for choice in event.get("choices") or ():
            finish_reason = choice.get("finish_reason") or finish_reason
            if _holds_tokens(choice) or (finish_reason and not arrivals):
                arrivals.append(arrival)
    if finish_reason is None:
        raise RequestFailed("the answer was not a stream, or ended early")
    if finish_reason in ("abort", "error"):
        raise RequestFailed(f"the reply finished with {finish_reason!r}")
    if not usage.get("completion_tokens"):
        raise RequestFailed("the stream has no token counts in `usage`")
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    prompt_tokens, output_tokens = int(usage["prompt_tokens"]), int(usage["completion_tokens"])
    # Some servers close a stream with one more piece, which holds no token.
    arrivals = arrivals[:output_tokens]
    return Reply(recording.sent_at, arrivals, prompt_tokens, output_tokens, int(cached))


def _holds_tokens(choice: dict[str, Any]) -> bool:
    """Whether a chunk has output. A chat stream opens with the role alone, before any."""
    delta = choice.get("delta")
    return delta is None or any(value for key, value in delta.items() if key != "role")


def _error_text(body: bytes) -> str:
    try:
        error = json.loads(body)["error"]
        text = str(error["message"] if isinstance(error, dict) else error)
    except (ValueError, LookupError, TypeError):
        text = body.decode(errors="replace")
    return " ".join(text.split())[:300].rstrip(".")
