"""POST /score and /rerank, the latter in Cohere's shape and in text-embeddings-inference's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

import msgspec
from starlette.responses import Response

from stoker.errors import RequestError
from stoker.llm.metering import metering_tiles
from stoker.llm.pooling.batch import PoolingBatch, Vector
from stoker.llm.pooling.media import CONTENT
from stoker.pooling_params import PoolingParams
from stoker.server.admission import MAX_SEQUENCES
from stoker.server.api.common import Json
from stoker.server.api.common.transcript import holds_media
from stoker.server.api.pooling.body import Count, PoolingBody, Texts
from stoker.server.api.pooling.reply import Results, reply
from stoker.server.context import RequestContext
from stoker.server.endpoint import post

# A text, {"content": parts} as in a chat, or as Cohere's and Jina's clients send it, {"text": ...}.
Text = str | dict[str, Any]
Side = Text | Annotated[list[Text], msgspec.Meta(max_length=MAX_SEQUENCES)]
_QUERIES, _DOCUMENTS = ("queries", "text_1", "data_1"), ("documents", "items", "text_2", "data_2")
_MEDIA_KEYS = frozenset(("image", "image_url", "video", "audio", CONTENT))
_MOST_REPEATED_TOKENS = 2**23  # of a query, over all its documents


class PairsBody(PoolingBody, kw_only=True):
    """What both routes take besides their texts."""

    max_tokens_per_query: Count = 0  # 0 is no limit, like the next
    max_tokens_per_doc: Count = 0
    instruction: str | None = None

    @property
    def has_media(self) -> bool:
        return any(holds_media(getattr(self, x, None)) for x in ("query", *_QUERIES, *_DOCUMENTS))

    def params(self) -> PoolingParams:
        limits = {x: getattr(self, x) for x in ("max_tokens_per_query", "max_tokens_per_doc")}
        return replace(super().params(), extra_kwargs=limits)

    def side(self, *spellings: str) -> tuple[str, list[Any]]:
        names = [name for name in spellings if getattr(self, name) is not None]
        if len(names) != 1:
            raise RequestError(f"Exactly one of {', '.join(spellings)} is required.", spellings[0])
        texts = getattr(self, names[0])
        listed = texts if isinstance(texts, list) else [texts]
        return names[0], [_prompt(each, names[0]) for each in listed]

    def pairs(
        self, context: RequestContext, names: tuple[str, str], *sides: Sequence[object]
    ) -> PoolingBatch:
        pooler, (queries, documents) = context.model.pooler, sides
        variables = self.chat_template_kwargs or {}
        if self.instruction:
            pooler.check_variable("instruction")
            variables = {"instruction": self.instruction, **variables}
        with metering_tiles(context.take_tile):
            return pooler.score(
                queries,
                documents,
                self.params(),
                names=names,
                options=replace(self.options(), variables=variables),
                priority=self.priority,
                most_repeated=_MOST_REPEATED_TOKENS,
            )


class ScoreBody(PairsBody, kw_only=True):
    """The body of /score, whose two sides have several spellings."""

    text_1: Side | None = None
    text_2: Side | None = None
    data_1: Side | None = None
    data_2: Side | None = None
    queries: Side | None = None
    documents: Side | None = None
    items: Side | None = None


class RerankBody(PairsBody, kw_only=True):
    """The body of /rerank. With `texts` in place of `documents`, the reply is a bare list."""

    query: Text
    documents: Side | None = None
    top_n: Count = 0  # 0 is all
    return_documents: bool = True
    # text-embeddings-inference's
    texts: Texts | None = None
    return_text: bool = False
    raw_scores: bool | None = None
    truncate: bool = False
    truncation_direction: Literal["left", "right", "Left", "Right"] | None = None

    def params(self) -> PoolingParams:
        params = super().params()
        if self.truncate and params.truncate_prompt_tokens is None:
            params.truncate_prompt_tokens = -1
        if self.truncation_direction:
            params.truncation_side = self.truncation_direction.lower()
        if self.raw_scores is not None:
            params.use_activation = not self.raw_scores
        return params


def _prompt(given: Text, name: str) -> Text:
    match given:
        case str():
            return given
        case {"text": str(text)} if _MEDIA_KEYS.isdisjoint(given):
            return text
        case {"content": list()} if given.keys().isdisjoint({"text", *_MEDIA_KEYS} - {CONTENT}):
            return {CONTENT: given[CONTENT]}
    forms = "a string, {'text': ...} or {'content': [parts as in a chat]}"
    raise RequestError(f"Each of {name} must be {forms}.", name)


def score(context: RequestContext, body: ScoreBody) -> Response:
    def entry(result: Vector) -> Json:
        return {"object": "score", "score": result.item()}

    first, queries = body.side(*_QUERIES)
    second, documents = body.side(*_DOCUMENTS)
    batch = body.pairs(context, (first, second), queries, documents)
    return reply(context, body, "score", batch, lambda results: results.listed(entry))


def rerank(context: RequestContext, body: RerankBody) -> Response:
    name, texts = body.side("documents", "texts")

    def ranked(results: Results) -> object:
        scores = [result.item() for result in results.arrays]
        best = sorted(range(len(scores)), key=lambda index: -scores[index])[: body.top_n or None]
        if name == "texts":
            return [
                {"index": i, "score": scores[i], **({"text": texts[i]} if body.return_text else {})}
                for i in best
            ]
        entries: list[Json] = [{"index": i, "relevance_score": scores[i]} for i in best]
        for entry in entries if body.return_documents else ():
            text = texts[entry["index"]]
            is_text = isinstance(text, str)
            entry["document"] = {"text": text} if is_text else {"multi_modal": text[CONTENT]}
        return {**results.envelope, "results": entries}

    batch = body.pairs(context, ("query", name), [_prompt(body.query, "query")], texts)
    if name == "texts" and body.params().use_activation is not False:
        batch = context.model.pooler.as_probabilities(batch)
    return reply(context, body, "rerank", batch, ranked)


ROUTES = [
    *(post(path, ScoreBody, score) for path in ("/score", "/v1/score")),
    *(post(path, RerankBody, rerank) for path in ("/rerank", "/v1/rerank", "/v2/rerank")),
]
