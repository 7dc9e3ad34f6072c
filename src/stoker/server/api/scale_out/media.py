"""Pictures and videos beside token ids. They travel as URLs, where vLLM may send tensors."""

from __future__ import annotations

from hashlib import sha256
from itertools import groupby
from typing import Any, Literal

import msgspec

from stoker.errors import RequestError
from stoker.llm.request import PreparedRequest
from stoker.server.api.common import Json

_NO_TENSORS = (
    "features needs a URL in kwargs_data for each of mm_hashes, as stoker's /render writes it. No "
    "tensors are read, and no picture is found by its hash: send the files as content_parts."
)


class ContentPart(msgspec.Struct):
    """A picture or a video, for the prompt's next placeholder of its kind."""

    type: Literal["image_url", "video_url"]
    url: str


class Place(msgspec.Struct):
    """Where an item's tokens lie in a prompt."""

    offset: int
    length: int


class Features(msgspec.Struct):
    """The media of a rendered prompt, by kind. The hashes are only counted, and never trusted."""

    mm_hashes: dict[str, list[str]]
    mm_placeholders: dict[str, list[Place]] = {}
    kwargs_data: dict[str, list[str | None]] = {}


def media_of(features: Features | None, parts: list[ContentPart]) -> dict[str, list[Any]]:
    """A prompt's `multi_modal_data`, in which the parts come last."""
    media: dict[str, list[Any]] = {}
    if features is not None:
        for kind, hashes in features.mm_hashes.items():
            media[kind] = urls = [*features.kwargs_data.get(kind, ())]
            # vLLM's tensors are in base64, which has no colon.
            if len(urls) != len(hashes) or not all(each and ":" in each for each in urls):
                raise RequestError(_NO_TENSORS, "features")
    for part in parts:
        media.setdefault(part.type.removesuffix("_url"), []).append(part.url)
    return {kind: urls for kind, urls in media.items() if urls}


def check_places(features: Features, prepared: PreparedRequest) -> None:
    """Refuses items that have landed elsewhere than their features say."""
    found = places_of(prepared).get("mm_placeholders", {})
    for kind, given in features.mm_placeholders.items():
        if given != msgspec.convert(found.get(kind, [])[: len(given)], list[Place]):
            raise RequestError(
                "The mm_placeholders of features do not fit the prompt: their items must come "
                "before any of content_parts, and be rendered with this server's settings.",
                "features",
            )


def places_of(prepared: PreparedRequest) -> Json:
    """`mm_hashes` and `mm_placeholders`: each item, from its first tile to its last."""
    hashes: Json = {}
    places: Json = {}
    media: Any = prepared.requests[0].media
    for (kind, _), group in groupby(media, lambda tile: tile.item):
        tiles = list(group)
        start, end = tiles[0].start, tiles[-1].end
        is_embed = [False] * (end - start)
        for tile in tiles:
            is_embed[tile.start - start : tile.end - start] = [True] * (tile.end - tile.start)
        mask = None if all(is_embed) else is_embed
        place = {"offset": start, "length": end - start, "is_embed": mask}
        places.setdefault(kind, []).append(place)
        hashes.setdefault(kind, []).append(sha256(b"".join(x.key for x in tiles)).hexdigest())
    return {"mm_hashes": hashes, "mm_placeholders": places} if places else {}
