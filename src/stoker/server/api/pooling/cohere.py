"""POST /v2/embed, which is Cohere's"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Annotated, ClassVar, Literal

import msgspec
import numpy as np
from starlette.responses import Response

from stoker.errors import RequestError
from stoker.llm.pooling.batch import PoolingBatch, Vector
from stoker.server.admission import MAX_SEQUENCES
from stoker.server.api.common import Json
from stoker.server.api.pooling.body import PoolingBody, Texts
from stoker.server.api.pooling.encodings import as_bytes
from stoker.server.api.pooling.reply import Results, reply
from stoker.server.context import RequestContext
from stoker.server.endpoint import post
from stoker.server.http.body import Label
from stoker.server.http.replies import encoded

Positive = Annotated[int, msgspec.Meta(ge=1)]

# The binary types have a bit for each value, eight to a number, with the first highest.
_TYPES: dict[str, Callable[[Vector], object]] = {
    "float": lambda vector: vector.tolist(),
    "base64": lambda vector: as_bytes(vector, "float32", "little"),
    "ubinary": lambda vector: np.packbits(vector >= 0).tolist(),
    "binary": lambda vector: (np.packbits(vector >= 0).astype(int) - 128).tolist(),
}


class Part(msgspec.Struct):
    """A piece of one of `inputs`."""

    type: Literal["text"]
    text: str


class Input(msgspec.Struct):
    """One of `inputs`, whose parts become lines of one text."""

    content: list[Part]


class EmbedBody(PoolingBody, kw_only=True):
    """The body of /v2/embed."""

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **PoolingBody.unsupported,
        "images": ([],),
    }

    texts: Texts | None = None
    inputs: Annotated[list[Input], msgspec.Meta(max_length=MAX_SEQUENCES)] | None = None
    input_type: Label | None = None
    output_dimension: Positive | None = None
    embedding_types: list[Label] = []  # noqa: RUF012 - msgspec copies it
    truncate: Literal["NONE", "START", "END"] = "END"
    max_tokens: Positive | None = None

    def batch(self, context: RequestContext) -> PoolingBatch:
        if (self.texts is None) == (self.inputs is None):
            raise RequestError("Exactly one of texts and inputs is required.", "texts")
        joined = ["\n".join(part.text for part in each.content) for each in self.inputs or ()]
        name, texts = ("inputs", joined) if self.texts is None else ("texts", self.texts)
        pooler, params = context.model.pooler, self.params()
        params = replace(params, dimensions=self.output_dimension or params.dimensions)
        if self.input_type:
            params.prompt_name = pooler.prompt_for(self.input_type, "input_type")
        limit = pooler.max_input_tokens
        limit = min(self.max_tokens or params.truncate_prompt_tokens or limit, limit)
        if self.truncate != "NONE":
            params.truncate_prompt_tokens = limit
            params.truncation_side = "left" if self.truncate == "START" else params.truncation_side
        batch = pooler.pool(
            "embed",
            texts,
            [params] * len(texts),
            name=name,
            options=self.options(),
            priority=self.priority,
        )
        longest = max((len(each.token_ids) for each in batch.readouts), default=0)
        if self.max_tokens and longest > self.max_tokens:
            message = f"An input has {longest} tokens, more than max_tokens, and truncate is NONE."
            raise RequestError(message, "max_tokens")
        return batch


def embed(context: RequestContext, body: EmbedBody) -> Response:
    types = dict.fromkeys(body.embedding_types or ["float"])
    if not types.keys() <= _TYPES.keys():
        raise RequestError(f"embedding_types may have {', '.join(_TYPES)}.", "embedding_types")
    batch, task = body.batch(context), context.model.pooler.task
    width = body.output_dimension or body.dimensions or task.dimensions or task.width
    if width % 8 and types.keys() & {"binary", "ubinary"}:
        message = f"Binary embeddings need a multiple of 8 dimensions, not {width}."
        raise RequestError(message, "embedding_types")

    def written(results: Results) -> Json:
        billed = {"input_tokens": results.envelope["usage"]["prompt_tokens"], "image_tokens": 0}
        return {
            "id": results.envelope["id"],
            "response_type": "embeddings_by_type",
            "embeddings": {t: [encoded(_TYPES[t](x)) for x in results.arrays] for t in types},
            **({} if body.texts is None else {"texts": body.texts}),
            "meta": {"api_version": {"version": "2"}, "billed_units": billed},
        }

    return reply(context, body, "embd", batch, written)


ROUTES = [post("/v2/embed", EmbedBody, embed)]
