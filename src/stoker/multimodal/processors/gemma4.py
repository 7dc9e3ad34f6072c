"""Gemma 4: one tile in the picture's own shape, as large as a budget of tokens allows."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from PIL import Image

from stoker.checkpoint.config import Config
from stoker.models.multimodal import Tower
from stoker.multimodal.processors.base import Processor, Segment
from stoker.multimodal.video import Frame

BUDGETS = (70, 140, 280, 560, 1120)
MOST_FRAMES = 1024


class Gemma4Processor(Processor):
    """Gemma 4's processor, for pictures and video."""

    defaults: ClassVar[Mapping[str, Any]] = {"resample": Image.Resampling.BICUBIC.value}
    options = ("max_soft_tokens", "num_frames")

    def __init__(self, tower: Tower, model: Config, images: Config, videos: Config) -> None:
        super().__init__(tower, model, images, videos)
        self._image_budget, self._frame_budget = _budget(images, 280), _budget(videos, 70)
        self._begin = model.count("boi_token_id", 255_999, minimum=0)
        self._end = model.count("eoi_token_id", 258_882, minimum=0)
        self._video_token_id = model.count("video_token_id", 258_884, minimum=0)
        self.image_token_id = model.count("image_token_id", 258_880, minimum=0)
        self.placeholders = {"image": self.image_token_id, "video": self._video_token_id}
        self.max_patches = max(self._image_budget, self._frame_budget) * tower.cell**2
        self.num_frames = videos.count("num_frames", 32, maximum=MOST_FRAMES)

    def image(self, picture: Image.Image) -> Iterator[Segment]:
        yield from (self._begin, self._tile(self._within(picture, self._image_budget)), self._end)

    def video(self, frames: Iterator[Frame]) -> Iterator[Segment]:
        for number, frame in enumerate(frames):
            minutes, seconds = divmod(int(frame.seconds), 60)
            yield f"{' ' if number else ''}{minutes:02}:{seconds:02} "
            tile = self._tile(self._within(frame.picture, self._frame_budget), self._video_token_id)
            yield from (self._begin, tile, self._end)

    def _within(self, picture: Image.Image, budget: int) -> Image.Image:
        unit = self.tower.cell * self.tower.patch
        factor = math.sqrt(budget * unit**2 / (picture.width * picture.height))
        # A sliver gets one cell across, and no more along than the tower has positions for.
        longest = min(budget, self.tower.stride // self.tower.cell)
        across, down = (min(max(1, int(factor * side / unit)), longest) for side in picture.size)
        return self._resized(picture, across * unit, down * unit)


def _budget(config: Config, default: int) -> int:
    budget = config.count("max_soft_tokens", default)
    if budget not in BUDGETS:
        raise config.invalid("max_soft_tokens", f"one of {', '.join(map(str, BUDGETS))}")
    return budget
