"""The values of the flags about images and video."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from stoker.config import kinds

DEFAULT_COUNTS = {"image": 100, "video": 10}


def _counts(value: Any) -> dict[str, int]:
    """A JSON object, perhaps with a `count` in each value, or the older `image=2,video=1`."""
    if isinstance(value, str) and re.fullmatch(r"\w+=\d+(, ?\w+=\d+)*", value):
        value = dict(re.findall(r"(\w+)=(\d+)", value))
    counts = {}
    for kind, given in kinds.JSON.convert(value).items():
        if kind not in (*DEFAULT_COUNTS, "audio"):
            raise ValueError
        count = given.get("count") if isinstance(given, Mapping) else given
        counts[kind] = kinds.integer(0).convert(count)
    return counts


def _hosts(value: Any) -> list[str]:
    names = (name.strip() for each in kinds.NAMES.convert(value) for name in each.split(","))
    hosts = [name.lower().strip("[]").removesuffix(".") for name in names]
    if not all(re.fullmatch(r"\*|[\w.-]+|[0-9a-f.]*(:[0-9a-f.]*){2,}", host) for host in hosts):
        raise ValueError
    return hosts


COUNTS = kinds.Kind("JSON", 'counts such as {"image": 4, "video": 0}', _counts, has_keys=True)
HOSTS = kinds.Kind(
    "HOST...",
    "host names or addresses, with no port",
    _hosts,
    words="many",
    if_blank="let requests fetch from any public host",
)
GIB = kinds.number("a number of GiB from 0", lambda real: real >= 0)
