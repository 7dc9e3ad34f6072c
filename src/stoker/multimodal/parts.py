"""Finds the pictures and videos of a prompt, in each of the ways that clients write them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from stoker.errors import RequestError
from stoker.sampling_params import invalid

Owner = tuple[int | None, str | None]  # a tenant and a cache salt, which have uuids of their own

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


class Name(NamedTuple):
    """A `uuid`, with all that it is unique within."""

    tenant: int | None
    salt: str | None
    kind: str
    uuid: str


@dataclass
class NamedItem:
    """A picture or a video with a `uuid`. With no source, it is the last that had that name."""

    source: object
    name: Name

    @property
    def is_left_out(self) -> bool:
        return _is_absent(self.source)


def take_media(
    messages: object, placeholder: Callable[[str], object], owner: Owner | None = None
) -> tuple[object, dict[str, list[Any]]]:
    """The messages with `placeholder(kind)` for each such part, and each kind's contents in order.

    Only with an `owner` do uuids count. Whatever else is wrong is left for others to find.
    """
    found: dict[str, list[Any]] = {}

    def take(kind: str, content: object, uuid: object) -> object:
        if owner is None and _is_absent(content):
            message = f"No {kind} is found by its uuid here: send the {kind} itself."
            raise RequestError(message, "messages")
        item = content if owner is None else _named(content, uuid, kind, owner)
        found.setdefault(kind, []).append(item)
        return placeholder(kind)

    return _replaced(messages, take), found


def share_media(messages: list[Any]) -> list[Any]:
    """The same conversation, of which any number of prompts read each item only once."""

    def share(kind: str, content: object, uuid: object) -> object:
        return {"type": kind, kind: SharedItem(content), "uuid": uuid}

    shared: list[Any] = _replaced(messages, share)
    return shared


def share_item(item: object) -> SharedItem | NamedItem:
    """The same for an item of `multi_modal_data`."""
    if isinstance(item, NamedItem):
        return NamedItem(share_item(item.source), item.name)
    return item if isinstance(item, SharedItem) else SharedItem(item)


def with_uuids(data: object, uuids: object, owner: Owner) -> dict[str, Any]:
    """A prompt's `multi_modal_data`, in which the items have their `multi_modal_uuids`."""
    if not isinstance(uuids, Mapping):
        raise invalid("multi_modal_uuids", "a map such as {'image': ['cat']}", uuids)
    if not isinstance(data, Mapping | None):
        raise invalid("multi_modal_data", "a map such as {'image': picture}", data)
    named = dict(data or {})
    for kind, given in uuids.items():
        if names := as_list(kind, given):
            items = as_list(kind, named.get(kind)) or [None] * len(names)
            if len(items) != len(names):
                raise invalid("multi_modal_uuids", f"a uuid or None for each {kind}", given)
            named[kind] = [_named(*each, kind, owner) for each in zip(items, names, strict=True)]
    return named


def as_list(kind: object, given: Any) -> list[Any]:
    """One item, or several. A video may itself be a list of frames, or a pair with its metadata."""
    if given is None:
        return []
    if not isinstance(given, list | tuple):
        return list(given) if getattr(given, "ndim", 0) == 4 + (kind == "video") else [given]
    if kind == "video" and given:
        is_frame = hasattr(given[0], "mode") and hasattr(given[0], "size")
        if is_frame or getattr(given[0], "ndim", 0) == 3 or isinstance(given[-1], Mapping):
            return [given]
    return list(given)


def _is_absent(source: object) -> bool:
    return (source.source if isinstance(source, SharedItem) else source) is None


def _named(source: object, uuid: object, kind: str, owner: Owner) -> object:
    if uuid is None or uuid == "":
        return source
    if not isinstance(uuid, str):
        raise invalid("uuid", "a string", uuid)
    return NamedItem(source, Name(*owner, kind, uuid))


def _replaced(messages: object, new_part: Callable[[str, object, object], object]) -> Any:
    """With `new_part(kind, content, uuid)` in the place of each picture and video."""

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
        if part.get("uuid") and isinstance(content, str | None):
            content = content or None  # typed clients must give a URL, and give an empty one
        elif content is None:
            problem = f"messages[{index}].content has a part of type {name!r} with no URL."
            raise RequestError(problem, "messages")
        return new_part(kind, content, part.get("uuid"))

    def swap_within(message: object, index: int) -> object:
        if isinstance(message, Mapping) and isinstance(message.get("content"), list | tuple):
            return {**message, "content": [swap(part, index) for part in message["content"]]}
        return message

    if isinstance(messages, list | tuple):
        messages = [swap_within(message, index) for index, message in enumerate(messages)]
    return messages
