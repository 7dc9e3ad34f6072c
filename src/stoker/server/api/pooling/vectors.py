"""POST /v1/embeddings, /pooling and /classify"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any, ClassVar, Literal

import msgspec
from starlette.responses import Response

from stoker.errors import RequestError
from stoker.llm.metering import metering_tiles
from stoker.llm.pooling.batch import PoolingBatch, Vector
from stoker.pooling_params import LateChunkingParams, PoolingParams
from stoker.server.admission import MAX_SEQUENCES
from stoker.server.api.common import Json
from stoker.server.api.common.sampling import one_value
from stoker.server.api.common.transcript import holds_media
from stoker.server.api.pooling.body import PoolingBody
from stoker.server.api.pooling.encodings import EmbedDtype, Endianness, as_bytes
from stoker.server.api.pooling.reply import Results, reply
from stoker.server.context import RequestContext
from stoker.server.endpoint import post
from stoker.server.http.body import Label
from stoker.server.http.replies import BytesReply, encoded


class LateChunking(msgspec.Struct, forbid_unknown_fields=True):
    """The keys of `late_chunking_params`."""

    chunk_size: int


class InputBody(PoolingBody, kw_only=True):
    """The body of these three routes."""

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **{x: y for x, y in PoolingBody.unsupported.items() if x != "late_chunking_params"},
        **dict.fromkeys(("max_tokens_per_doc", "max_tokens_per_query"), (0,)),
        "instruction": (),
        "embedding_types": ("float", ["float"]),
    }
    activations: ClassVar[tuple[str, ...]] = (*PoolingBody.activations, "normalized")

    input: str | list[str | int | list[int]] | None = None
    messages: list[dict[str, Any]] | None = None
    add_generation_prompt: bool | None = None  # by default, only if the model's files say so
    continue_final_message: bool = False
    encoding_format: Literal["float", "base64", "bytes", "bytes_only"] = "float"
    embed_dtype: EmbedDtype = "float32"  # of all but "float", like the next
    endianness: Endianness = "native"
    late_chunking_params: LateChunking | None = None
    # What hosted APIs have in place of `prompt_name`, `dimensions` and `normalize`.
    input_type: Label | None = None
    task: Label | None = None
    task_type: Label | None = None
    output_dimension: int | None = None
    output_dimensionality: int | None = None
    dimensionality: int | None = None
    normalized: bool | None = None

    @property
    def has_media(self) -> bool:
        return holds_media(self.messages)

    def batch(self, context: RequestContext, kind: str) -> PoolingBatch:
        pooler, name = context.model.pooler, "input" if self.messages is None else "messages"
        if self.late_chunking_params and self.encoding_format == "bytes":
            message = "The ranges of late chunking do not fit in a header; use float or base64."
            raise RequestError(message, "encoding_format")
        own = self._respelled(context, kind)
        prompts = self._inputs(context, own.prompt_name)
        params, options = [own] * len(prompts), self.options(is_rendered=name != "input")
        with metering_tiles(context.take_tile):
            return pooler.pool(
                kind, prompts, params, name=name, options=options, priority=self.priority
            )

    def _respelled(self, context: RequestContext, kind: str) -> PoolingParams:
        """The parameters, under whichever API's names they came."""
        names = {
            field: context.model.pooler.prompt_for(purpose, field)
            for field in ("input_type", "task", "task_type")
            if (purpose := getattr(self, field)) not in (None, kind)
        }
        sizes = ("dimensions", "output_dimension", "output_dimensionality", "dimensionality")
        params, late = self.params(), self.late_chunking_params
        return replace(
            params,
            late_chunking_params=LateChunkingParams(late.chunk_size) if late else None,
            prompt_name=one_value({"prompt_name": self.prompt_name} | names)[1],
            dimensions=one_value({field: getattr(self, field) for field in sizes})[1],
        )

    def _inputs(self, context: RequestContext, prompt_name: str | None) -> Sequence[object]:
        given = self.input
        if (given is None) == (self.messages is None):
            raise RequestError("Exactly one of input and messages is required.", "input")
        if given is None:
            return [self._rendered(context, prompt_name)]
        if isinstance(given, str) or (given and isinstance(given[0], int)):
            return [given]
        if not 0 < len(given) <= MAX_SEQUENCES:
            message = f"input must hold from 1 to {MAX_SEQUENCES} entries, not {len(given)}."
            raise RequestError(message, "input")
        return given

    def _rendered(self, context: RequestContext, prompt_name: str | None) -> object:
        return context.model.pooler.render(
            self.messages or [],
            prompt_name,
            self.chat_template_kwargs or {},
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
        )


def embeddings(context: RequestContext, body: InputBody) -> Response:
    write = partial(_arrays, body, "embedding", "embedding")
    is_per_token = context.model.pooler.task.name == "token_embed"
    batch = body.batch(context, "token_embed" if is_per_token else "embed")
    return reply(context, body, "embd", batch, write)


def pooling(context: RequestContext, body: InputBody) -> Response:
    batch = body.batch(context, body.task or context.model.pooler.task.name)
    return reply(context, body, "pooling", batch, partial(_arrays, body, "pooling", "data"))


def classify(context: RequestContext, body: InputBody) -> Response:
    def entry(probs: Vector) -> Json:
        label = context.model.pooler.task.labels[probs.argmax()]
        return {"label": label, "probs": probs.tolist(), "num_classes": len(probs)}

    batch = body.batch(context, "classify")
    return reply(context, body, "classify", batch, lambda results: results.listed(entry))


def _arrays(body: InputBody, kind: str, key: str, results: Results) -> object:
    """The results in the body's `encoding_format`."""
    binary = partial(as_bytes, dtype=body.embed_dtype, endianness=body.endianness)

    def entry(array: Vector) -> Json:
        in_base64 = body.encoding_format == "base64"  # which is how bytes are written in JSON
        return {"object": kind, key: encoded(binary(array) if in_base64 else array.tolist())}

    if body.encoding_format in ("float", "base64"):
        return results.listed(entry)
    parts = [binary(array) for array in results.arrays]
    if body.encoding_format == "bytes_only":
        return BytesReply(b"".join(parts))
    form = {"embed_dtype": body.embed_dtype, "endianness": body.endianness}
    metadata = results.listed(lambda array: {**form, "shape": array.shape})
    for each, part, end in zip(metadata["data"], parts, accumulate(map(len, parts)), strict=True):
        each |= {"start": end - len(part), "end": end}
    return BytesReply(b"".join(parts), headers={"metadata": json.dumps(metadata)})


ROUTES = [
    post("/v1/embeddings", InputBody, embeddings),
    post("/pooling", InputBody, pooling),
    post("/classify", InputBody, classify),
]
