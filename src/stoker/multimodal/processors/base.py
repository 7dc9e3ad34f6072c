"""What the families' ways of cutting up a picture share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from stoker.checkpoint.config import MAX_NUMBER, Config
from stoker.models.multimodal import Tower
from stoker.multimodal.pictures import WHITE
from stoker.multimodal.tiles import Tile
from stoker.multimodal.video import Clip, Frame, spread

# What takes a picture's place in the prompt is made of text, single tokens and tiles.
Segment = str | int | Tile

BACKGROUND = "rgba_background_color"  # an option of every processor


class Processor(ABC):
    """Turns a picture or a video into the segments of a prompt, as transformers' processor does.

    It is made from that processor's files, and raises `StartError` for a bad value.
    """

    defaults: ClassVar[Mapping[str, Any]]  # for keys that the files leave out
    video_defaults: ClassVar[Mapping[str, Any]] = {}  # over those
    options: ClassVar[tuple[str, ...]]  # the keys that `mm_processor_kwargs` may set
    shares_settings: ClassVar[bool] = False  # with no file of their own, videos take the pictures'

    image_token_id: int
    placeholders: Mapping[str, int]  # what a chat template writes for an "image" and a "video"
    max_patches: int  # in one tile
    max_tile_tokens = 0  # as in `StepLimits`. Only a processor with `max_pixels` is given one.
    num_frames = 0  # taken from a video
    brackets: tuple[int, ...] = ()  # the tokens that a template writes around each placeholder
    # The tokens that a template writes around a video's placeholder, if its segments replace them.
    video_brackets: tuple[int, ...] = ()

    def __init__(self, tower: Tower, model: Config, images: Config, videos: Config) -> None:
        self.tower = tower
        self._filter = Image.Resampling(images.count("resample", minimum=0, maximum=5))
        self._levels = levels_of(images, tower)
        self.background = _background(images)  # of what is transparent in a picture
        self.frame_list_fps = videos.number("fps", 1)  # of frames that come as a URL

    @staticmethod
    def normalised(settings: Config) -> Mapping[str, Any]:
        """A file's settings or the options, with one name for each thing, so as to override."""
        return settings.values

    @abstractmethod
    def image(self, picture: Image.Image) -> Iterator[Segment]: ...

    def choose_frames(self, clip: Clip) -> Sequence[int]:
        return spread(self.num_frames, clip.length)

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


def _background(images: Config) -> tuple[int, ...]:
    colour = images.values.get(BACKGROUND, WHITE)
    is_triple = isinstance(colour, list | tuple) and len(colour) == 3
    if not (is_triple and all(type(each) is int and 0 <= each <= 255 for each in colour)):
        raise images.invalid(BACKGROUND, "three integers from 0 to 255")
    return tuple(colour)


def levels_of(settings: Config, tower: Tower) -> Any:
    """The `Tile.levels` for these settings."""
    for step in ("do_resize", "do_rescale"):
        if not settings.flag(step, True):
            raise settings.invalid(step, "true")
    levels = np.tile(np.arange(256) * settings.number("rescale_factor", 1 / 255), (3, 1))
    if settings.flag("do_normalize"):
        mean = _per_colour(settings, "image_mean", -MAX_NUMBER)
        levels = (levels - mean) / _per_colour(settings, "image_std", 1 / MAX_NUMBER)
    return (2 * levels - 1 if tower.centres else levels).astype(np.float32)


def _per_colour(config: Config, key: str, least: float) -> Any:
    given = config.values.get(key)
    values = given if isinstance(given, list) else [given] * 3
    if len(values) != 3 or not all(
        isinstance(value, int | float) and least <= value <= MAX_NUMBER for value in values
    ):
        raise config.invalid(key, "a number for each of the three colours")
    return np.array(values)[:, None]
