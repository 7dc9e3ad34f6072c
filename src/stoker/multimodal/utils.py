"""Pictures for a script's prompts, under vLLM's names. The server calls none of this."""

from __future__ import annotations

import base64
import io
from pathlib import Path
from urllib.parse import urlsplit

from PIL import Image

from stoker.config.engine import EngineArgs
from stoker.errors import RequestError
from stoker.multimodal.limits import BadMedia, MediaLimits
from stoker.multimodal.pictures import read_picture
from stoker.multimodal.sources import read_source

__all__ = ["encode_image_url", "fetch_image"]


def fetch_image(image_url: str) -> Image.Image:
    """The picture at a URL or in a file, as upright RGB. Its caller is trusted with any of those.

    The limits on its size are the engine's defaults, and only a redirect must be to a public host.
    """
    limits = MediaLimits(
        EngineArgs.max_media_bytes,
        EngineArgs.max_media_pixels,
        EngineArgs.max_video_frames,
        EngineArgs.media_fetch_timeout,
        local_folder=Path("/"),
        hosts=("*", urlsplit(image_url).hostname or ""),
    )
    try:
        return read_picture(read_source(image_url, limits), limits)
    except BadMedia as problem:
        raise RequestError(f"The image {problem}.", "image_url") from None


def encode_image_url(
    image: Image.Image, *, image_mode: str | None = "RGB", format: str = "PNG"
) -> str:
    """A picture as a data: URL."""
    (image.convert(image_mode) if image_mode else image).save(file := io.BytesIO(), format)
    return f"data:image/{format.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"
