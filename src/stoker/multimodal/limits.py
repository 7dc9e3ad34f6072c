"""What a picture or a video may cost, and where it may come from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from stoker.machine import describe_bytes

USUAL_FRAME_PIXELS = 1920 * 1080


class BadMedia(Exception):
    """A picture or a video is refused. The text completes a sentence that has it as subject."""


@dataclass(frozen=True)
class MediaLimits:
    """The flags that bound one item's size and origin. The checks raise `BadMedia`."""

    max_bytes: int
    max_pixels: int  # of a picture or a frame
    max_frames: int
    fetch_seconds: float
    local_folder: Path | None = None  # with its links resolved
    hosts: Sequence[str] = ()  # if any: only these, wherever they are, and with "*" public ones

    def check_bytes(self, count: int) -> None:
        if count > self.max_bytes:
            raise BadMedia(
                f"is larger than {describe_bytes(self.max_bytes)}: send a smaller one, or raise "
                "--max-media-bytes"
            )

    def check_pixels(self, width: int, height: int) -> None:
        if width * height > self.max_pixels:
            raise self.too_many_pixels()
        if min(width, height) < 1:
            raise BadMedia("has no pixels")

    def too_many_pixels(self) -> BadMedia:
        return BadMedia(
            f"has more than {self.max_pixels:,} pixels: scale it down, or raise --max-media-pixels"
        )

    def check_frames(self, count: int) -> None:
        if count > self.max_frames:
            raise BadMedia(
                f"has more than {self.max_frames:,} frames: shorten it, or raise --max-video-frames"
            )

    def check_decoded(self, pixels: int) -> None:
        """A small file of huge frames, each within its limit, could take an hour to decode."""
        if pixels > max(self.max_frames * USUAL_FRAME_PIXELS, self.max_pixels):
            raise BadMedia(
                f"takes more decoding than {self.max_frames:,} frames of 1920 by 1080: scale it "
                "down, or raise --max-video-frames"
            )
