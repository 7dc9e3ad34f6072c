"""Expands a prompt's placeholders into the tokens of its images and videos."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from stoker.config.engine import EngineArgs
from stoker.contracts.runner import StepLimits
from stoker.errors import RequestError
from stoker.llm.metering import meter_tile
from stoker.multimodal.encoder import PlacedTile
from stoker.multimodal.parts import NamedItem, Owner, share_item, take_media
from stoker.multimodal.processors.base import Segment
from stoker.multimodal.reading import MediaReader
from stoker.multimodal.tiles import Tile
from stoker.multimodal.vision import Vision
from stoker.text.templates.control_tokens import NONE, VIDEO, ChatText
from stoker.text.templates.messages import Placeholder
from stoker.text.tokenizer import Tokenizer

Segments = Mapping[str, list[list[Segment]]]  # of each item of each kind
Starts = list[tuple[int, Tile]]  # each tile, with the position of its first token


class MediaPrompts:
    """Puts a request's pictures and videos into its prompt. Safe on any thread.

    An item's segments are spelled out and tokenised with the text around them, as in training:
    tokens may form across their ends. Each tile is spelled as one image token, and widened after.
    """

    def __init__(
        self, args: EngineArgs, vision: Vision, tokenizer: Tokenizer, limits: StepLimits
    ) -> None:
        self._vision, self._tokenizer, self._context = vision, tokenizer, limits.max_context
        self._reader = MediaReader(vision, args, limits.max_tile_tokens, meter_tile)
        self._brackets = vision.processor.video_brackets
        self._placeholder_ids = vision.processor.placeholders
        self._image_id = vision.processor.image_token_id

    def take(
        self, messages: object, owner: Owner | None = None
    ) -> tuple[object, dict[str, list[Any]]]:
        """The messages as a chat template takes them, and their `multi_modal_data`."""

        def placeholder(kind: str) -> Placeholder:
            if kind not in self._placeholder_ids:
                self._reader.check_count(kind, 1)
            return Placeholder(kind, self._placeholder(kind))

        return take_media(messages, placeholder, owner)

    def expand_and_keep(
        self,
        prompt: str | list[int],
        data: object,
        options: object,
        tokenize: Callable[[str], list[int]],
    ) -> tuple[list[int], list[Tile], dict[str, list[Any]]]:
        """As `expand`, with `multi_modal_data` that later prompts need not read again."""
        items = self._reader.items(data)
        items = {kind: [*map(share_item, listed)] for kind, listed in items.items()}
        ids, placed = self.expand(prompt, items, options, tokenize)
        for listed in items.values():  # a uuid has done its work
            listed[:] = (x.source if isinstance(x, NamedItem) else x for x in listed)
        return ids, [each.tile for each in placed], items

    def bracketed(self, kind: str) -> str:
        """What the model's own chat template writes for an item."""
        brackets = [*map(self._name, self._vision.processor.brackets)]
        return self._placeholder(kind).join(brackets or ["", ""])

    def expand(
        self,
        prompt: str | list[int],
        data: object,
        options: object,
        tokenize: Callable[[str], list[int]],
    ) -> tuple[list[int], list[PlacedTile]]:
        """The token ids with those of the media, and where each tile stands in them.

        Raises `RequestError`. Token ids may also come with their placeholders expanded: all, or
        those of the first images, as where a turn is added to an earlier prompt.
        """
        items = self._reader.items(data)
        if isinstance(prompt, str):
            chat = prompt if isinstance(prompt, ChatText) else ChatText(prompt, NONE)
            mark = chat.controls.mark
            marks = {mark(self._placeholder(kind)): kind for kind in self._placeholder_ids}
            if self._brackets:
                begin, end = map(self._name, self._brackets)
                marks = {mark(begin + self._placeholder("video") + end): "video", **marks}
            texts = re.split(f"({'|'.join(map(re.escape, marks))})", chat.marked)
            kinds = [marks[each] for each in texts[1::2]]
            self._check_placeholders(kinds, items)  # before anything is fetched
            segments = self._reader.read(items, options, self._context)
            in_order = _in_order(kinds, segments)
            texts[1::2] = (mark(self._spell(each)) for each in in_order)
            ids, starts = self._widen(tokenize(ChatText("".join(texts), chat.controls)), in_order)
        else:
            segments = self._reader.read(items, options, self._context)
            ids, starts = self._expand_ids(prompt, segments)
        placed = self._vision.place(starts)
        owners = {
            tile: (kind, number)
            for kind, listed in segments.items()
            for number, item in enumerate(listed)
            for tile in _tiles([item])
        }
        for each in placed:
            each.item = kind, number = owners[each.tile]
            each.segments = segments[kind][number]
        return ids, placed

    def _expand_ids(self, ids: list[int], segments: Segments) -> tuple[list[int], Starts]:
        tiles = [tile for each in segments.values() for tile in _tiles(each)]
        stand_ins = {tile.token_id for tile in tiles}
        count = sum(token in stand_ins for token in ids)
        if count == sum(tile.num_tokens for tile in tiles):
            return ids, self._find(ids, tiles)
        images = segments.get("image", [])
        for done in range(1, len(images)):
            early = _tiles(images[:done])
            later = len(images) - done if self._placeholder_ids["image"] in stand_ins else 0
            if count == sum(tile.num_tokens for tile in early) + later and "video" not in segments:
                found = self._find(ids, early)
                cut = found[-1][0] + early[-1].num_tokens
                tail, starts = self._replace(ids[cut:], {"image": images[done:]})
                return ids[:cut] + tail, found + [(cut + at, tile) for at, tile in starts]
        return self._replace(ids, segments)

    def _replace(self, ids: list[int], segments: Segments) -> tuple[list[int], Starts]:
        ids = self._without_brackets(ids)
        marks = {token: kind for kind, token in self._placeholder_ids.items()}
        kinds = [marks[token] for token in ids if token in marks]
        self._check_placeholders(kinds, segments)
        in_order = _in_order(kinds, segments)
        spelled = (self._tokenizer.encode(self._spell(each), False) for each in in_order)
        narrow = [new for token in ids for new in (next(spelled) if token in marks else [token])]
        return self._widen(narrow, in_order)

    def _without_brackets(self, ids: list[int]) -> list[int]:
        if not self._brackets:
            return ids
        whole = [self._brackets[0], self._placeholder_ids["video"], self._brackets[1]]
        starts = [
            at for at, token in enumerate(ids) if token == whole[0] and ids[at : at + 3] == whole
        ]
        gone = {*starts, *(at + 2 for at in starts)}
        return [token for at, token in enumerate(ids) if at not in gone]

    def _widen(self, narrow: list[int], in_order: list[list[Segment]]) -> tuple[list[int], Starts]:
        tiles = _tiles(in_order)
        if narrow.count(self._image_id) != len(tiles):
            raise RequestError(
                f"A prompt with images cannot have {self._name(self._image_id)} in its own text.",
                "prompt",
            )
        ids: list[int] = []
        placed: Starts = []
        for token in narrow:
            if token == self._image_id:
                tile = tiles[len(placed)]
                placed.append((len(ids), tile))
                ids += [tile.token_id] * tile.num_tokens
            else:
                ids.append(token)
        return ids, placed

    def _find(self, ids: list[int], tiles: Sequence[Tile]) -> Starts:
        placed, ends = [], dict.fromkeys((tile.token_id for tile in tiles), 0)
        for tile in tiles:
            token, count = tile.token_id, tile.num_tokens
            start = next((at for at in range(ends[token], len(ids)) if ids[at] == token), len(ids))
            if ids[start : start + count] != [token] * count:
                raise RequestError(
                    "The prompt's runs of image tokens do not fit its images: give one "
                    "placeholder for each image instead.",
                    "prompt",
                )
            placed.append((start, tile))
            ends[token] = start + count
        return sorted(placed, key=lambda each: each[0])

    def _check_placeholders(self, kinds: list[str], items: Mapping[str, Sequence[Any]]) -> None:
        for kind in self._placeholder_ids:
            if (found := kinds.count(kind)) != (given := len(items.get(kind, ()))):
                raise RequestError(
                    f"The prompt has {given} {kind}(s) but {found} of {self._placeholder(kind)}, "
                    "which must mark the place of each and occur nowhere else.",
                    "prompt",
                )

    def _spell(self, segments: Iterable[Segment]) -> str:
        tokens = (self._image_id if isinstance(each, Tile) else each for each in segments)
        return "".join(each if isinstance(each, str) else self._name(each) for each in tokens)

    def _placeholder(self, kind: str) -> str:
        token_id = self._placeholder_ids[kind]
        if kind == "video" and token_id not in self._tokenizer.added_tokens:
            return VIDEO
        return self._name(token_id)

    def _name(self, token_id: int) -> str:
        if (name := self._tokenizer.added_tokens.get(token_id)) is None:
            raise RequestError(
                f"The tokenizer lacks token {token_id}, which config.json names for images: "
                "start with the model's own tokenizer.",
                "prompt",
            )
        return name


def _in_order(kinds: Iterable[str], segments: Segments) -> list[list[Segment]]:
    waiting = {kind: iter(each) for kind, each in segments.items()}
    return [next(waiting[kind]) for kind in kinds]


def _tiles(items: Iterable[list[Segment]]) -> list[Tile]:
    return [segment for segments in items for segment in segments if isinstance(segment, Tile)]
