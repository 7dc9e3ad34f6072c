"""What the families' ways of cutting up a picture share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from stoker.checkpoint.config import MAX_NUMBER, Config
from stoker.models.multimodal import Tower
from stoker.multimodal.tiles import Tile
from stoker.multimodal.video import Frame

# What takes a picture's place in the prompt is made of text, single tokens and tiles.
Segment = str | int | Tile


class Processor(ABC):
    """Turns a picture or a video into the segments of a prompt, as transformers' processor does.

    It is made from that processor's files, and raises `StartError` for a bad value.
    """

    defaults: ClassVar[Mapping[str, Any]]  # for keys that the files leave out
    options: ClassVar[tuple[str, ...]]  # the keys that `mm_processor_kwargs` may set

    image_token_id: int
    placeholders: Mapping[str, int]  # what a chat template writes for an "image" and a "video"
    max_patches: int  # in one tile
    num_frames = 0  # taken from a video

    def __init__(self, tower: Tower, model: Config, images: Config, videos: Config) -> None:
        self.tower = tower
        for step in ("do_resize", "do_rescale"):
            if not images.flag(step, True):
                raise images.invalid(step, "true")
        self._filter = Image.Resampling(images.count("resample", minimum=0, maximum=5))
        levels = np.tile(np.arange(256) * images.number("rescale_factor", 1 / 255), (3, 1))
        if images.flag("do_normalize"):
            mean = _per_colour(images, "image_mean", -MAX_NUMBER)
            levels = (levels - mean) / _per_colour(images, "image_std", 1 / MAX_NUMBER)
        self._levels = (2 * levels - 1 if tower.centres else levels).astype(np.float32)

    @abstractmethod
    def image(self, picture: Image.Image) -> Iterator[Segment]: ...

    def video(self, frames: Iterator[Frame]) -> Iterator[Segment]:
        """The segments of a video, in a family that has a placeholder for one."""
        raise NotImplementedError

    def _resized(self, picture: Image.Image, width: int, height: int) -> Image.Image:
        return picture.resize((width, height), self._filter)

    def _tile(self, picture: Image.Image, token_id: int | None = None) -> Tile:
        """The picture as a tile, less any margin under a patch, which the convolution drops."""
        width, height = (side - side % self.tower.patch for side in picture.size)
        pixels = np.asarray(picture)[:height, :width]
        stand_in = self.image_token_id if token_id is None else token_id
        return Tile(self.tower, pixels, self._levels, stand_in)


def _per_colour(config: Config, key: str, least: float) -> Any:
    given = config.values.get(key)
    values = given if isinstance(given, list) else [given] * 3
    if len(values) != 3 or not all(
        isinstance(value, int | float) and least <= value <= MAX_NUMBER for value in values
    ):
        raise config.invalid(key, "a number for each of the three colours")
    return np.array(values)[:, None]
