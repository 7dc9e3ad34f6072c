"""`stoker chat --url` and `stoker complete`: the model is that of a running server."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from typing import Any

from stoker.cli.chat.conversation import Conversation, Messages, Reply
from stoker.cli.connection import Connection, RequestFailed, read_event, reading_events
from stoker.cli.options import ChatArgs, CompleteArgs
from stoker.errors import RequestError

_DEFAULT_URL = "http://127.0.0.1:8000"
_PATIENCE_SECONDS = 3600  # a long prompt on a CPU, behind others, is silent for long


def talk_to_server(args: CompleteArgs) -> None:
    key = args.api_key or os.environ.get("OPENAI_API_KEY")
    server = Connection(args.url or _DEFAULT_URL, key, _PATIENCE_SECONDS)
    try:
        model = args.model_name or server.first_model()
    except RequestFailed as failure:
        fix = "" if args.url else " Give a server's --url, or `stoker chat` a model to start."
        raise RequestError(f"{failure}{fix}") from None
    fields = {"model": model, "stream": True, "stream_options": {"include_usage": True}}

    def speak(messages: Messages, reply: Reply) -> None:
        route, body = "/chat/completions", dict[str, Any](messages=messages)
        if not isinstance(args, ChatArgs):
            route, body = "/completions", {"prompt": messages[-1]["content"]}
        try:
            _show(_events(server, route, fields | args.sampling | body), reply)
        except RequestFailed as failure:
            raise RequestError(f"The request to {server.url} failed: {failure}.") from None

    system = args.system if isinstance(args, ChatArgs) else None
    Conversation(speak, system).run(f"Talking to {model} at {server.url}.", args.quick)


def _events(server: Connection, route: str, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A generator, so that an error in printing is not taken for one of the connection."""
    with server.open(route, json.dumps(body)) as response:
        yield from map(read_event, response)


def _show(events: Iterator[dict[str, Any]], reply: Reply) -> None:
    """Reasoning is shown between tags, and not sent back. A chunk is a token until usage comes."""
    is_thinking = False
    with reading_events():
        for event in events:
            for choice in event.get("choices") or ():
                delta = choice.get("delta") or {"content": choice.get("text")}
                if thought := delta.get("reasoning") or delta.get("reasoning_content"):
                    reply.show("<think>\n" * (not is_thinking) + thought, 1, is_kept=False)
                    is_thinking = True
                if is_thinking and (delta.get("content") or choice.get("finish_reason")):
                    reply.show("\n</think>\n", 0, is_kept=False)
                    is_thinking = False
                if text := delta.get("content"):
                    reply.show(text, 1)
                reply.finish_reason = choice.get("finish_reason") or reply.finish_reason
            reply.tokens = int((event.get("usage") or {}).get("completion_tokens") or reply.tokens)
    if reply.finish_reason in (None, "abort", "error"):
        raise RequestFailed("the reply ended early")
