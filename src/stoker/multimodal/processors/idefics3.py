"""Idefics3 and SmolVLM: a grid of square tiles, and then the whole picture as one more."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from PIL import Image

from stoker.checkpoint.config import Config
from stoker.models.multimodal import Tower
from stoker.multimodal.processors.base import Processor, Segment

LONGEST_EDGE = 4096
_BORDER, _WHOLE = "<fake_token_around_image>", "<global-img>"


class Idefics3Processor(Processor):
    """The processor of Idefics3 and SmolVLM."""

    defaults: ClassVar[Mapping[str, Any]] = {
        "resample": Image.Resampling.LANCZOS.value,
        "do_normalize": True,
        "image_mean": 0.5,
        "image_std": 0.5,
    }
    options = ("size", "do_image_splitting")

    def __init__(self, tower: Tower, model: Config, images: Config, videos: Config) -> None:
        super().__init__(tower, model, images, videos)
        assert tower.side is not None
        self._side = tower.side
        tile = images.section("max_image_size")
        if tile.count("longest_edge", self._side) != self._side:
            raise tile.invalid("longest_edge", f"the tower's image_size, {self._side}")
        size = images.section("size")
        self._edge = size.count("longest_edge", 4 * self._side, maximum=LONGEST_EDGE)
        self._splits = images.flag("do_image_splitting", True)
        self.image_token_id = model.count("image_token_id", 128_257, minimum=0)
        self.placeholders = {"image": self.image_token_id}
        self.max_patches = tower.stride**2

    def image(self, picture: Image.Image) -> Iterator[Segment]:
        """The tiles. Each resizing is one that training made: to merge them changes the pixels."""
        side = self._side
        picture = self._with_longest_edge(picture, self._edge, 2)
        if self._splits:
            picture = self._with_longest_edge(picture, _round_up(max(picture.size), side), side)
        if self._splits and max(picture.size) > side:
            for row in range(picture.height // side):
                for column in range(picture.width // side):
                    left, top = column * side, row * side
                    yield f"{_BORDER}<row_{row + 1}_col_{column + 1}>"
                    yield self._tile(picture.crop((left, top, left + side, top + side)))
                yield "\n"
            yield "\n"
        yield from (_BORDER + _WHOLE, self._tile(self._resized(picture, side, side)), _BORDER)

    def _with_longest_edge(self, picture: Image.Image, edge: int, unit: int) -> Image.Image:
        """Resize to that longest edge. The other follows, rounded up to a multiple of `unit`."""
        aspect = picture.width / picture.height
        other = int(edge / aspect if aspect >= 1 else edge * aspect)
        other = max(1, _round_up(other, unit))
        return self._resized(picture, *((edge, other) if aspect >= 1 else (other, edge)))


def _round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit
