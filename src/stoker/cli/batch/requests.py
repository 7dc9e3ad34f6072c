"""Reads the input file, one line at a time."""

from __future__ import annotations

import hashlib
import io
import json
import os
import shutil
import tempfile
from collections.abc import Container, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from stoker.errors import RequestError, StartError
from stoker.sampling_params import checked_text, invalid
from stoker.server.http.body import MAX_BODY_BYTES

ID_PREFIX = "batch_req_"
URLS = (
    *("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"),
    *("/v1/embeddings", "/classify", "/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank"),
    *("/pooling", "/v2/embed"),
)


@dataclass(slots=True)
class Line:
    """One request of the input file, or the reason why its line is not one."""

    number: int
    id: str = ""  # a hash of the model and the request, by which a later run knows the result
    custom_id: str | int | None = None
    url: str = ""
    body: bytes = b""
    model: str = ""  # as the body names it
    adapter: str | None = None  # the one that answers it
    truncates: bool = False  # whether it lets its prompt be cut to the context
    problem: RequestError | None = None  # why it cannot be sent


@contextmanager
def open_input(path: str) -> Iterator[IO[str]]:
    """The input as seekable text. Raises `StartError` if it cannot be read or decoded."""
    with ExitStack() as cleanup:
        try:
            file: IO[bytes] = cleanup.enter_context(Path(path).open("rb"))
            if not file.seekable():  # a pipe, but the lines are read twice
                pipe, file = file, cleanup.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(pipe, file)
                file.seek(0)
            encoding = json.detect_encoding(file.read(4))
        except OSError as error:
            raise StartError(f"Cannot read the input file {path}: {error.strerror}.") from None
        # A broken character becomes a lone surrogate, for which its request alone is refused.
        errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
        try:
            yield io.TextIOWrapper(file, encoding, errors)
        except UnicodeDecodeError as error:
            raise StartError(
                f"The input file {path} is not whole {encoding.upper()} text ({error.reason}): "
                "save it again."
            ) from None


def read_lines(file: IO[str], model: str, adapters: Mapping[str, str]) -> Iterator[Line]:
    """Every line that is not blank, from the start of the file. `adapters` has paths by name."""
    file.seek(0)
    first_use: dict[str | int, int] = {}
    for number, text in enumerate(_texts(file), 1):
        # Files that were joined have a byte order mark in the middle.
        if text is not None and not (text := text.strip().strip("\ufeff")):
            continue
        line = Line(number)
        try:
            _read(line, text, first_use, adapters)
        except RequestError as error:
            line.problem = error.with_traceback(None)
        what = (line.number, text) if line.problem else (line.custom_id, line.url, line.body)
        sources = [model, adapters[line.model]] if line.model in adapters else [model]
        identity = ascii((*map(os.path.normpath, sources), what)).encode()
        line.id = ID_PREFIX + hashlib.sha256(identity).hexdigest()[:32]
        yield line


def _texts(file: IO[str]) -> Iterator[str | None]:
    """The file's lines. None stands for one that is too long, which is never held whole."""
    while text := file.readline(MAX_BODY_BYTES):
        fits = len(text) < MAX_BODY_BYTES
        yield text if fits else None
        while not fits and text and not text.endswith("\n"):
            text = file.readline(MAX_BODY_BYTES)


def _read(
    line: Line, text: str | None, first_use: dict[str | int, int], adapters: Container[str]
) -> None:
    fields = _fields(text)
    custom_id = fields.get("custom_id")
    if type(custom_id) not in (str, int) or custom_id == "":
        raise RequestError("custom_id is required, as a string.", "custom_id")
    checked_text("custom_id", str(custom_id))
    line.custom_id = name = fields["custom_id"]
    if (first := first_use.setdefault(name, line.number)) != line.number:
        raise RequestError(f"Line {first} has this custom_id too; make it unique.", "custom_id")
    method, url, body = fields.get("method") or "POST", fields.get("url"), fields.get("body")
    if method not in ("POST", "post"):
        raise invalid("method", "POST", method)
    if url not in URLS:
        raise invalid("url", f"one of {', '.join(URLS)}", url)
    if not isinstance(body, dict):
        raise RequestError("body is required, as a JSON object.", "body")
    if body.get("stream"):
        raise RequestError("A batch has no streams; leave out stream.", "stream")
    line.url, line.body = url, json.dumps(body).encode()
    line.model = str(body.get("model", ""))
    names = (str(body.get("lora_path") or ""), line.model, line.model.rpartition(":")[2])
    line.adapter = next((name for name in names if name in adapters), None)
    cuts = body.get("truncate", line.url == "/v2/embed") not in (False, None, "NONE")
    line.truncates = cuts or body.get("truncate_prompt_tokens") == -1


def _fields(text: str | None) -> dict[str, Any]:
    """Parses a line. NaN and broken text pass, so that the route's error has the custom_id."""
    if text is None:
        raise RequestError(f"The line is longer than {MAX_BODY_BYTES // 2**20} MiB.")
    try:
        fields = json.loads(text)
    except json.JSONDecodeError as error:
        raise RequestError(
            f"The line is not valid JSON ({error.msg}: column {error.colno}); write each request "
            "as one object on one line."
        ) from None
    except (ValueError, RecursionError):
        raise RequestError("The line holds too long a number, or is nested too deeply.") from None
    if not isinstance(fields, dict):
        raise RequestError("The line must be one JSON object, with custom_id, url and body.")
    return fields
