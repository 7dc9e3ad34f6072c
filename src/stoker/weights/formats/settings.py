"""Reading the values that several formats have in `quantization_config`."""

from __future__ import annotations

import json

from stoker.checkpoint.config import Config
from stoker.checkpoint.quantized import GROUP_MULTIPLE
from stoker.errors import StartError


def unsupported(settings: Config, key: str, supported: str) -> StartError:
    found = json.dumps(settings.values.get(key), default=str)[:80]
    return StartError(
        f"In {settings.source}, {key} is {found}, but stoker supports only {supported}: "
        "use such a checkpoint, or the 16-bit one with --quantization."
    )


def names(settings: Config, *keys: str) -> list[str]:
    """The entries of all of these lists."""
    found = []
    for key in filter(settings.has, keys):
        entries = settings.values[key]
        if not isinstance(entries, list) or not all(isinstance(entry, str) for entry in entries):
            raise settings.invalid(key, "a list of names")
        found += entries
    return found


def group_size(settings: Config, default: int | None = None) -> int:
    """How many inputs share a scale, or 0 for all of them."""
    size = max(settings.count("group_size", default, minimum=-1), 0)
    if size % GROUP_MULTIPLE:
        raise unsupported(settings, "group_size", f"multiples of {GROUP_MULTIPLE}, and -1")
    return size


def block_size(settings: Config, key: str) -> tuple[int, int]:
    """The outputs and the inputs of a block that shares a scale."""
    match settings.values.get(key):
        case [int(outputs), int(inputs)] if 0 < outputs < 2**31 and 0 < inputs < 2**31:
            if inputs % GROUP_MULTIPLE:
                raise unsupported(settings, key, f"widths that are multiples of {GROUP_MULTIPLE}")
            return outputs, inputs
    raise settings.invalid(key, "two positive whole numbers")
