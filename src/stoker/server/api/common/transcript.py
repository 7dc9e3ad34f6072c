"""A conversation while it is read from items or blocks. Each error names its place in the body."""

from __future__ import annotations

import base64
from collections.abc import Callable, Collection
from typing import Any

from stoker.errors import RequestError
from stoker.server.api.common import Json
from stoker.server.api.common.tools import ToolSet
from stoker.server.context import RequestContext
from stoker.text.parsers.json_calls import dumps

_MEDIA_PARTS = ("image_url", "input_image", "image", "video_url", "video")
_MEDIA_TYPES = (*_MEDIA_PARTS, "image_pil", "computer_screenshot", "image_generation_call")


class Transcript:
    """Chat messages, added one for each item or block. `merge_turns` makes whole turns of them."""

    def __init__(self, context: RequestContext, param: str) -> None:
        self.messages: list[Json] = []
        self.toolset = ToolSet()
        self.effort: str | None = None  # where the conversation itself sets one
        self._param = param
        self._info = context.model.info

    def say(self, role: str, content: object) -> None:
        self.messages.append({"role": role, "content": content})

    def think(self, text: str) -> None:
        if text:
            self.messages.append({"role": "assistant", "content": "", "reasoning": text})

    def call(self, key: str, name: str, arguments: object, where: str) -> None:
        """Add a call. `arguments` are an object, or its text, which may have been cut short."""
        is_text = isinstance(arguments, str) and arguments.lstrip()[:1] in ("", "{")
        if not is_text and not isinstance(arguments, dict):
            raise self.error(where, "has arguments that are no JSON object")
        call = {"id": key, "type": "function", "function": {"name": name, "arguments": arguments}}
        self.messages.append({"role": "assistant", "content": "", "tool_calls": [call]})

    def result(self, key: str, content: object) -> None:
        self.messages.append({"role": "tool", "tool_call_id": key, "content": content})

    def content(self, given: object, where: str, read: Callable[[Any, str], list[Any]]) -> Any:
        """Text as it is, or the parts that `read` makes of each of a list."""
        if isinstance(given, str):
            return given
        if not isinstance(given, list):
            raise self.error(where, "must be a string or a list")
        return [part for i, each in enumerate(given) for part in read(each, f"{where}[{i}]")] or ""

    def part(self, given: object, where: str) -> Any:
        """One of the parts that chat completions have, which clients send on every API."""
        match given:
            case (
                str(text)
                | {"type": "text" | "input_text" | "output_text", "text": str(text)}
                | {"type": "refusal", "refusal": str(text)}
            ):
                return text_part(text)
            case {"type": kind} if kind in _MEDIA_PARTS:
                if self._info.takes_media:
                    return given
                problem = f"{where} is an image or a video, and this model takes only text."
                raise RequestError(problem + self._info.media_notice, self._param)
        raise self.unreadable(given, where)

    def picture(self, url: str, where: str) -> Any:
        return self.part({"type": "image_url", "image_url": {"url": url}}, where)

    def unreadable(self, given: object, where: str) -> RequestError:
        if not isinstance(given, dict) or given.get("type") is None:
            return self.error(where, "is incomplete, or has no type")
        return self.error(where, f"is an incomplete or unsupported {given['type']!r:.60}")

    def error(self, where: str, problem: str) -> RequestError:
        return RequestError(f"{where} {problem}.", self._param)


def holds_media(value: object) -> bool:
    """Whether there is an image or a video in a message, item or block of any dialect."""
    if isinstance(value, dict):
        # A part may leave out its type, and is then known by its key.
        if value.get("type") in _MEDIA_TYPES or not value.keys().isdisjoint(_MEDIA_TYPES):
            return True
        return any(map(holds_media, value.values()))
    return isinstance(value, list) and any(map(holds_media, value))


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def heading(**fields: object) -> list[Json]:
    """A part with a line for each field that is given, to stand before a document."""
    lines = [f"{name.capitalize()}: {value}" for name, value in fields.items() if value]
    return [text_part("\n".join(lines))] if lines else []


def file_parts(file: Json, where: str, param: str) -> list[Json]:
    """The parts of a text file that OpenAI's APIs carry in `file_data`, as base64 or a data URL."""
    try:
        data = base64.b64decode(file["file_data"].rpartition(",")[2], validate=True)
        if not data.startswith(b"%PDF") and b"\0" not in data:
            return [*heading(file=file.get("filename")), text_part(data.decode("utf-8-sig"))]
    except (KeyError, AttributeError, ValueError):
        pass
    problem = "is a file that cannot be read here; send its text, or file_data that is UTF-8 text"
    raise RequestError(f"{where} {problem}.", param)


def fields_of(given: Json, without: Collection[str] = ()) -> Json:
    return {key: value for key, value in given.items() if value is not None and key not in without}


def as_text(value: object, without: Collection[str] = ()) -> str:
    """The record of a tool that ran elsewhere, as JSON, but for those keys at any depth."""

    def shown(node: object) -> object:
        if isinstance(node, dict):
            return {key: shown(each) for key, each in fields_of(node, without).items()}
        return list(map(shown, node)) if isinstance(node, list) else node

    return value if isinstance(value, str) else dumps(shown(value))
