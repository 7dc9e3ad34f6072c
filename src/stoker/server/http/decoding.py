"""JSON to values, without keeping other threads waiting.

A call into msgspec holds the GIL to its end, and so does each later pass over one list. So what is
large is decoded part by part, and there are limits on how many values a body and a list may hold.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from stoker.errors import RequestError
from stoker.server import footprint
from stoker.server.admission import AdmissionSlot
from stoker.server.errors import HttpError, SchemaError

MAX_VALUES = 2**22
MAX_OBJECTS = 2**20
MAX_ITEMS = 2**20  # of one list, which is more than `_PART_BYTES` can hold
MAX_DEPTH = 64  # templates and encoders recurse over parts of a body
TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep"

_PART_BYTES = 2**19
_MAX_DIAGNOSED_BYTES = 2**23  # of a body's footprint; beyond that, the search takes too long
_SURROGATE = re.compile("[\ud800-\udfff]")

_whole = msgspec.json.Decoder().decode
_one_level = msgspec.json.Decoder(
    list[msgspec.Raw] | dict[str, msgspec.Raw] | str | int | float | bool | None
).decode


def in_utf8(data: bytes | bytearray) -> bytes | bytearray:
    """A body as plain UTF-8. Windows adds a byte order mark, and its older shell writes UTF-16."""
    encoding = json.detect_encoding(data)
    try:
        return data if encoding == "utf-8" else data.decode(encoding).encode()
    except UnicodeError as error:
        raise _invalid(error) from None


def decode(data: bytes | bytearray, slot: AdmissionSlot | None = None) -> Any:
    """Parses JSON within limits. An error names the field at fault, where one can be found."""
    counts = footprint.JsonCounts.of(data)
    if counts.values > MAX_VALUES:
        raise HttpError(413, f"The body has more than {MAX_VALUES} values; split the request.")
    if counts.objects > MAX_OBJECTS:
        raise HttpError(413, f"The body has more than {MAX_OBJECTS} strings, lists and maps.")
    if slot:
        slot.take(size=counts.size)
    try:
        return _in_parts(bytes(data), None, MAX_DEPTH + 1)  # a part would pin a bytearray's size
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        is_small = counts.size <= _MAX_DIAGNOSED_BYTES
        raise (_diagnose(data, error) if is_small else _invalid(error)) from None


def _in_parts(data: bytes | msgspec.Raw, param: str | None, depth_left: int) -> Any:
    if len(data) <= _PART_BYTES:
        return _whole(data)
    _check_length(_count_numbers(bytes(data)), param)
    value = _one_level(data)
    if not isinstance(value, list | dict):
        return value
    if not depth_left:
        raise SchemaError(f"{param or 'The body'} {TOO_DEEP}.", param)
    if isinstance(value, dict):
        return {key: _in_parts(value[key], param or key, depth_left - 1) for key in value}
    _check_length(len(value), param)
    return [_in_parts(each, param, depth_left - 1) for each in value]


def _count_numbers(text: bytes) -> int:
    """The length of a list of bare values, such as token ids, from its commas; else 0."""
    is_bare = text.startswith(b"[") and all(text.find(mark, 1) < 0 for mark in b'[{"')
    return text.count(b",") + 1 if is_bare else 0


def _check_length(length: int, param: str | None) -> None:
    if length > MAX_ITEMS:
        problem = f"has a list of {length} items, and the most is {MAX_ITEMS}"
        raise RequestError(f"{param or 'The body'} {problem}; shorten it.", param)


def _diagnose(data: bytes | bytearray, error: Exception) -> SchemaError:
    """Finds the field with NaN or broken text, which msgspec refuses without saying where."""
    try:
        fields = json.loads(data.decode(errors="surrogateescape"), parse_int=float)
        for name, value in fields.items() if isinstance(fields, dict) else ():
            param = _SURROGATE.sub("\ufffd", name)
            for leaf in _leaves([name, value]):
                if isinstance(leaf, float) and not math.isfinite(leaf):
                    return SchemaError(f"{param} holds NaN, infinity or too large a number.", param)
                if isinstance(leaf, str) and _SURROGATE.search(leaf):
                    return SchemaError(f"{param} holds a lone surrogate or invalid UTF-8.", param)
    except RecursionError:
        return SchemaError(f"The body {TOO_DEEP}.")
    except ValueError as syntax_error:
        return _invalid(syntax_error)
    return _invalid(error)


def _invalid(error: Exception) -> SchemaError:
    return SchemaError(f"The body is not valid JSON: {error}.")


def _leaves(value: Any) -> Iterator[object]:
    if isinstance(value, (dict, list, tuple)):
        for item in value.items() if isinstance(value, dict) else value:
            yield from _leaves(item)
    else:
        yield value
