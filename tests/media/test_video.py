import io
import random
import struct
import sys
from dataclasses import replace

import av
import numpy as np
import pytest

from stoker.multimodal.limits import BadMedia
from stoker.multimodal.utils import fetch_video
from stoker.multimodal.video import read_video, spread
from tests.media.drawing import LIMITS, film, noise
from tests.media.site import serving

FRAMES = [noise(64, 48, seed) for seed in range(40)]
REORDERED = {"codec": "libx264", "pixels": "yuv420p", "x264-params": "keyint=7:bframes=3:b-adapt=0"}
FORMS = {
    "mp4": {},
    "b-frames": REORDERED,
    "open-groups": REORDERED | {"x264-params": "keyint=6:bframes=3:b-adapt=0:open-gop=1"},
    "mkv": REORDERED | {"container": "matroska"},
    "ts": REORDERED | {"container": "mpegts"},
    "webm": {"container": "webm", "codec": "libvpx", "pixels": "yuv420p", "g": "9"},
    "avi": {"container": "avi", "codec": "mpeg4", "pixels": "yuv420p", "g": "9", "bf": "2"},
    "avi-h264": REORDERED | {"container": "avi"},
    "gif": {"container": "gif", "codec": "gif", "pixels": "rgb8", "g": "1"},
}


def read(given, count=4, **limits):
    return list(read_video(given, lambda x: spread(count, x.length), replace(LIMITS, **limits)))


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("count", [1, 3, 7, 64])
def test_it_finds_the_frames_that_decoding_everything_finds(form, count):
    data = film(FRAMES, fps=5, **FORMS[form])
    with av.open(io.BytesIO(data)) as container:
        everything = [frame.to_image() for frame in container.decode(video=0)]
    numbers = np.arange(0, 40, 40 / min(count, 40)).astype(int)
    found = read(data, count)
    assert [frame.seconds for frame in found] == pytest.approx(numbers / 5)
    assert [frame.picture for frame in found] == [everything[number] for number in numbers]


def test_a_phones_video_is_turned_upright():
    upright, data = FRAMES[0].rotate(-90, expand=True), film(FRAMES[:1])
    level = struct.pack(">5i", 0x10000, 0, 0, 0, 0x10000)
    at = data.index(level, data.index(b"tkhd"))
    turned = data[:at] + struct.pack(">5i", 0, 0x10000, 0, -0x10000, 0) + data[at + len(level) :]
    assert read(turned)[0].picture.tobytes() == upright.tobytes()


def test_a_script_fetches_frames_that_keep_their_times(tmp_path):
    (path := tmp_path / "a.mp4").write_bytes(film([noise(32, 16, seed) for seed in range(6)]))
    fetched = fetch_video(str(path), {"num_frames": 3})
    frames = list(read_video(fetched, lambda clip: range(clip.length), LIMITS))
    assert [each.seconds for each in frames] == [0, 1, 2]
    assert [x.picture.tobytes() for x in frames] == [noise(32, 16, n).tobytes() for n in (0, 2, 4)]
    assert len(fetch_video(str(path))[0]) == 6
    with pytest.raises(ValueError, match="video_io_kwargs"):
        fetch_video(str(path), {"backend": "opencv"})


def test_frames_that_are_already_decoded():
    array = np.stack(FRAMES)
    assert [frame.seconds for frame in read(array, 2)] == [0, 20 / 24]
    assert read(array)[1].picture == read(FRAMES)[1].picture == FRAMES[10]
    sampled = array[:2], {"fps": 10, "frames_indices": [5, 700]}
    assert [frame.seconds for frame in read(sampled)] == [0.5, 70]
    for bad in ([], array[0], (array, {"fps": -1}), (array, {"frames_indices": [1]})):
        with pytest.raises(BadMedia):
            read(bad)


def test_limits_are_checked_before_a_frame_is_decoded(monkeypatch):
    data = film(FRAMES)
    assert read(data, max_frames=40, max_pixels=64 * 48)
    monkeypatch.delattr("stoker.multimodal.video._frames_at")
    with pytest.raises(BadMedia, match="--max-video-frames"):
        read(data, max_frames=39)
    for large in (data, film([noise(640, 480)])):
        with pytest.raises(BadMedia, match="--max-media-pixels"):
            read(large, max_pixels=64 * 48 - 1)


def test_a_list_of_frames_is_bounded_in_pixels_too(monkeypatch):
    monkeypatch.setattr("stoker.multimodal.limits.USUAL_FRAME_PIXELS", 64 * 48 // 4)
    assert read(FRAMES, 10, max_frames=40, max_pixels=64 * 48)
    with pytest.raises(BadMedia, match="takes more decoding than 40 frames"):
        read(FRAMES, 11, max_frames=40, max_pixels=64 * 48)


def test_decoding_is_bounded_in_pixels_over_all_frames(monkeypatch):
    monkeypatch.setattr("stoker.multimodal.limits.USUAL_FRAME_PIXELS", 64 * 48 // 4)
    limits = {"max_frames": 40, "max_pixels": 64 * 48}
    assert len(read(film(FRAMES, g="1"), **limits)) == 4  # the others are skipped
    with pytest.raises(BadMedia, match="more decoding than 40 frames"):
        read(film(FRAMES, g="40", sc_threshold="0"), **limits)


def test_a_playlist_opens_nothing(tmp_path, monkeypatch):
    (tmp_path / "own.mp4").write_bytes(film(FRAMES[:2]))
    monkeypatch.chdir(tmp_path)
    with serving() as site:
        url = f"http://127.0.0.1:{site.server_port}/a.ts"
        hls = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n"
        for playlist in (hls, "ffconcat version 1.0\nfile own.mp4\n"):
            with pytest.raises(BadMedia, match="none of MP4"):
                read(playlist.encode())
        assert not site.asked


@pytest.mark.parametrize("form", ["b-frames", "mkv", "avi"])
def test_damage_gives_frames_or_a_sentence(form):
    data, chance, refused = film(FRAMES[:9], **FORMS[form]), random.Random(0), 0
    for _ in range(40):
        damaged = bytearray(data)
        for _ in range(20):
            damaged[chance.randrange(len(data))] = chance.randrange(256)
        try:
            assert all(frame.picture.mode == "RGB" for frame in read(bytes(damaged)))
        except BadMedia:
            refused += 1
    assert refused


def test_without_pyav(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(BadMedia, match=r"stoker\[video\]"):
        read(b"anything")
