"""From a prompt's `multi_modal_data` to the segments that take its placeholders' places."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from stoker.config.engine import EngineArgs
from stoker.errors import ContextOverflow, RequestError, StartError
from stoker.multimodal.limits import BadMedia
from stoker.multimodal.parts import Name, NamedItem, SharedItem, as_list
from stoker.multimodal.pictures import read_picture
from stoker.multimodal.processors.base import Processor, Segment
from stoker.multimodal.sources import FRAME_LIST, read_frame_list, read_source
from stoker.multimodal.tiles import Tile
from stoker.multimodal.video import read_video
from stoker.multimodal.vision import Vision
from stoker.sampling_params import invalid

# A photo at its full size takes hundreds of megabytes. Videos, which take long, wait apart.
DECODING_THREADS = 4


class MediaReader:
    """Fetches, decodes and processes a request's pictures and videos.

    It is safe on any thread. It may wait for the network, so keep it off an event loop.
    """

    def __init__(
        self, vision: Vision, args: EngineArgs, max_tile_tokens: int, meter: Callable[[int], None]
    ) -> None:
        """`meter` gets the number of tokens of each tile that is read. It may raise."""
        self._vision, self._meter = vision, meter
        vision.processor.max_tile_tokens = max_tile_tokens
        self._counts, self._options = args.limit_mm_per_prompt, args.mm_processor_kwargs
        kinds = vision.processor.placeholders
        self._decoding = {kind: threading.Semaphore(DECODING_THREADS) for kind in kinds}

    def _processor(self, options: object) -> Processor:
        """The processor for a request's own `mm_processor_kwargs`."""
        usual = self._vision.processor
        if not isinstance(options, Mapping | None):
            raise invalid("mm_processor_kwargs", "a map", options)
        if not options:
            return usual
        try:
            own = self._vision.maker.make(self._options, options)
        except StartError as error:
            raise RequestError(str(error), "mm_processor_kwargs") from None
        if own.max_patches > usual.max_patches:
            raise RequestError(
                "mm_processor_kwargs asks for more tokens for an image than the start has planned "
                f"for, {self._vision.tile_tokens}: give it to --mm-processor-kwargs.",
                "mm_processor_kwargs",
            )
        own.max_tile_tokens = usual.max_tile_tokens
        return own

    def items(self, data: object) -> dict[str, list[Any]]:
        """The prompt's items by kind, checked for their number. Nothing is read yet."""
        if not isinstance(data, Mapping):
            raise invalid("multi_modal_data", "a map such as {'image': picture}", data)
        found = {kind: as_list(kind, given) for kind, given in data.items()}
        for kind, items in found.items():
            self.check_count(kind, len(items))
        return {kind: items for kind, items in found.items() if items}

    def check_count(self, kind: str, count: int) -> None:
        if count and kind not in self._vision.processor.placeholders:
            taken = " and ".join(map(repr, self._vision.processor.placeholders))
            raise RequestError(f"This model takes {taken} input, not {kind!r:.40}.", "prompt")
        if count and count > self._counts[kind]:
            raise RequestError(
                f"A prompt may have at most {self._counts[kind]} {kind}(s), and this one has "
                f"{count}: send fewer, or raise --limit-mm-per-prompt.",
                "prompt",
            )

    def read(
        self, items: Mapping[str, list[Any]], options: Any, context: int
    ) -> dict[str, list[list[Segment]]]:
        """The segments of each item. Stops as soon as they are more than the context holds.

        `options` are the request's `mm_processor_kwargs`.
        """
        named = [x for listed in items.values() for x in listed if isinstance(x, NamedItem)]
        sent = dict.fromkeys(each.name for each in named if not each.is_left_out)
        store = self._vision.named
        try:
            processor = self._processor(options)
            known = self._recall(items, options or {})  # before anything is fetched
            segments = self._read(items, processor, context, known)
        except BaseException:
            for name in sent:  # which the client no longer means the old item by
                store.drop(name)
            raise
        for kind, listed in items.items():
            for item, read in zip(listed, segments[kind], strict=True):
                if isinstance(item, NamedItem) and not item.is_left_out:
                    store.put(item.name, options or {}, read)
        return segments

    def _recall(
        self, items: Mapping[str, list[Any]], options: Mapping[str, Any]
    ) -> dict[Name, list[Segment]]:
        """The segments of the items that are left out, unless the prompt has them earlier."""
        known, sent, missing = {}, set(), []
        for kind, listed in items.items():
            for number, item in enumerate(listed, 1):
                if not isinstance(item, NamedItem) or item.name in sent:
                    continue
                if not item.is_left_out:
                    sent.add(item.name)
                elif (segments := self._vision.named.get(item.name, options)) is None:
                    missing.append(f"{kind} {number} ({item.name.uuid!r:.80})")
                else:
                    known[item.name] = segments
        if missing:
            raise RequestError(
                f"Nothing is kept under the uuid of {', '.join(missing)}: send the data with it. "
                "It was dropped, has been used for different data, or was never sent with this "
                "cache_salt and mm_processor_kwargs.",
                "prompt",
            )
        return known

    def _read(
        self,
        items: Mapping[str, list[Any]],
        processor: Processor,
        context: int,
        known: dict[Name, list[Segment]],  # it gains the named items that are read
    ) -> dict[str, list[list[Segment]]]:
        segments: dict[str, list[list[Segment]]] = {kind: [] for kind in items}
        room = context
        for kind, listed in items.items():
            for number, given in enumerate(listed, 1):
                item = given.source if isinstance(given, NamedItem) else given
                # Another prompt may have more room for a shared item than this one.
                shared, most = (
                    (item, context) if isinstance(item, SharedItem) else (SharedItem(item), room)
                )
                if isinstance(given, NamedItem) and given.is_left_out:
                    shared.segments = shared.segments or self._again(known[given.name])
                try:
                    if shared.segments is None:
                        shared.segments = self._segments(kind, shared.source, processor, most)
                except BadMedia as problem:
                    subject = f"{kind.title()} {number}" if listed[1:] else f"The {kind}"
                    raise RequestError(f"{subject} {problem}.", "prompt") from None
                room -= sum(each.num_tokens for each in shared.segments if isinstance(each, Tile))
                if room < 0:
                    raise ContextOverflow(
                        f"This model's maximum context length is {context} tokens, and the "
                        "prompt's images alone take more; send fewer.",
                        context - room,
                        context,
                    )
                segments[kind].append(shared.segments)
                if isinstance(given, NamedItem):
                    known[given.name] = shared.segments
        return segments

    def _again(self, segments: list[Segment]) -> list[Segment]:
        """An item that was read before. Its tiles are copies, as each stands for one place."""
        self._meter(sum(each.num_tokens for each in segments if isinstance(each, Tile)))
        return [replace(each) if isinstance(each, Tile) else each for each in segments]

    def _segments(self, kind: str, item: object, processor: Processor, room: int) -> list[Segment]:
        """Those of one item, as far as the first tile that has no room."""
        limits, taken = self._vision.limits, []
        if kind == "video" and isinstance(item, str) and item.startswith(FRAME_LIST):
            metadata = {"fps": processor.frame_list_fps, "do_sample_frames": False}
            item = read_frame_list(item, limits), metadata
        elif isinstance(item, str | bytes | os.PathLike):
            item = read_source(item, limits)
        with self._decoding[kind]:
            if kind == "image":
                unread = processor.image(read_picture(item, limits, processor.background))
            else:
                unread = processor.video(read_video(item, processor.choose_frames, limits))
            for segment in unread:
                taken.append(segment)
                if isinstance(segment, Tile):
                    if (room := room - segment.num_tokens) < 0:
                        break
                    self._meter(segment.num_tokens)
        return taken
