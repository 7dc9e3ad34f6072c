"""From a URL, a path or base64 to the bytes of a file."""

from __future__ import annotations

import base64
import os
import re
import stat
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes

from stoker.multimodal.limits import BadMedia, MediaLimits

FRAME_LIST = "data:video/jpeg;base64,"  # vLLM's form: pictures in base64, with commas between

_SCHEME = re.compile(r"([a-zA-Z][\w+.-]{0,30}):")
# Unquoting millions of escapes at once would hold the GIL for seconds. No stretch cuts an escape.
_STRETCH = re.compile(r".{1,65536}[^%]{0,2}", re.DOTALL)


def read_source(source: str | bytes | os.PathLike[str], limits: MediaLimits) -> bytes:
    """The bytes that a request names. Raises `BadMedia`."""
    if isinstance(source, bytes):
        limits.check_bytes(len(source))
        return source
    if not isinstance(source, str):
        return _read_file(Path(source), limits)
    match scheme[1].lower() if (scheme := _SCHEME.match(source)) else None:
        case "data":
            return _read_data_url(source, limits)
        case "http" | "https":
            from stoker.multimodal.fetching import Fetcher

            return Fetcher(limits).fetch(source)
        case "file":
            path = re.sub(r"^file:(//(localhost)?(?=/))?", "", source, flags=re.IGNORECASE)
            return _read_file(Path(unquote(path)), limits)
        case None if "." in source:  # which base64 never has
            return _read_file(Path(source), limits)
        case None:
            return _read_base64(source, limits)
    raise BadMedia("must be a data:, http:, https: or file: URL")


def read_frame_list(url: str, limits: MediaLimits) -> list[bytes]:
    """The pictures in a URL that begins with `FRAME_LIST`. The limit on bytes is for them all."""
    limits.check_bytes((len(url) - len(FRAME_LIST)) * 3 // 4)
    limits.check_frames(url.count(","))
    return [_read_base64(each, limits) for each in url.split(",")[1:]]


def _read_data_url(url: str, limits: MediaLimits) -> bytes:
    """Decode a data: URL. Its media type is ignored: clients often get it wrong."""
    header, _, payload = url.partition(",")
    if not header.lower().endswith(";base64"):
        raise BadMedia("must be a data: URL of the form data:TYPE;base64,DATA")
    return _read_base64(payload, limits)


def _read_base64(text: str, limits: MediaLimits) -> bytes:
    """Decode base64, also broken into lines, unpadded, percent-encoded or in the URL alphabet."""
    limits.check_bytes(len(text) // 4)  # whatever its form, before it is copied
    try:
        unquoted = b"".join(unquote_to_bytes(each[0]) for each in _STRETCH.finditer(text))
        digits = unquoted.translate(None, b" \t\r\n").rstrip(b"=")
        limits.check_bytes(len(digits) * 3 // 4)
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), b"-_", validate=True)
    except ValueError:
        raise BadMedia("is neither a URL nor valid base64") from None


def _read_file(path: Path, limits: MediaLimits) -> bytes:
    """Read a file in the allowed folder. No message tells whether one outside it exists."""
    if limits.local_folder is None:
        raise BadMedia("is a local file, which needs --allowed-local-media-path")
    try:
        real = Path(os.path.realpath(path))
        if not real.is_relative_to(limits.local_folder):
            raise BadMedia("is a file outside the folder of --allowed-local-media-path")
        # Opening a pipe would wait for a writer.
        flags = os.O_NONBLOCK | os.O_NOFOLLOW
        with open(real, "rb", opener=lambda name, usual: os.open(name, usual | flags)) as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):
                raise BadMedia("is not a regular file")
            limits.check_bytes(status.st_size)
            return file.read(status.st_size)
    except OSError as error:
        raise BadMedia(f"cannot be read ({error.strerror})") from None
    except ValueError:
        raise BadMedia("is not a valid path") from None
