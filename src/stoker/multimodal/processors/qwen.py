"""Qwen: one tile in the picture's own shape, between a least and a largest number of pixels."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from stoker.checkpoint.config import Config
from stoker.models.multimodal import Tower
from stoker.multimodal.limits import BadMedia
from stoker.multimodal.processors.base import Processor, Segment, levels_of
from stoker.multimodal.tiles import Tile
from stoker.multimodal.video import Clip, Frame, spread

MOST_ASPECT = 200
MOST_FRAMES = 2**14
# Each family's other defaults are its published settings, which an mmproj file leaves out.
_DEFAULTS = {"resample": Image.Resampling.BICUBIC.value, "do_normalize": True}
_TOKENS = {"vision_start": 0, "vision_end": 1, "image": 3, "video": 4}
_EDGES = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}  # which are areas here

Size = tuple[int, int]  # width and height


class QwenProcessor(Processor):
    """What Qwen's processors share: pictures, and the settings for video."""

    options = (
        *("min_pixels", "max_pixels", "size"),
        *("fps", "num_frames", "min_frames", "max_frames", "do_sample_frames"),
    )
    shares_settings = True
    video_tokens: ClassVar[int]  # the default of `max_video_tokens`

    def __init__(self, tower: Tower, model: Config, images: Config, videos: Config) -> None:
        super().__init__(tower, model, images, videos)
        sizes = {"patch_size": tower.patch, "merge_size": tower.cell}
        for key, size in (sizes | {"temporal_patch_size": tower.frames}).items():
            for config in (images, videos):
                if config.count(key, size) != size:
                    raise config.invalid(key, f"the tower's, {size}")
        first = 151_652 if "_vl" in model.text("model_type") else 248_053  # of two vocabularies
        self._begin, self._end, self.image_token_id, self._video_token_id = (
            model.count(f"{name}_token_id", first + offset, minimum=0)
            for name, offset in _TOKENS.items()
        )
        self.placeholders = {"image": self.image_token_id, "video": self._video_token_id}
        self.brackets = self._begin, self._end

        self._unit, self._video_levels = tower.cell * tower.patch, levels_of(videos, tower)
        self._image_pixels, self._video_pixels = (
            (each.count("min_pixels"), each.count("max_pixels")) for each in (images, videos)
        )
        self._caps_frames = videos.flag("cap_pixels_per_frame")
        self._capped_pixels = videos.count("max_video_tokens", self.video_tokens) * self._unit**2
        self._samples = videos.flag("do_sample_frames") if videos.has("do_sample_frames") else None
        self._fps = videos.number("fps", 2)
        self._least_frames = videos.count("min_frames", 4)
        self._most_frames = videos.count("max_frames", 768, maximum=MOST_FRAMES)
        if videos.has("num_frames"):
            self.num_frames = videos.count("num_frames", maximum=MOST_FRAMES)
        cells = (self._most_cells(*each) for each in (self._image_pixels, self._frame_pixels(1)))
        self.max_patches = max(cells) * tower.cell**2

    @staticmethod
    def normalised(settings: Config) -> Mapping[str, Any]:
        size, values = settings.section("size"), settings.values
        implied: dict[str, Any] = {_EDGES[key]: size.count(key) for key in _EDGES if size.has(key)}
        if size.values and not (implied or any(map(settings.has, _EDGES.values()))):
            raise settings.invalid("size", f"an object with {' or '.join(_EDGES)}")
        if settings.has("fps") or settings.has("num_frames"):
            implied |= {"do_sample_frames": True, "num_frames": None}
        return {**implied, **values}

    def image(self, picture: Image.Image) -> Iterator[Segment]:
        yield self._tile(self._resized(picture, *self._fitted(picture.size, *self._image_pixels)))

    def _frame_pixels(self, count: int) -> tuple[float, float]:
        """The least and the most pixels for each frame, in a video of which so many are taken."""
        raise NotImplementedError

    def _frame_size(self, first: Frame) -> Size:
        return self._fitted(first.picture.size, *self._frame_pixels(first.num_chosen))

    def _groups(self, frames: Iterator[Frame]) -> Iterator[tuple[list[Frame], Any]]:
        """The frames of each tile, with their pixels. The last frame fills up the last tile."""
        small = self._resized_frames(frames)
        while group := list(islice(small, self.tower.frames)):
            group += group[-1:] * (self.tower.frames - len(group))
            yield group, np.stack([np.asarray(each.picture) for each in group])

    def _resized_frames(self, frames: Iterator[Frame]) -> Iterator[Frame]:
        """Each picture is resized once, as `num_frames` may repeat it thousands of times."""
        size = last = None
        for frame in frames:
            size = size or self._frame_size(frame)
            if frame.picture is not last:
                last, small = frame.picture, self._resized(frame.picture, *size)
            yield frame._replace(picture=small)

    def _fitted(self, size: Size, least: float, most: float) -> Size:
        """Whole cells in nearly the same shape, as near to the same size as the bounds allow."""
        if max(size) > MOST_ASPECT * min(size):
            raise BadMedia(
                f"is more than {MOST_ASPECT} times as long as it is wide: crop or pad it"
            )
        unit, area = self._unit, math.prod(size)

        def within(pixels: float) -> list[int]:
            return [max(1, int(side / math.sqrt(area / pixels) / unit)) for side in size]

        cells = [round(side / unit) for side in size]
        if math.prod(cells) * unit**2 > most:
            cells = within(most)
        elif math.prod(cells) * unit**2 < least:
            cells = [math.ceil(side * math.sqrt(least / area) / unit) for side in size]
        if self.max_tile_tokens and math.prod(cells) > self.max_tile_tokens:
            cells = within(self.max_tile_tokens * unit**2)
        return cells[0] * unit, cells[1] * unit

    def _most_cells(self, least: float, most: float) -> int:
        """Of any result of `_fitted`. Rounding adds the most to the longest shape."""
        fewest, largest = least / self._unit**2, most / self._unit**2
        grown = (math.sqrt(fewest * MOST_ASPECT) + 1) * (math.sqrt(fewest / MOST_ASPECT) + 1)
        return int(max(grown, largest, math.sqrt(largest * MOST_ASPECT)))


class Qwen3Processor(QwenProcessor):
    """Qwen3-VL's and Qwen3.5's. A video's pixels are bounded in all, and its times are text."""

    defaults: ClassVar[Mapping[str, Any]] = {
        **_DEFAULTS,
        "min_pixels": 65_536,
        "max_pixels": 16_777_216,
        "image_mean": 0.5,
        "image_std": 0.5,
    }
    video_defaults: ClassVar[Mapping[str, Any]] = {"min_pixels": 4096, "max_pixels": 25_165_824}
    video_tokens = 768  # for each tile

    def __init__(self, tower: Tower, model: Config, images: Config, videos: Config) -> None:
        super().__init__(tower, model, images, videos)
        self.video_brackets = self._begin, self._end

    def choose_frames(self, clip: Clip) -> Sequence[int]:
        if clip.is_sampled or self._samples is False:
            return range(clip.length)
        count = max(int(clip.length / clip.fps * self._fps), self._least_frames)
        count = self.num_frames or min(count, self._most_frames, clip.length)
        return [int(each) for each in np.linspace(0, clip.length - 1, count).round()]

    def video(self, frames: Iterator[Frame]) -> Iterator[Segment]:
        for group, pixels in self._groups(frames):
            yield f"<{(group[0].seconds + group[-1].seconds) / 2:.1f} seconds>"
            tile = Tile(self.tower, pixels, self._video_levels, self._video_token_id)
            yield from (self._begin, tile, self._end)

    def _frame_pixels(self, count: int) -> tuple[float, float]:
        least, most = self._video_pixels
        if self._caps_frames:
            most = count * max(min(self._capped_pixels, most // count), int(least * 1.05))
        padded = count + -count % self.tower.frames
        return least / padded, most / padded

    def _frame_size(self, first: Frame) -> Size:
        width, height = first.picture.size
        growth = max(1, self._unit / min(width, height))
        size = int(width * growth), int(height * growth)
        return self._fitted(size, *self._frame_pixels(first.num_chosen))


class Qwen2Processor(QwenProcessor):
    """Qwen2.5-VL's. Each frame's pixels are bounded, and its time is a position of M-RoPE."""

    defaults: ClassVar[Mapping[str, Any]] = {
        **_DEFAULTS,
        "min_pixels": 3136,
        "max_pixels": 12_845_056,
        "image_mean": [0.48145466, 0.4578275, 0.40821073],  # CLIP's
        "image_std": [0.26862954, 0.26130258, 0.27577711],
    }
    video_tokens = 128_000  # in all

    def __init__(self, tower: Tower, model: Config, images: Config, videos: Config) -> None:
        super().__init__(tower, model, images, videos)
        self._positions_a_second = model.section("vision_config").number("tokens_per_second", 4)

    def choose_frames(self, clip: Clip) -> Sequence[int]:
        """Unless the settings say, a file is sampled and a list of frames is not."""
        if clip.is_sampled or not (clip.is_file if self._samples is None else self._samples):
            return range(clip.length)
        unit = self.tower.frames
        count = max(clip.length / clip.fps * self._fps, self._least_frames)
        count = min(count, self._most_frames, clip.length) // unit
        return spread(max(1, int(round(self.num_frames / unit) or count)) * unit, clip.length)

    def video(self, frames: Iterator[Frame]) -> Iterator[Segment]:
        for number, (group, pixels) in enumerate(self._groups(frames)):
            # In float32, as transformers has it: the product is cut to a whole number.
            seconds = np.float32(self.tower.frames / group[0].rate)
            time = int(np.float32(number) * (np.float32(self._positions_a_second) * seconds))
            token = self._video_token_id
            yield Tile(self.tower, pixels, self._video_levels, token, time if number else None)

    def _frame_pixels(self, count: int) -> tuple[float, float]:
        least, most = self._video_pixels
        if self._caps_frames:
            share = int(self._capped_pixels * 0.9) * self.tower.frames // count
            most = max(min(most, share), int(least * 1.05))
        return least, most
