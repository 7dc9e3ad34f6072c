"""From a photo as people have it to what it looks like: upright RGB on a plain ground."""

from __future__ import annotations

import io
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from stoker.multimodal.limits import BadMedia, MediaLimits

# Pillow knows dozens more, of which one runs Ghostscript.
FORMATS = ("JPEG", "PNG", "WebP", "GIF", "BMP", "TIFF", "AVIF")
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

WHITE = (255, 255, 255)
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
# A chunk is its length and its type, then that many bytes, then a checksum.
_HEAD, _CHECKSUM = struct.Struct(">I4s"), struct.Struct(">I")
_KEPT = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND", b"eXIf")
_TEXTS = (b"tEXt", b"zTXt", b"iTXt")
_ORIENTING = (b"XML:com.adobe.xmp", b"Raw profile type exif", b"exif")  # keywords of texts
_MAX_TEXT_BYTES = 2**24


def read_picture(
    given: object, limits: MediaLimits, ground: tuple[int, ...] = WHITE
) -> Image.Image:
    """Decode a file's bytes, an array or a Pillow image, which is left as it is."""
    try:
        image = _open(given)
        limits.check_pixels(*image.size)  # so far, only the header has been read
        image.load()
        return _upright(_as_rgb(image, ground), image)
    except BadMedia:
        raise
    except Image.DecompressionBombError:
        if limits.max_pixels < (ceiling := 2 * (Image.MAX_IMAGE_PIXELS or 0)):
            raise limits.too_many_pixels() from None
        raise BadMedia(f"has more than Pillow's {ceiling:,} pixels: scale it down") from None
    except UnidentifiedImageError:
        raise BadMedia(f"is in none of the formats {', '.join(FORMATS)}: convert it") from None
    except Exception as error:  # Pillow's decoders raise all sorts
        raise BadMedia(f"is damaged ({str(error)[:80]})") from None


def _open(given: object) -> Image.Image:
    if isinstance(given, Image.Image):
        return given
    if isinstance(given, bytes):
        file = _bare_png(given) if given.startswith(_PNG_SIGNATURE) else given
        return Image.open(io.BytesIO(file), formats=[name.upper() for name in FORMATS])
    if hasattr(given, "__array__"):
        array = np.asarray(given)
        if array.ndim == 3 and array.shape[0] in (1, 3, 4) and array.shape[2] > 4:
            array = array.transpose(1, 2, 0)  # as torch has it
        if array.dtype == np.uint8 and (array.ndim == 2 or array.shape[2:] in ((1,), (3,), (4,))):
            return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)
    raise BadMedia("must be a Pillow image, a uint8 array of one, the bytes of a file or a URL")


def _as_rgb(image: Image.Image, ground: tuple[int, ...]) -> Image.Image:
    if image.mode[0] in "IF":
        image = _in_eight_bits(image)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    behind = Image.new("RGBA", image.size, ground)
    return Image.alpha_composite(behind, image.convert("RGBA")).convert("RGB")


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """Scale deep greys to 8 bits. Pillow would clip them, to a white picture or a black one."""
    values = np.nan_to_num(np.asarray(image, np.float32))
    # Floats and 32-bit integers do not say what white is.
    whites = (65535,) if ";16" in image.mode else (1, 255, 65535)
    highest = float(values.max())
    white = next((each for each in whites if highest <= each), highest)
    grey = np.rint(values.clip(0) * np.float32(255 / white)).astype(np.uint8)
    if isinstance(clear := image.info.get("transparency"), int):
        grey = np.dstack([grey, np.uint8(255) * (values != clear)])
    return Image.fromarray(grey)


def _upright(image: Image.Image, original: Image.Image) -> Image.Image:
    turn = None
    with suppress(Exception):  # viewers too show a photo whose metadata is damaged
        turn = _TO_UPRIGHT.get(original.getexif().get(ExifTags.Base.Orientation, 1))
    return image if turn is None else image.transpose(turn)


def _bare_png(file: bytes) -> bytes:
    """A PNG file without the metadata that has no bearing on how it looks.

    Pillow refuses a whole file for one chunk of metadata that is damaged, or inflates to more than
    1 MiB, as the history that editors and image generators leave does. Viewers show such files.
    Texts that may say which way is up stay, inflated.
    """
    segments, wanted = [_PNG_SIGNATURE], set(_ORIENTING)
    for kind, chunk in _chunks(file):
        if kind in _KEPT:
            segments.append(chunk)
        elif kind in _TEXTS:
            keyword, _, rest = chunk[_HEAD.size : -_CHECKSUM.size].partition(b"\0")
            if keyword in wanted:
                wanted.remove(keyword)
                with suppress(zlib.error):
                    segments.append(_text_chunk(keyword + b"\0" + _text(kind, rest)))
    return b"".join(segments)


def _chunks(file: bytes) -> Iterator[tuple[bytes, bytes]]:
    start, kind = len(_PNG_SIGNATURE), b""
    while kind != b"IEND" and start + _HEAD.size <= len(file):
        length, kind = _HEAD.unpack_from(file, start)
        end = start + _HEAD.size + length + _CHECKSUM.size
        yield kind, file[start:end]
        start = end


def _text(kind: bytes, rest: bytes) -> bytes:
    """After its keyword, zTXt has a method. iTXt has a flag, a method and two strings."""
    if kind == b"zTXt":
        is_deflated, text = True, rest[1:]
    elif kind == b"iTXt":
        is_deflated, text = rest[:1] != b"\0", rest[2:].split(b"\0", 2)[-1]
    else:
        is_deflated, text = False, rest
    if is_deflated:
        return zlib.decompressobj().decompress(text, _MAX_TEXT_BYTES)
    return text[:_MAX_TEXT_BYTES]


def _text_chunk(content: bytes) -> bytes:
    checksum = _CHECKSUM.pack(zlib.crc32(b"tEXt" + content))
    return _HEAD.pack(len(content), b"tEXt") + content + checksum
