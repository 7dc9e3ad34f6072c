"""A photo gives the pixels that it shows, however it is stored."""

import base64
import io
import os
import random
import struct
import zlib
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageOps

from stoker.multimodal.limits import BadMedia
from stoker.multimodal.pictures import read_picture
from stoker.multimodal.sources import read_source
from tests.media.drawing import LIMITS, data_url, encoded, noise

CLEAN = noise(48, 32)
GREY = CLEAN.convert("L")
PNG = encoded(CLEAN)


def distance(given, expected=CLEAN):
    found = read_picture(given, LIMITS)
    assert (found.mode, found.size) == ("RGB", expected.size)
    return np.abs(np.asarray(found, int) - np.asarray(expected.convert("RGB"))).max()


@pytest.mark.parametrize("format", ["PNG", "WEBP", "TIFF", "JPEG"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_turns_it_as_viewers_do(orientation, format):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encoded(CLEAN, format, exif=exif, lossless=True)
    assert distance(data, ImageOps.exif_transpose(Image.open(io.BytesIO(data)))) == 0
    assert (read_picture(data, LIMITS).size == CLEAN.size) == (orientation < 5)


@pytest.mark.filterwarnings("ignore")
def test_damaged_exif_is_ignored():
    assert distance(encoded(CLEAN, exif=b"Exif\0\0MM\0*\xff\xff\xff\xff")) == 0


@pytest.mark.parametrize("format", ["PNG", "WEBP", "BMP", "TIFF"])
def test_lossless_formats(format):
    assert distance(encoded(CLEAN, format, lossless=True)) == 0


def test_cmyk():
    assert distance(encoded(CLEAN.convert("CMYK"), "TIFF")) == 0
    assert distance(encoded(CLEAN.convert("CMYK"), "JPEG", quality=100)) <= 4


@pytest.mark.parametrize("mode", ["L", "1", "P"])
def test_few_colours(mode):
    assert distance(encoded(CLEAN.convert(mode)), CLEAN.convert(mode)) == 0


@pytest.mark.parametrize(
    ("dtype", "white", "format"),
    [("<u2", 65535, "PNG"), (">u2", 65535, "TIFF"), ("i4", 65535, "TIFF"), ("f4", 1, "TIFF")],
)
def test_deep_greys_are_scaled_rather_than_clipped(dtype, white, format):
    deep = (np.asarray(GREY, float) * white / 255).astype(dtype)
    assert distance(encoded(Image.fromarray(deep), format), GREY) == 0


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png(width, height, depth, rows):
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, 2, 0, 0, 0))
    return PNG[:8] + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


HISTORY = b"<rdf:li>an earlier version</rdf:li>" * 50_000
DEFLATED = zlib.compress(HISTORY)
METADATA = {
    "zTXt": chunk(b"zTXt", b"workflow\0\0" + DEFLATED),
    "iTXt": chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + DEFLATED),
    "over 64 MiB": chunk(b"zTXt", b"note\0\0" + zlib.compress(HISTORY[: 2**20 - 1])) * 70,
    "a colour profile": chunk(b"iCCP", b"printer\0\0" + DEFLATED),
    "a wrong checksum": chunk(b"tEXt", b"Author\0me")[:-1] + b"?",
    "not deflated": chunk(b"zTXt", b"XML:com.adobe.xmp\0\0text"),
    "cut short": chunk(b"pHYs", b"\0"),
}


@pytest.mark.parametrize("metadata", METADATA.values(), ids=METADATA)
def test_no_metadata_keeps_a_png_from_being_seen(metadata):
    for place in (33, -12):  # after the header, and before the end
        assert distance(PNG[:place] + metadata + PNG[place:]) == 0


def test_long_metadata_still_turns_a_png():
    text = zlib.compress(HISTORY + b'<rdf:Description tiff:Orientation="6"/>')
    turned = PNG[:33] + chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0en\0\0" + text) + PNG[33:]
    assert distance(turned, CLEAN.transpose(Image.Transpose.ROTATE_270)) == 0


def test_sixteen_bit_colour():
    deep = (np.asarray(CLEAN, int) * 257).astype(">u2")
    assert distance(png(48, 32, 16, b"".join(b"\0" + row.tobytes() for row in deep))) == 0


@pytest.mark.parametrize(
    ("mode", "format"), [("RGBA", "PNG"), ("RGBA", "WEBP"), ("LA", "PNG"), ("P", "GIF")]
)
def test_what_is_transparent_is_white(mode, format):
    picture, expected = Image.new(mode, (8, 8)), Image.new("RGB", (8, 8), "white")
    if mode == "P":
        picture.putpalette([0] * 6)
        picture.info["transparency"] = 0
    picture.paste({"RGBA": (0, 0, 0, 255), "LA": (0, 255), "P": 1}[mode], (2, 2, 6, 6))
    expected.paste("black", (2, 2, 6, 6))
    assert distance(encoded(picture, format, lossless=True), expected) == 0


def test_half_transparent_is_half_white():
    assert (
        read_picture(Image.new("RGBA", (1, 1), (0, 0, 0, 128)), LIMITS).getpixel((0, 0))[0] == 127
    )


def test_arrays():
    array = np.asarray(CLEAN)
    assert distance(array) == distance(array.transpose(2, 0, 1)) == 0
    assert distance(np.asarray(GREY), GREY) == 0
    with pytest.raises(BadMedia, match="uint8"):
        read_picture(array / 255, LIMITS)


@pytest.mark.parametrize("side", [2000, 100_000])
def test_pixels_are_counted_from_the_header(side):
    with pytest.raises(BadMedia, match="--max-media-pixels"):
        read_picture(png(side, side, 8, b""), LIMITS)


def test_the_flag_is_not_advised_where_pillow_has_the_last_word():
    with pytest.raises(BadMedia, match=r"Pillow's 178,956,970 pixels: scale it down$"):
        read_picture(png(16320, 12240, 8, b""), replace(LIMITS, max_pixels=2**28))


@pytest.mark.parametrize("data", [b"", b"<svg/>", encoded(CLEAN, "EPS"), encoded(CLEAN, "PPM")])
def test_other_formats_are_refused(data):
    with pytest.raises(BadMedia, match="none of the formats"):
        read_picture(data, LIMITS)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF"])
def test_damage_gives_a_picture_or_a_sentence(format):
    data, chance = encoded(CLEAN, format), random.Random(0)
    with pytest.raises(BadMedia):
        read_picture(data[: len(data) // 2], LIMITS)
    for _ in range(60):
        damaged = bytearray(data)
        for _ in range(3):
            damaged[chance.randrange(160)] = chance.randrange(256)
        try:
            assert read_picture(bytes(damaged), LIMITS).mode == "RGB"
        except BadMedia as problem:
            assert "\n" not in str(problem)


def test_spellings_of_base64():
    usual = base64.b64encode(PNG).decode()
    for text in (
        base64.encodebytes(PNG).decode(),
        base64.urlsafe_b64encode(PNG).decode().rstrip("="),
        usual.replace("+", "%2B"),
    ):
        assert read_source(f"DATA:;base64,{text}", LIMITS) == PNG
    assert read_source(usual, LIMITS) == PNG


@pytest.mark.parametrize("shift", range(3))
def test_long_percent_encoded_base64(shift):
    text = " " * shift + "%2F" * 50_000
    assert read_source(f"data:;base64,{text}", LIMITS) == b"\xff" * 37_500


@pytest.mark.parametrize(
    ("source", "sentence"),
    [
        ("data:image/png,abc", "data:TYPE;base64,DATA"),
        ("data:image/png;base64,a*bé", "valid base64"),
        ("ftp://host/a.png", "must be a data:"),
        ("file:///a.png", "needs --allowed-local-media-path"),
        ("a.png", "needs --allowed-local-media-path"),
        (data_url(PNG), "--max-media-bytes"),
        (PNG, "--max-media-bytes"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_bad_sources(source, sentence):
    with pytest.raises(BadMedia, match=sentence):
        read_source(source, replace(LIMITS, max_bytes=len(PNG) - 1))


def test_local_files_stay_within_their_folder(tmp_path):
    folder = tmp_path.resolve() / "open"
    (folder / "inner").mkdir(parents=True)
    (secret := tmp_path / "open-not.png").write_bytes(PNG)
    (allowed := folder / "a b.png").write_bytes(PNG)
    (folder / "link.png").symlink_to(secret)
    os.mkfifo(folder / "pipe.png")
    limits = replace(LIMITS, local_folder=folder)
    for source in (allowed, str(allowed), allowed.as_uri()):
        assert read_source(source, limits) == PNG
    for path in (secret, folder / "link.png", folder / "../open-not.png", tmp_path / "absent.png"):
        with pytest.raises(BadMedia, match="outside the folder"):
            read_source(f"file://{path}", limits)
    for name, sentence in [
        ("pipe.png", "not a regular file"),
        ("inner", "cannot be read"),
        ("absent.png", "cannot be read"),
        ("a%00.png", "not a valid path"),
    ]:
        with pytest.raises(BadMedia, match=sentence):
            read_source(f"file://{folder}/{name}", limits)
    with pytest.raises(BadMedia, match="--max-media-bytes"):
        read_source(allowed, replace(limits, max_bytes=10))
