"""The frames of a video that a processor chooses, each with its time."""

from __future__ import annotations

import io
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

from PIL import Image

from stoker.multimodal.limits import BadMedia, MediaLimits
from stoker.multimodal.pictures import read_picture

if TYPE_CHECKING:
    from av import VideoFrame, VideoStream
    from av.container import InputContainer

ASSUMED_FPS = 24  # of bare frames, as transformers has it
# FFmpeg also reads playlists, which would have it open URLs and files of its own accord.
_GUARDS = {"format_whitelist": "mov,matroska,avi,mpegts,gif", "protocol_whitelist": "none"}


class Frame(NamedTuple):
    """One picture of a video, with its time from the start."""

    seconds: float
    picture: Image.Image
    num_chosen: int
    rate: float  # how many were chosen for each second


class Clip(NamedTuple):
    """What is known of a video before any frame is decoded."""

    length: int  # in frames
    fps: float
    is_file: bool = False
    is_sampled: bool = False  # the caller has chosen these frames from more


Chooser = Callable[[Clip], Sequence[int]]  # the numbers of at least one frame, which do not fall


def read_video(given: object, choose: Chooser, limits: MediaLimits) -> Iterator[Frame]:
    """The chosen frames, each decoded when it is asked for. One that repeats is the same picture.

    `given` is a file's bytes, a sequence of pictures, or such a sequence and a map with its `fps`.
    """
    if isinstance(given, bytes):
        return _decode(given, choose, limits)
    match given:
        case (frames, Mapping() as metadata):
            return _take(frames, metadata, choose, limits)
    return _take(given, {}, choose, limits)


def spread(count: int, total: int) -> list[int]:
    """Up to `count` evenly spaced numbers, from 0 and below `total`."""
    count = min(count, total)
    return [number * total // count for number in range(count)]


def _take(
    frames: Any, metadata: Mapping[str, Any], choose: Chooser, limits: MediaLimits
) -> Iterator[Frame]:
    if not isinstance(frames, list | tuple) and getattr(frames, "ndim", None) != 4:
        raise BadMedia("must be a list or an array of frames, the bytes of a file or a URL")
    if not len(frames):
        raise BadMedia("has no frames")
    limits.check_frames(len(frames))
    fps, numbers = metadata.get("fps") or ASSUMED_FPS, metadata.get("frames_indices")
    try:
        times = [int(n) / float(fps) for n in (range(len(frames)) if numbers is None else numbers)]
        if total := metadata.get("total_num_frames"):
            rate = len(frames) / int(total) * float(fps)
        elif numbers is not None and times[-1] > times[0]:
            rate = (len(times) - 1) / (times[-1] - times[0])
        else:
            rate = float(fps)
    except (TypeError, ValueError, ArithmeticError, IndexError):
        times, rate = [], 0
    in_range = all(0 <= time < 2**31 for time in times) and 2**-20 < rate < 2**20
    if len(times) != len(frames) or not in_range:
        raise BadMedia("needs a positive fps, and as many frames_indices as frames")
    is_sampled = numbers is not None or metadata.get("do_sample_frames") is False
    chosen = choose(Clip(len(frames), rate, is_sampled=is_sampled))
    rate *= len(chosen) / len(frames)
    pixels = 0
    for index, repeats in groupby(chosen):
        picture = read_picture(frames[index], limits)
        limits.check_decoded(pixels := pixels + picture.width * picture.height)
        yield from (Frame(times[index], picture, len(chosen), rate) for _ in repeats)


def _decode(data: bytes, choose: Chooser, limits: MediaLimits) -> Iterator[Frame]:
    try:
        import av
    except ImportError:
        raise BadMedia("needs PyAV to be decoded: pip install 'stoker[video]'") from None
    # The decoder enforces this too, as a stream may change its size after the header.
    ceiling = {"max_pixels": str(min(2 * limits.max_pixels + 2**16, 2**31 - 1))}
    try:
        with av.open(
            io.BytesIO(data), "r", options=_GUARDS | ceiling, metadata_errors="ignore"
        ) as container:
            stream = container.streams.best("video")
            if not isinstance(stream, av.VideoStream) or not stream.codec_context:
                raise BadMedia("has no video track that can be decoded")
            stream.codec_context.options = ceiling
            if stream.width * stream.height > limits.max_pixels:
                raise limits.too_many_pixels()
            times, keyframes = _survey(container, stream, limits)
            fps = float(stream.average_rate or stream.guessed_rate or ASSUMED_FPS)
            wanted = [times[index] for index in choose(Clip(len(times), fps, is_file=True))]
            rate = len(wanted) / len(times) * fps
            repeats = Counter(wanted)
            frames = _frames_at([*repeats], keyframes, container, stream, limits)
            for (time, count), frame in zip(repeats.items(), frames, strict=True):
                limits.check_pixels(frame.width, frame.height)
                picture = Image.fromarray(frame.to_ndarray(format="rgb24"))
                picture = picture.rotate(frame.rotation, expand=True)  # phones film on their side
                seconds = float((time - times[0]) * (stream.time_base or 0))
                yield from [Frame(seconds, picture, len(wanted), rate)] * count
    except (av.FFmpegError, OSError, ValueError):
        raise BadMedia("is damaged, or is none of MP4, MOV, WebM, MKV, AVI, TS and GIF") from None


def _survey(
    container: InputContainer, stream: VideoStream, limits: MediaLimits
) -> tuple[list[int], list[tuple[int, int]]]:
    """With nothing decoded: when each frame is shown, and each keyframe is shown and decoded."""
    times, keyframes = [], []
    for number, packet in enumerate(container.demux(stream)):
        limits.check_frames(number)  # the last packet is empty
        shown = packet.dts if packet.pts is None else packet.pts
        if shown is None or not packet.size:
            continue
        if packet.is_keyframe:
            keyframes.append((shown, shown if packet.dts is None else packet.dts))
        if not packet.is_discard:
            times.append(shown)
    if not times or not keyframes:
        raise BadMedia("has no frames")
    return sorted(times), sorted(keyframes)


def _frames_at(
    wanted: Sequence[int],
    keyframes: Sequence[tuple[int, int]],
    container: InputContainer,
    stream: VideoStream,
    limits: MediaLimits,
) -> Iterator[VideoFrame]:
    """The frames shown at these times. What lies between is decoded only from a keyframe on."""
    frames: Iterator[VideoFrame] = iter(())
    frame = reached = None
    pixels = 0
    for time in wanted:
        latest = max(0, bisect_right(keyframes, time, key=lambda each: each[0]) - 1)
        shown, decoded = keyframes[latest]
        if reached is None or reached < shown <= time:
            container.seek(decoded, stream=stream)
            frames = container.decode(stream)
        while reached is None or reached < time:
            if (frame := next(frames, None)) is None:
                raise BadMedia("is damaged: some of its frames cannot be decoded")
            limits.check_decoded(pixels := pixels + frame.width * frame.height)
            reached = frame.dts if frame.pts is None else frame.pts
        assert frame is not None
        yield frame
