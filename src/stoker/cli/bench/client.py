"""Times one request to an OpenAI-compatible server.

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

Prompt = list[int] | str  # token ids, or text
_GREEDY = {"temperature": 0}

_TONES = ("friendly", "neutral", "hostile")
_URGENCIES = ("can wait", "soon", "at once")
_TONE, _QUESTION, _URGENCY = "What is the tone?", "Is it a question?", "How urgent is it?"
# A question of each kind, in both dialects.
DECISIONS_QUESTIONS = [
    {"type": "choice", "instructions": _TONE, "choices": [{"value": x} for x in _TONES]},
    {"type": "predicate", "instructions": _QUESTION},
    {"type": "score", "instructions": _URGENCY, "levels": [{"label": x} for x in _URGENCIES]},
]
SYSTEMONE_QUESTIONS = {
    "tone": {"type": "choice", "instructions": _TONE, "criteria": dict.fromkeys(_TONES)},
    "question": {"type": "noul", "instructions": _QUESTION},
    "urgency": {"type": "score", "instructions": _URGENCY, "criteria": _URGENCIES},
}
# For each route of decisions, the prompt's field and the questions.
_DECISIONS = {
    "/decisions": ("input", DECISIONS_QUESTIONS),
    "/systemone": ("state", SYSTEMONE_QUESTIONS),
}


@dataclass
class Recording:
    """The raw lines of one stream, each with the time at which it came."""

    sent_at: float
    lines: list[tuple[float, bytes]] = field(default_factory=list)
    failure: str | None = None
    is_decision: bool = False  # which is one JSON object, and no stream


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
        route: str | None = None,
    ) -> Recording:
        """By default, text is sent as a chat, and token ids for completion."""
        route = route or ("/chat/completions" if isinstance(prompt, str) else "/completions")
        payload = json.dumps({"model": model, **_body(route, prompt, output_tokens), **fields})
        recording = Recording(time.perf_counter(), is_decision=route in _DECISIONS)
        try:
            with self.open(route, payload) as response:
                recording.lines = [(time.perf_counter(), line) for line in response]
        except RequestFailed as failure:
            recording.failure = str(failure)
        return recording

    def count_tokens(self, model: str, text: str) -> int:
        try:
            body = json.dumps({"model": model, "prompt": text})
            with self.open("/tokenize", body, under="") as response:
                return int(json.loads(response.read())["count"])
        except (RequestFailed, ValueError, LookupError, TypeError) as failure:
            raise RequestFailed(
                f"Cannot count tokens by the server's /tokenize: {failure}."
            ) from None


def _body(route: str, prompt: Prompt, output_tokens: int) -> dict[str, Any]:
    if route in _DECISIONS:
        name, questions = _DECISIONS[route]
        return {name: prompt, "questions": questions}
    chat = {"messages": [{"role": "user", "content": prompt}]}
    return {
        **({"prompt": prompt} if route == "/completions" else chat),
        "max_tokens": output_tokens,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }


def read_reply(recording: Recording) -> Reply:
    """Parses a recording. Raises `RequestFailed` unless the stream is a whole reply."""
    if recording.failure is not None:
        raise RequestFailed(recording.failure)
    with reading_events():
        return _read_decision(recording) if recording.is_decision else _read_events(recording)


def _read_decision(recording: Recording) -> Reply:
    usage = json.loads(b"".join(line for _, line in recording.lines))["usage"]
    cached = (usage.get("input_tokens_details") or {}).get("cached_tokens") or 0
    arrival, _ = recording.lines[-1]
    return Reply(recording.sent_at, [arrival], int(usage["input_tokens"]), 0, int(cached))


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
