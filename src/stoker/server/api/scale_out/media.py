"""Pictures and videos beside token ids. They travel as URLs, where vLLM may send tensors.

An item whose hash a reply has given out is kept as if that were its `uuid`, and may be left out.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from hashlib import sha256
from itertools import groupby
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from stoker.errors import RequestError
from stoker.llm.request import PreparedRequest
from stoker.server.api.common import Json
from stoker.server.context import RequestContext

if TYPE_CHECKING:
    from stoker.multimodal.parts import Name, Owner

_NO_TENSORS = (
    "features needs a URL or null in kwargs_data for each of mm_hashes, as stoker's /render writes "
    "it. No tensors, kwargs_refs or mm_metadata are read: send the files as content_parts."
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
    """The media of a rendered prompt, by kind. A hash counts only where there is no URL."""

    mm_hashes: dict[str, list[str]]
    mm_placeholders: dict[str, list[Place]] = {}
    kwargs_data: dict[str, list[str | None]] = {}
    kwargs_refs: Any = None  # these two are refused
    mm_metadata: Any = None


def media_of(
    features: Features | None, parts: list[ContentPart], owner: Owner
) -> dict[str, list[Any]]:
    """A prompt's `multi_modal_data`, in which the parts come last."""
    media: dict[str, list[Any]] = {}
    if features is not None:
        from stoker.multimodal.parts import NamedItem

        if features.kwargs_refs or features.mm_metadata:
            raise RequestError(_NO_TENSORS, "features")
        for kind, hashes in features.mm_hashes.items():
            urls = features.kwargs_data.get(kind) or [None] * len(hashes)
            # vLLM's tensors are in base64, which has no colon.
            if len(urls) != len(hashes) or not all(each is None or ":" in each for each in urls):
                raise RequestError(_NO_TENSORS, "features")
            pairs = zip(urls, hashes, strict=True)
            media[kind] = [url or NamedItem(None, _name(owner, kind, key)) for url, key in pairs]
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
    for kind, digest, tiles in _items(prepared):
        start, end = tiles[0].start, tiles[-1].end
        is_embed = [False] * (end - start)
        for tile in tiles:
            is_embed[tile.start - start : tile.end - start] = [True] * (tile.end - tile.start)
        mask = None if all(is_embed) else is_embed
        place = {"offset": start, "length": end - start, "is_embed": mask}
        places.setdefault(kind, []).append(place)
        hashes.setdefault(kind, []).append(digest)
    return {"mm_hashes": hashes, "mm_placeholders": places} if places else {}


def keep_by_hash(
    context: RequestContext,
    prepared: PreparedRequest,
    salt: str | None,
    options: Mapping[str, Any] | None,  # the request's `mm_processor_kwargs`
) -> None:
    """Lets the same tenant, with the same salt, name a prompt's items by their hashes."""
    if (vision := context.model.plan.vision) and not context.service.only_renders:
        for kind, digest, tiles in _items(prepared):
            name = _name((context.tenant, salt), kind, digest)
            vision.named.put(name, options or {}, tiles[0].segments)


def _name(owner: Owner, kind: str, digest: str) -> Name:
    """Of a kind of its own, so that no `uuid` can put other pixels under a hash."""
    from stoker.multimodal.parts import Name

    return Name(*owner, f"hashed {kind}", digest)


def _items(prepared: PreparedRequest) -> Iterator[tuple[str, str, list[Any]]]:
    """The kind, the hash and the placed tiles of each picture and video."""
    media: Any = prepared.requests[0].media
    for (kind, _), group in groupby(media, lambda tile: tile.item):
        tiles = list(group)
        yield kind, sha256(b"".join(each.key for each in tiles)).hexdigest(), tiles
