"""Finds the pictures and videos in a conversation, in each of the ways that clients write them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from stoker.errors import RequestError

# A part's type: its kind, and the keys under which it may have its content.
_TYPES = {
    "image_url": ("image", ("image_url",)),
    "input_image": ("image", ("image_url",)),
    "image_pil": ("image", ("image_pil",)),
    "image": ("image", ("image", "url", "path")),
    "video_url": ("video", ("video_url",)),
    "video": ("video", ("video", "url", "path")),
}


@dataclass
class SharedItem:
    """A picture or a video in several prompts. The first to be prepared reads it for all."""

    source: object
    segments: list[Any] | None = None


def take_media(
    messages: object, placeholder: Callable[[str], object]
) -> tuple[object, dict[str, list[Any]]]:
    """The messages with `placeholder(kind)` for each such part, and each kind's contents in order.

    Whatever else is wrong with the messages is left for others to find.
    """
    found: dict[str, list[Any]] = {}

    def take(kind: str, content: object) -> object:
        found.setdefault(kind, []).append(content)
        return placeholder(kind)

    return _replaced(messages, take), found


def share_media(messages: list[Any]) -> list[Any]:
    """The same conversation, of which any number of prompts read each item only once."""
    shared: list[Any] = _replaced(messages, lambda kind, x: {"type": kind, kind: SharedItem(x)})
    return shared


def _replaced(messages: object, new_part: Callable[[str, object], object]) -> Any:
    """With `new_part(kind, content)` in the place of each picture and video."""

    def swap(part: object, index: int) -> object:
        if not isinstance(part, Mapping):
            return part
        name = part.get("type") or next((key for key in _TYPES if key in part), None)
        if not isinstance(name, str) or name not in _TYPES:
            return part
        kind, keys = _TYPES[name]
        content = next((part[key] for key in keys if part.get(key) is not None), None)
        if isinstance(content, Mapping):
            content = content.get("url")
        if content is None:
            problem = f"messages[{index}].content has a part of type {name!r} with no URL."
            hint = " Nothing is kept by its uuid: send it again." if part.get("uuid") else ""
            raise RequestError(problem + hint, "messages")
        return new_part(kind, content)

    def swap_within(message: object, index: int) -> object:
        if isinstance(message, Mapping) and isinstance(message.get("content"), list | tuple):
            return {**message, "content": [swap(part, index) for part in message["content"]]}
        return message

    if isinstance(messages, list | tuple):
        messages = [swap_within(message, index) for index, message in enumerate(messages)]
    return messages
