"""POST /api/embed, and the older /api/embeddings"""

from __future__ import annotations

import time
from collections.abc import Callable

from starlette.responses import Response

from stoker.server.api.common import Json
from stoker.server.api.ollama.body import OllamaBody, choose_model, nanoseconds
from stoker.server.api.pooling.body import PoolingBody, Texts
from stoker.server.api.pooling.reply import Results, reply
from stoker.server.context import RequestContext
from stoker.server.endpoint import post
from stoker.server.http.replies import encoded


class EmbedBody(OllamaBody, kw_only=True):
    """The body of /api/embed."""

    input: str | Texts = ""
    truncate: bool = True
    dimensions: int | None = None


class EmbeddingsBody(OllamaBody, kw_only=True):
    """The body of /api/embeddings."""

    prompt: str = ""


def embed(context: RequestContext, body: EmbedBody) -> Response:
    limit = context.model.info.max_model_len if body.truncate else None
    fields = PoolingBody(dimensions=body.dimensions, truncate_prompt_tokens=limit, normalize=True)

    def written(results: Results) -> Json:
        return {
            "model": context.model_name,
            "embeddings": [encoded(each.tolist()) for each in results.arrays],
            "total_duration": nanoseconds(context.arrived_at, time.monotonic()),
            "load_duration": nanoseconds(context.arrived_at, context.loaded_at),
            "prompt_eval_count": results.envelope["usage"]["prompt_tokens"],
        }

    return _embedded(context, body, fields, body.input, written)


def embeddings(context: RequestContext, body: EmbeddingsBody) -> Response:
    def written(results: Results) -> Json:
        return {"embedding": results.arrays[0].tolist() if results.arrays else []}

    return _embedded(context, body, PoolingBody(), body.prompt, written)


def _embedded(
    context: RequestContext,
    body: OllamaBody,
    fields: PoolingBody,
    given: str | list[str],
    write: Callable[[Results], Json],
) -> Response:
    """With no text, it only loads the model."""
    body.sampling()  # for its notices
    texts = ([given] if given else []) if isinstance(given, str) else given
    batch = context.model.pooler.pool("embed", texts, [fields.params()] * len(texts), name="input")
    return reply(context, fields, "ollama", batch, write)


ROUTES = [
    post("/api/embed", EmbedBody, embed, choose_model),
    post("/api/embeddings", EmbeddingsBody, embeddings, choose_model),
]
