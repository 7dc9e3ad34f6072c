"""The pictures and videos of an input, and a text that comes in parts with them.

An item is read once, for its text. Its tokens then pass through the frame, the cut and the padding
like any others, and are found again when the input is prepared.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from stoker.errors import RequestError
from stoker.sampling_params import checked_text
from stoker.text.templates.messages import Placeholder, normalise_messages, texts_of

if TYPE_CHECKING:
    from stoker.llm.multimodal import MediaPrompts
    from stoker.multimodal.tiles import Tile

CONTENT = "content"  # the only key of a prompt in parts


class Media(NamedTuple):
    """Items that have been read."""

    items: Mapping[str, list[Any]]  # as `multi_modal_data`, of `SharedItem`s
    tiles: list[Tile]

    def check_whole(self, ids: Sequence[int]) -> None:
        stand_ins = {tile.token_id for tile in self.tiles}
        needed = sum(tile.num_tokens for tile in self.tiles)
        if sum(token in stand_ins for token in ids) < needed:
            raise RequestError(
                f"Truncation would cut into an input's images or videos, which take {needed} "
                "tokens; shorten its text, or send fewer or smaller ones.",
                "truncate_prompt_tokens",
            )


def together(several: Iterable[Media | None]) -> Media | None:
    """The media of an input, from those of its texts in their order."""
    items: dict[str, list[Any]] = {}
    tiles = []
    for media in filter(None, several):
        tiles += media.tiles
        for kind, listed in media.items.items():
            items.setdefault(kind, []).extend(listed)
    return Media(items, tiles) if tiles else None


class Content(str):
    """A text with its media's placeholders in front, for a template that reads no parts."""

    parts: list[dict[str, str]]  # for one that does, in the order in which they came

    def __new__(cls, parts: Sequence[str], placeholder: Callable[[str], str]) -> Content:
        kinds = [each.kind for each in parts if isinstance(each, Placeholder)]
        content = super().__new__(cls, "".join(map(placeholder, kinds)) + text_within(parts))
        content.parts = [
            {"type": x.kind} if isinstance(x, Placeholder) else {"type": "text", "text": x}
            for x in parts
        ]
        return content


def read_parts(
    content: object, name: str, media: MediaPrompts | None
) -> tuple[list[str], dict[str, list[Any]]]:
    """The texts and placeholders of what a chat's message may hold, and its `multi_modal_data`."""
    given = [{"role": "user", "content": content}]
    try:
        messages, data = media.take(given) if media else (given, {})
        [message] = normalise_messages(messages, keep_parts=True)
    except RequestError as error:
        raise RequestError(str(error).replace("messages[0]", name), name) from None
    return [checked_text(name, each) for each in texts_of(message)], data


def text_within(parts: Sequence[str]) -> str:
    return "\n".join(each for each in parts if not isinstance(each, Placeholder))


def shortened(parts: Sequence[str], length: int) -> list[str]:
    """All the placeholders, and the first so many characters of `text_within`."""
    kept: list[str] = []
    for part in parts:
        if isinstance(part, Placeholder):
            kept.append(part)
        elif length > 0:
            kept.append(part[:length])
            length -= len(part) + 1
    return kept
