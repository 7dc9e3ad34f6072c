"""Counting tokens for their own sake, which no context bounds."""

from __future__ import annotations

from stoker.errors import RequestError
from stoker.llm.request import ChatPrompt
from stoker.server.api.common import Json
from stoker.server.context import RequestContext

MAX_TEXT_BYTES = 2**22  # tokenising takes a hundred times the text's memory


def count_tokens(context: RequestContext, chat: ChatPrompt) -> int:
    return len(context.tokenize(chat, add_special_tokens=False, max_bytes=MAX_TEXT_BYTES))


def countable(context: RequestContext, messages: list[Json]) -> list[Json]:
    """The messages, ready to be counted many times: each picture is fetched and decoded once."""
    if not context.model.info.takes_media:
        return messages
    from stoker.multimodal.parts import share_media

    return share_media(messages)


def check_count(context: RequestContext, count: int) -> int:
    """For the routes that only convert or count tokens."""
    if 0 < (most := context.args.max_tokenize_tokens) < count:
        message = f"The input has {count} tokens, and --max-tokenize-tokens allows {most}."
        raise RequestError(message, "input_tokens")
    return count
