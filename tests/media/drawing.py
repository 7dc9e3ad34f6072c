"""Pictures and videos that the tests make for themselves."""

import base64
import io

import av
import numpy as np
from PIL import Image, ImageDraw

from stoker.multimodal.limits import MediaLimits

LIMITS = MediaLimits(max_bytes=1 << 20, max_pixels=1 << 20, max_frames=200, fetch_seconds=60)


def noise(width, height, seed=0):
    """Blotches of every colour, so that no two patches are alike."""
    coarse = np.random.default_rng(seed).integers(0, 256, (9, 9, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def shape(kind, colour, size=(640, 480)):
    picture = Image.new("RGB", size, "white")
    x, y, radius = size[0] // 2, size[1] // 2, min(size) // 3
    getattr(ImageDraw.Draw(picture), kind)((x - radius, y - radius, x + radius, y + radius), colour)
    return picture


def encoded(picture, format="PNG", **options):
    file = io.BytesIO()
    picture.save(file, format, **options)
    return file.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def film(frames, *, fps=2, container="mp4", codec="libx264rgb", pixels="rgb24", **options):
    """Lossless by default."""
    file = io.BytesIO()
    with av.open(file, "w", container) as output:
        stream = output.add_stream(codec, fps, options=options or {"qp": "0", "g": "8"})
        (stream.width, stream.height), stream.pix_fmt = frames[0].size, pixels
        stream.thread_count = 1
        for frame in [*map(av.VideoFrame.from_image, frames), None]:
            output.mux(stream.encode(frame))
    return file.getvalue()


def asking(text, *urls):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]
