"""Gemma 3: the picture squeezed into one square, and on request a few crops of a long one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from PIL import Image

from stoker.checkpoint.config import Config
from stoker.models.multimodal import Tower
from stoker.multimodal.processors.base import Processor, Segment

MOST_CROPS = 64


class Gemma3Processor(Processor):
    """Gemma 3's processor, with pan and scan."""

    defaults: ClassVar[Mapping[str, Any]] = {
        "resample": Image.Resampling.BILINEAR.value,
        "do_normalize": True,
        "image_mean": 0.5,
        "image_std": 0.5,
    }
    options = (
        *("do_pan_and_scan", "pan_and_scan_min_crop_size"),
        *("pan_and_scan_max_num_crops", "pan_and_scan_min_ratio_to_activate"),
    )

    def __init__(self, tower: Tower, model: Config, images: Config, videos: Config) -> None:
        super().__init__(tower, model, images, videos)
        assert tower.side is not None
        self._side = tower.side
        size = images.section("size")
        for key in ("width", "height"):
            if size.count(key, self._side) != self._side:
                raise size.invalid(key, f"the tower's image_size, {self._side}")
        self._scans = images.flag("do_pan_and_scan")
        self._least_crop = images.count("pan_and_scan_min_crop_size", 256)
        self._most_crops = images.count("pan_and_scan_max_num_crops", 4, maximum=MOST_CROPS)
        self._least_aspect = images.number("pan_and_scan_min_ratio_to_activate", 1.2)
        self._begin = model.count("boi_token_index", 255_999, minimum=0)
        self._end = model.count("eoi_token_index", 256_000, minimum=0)
        self.image_token_id = model.count("image_token_index", 262_144, minimum=0)
        self.placeholders = {"image": self._begin}
        self.max_patches = tower.stride**2

    def image(self, picture: Image.Image) -> Iterator[Segment]:
        boxes = self._crops(*picture.size) if self._scans else []
        if not boxes:
            yield from self._square(picture)
            return
        yield "Here is the original image "  # the words that the model was trained on
        yield from self._square(picture)
        yield " and here are some crops to help you see better"
        for box in boxes:
            yield " "
            yield from self._square(picture.crop(box))

    def _square(self, picture: Image.Image) -> list[Segment]:
        tile = self._tile(self._resized(picture, self._side, self._side))
        return ["\n\n", self._begin, tile, self._end, "\n\n"]

    def _crops(self, width: int, height: int) -> list[tuple[int, int, int, int]]:
        """The boxes of nearly square crops, side by side along the longer edge."""
        short, long = sorted((width, height))
        fitting = min(int(long / short + 0.5), long // self._least_crop)
        step = -(-long // min(max(2, fitting), self._most_crops))
        if long / short < self._least_aspect or min(step, short) < self._least_crop:
            return []
        runs = [(start, min(start + step, long)) for start in range(0, long, step)]
        return [(a, 0, b, height) if width >= height else (0, a, width, b) for a, b in runs]
