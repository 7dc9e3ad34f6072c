"""From the bytes of a request to a typed body, or to an error that names the field at fault."""

from __future__ import annotations

import asyncio
import os
import re
import time
from collections.abc import Mapping
from itertools import islice
from typing import Annotated, Any, ClassVar, TypeVar

import msgspec
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request

from stoker.errors import RequestError
from stoker.server.admission import AdmissionSlot
from stoker.server.errors import OLLAMA_PREFIX, HttpError, SchemaError, notice, quoted
from stoker.server.http.converting import converted
from stoker.server.http.decoding import MAX_DEPTH, TOO_DEEP, decode

MAX_BODY_BYTES = 32 * 2**20
MAX_LABEL_LENGTH = 512  # each chunk repeats the id, and the engine hashes the salt for each choice

DRAWN_ID = "x-stoker-request-id"  # a header that the server adds, with the id that it will report

Label = Annotated[str, msgspec.Meta(max_length=MAX_LABEL_LENGTH)]

_MAX_UNCOUNTED_BYTES = 2**16  # of a body that has no admission slot
_MAX_NOTICES = 8  # for one request
_COMPRESSIONS = ("gzip", "deflate", "br", "zstd")
_SLOWEST_BYTES_PER_SECOND = 2**14  # of a client, once the server's timeout is spent


class BaseBody(msgspec.Struct, kw_only=True):
    """The schema of a request. Fields that it does not name have no effect."""

    # Fields that would change the answer but are not served, each with the values that ask nothing.
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {}
    # Fields that may hold a JSON schema or other free JSON, in which a null is a value.
    keeps_nulls: ClassVar[frozenset[str]] = frozenset()
    # Fields of the dialect that cannot change the answer. Any other unknown one is logged.
    harmless: ClassVar[frozenset[str]] = frozenset()

    @property
    def model_and_adapter(self) -> tuple[str | None, str | None]:
        """Its `model`, and the adapter's name in a dialect that has a field for that."""
        return None, None

    @property
    def has_media(self) -> bool:
        """Whether it holds or names an image or a video, which may take long to fetch."""
        return False

    @property
    def compiles(self) -> bool:
        """Whether preparing it compiles a grammar or a template, which can take seconds."""
        return False

    @property
    def num_samples(self) -> int:
        """The largest `n` of any of its prompts."""
        return 1


class Body(BaseBody, kw_only=True):
    """A request that may name a model. `BaseBody` has no field, so that it mixes with a struct."""

    model: str | None = None

    @property
    def model_and_adapter(self) -> tuple[str | None, str | None]:
        return self.model, None


AnyBody = TypeVar("AnyBody", bound=BaseBody)


def request_name(headers: Headers, given: str | None) -> str:
    """A request's id: its `X-Request-Id`, the one in its body, or a random one."""
    name = headers.get("x-request-id") or given or headers.get(DRAWN_ID) or os.urandom(16).hex()
    if len(name) > MAX_LABEL_LENGTH:
        message = f"X-Request-Id may hold at most {MAX_LABEL_LENGTH} characters."
        raise RequestError(message, "request_id")
    return name


async def read_body(
    request: Request, timeout: float | None, slot: AdmissionSlot | None = None
) -> bytearray:
    """Receives a JSON body within the limits of size and time, and counts it against `slot`."""
    # Requiring JSON's type also keeps out the forms that any web page may post to localhost.
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    # Ollama's scripts send that of `curl -d`. A browser would add an Origin.
    is_script = request.scope["path"].startswith(OLLAMA_PREFIX) and "origin" not in request.headers
    if media_type not in ("application/json", "") and not is_script:
        raise SchemaError("The body must be sent with 'Content-Type: application/json'.")
    if request.headers.get("content-encoding", "").lower() in _COMPRESSIONS:
        raise SchemaError("The body must not be compressed; send it with no Content-Encoding.")
    most = MAX_BODY_BYTES if slot else _MAX_UNCOUNTED_BYTES
    _check_size(int(request.headers.get("content-length", 0)), most)
    data, began, has_more = bytearray(), time.monotonic(), True
    while has_more:
        credit = len(data) / _SLOWEST_BYTES_PER_SECOND - (time.monotonic() - began)
        seconds = None if timeout is None else timeout + min(credit, 0)
        try:
            message = await asyncio.wait_for(request.receive(), seconds)
        except asyncio.TimeoutError:
            problem = f"The body came too slowly, and was given up after {len(data)} bytes"
            raise HttpError(408, f"{problem}; send it again, or raise --client-timeout.") from None
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        piece, has_more = message.get("body", b""), message.get("more_body", False)
        _check_size(len(data) + len(piece), most)
        if slot:
            slot.take(size=len(piece))
        data += piece
    return data


def _check_size(size: int, most: int) -> None:
    if size > most:
        shown = f"{most >> 20} MiB" if most >> 20 else f"{most >> 10} KiB"
        raise HttpError(413, f"The body is larger than {shown}.")


def parse_body(
    data: bytes | bytearray, schema: type[AnyBody], slot: AdmissionSlot | None = None
) -> AnyBody:
    return typed_body(fields_in(data, slot), schema)


def fields_in(data: bytes | bytearray, slot: AdmissionSlot | None) -> dict[str, Any]:
    """The fields of a body that are not null."""
    fields = decode(data, slot)
    if not isinstance(fields, dict):
        raise SchemaError("The body must be a JSON object.")
    return {name: value for name, value in fields.items() if value is not None}


def typed_body(present: dict[str, Any], schema: type[AnyBody]) -> AnyBody:
    """The fields as a `schema`. Nulls are dropped at every level, so that defaults apply."""
    for name, value in present.items():
        _tidy(value, name, MAX_DEPTH, keep_nulls=name in schema.keeps_nulls)
        if name in schema.unsupported and value not in schema.unsupported[name]:
            raise RequestError(f"{name} is not supported yet; leave it out.", name)
    known = {*schema.__struct_encode_fields__, *schema.unsupported, *schema.harmless}
    for name in islice((each for each in present if each not in known), _MAX_NOTICES):
        notice(f"The field {quoted(name)} of a request is unknown, and has no effect.")
    try:
        return converted(present, schema)
    except msgspec.ValidationError as error:
        raise _name_field(str(error)) from None


def _tidy(value: object, param: str, depth_left: int, keep_nulls: bool) -> None:
    """Drops null fields in place, and refuses a value that is nested too deeply."""
    if isinstance(value, dict):
        for key in [key for key, item in value.items() if item is None and not keep_nulls]:
            del value[key]
        value = value.values()
    elif not isinstance(value, list):
        return
    if not depth_left:
        raise SchemaError(f"{param} {TOO_DEEP}.", param)
    for item in value:
        if isinstance(item, (dict, list)):
            _tidy(item, param, depth_left - 1, keep_nulls)


def _name_field(complaint: str) -> RequestError:
    """Rewords msgspec's error, such as "Expected `int`, got `str` - at `$.stop[0]`"."""
    problem, _, location = complaint.partition(" - at ")
    path = location.rpartition("`$")[2].rstrip("`").removesuffix("[...]")
    if missing := re.fullmatch(r"Object missing required field `(.+)`", problem):
        path = f"{path}.{missing[1]}".removeprefix(".")
        return SchemaError(f"{path} is required.", path)
    path = path.removeprefix(".")
    subject = f"A key of {path}" if location.startswith("`key`") else path
    problem = problem.replace(" | null", "").replace("`", "")
    message = f"{subject} is invalid: {problem[0].lower()}{problem[1:]}."
    return SchemaError(message, re.sub(r"(\[\d+\])+$", "", path))
