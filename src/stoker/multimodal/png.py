"""A PNG file without the metadata that has no bearing on how it looks.

Pillow refuses a whole file for one chunk of metadata that is damaged, or inflates to more than
1 MiB, as the history that editors and image generators leave does. Viewers show such files.
"""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress

SIGNATURE = b"\x89PNG\r\n\x1a\n"

# A chunk is its length and its type, then that many bytes, then a checksum.
_HEAD, _CHECKSUM = struct.Struct(">I4s"), struct.Struct(">I")
_KEPT = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND", b"eXIf")
_TEXTS = (b"tEXt", b"zTXt", b"iTXt")
_ORIENTING = (b"XML:com.adobe.xmp", b"Raw profile type exif", b"exif")  # keywords of texts
_MAX_TEXT_BYTES = 2**24


def bare(file: bytes) -> bytes:
    """Texts that may say which way is up stay, inflated."""
    segments, wanted = [SIGNATURE], set(_ORIENTING)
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
    start, kind = len(SIGNATURE), b""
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
