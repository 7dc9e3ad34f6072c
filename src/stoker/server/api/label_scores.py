"""POST /generative_scoring: how likely a model that generates is to answer with a label's token."""

from __future__ import annotations

import time
from math import exp

import numpy as np
from starlette.responses import Response

from stoker.errors import EngineError, RequestError
from stoker.llm.request import GenerationRequest
from stoker.sampling_params import SamplingParams
from stoker.server import footprint
from stoker.server.admission import check_sequences
from stoker.server.api.common import Json
from stoker.server.api.common.counting import MAX_TEXT_BYTES
from stoker.server.api.common.logprobs import floored
from stoker.server.choices import Choices
from stoker.server.context import RequestContext, fields_named
from stoker.server.endpoint import post
from stoker.server.http.body import Body, Label, request_name
from stoker.server.http.replies import LateJsonReply


class ScoringBody(Body, kw_only=True):
    """The body of /generative_scoring. Each item is scored after the query, or before it."""

    query: str | list[int]
    items: list[str | list[int]]
    label_token_ids: list[int]  # the score is the first one's probability
    apply_softmax: bool = True  # among the labels, and not the whole vocabulary
    item_first: bool = False
    add_special_tokens: bool = True  # to the query
    priority: int = 0
    cache_salt: Label | None = None
    request_id: Label | None = None


def score(context: RequestContext, body: ScoringBody) -> Response:
    for name in ("items", "label_token_ids"):
        if not getattr(body, name):
            raise RequestError(f"{name} must hold at least one item.", name)
    if (mode := context.model.info.args.logprobs_mode).endswith("logits"):
        raise RequestError(f"Scores need logprobs, but logprobs_mode is {mode}.", "model")
    check_sequences(len(body.items), "items")
    reply_id = f"generative-scoring-{request_name(context.headers, body.request_id)}"
    with fields_named({"logprob_token_ids": "label_token_ids", "prompt": "items"}):
        params = SamplingParams(temperature=0, max_tokens=1, logprob_token_ids=body.label_token_ids)
        requests = [
            GenerationRequest(each, params, priority=body.priority, cache_salt=body.cache_salt)
            for each in _prompts(context, body)
        ]
        choices = Choices(context, reply_id, context.prepare(reply_id, requests))
    return LateJsonReply(lambda: _reply(choices, body))


def _prompts(context: RequestContext, body: ScoringBody) -> list[list[int]]:
    def ids(given: str | list[int], special: bool) -> list[int]:
        if isinstance(given, list):
            return given
        return context.tokenize(given, add_special_tokens=special, max_bytes=MAX_TEXT_BYTES)

    query, prompts = ids(body.query, body.add_special_tokens), []
    for item in (ids(each, False) for each in body.items):
        context.slot.take(size=footprint.NUMBER * (len(query) + len(item)), param="items")
        prompts.append(item + query if body.item_first else query + item)
    return prompts


async def _reply(choices: Choices, body: ScoringBody) -> Json:
    data = []
    for whole in await choices.complete():
        if not whole.logprobs:
            raise EngineError("The request was aborted; try again.")
        logprobs = [
            floored(whole.logprobs[0][each]) for each in dict.fromkeys(body.label_token_ids)
        ]
        total = np.logaddexp.reduce(logprobs) if body.apply_softmax else 0
        data.append({"index": whole.index, "object": "score", "score": exp(logprobs[0] - total)})
    num_read, num_written = choices.num_prompt_tokens, choices.num_completion_tokens
    return {
        "id": choices.id,
        "object": "list",
        "created": int(time.time()),
        "model": choices.context.model_name,
        "data": data,
        "usage": {
            "prompt_tokens": num_read,
            "completion_tokens": num_written,
            "total_tokens": num_read + num_written,
        },
    }


ROUTES = [post("/generative_scoring", ScoringBody, score)]
