"""Pictures and videos for a script's prompts, under vLLM's names. The server calls none of this."""

from __future__ import annotations

import base64
import io
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import numpy as np
from PIL import Image

from stoker.config.engine import EngineArgs
from stoker.errors import RequestError
from stoker.multimodal.limits import BadMedia, MediaLimits
from stoker.multimodal.pictures import read_picture
from stoker.multimodal.sources import FRAME_LIST, read_source
from stoker.multimodal.video import Clip, read_video, spread
from stoker.sampling_params import invalid

if TYPE_CHECKING:
    from numpy.typing import NDArray

__all__ = [
    "encode_image_base64",
    "encode_image_url",
    "encode_video_url",
    "fetch_image",
    "fetch_video",
]


def fetch_image(image_url: str) -> Image.Image:
    """The picture at a URL or in a file, as upright RGB."""
    with _trusted("image", image_url) as limits:
        return read_picture(read_source(image_url, limits), limits)


def fetch_video(
    video_url: str, video_io_kwargs: Mapping[str, Any] | None = None
) -> tuple[NDArray[np.uint8], dict[str, Any]]:
    """Evenly spaced frames of a video with their metadata, as `multi_modal_data` takes them.

    The one option is `num_frames`: the most to take, 32 by default and all for -1.
    """
    options = dict(video_io_kwargs or {})
    count = options.pop("num_frames", 32)
    if options or not isinstance(count, int) or (count < 1 and count != -1):
        raise invalid("video_io_kwargs", "only a num_frames above 0, or of -1", video_io_kwargs)
    metadata: dict[str, Any] = {}

    def choose(clip: Clip) -> list[int]:
        numbers = spread(clip.length if count == -1 else count, clip.length)
        metadata.update(fps=clip.fps, total_num_frames=clip.length, frames_indices=numbers)
        return numbers

    with _trusted("video", video_url) as limits:
        frames = read_video(read_source(video_url, limits), choose, limits)
        return np.stack([np.asarray(frame.picture) for frame in frames]), metadata


def encode_image_base64(
    image: Image.Image, *, image_mode: str | None = "RGB", format: str = "PNG"
) -> str:
    """A picture's file in base64."""
    (image.convert(image_mode) if image_mode else image).save(file := io.BytesIO(), format)
    return base64.b64encode(file.getvalue()).decode()


def encode_image_url(
    image: Image.Image, *, image_mode: str | None = "RGB", format: str = "PNG"
) -> str:
    """A picture as a data: URL."""
    data = encode_image_base64(image, image_mode=image_mode, format=format)
    return f"data:image/{format.lower()};base64,{data}"


def encode_video_url(frames: Iterable[NDArray[np.uint8]], *, format: str = "JPEG") -> str:
    """Frames as a data: URL. It has no times."""
    pictures = (encode_image_base64(Image.fromarray(frame), format=format) for frame in frames)
    return FRAME_LIST + ",".join(pictures)


@contextmanager
def _trusted(kind: str, url: str) -> Iterator[MediaLimits]:
    """The engine's default limits, for a caller who may read any file and name any host.

    Only a redirect must be to a public one.
    """
    try:
        yield MediaLimits(
            EngineArgs.max_media_bytes,
            EngineArgs.max_media_pixels,
            EngineArgs.max_video_frames,
            EngineArgs.media_fetch_timeout,
            local_folder=Path("/"),
            hosts=("*", urlsplit(url).hostname or ""),
        )
    except BadMedia as problem:
        raise RequestError(f"The {kind} {problem}.", f"{kind}_url") from None
