"""The kernels' sources, which a checkout has and a wheel does not. The build runs this file too."""

import zlib
from pathlib import Path

SOURCES = Path(__file__).with_name("kernels")


def checksum() -> int:
    """Of the C++ alone, so that an editor's backups do not count."""
    files = (path for path in SOURCES.glob("[a-z]*") if path.suffix in (".h", ".cpp"))
    return sum(zlib.crc32(path.read_bytes()) for path in files)
