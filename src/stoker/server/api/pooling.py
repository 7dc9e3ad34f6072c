"""POST /v1/embeddings, /classify, /score and /rerank"""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from starlette.responses import Response

from stoker.errors import RequestError
from stoker.llm.deltas import DeltaReader
from stoker.llm.pooling.batch import PoolingBatch, PoolingState, Vector
from stoker.llm.pooling.inputs import TextOptions
from stoker.pooling_params import PoolingParams
from stoker.server import footprint
from stoker.server.admission import MAX_SEQUENCES
from stoker.server.api.common import Json
from stoker.server.api.common.sampling import joint_salt, one_value
from stoker.server.context import RequestContext
from stoker.server.endpoint import post
from stoker.server.http.body import Body, Label, request_name
from stoker.server.http.replies import LateJsonReply, encoded
from stoker.server.metrics import RequestMeter

Texts = str | Annotated[list[str], msgspec.Meta(max_length=MAX_SEQUENCES)]
# Cohere's and Jina's clients may send a document as {"text": ...}.
Documents = Annotated[list[str | dict[str, Any]], msgspec.Meta(max_length=MAX_SEQUENCES)]
_MEDIA_KEYS = frozenset(("image", "image_url", "video", "audio", "content"))

_MANY_VALUES = 2**15  # writing these takes some milliseconds, for which other requests would wait
_MOST_REPEATED_TOKENS = 2**23  # of a query, over all its documents
_VALUE_BYTES = 24  # in a vector, and as text


class PoolingBody(Body, kw_only=True):
    """The fields that all four routes share."""

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **dict.fromkeys(("chat_template", "instruction", "lora_path", "rank_fields"), ()),
        **dict.fromkeys(("max_tokens_per_doc", "max_tokens_per_query"), (0,)),
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
        "padding": ("do_not_pad", False, "longest", True),  # inputs are packed, so none is padded
        # Cohere's, Voyage's and Jina's
        **dict.fromkeys(("max_chunks_per_doc", "relevant_spans"), ()),
        **dict.fromkeys(
            ("output_dtype", "embedding_type", "embedding_types"), ("float", ["float"])
        ),
        "late_chunking": (False,),
        # SGLang's
        **dict.fromkeys(("instruct", "label_token_ids", "score_extraction_token"), ()),
        **dict.fromkeys(("embed_override_token_id", "embed_overrides"), ()),
        **dict.fromkeys(("query_embed_overrides", "item_embed_overrides"), ()),
        **dict.fromkeys(("apply_softmax", "item_first", "return_token_logprobs"), (False,)),
        "return_pooled_hidden_states": (False,),
        "temperature": (1,),
    }
    # The last two are for media, which are refused.
    harmless: ClassVar[frozenset[str]] = frozenset(
        ("user", "rid", "media_io_kwargs", "mm_processor_kwargs")
    )

    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    prompt_name: Label | None = None
    add_special_tokens: bool | None = None  # by default, true for texts and false for messages
    chat_template_kwargs: dict[str, Any] | None = None
    dimensions: int | None = None
    use_activation: bool | None = None
    normalize: bool | None = None
    activation: bool | None = None
    priority: int = 0
    cache_salt: Label | None = None
    extra_key: Label | None = None
    request_id: Label | None = None

    def params(self) -> PoolingParams:
        return PoolingParams(
            dimensions=self.dimensions,
            use_activation=self.activation if self.use_activation is None else self.use_activation,
            normalize=self.normalize,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            truncation_side=self.truncation_side,
            prompt_name=self.prompt_name,
        )

    def options(self, *, is_rendered: bool = False) -> TextOptions:
        return TextOptions(self.add_special_tokens, self.chat_template_kwargs or {}, is_rendered)

    def prompts(self, given: Sequence[object]) -> list[Json]:
        return [
            {
                "prompt" if isinstance(x, str) else "prompt_token_ids": x,
                "cache_salt": joint_salt(self.cache_salt, self.extra_key),
            }
            for x in given
        ]

    def pairs(
        self, context: RequestContext, names: tuple[str, str], *sides: Sequence[object]
    ) -> PoolingBatch:
        queries, documents = map(self.prompts, sides)
        return context.model.pooler.score(
            queries,
            documents,
            self.params(),
            names=names,
            options=self.options(),
            priority=self.priority,
            most_repeated=_MOST_REPEATED_TOKENS,
        )


class InputBody(PoolingBody, kw_only=True):
    """The body of embeddings and of classify."""

    input: str | list[str | int | list[int]] | None = None
    messages: list[dict[str, Any]] | None = None
    add_generation_prompt: bool | None = None  # by default, only if the model's files say so
    continue_final_message: bool = False
    encoding_format: Literal["float", "base64"] = "float"
    # What hosted APIs have in place of `prompt_name`, `dimensions` and `normalize`.
    input_type: Label | None = None
    task: Label | None = None
    task_type: Label | None = None
    output_dimension: int | None = None
    output_dimensionality: int | None = None
    dimensionality: int | None = None
    normalized: bool | None = None

    def batch(self, context: RequestContext, kind: str) -> PoolingBatch:
        pooler, name = context.model.pooler, "input" if self.messages is None else "messages"
        own = self._respelled(context, kind)
        prompts = self.prompts(self._inputs(context, own.prompt_name))
        params, options = [own] * len(prompts), self.options(is_rendered=name != "input")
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
        params = self.params()
        return replace(
            params,
            prompt_name=one_value({"prompt_name": self.prompt_name} | names)[1],
            dimensions=one_value({field: getattr(self, field) for field in sizes})[1],
            use_activation=self.normalized
            if params.use_activation is None
            else params.use_activation,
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

    def _rendered(self, context: RequestContext, prompt_name: str | None) -> str:
        return context.model.pooler.render(
            self.messages or [],
            prompt_name,
            self.chat_template_kwargs or {},
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
        )


class ScoreBody(PoolingBody, kw_only=True):
    """The body of /score, whose two sides have several spellings."""

    text_1: Texts | None = None
    text_2: Texts | None = None
    data_1: Texts | None = None
    data_2: Texts | None = None
    queries: Texts | None = None
    documents: Texts | None = None
    items: Texts | None = None

    def side(self, *spellings: str) -> tuple[str, list[str]]:
        names = [name for name in spellings if getattr(self, name) is not None]
        if len(names) != 1:
            raise RequestError(f"Exactly one of {', '.join(spellings)} is required.", spellings[0])
        texts = getattr(self, names[0])
        return names[0], [texts] if isinstance(texts, str) else texts


class RerankBody(PoolingBody, kw_only=True):
    """The body of /rerank."""

    query: str
    documents: str | Documents
    top_n: Annotated[int, msgspec.Meta(ge=0)] = 0  # 0 is all
    return_documents: bool = True


def embeddings(context: RequestContext, body: InputBody) -> Response:
    def entry(vector: Vector) -> Json:
        in_base64 = body.encoding_format == "base64"  # which is how bytes are written in JSON
        values = vector.astype("<f4").tobytes() if in_base64 else vector.tolist()
        return {"object": "embedding", "embedding": encoded(values)}

    return _reply(context, body, "embd", body.batch(context, "embed"), _listed(entry))


def classify(context: RequestContext, body: InputBody) -> Response:
    def entry(probs: Vector) -> Json:
        label = context.model.pooler.task.labels[probs.argmax()]
        return {"label": label, "probs": probs.tolist(), "num_classes": len(probs)}

    batch = body.batch(context, "classify")
    return _reply(context, body, "classify", batch, _listed(entry))


def score(context: RequestContext, body: ScoreBody) -> Response:
    def entry(result: Vector) -> Json:
        return {"object": "score", "score": result.item()}

    first, queries = body.side("queries", "text_1", "data_1")
    second, documents = body.side("documents", "items", "text_2", "data_2")
    batch = body.pairs(context, (first, second), queries, documents)
    return _reply(context, body, "score", batch, _listed(entry))


def rerank(context: RequestContext, body: RerankBody) -> Response:
    documents = [body.documents] if isinstance(body.documents, str) else body.documents
    texts = [
        each.get("text") if isinstance(each, dict) and _MEDIA_KEYS.isdisjoint(each) else each
        for each in documents
    ]
    if not all(isinstance(text, str) for text in texts):
        raise RequestError("Each of documents must be a string, or {'text': ...}.", "documents")

    def ranked(results: list[Vector]) -> Json:
        scores = [result.item() for result in results]
        best = sorted(range(len(scores)), key=lambda index: -scores[index])[: body.top_n or None]
        entries: list[Json] = [{"index": i, "relevance_score": scores[i]} for i in best]
        for entry in entries if body.return_documents else ():
            entry["document"] = {"text": texts[entry["index"]]}
        return {"results": entries}

    batch = body.pairs(context, ("query", "documents"), [body.query], texts)
    return _reply(context, body, "rerank", batch, ranked)


def _listed(entry: Callable[[Vector], Json]) -> Callable[[list[Vector]], Json]:
    def fields(results: list[Vector]) -> Json:
        data = [{"index": index, **entry(result)} for index, result in enumerate(results)]
        return {"object": "list", "created": int(time.time()), "data": data}

    return fields


def _reply(
    context: RequestContext,
    body: PoolingBody,
    prefix: str,
    batch: PoolingBatch,
    fields: Callable[[list[Vector]], Json],
) -> Response:
    context.served.check_health(needs_weights=True)
    batch = replace(batch, inputs=[context.scoped(each) for each in batch.inputs])
    request_id = f"{prefix}-{request_name(context.headers, body.request_id)}"
    tokens = sum(len(each.prompt_token_ids) for each in batch.inputs)
    values = len(batch.inputs) * context.model.pooler.task.width
    size = tokens * footprint.NUMBER + values * _VALUE_BYTES
    # An embedder scores a pair as two inputs, and the limit is on pairs.
    context.slot.take(sequences=min(len(batch.inputs), MAX_SEQUENCES), size=size)
    if context.args.enable_log_requests:
        logging.getLogger("stoker").info(
            "Request %r: prompt_tokens=%d inputs=%d", request_id, tokens, len(batch.inputs)
        )

    def written(states: list[PoolingState]) -> Json:
        results = [output.outputs.data for output in batch.outputs(states)]
        usage = {"prompt_tokens": tokens, "completion_tokens": 0, "total_tokens": tokens}
        model = body.model or context.model_name
        envelope = {"id": request_id, "model": model, "weight_version": states[0].weight_version}
        return {**envelope, **fields(results), "usage": usage}

    async def content() -> Json:
        meters = [RequestMeter(context.served.metrics, each, request_id) for each in batch.inputs]
        try:
            states = await context.model.pool(batch, request_id)
            for meter, state in zip(meters, states, strict=True):
                meter.record(DeltaReader(state.prepared, by_token=False).take(state))
        finally:
            for meter in meters:
                meter.end("abort")
        if any(state.vector is None for state in states):
            context.served.check_health()
        if values <= _MANY_VALUES:
            return written(states)
        return await context.service.thread_pools.writing.run(partial(written, states))

    return LateJsonReply(content)


ROUTES = [
    post("/v1/embeddings", InputBody, embeddings),
    post("/classify", InputBody, classify),
    *(post(path, ScoreBody, score) for path in ("/score", "/v1/score")),
    *(post(path, RerankBody, rerank) for path in ("/rerank", "/v1/rerank", "/v2/rerank")),
]
