"""From the bytes of a request to a typed body, or to an error that names the field at fault."""

from __future__ import annotations

import asyncio
import json
import math
import os
import re
import time
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, TypeVar

import msgspec
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request

from stoker.errors import RequestError
from stoker.server import footprint
from stoker.server.admission import Place
from stoker.server.errors import HttpError, SchemaError

MAX_BODY_BYTES = 32 * 2**20
MAX_OBJECTS = 2**20  # parsing holds the GIL, for longer with each string, list and map
MAX_DEPTH = 64  # templates and encoders recurse over parts of a body
MAX_LABEL_LENGTH = 512  # each chunk repeats the id, and the engine hashes the salt for each choice

Label = Annotated[str, msgspec.Meta(max_length=MAX_LABEL_LENGTH)]

_MAX_UNCOUNTED_BYTES = 2**16  # of a body that has no place
_MAX_DIAGNOSED_BYTES = 2**23  # of a body's footprint; beyond that, the search takes too long
_SLOWEST_BYTES_PER_SECOND = 2**14  # of a client, once the server's patience is spent
_SURROGATE = re.compile("[\ud800-\udfff]")
_TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep"


class Body(msgspec.Struct, kw_only=True):
    """The schema of a request. Fields that it does not name are ignored."""

    # Fields that would change the answer but are not served, each with the values that ask nothing.
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {}
    # Fields that may hold a JSON schema, in which a null is a value.
    keeps_nulls: ClassVar[frozenset[str]] = frozenset()

    model: str | None = None

    @property
    def adapter(self) -> str | None:
        """The name of one, in a dialect that has a field for it besides `model`."""
        return None

    @property
    def compiles(self) -> bool:
        """Whether preparing it compiles a grammar or a template, which can take seconds."""
        return False

    @property
    def num_samples(self) -> int:
        """The largest `n` of any of its prompts."""
        return 1


AnyBody = TypeVar("AnyBody", bound=Body)


def request_name(headers: Headers, given: str | None) -> str:
    name = headers.get("x-request-id") or given or os.urandom(16).hex()
    if len(name) > MAX_LABEL_LENGTH:
        message = f"X-Request-Id may hold at most {MAX_LABEL_LENGTH} characters."
        raise RequestError(message, "request_id")
    return name


async def read_body(
    request: Request, patience: float | None, place: Place | None = None
) -> bytearray:
    # Requiring JSON's type also keeps out the forms that any web page may post to localhost.
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if media_type not in ("application/json", ""):
        raise SchemaError("The body must be sent with 'Content-Type: application/json'.")
    most = MAX_BODY_BYTES if place else _MAX_UNCOUNTED_BYTES
    _check_size(int(request.headers.get("content-length", 0)), most)
    data, began, has_more = bytearray(), time.monotonic(), True
    while has_more:
        credit = len(data) / _SLOWEST_BYTES_PER_SECOND - (time.monotonic() - began)
        seconds = None if patience is None else patience + min(credit, 0)
        try:
            message = await asyncio.wait_for(request.receive(), seconds)
        except asyncio.TimeoutError:
            problem = f"The body came too slowly, and was given up after {len(data)} bytes"
            raise HttpError(408, f"{problem}; send it again, or raise --client-timeout.") from None
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        piece, has_more = message.get("body", b""), message.get("more_body", False)
        _check_size(len(data) + len(piece), most)
        if place:
            place.take(size=len(piece))
        data += piece
    if not data and "upgrade" in request.headers:  # Java's client asks for h2c by default
        raise SchemaError("A request with an Upgrade header loses its body; use plain HTTP/1.1.")
    return data


def _check_size(size: int, most: int) -> None:
    if size > most:
        shown = f"{most >> 20} MiB" if most >> 20 else f"{most >> 10} KiB"
        raise HttpError(413, f"The body is larger than {shown}.")


def parse_body(
    data: bytes | bytearray, schema: type[AnyBody], place: Place | None = None
) -> AnyBody:
    """Null fields are dropped first, at every level, so a schema's defaults apply to them."""
    if len(data) > MAX_OBJECTS and footprint.count_objects(data) > MAX_OBJECTS:
        raise HttpError(413, f"The body has more than {MAX_OBJECTS} strings, lists and maps.")
    if place:
        place.take(size=footprint.of_parsing(data))
    try:
        fields = msgspec.json.decode(data)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise _diagnose(data, error) from None
    if not isinstance(fields, dict):
        raise SchemaError("The body must be a JSON object.")
    present = {name: value for name, value in fields.items() if value is not None}
    for name, value in present.items():
        _tidy(value, name, MAX_DEPTH, keep_nulls=name in schema.keeps_nulls)
        if name in schema.unsupported and value not in schema.unsupported[name]:
            raise RequestError(f"{name} is not supported yet; leave it out.", name)
    try:
        return msgspec.convert(present, schema, str_keys=True)
    except msgspec.ValidationError as error:
        raise _name_field(str(error)) from None


def _tidy(value: object, param: str, depth_left: int, keep_nulls: bool) -> None:
    if isinstance(value, dict):
        for key in [key for key, item in value.items() if item is None and not keep_nulls]:
            del value[key]
        value = value.values()
    elif not isinstance(value, list):
        return
    if not depth_left:
        raise SchemaError(f"{param} {_TOO_DEEP}.", param)
    for item in value:
        if isinstance(item, (dict, list)):
            _tidy(item, param, depth_left - 1, keep_nulls)


def _name_field(complaint: str) -> RequestError:
    """msgspec says "Expected `int`, got `str` - at `$.stop_token_ids[0]`"."""
    problem, _, place = complaint.partition(" - at ")
    path = place.rpartition("`$")[2].rstrip("`").removesuffix("[...]")
    if missing := re.fullmatch(r"Object missing required field `(.+)`", problem):
        path = f"{path}.{missing[1]}".removeprefix(".")
        return SchemaError(f"{path} is required.", path)
    path = path.removeprefix(".")
    subject = f"A key of {path}" if place.startswith("`key`") else path
    problem = problem.replace(" | null", "").replace("`", "")
    message = f"{subject} is invalid: {problem[0].lower()}{problem[1:]}."
    return SchemaError(message, re.sub(r"(\[\d+\])+$", "", path))


def _diagnose(data: bytes | bytearray, error: Exception) -> RequestError:
    """msgspec refuses NaN and broken text without saying where. `json` lets them in to be found."""
    if footprint.of_parsing(data) > _MAX_DIAGNOSED_BYTES:
        return SchemaError(f"The body is not valid JSON: {error}.")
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
        return SchemaError(f"The body {_TOO_DEEP}.")
    except ValueError as syntax_error:
        return SchemaError(f"The body is not valid JSON: {syntax_error}.")
    return SchemaError(f"The body is not valid JSON: {error}.")


def _leaves(value: Any) -> Iterator[object]:
    if isinstance(value, (dict, list, tuple)):
        for item in value.items() if isinstance(value, dict) else value:
            yield from _leaves(item)
    else:
        yield value
