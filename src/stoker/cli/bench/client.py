"""Times one streamed request to an OpenAI-compatible server.

The client often shares its cores with the server, so it only notes when each line arrives, and
parses the lines once the whole load is over.
"""

from __future__ import annotations

import json
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from stoker.cli.connection import Connection, RequestFailed, read_event, reading_events

Prompt = list[int] | str  # token ids for the completions route, or words for the chat route
_GREEDY = {"temperature": 0}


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


class Client(Connection):
    """Records replies of a given length."""

    def record(
        self,
        model: str,
        prompt: Prompt,
        output_tokens: int,
        fields: Mapping[str, Any] = _GREEDY,
    ) -> Recording:
        body = {
            "model": model,
            "max_tokens": output_tokens,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
            **fields,
        }
        if isinstance(prompt, str):
            route, body["messages"] = "/chat/completions", [{"role": "user", "content": prompt}]
        else:
            route, body["prompt"] = "/completions", prompt
        payload = json.dumps(body)
        recording = Recording(time.perf_counter())
        try:
            with self.open(route, payload) as response:
                recording.lines = [(time.perf_counter(), line) for line in response]
        except RequestFailed as failure:
            recording.failure = str(failure)
        return recording


def read_reply(recording: Recording) -> Reply:
    """Parses a recording. Raises `RequestFailed` unless the stream is a whole reply."""
    if recording.failure is not None:
        raise RequestFailed(recording.failure)
    with reading_events():
        return _read_events(recording)


def _read_events(recording: Recording) -> Reply:
    arrivals: list[float] = []
    usage: dict[str, Any] = {}
    finish_reason = None
    for arrival, line in recording.lines:
        event = read_event(line)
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
