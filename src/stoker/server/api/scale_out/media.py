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


class Features(msgspec.Struct):
    """The media of a rendered prompt, by kind. The hashes are only counted, and never trusted."""

    mm_hashes: dict[str, list[str]]
    kwargs_data: dict[str, list[str | None]] = {}


def media_of(parts: list[ContentPart], features: Features | None) -> dict[str, list[Any]]:
    """A prompt's `multi_modal_data`."""
    if features is None:
        media: dict[str, list[Any]] = {}
        for part in parts:
            media.setdefault(part.type.removesuffix("_url"), []).append(part.url)
        return media
    if parts:
        raise RequestError("Give features or content_parts, not both.", "features")
    for kind, hashes in features.mm_hashes.items():
        given = features.kwargs_data.get(kind, [])
        # vLLM's tensors are in base64, which has no colon.
        if len(given) != len(hashes) or not all(each and ":" in each for each in given):
            raise RequestError(_NO_TENSORS, "features")
    return {kind: urls for kind, urls in features.kwargs_data.items() if urls}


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
