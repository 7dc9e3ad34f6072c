"""POST /invocations, the one route through which SageMaker lets clients reach a container."""

from __future__ import annotations

import os
import re
from datetime import datetime, timedelta, timezone
from typing import Literal

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from stoker.errors import RequestError
from stoker.server.api.common import Json
from stoker.server.api.decisions import openai, system_one
from stoker.server.api.openai import chat, completions
from stoker.server.api.pooling import scores, vectors
from stoker.server.context import RequestContext
from stoker.server.endpoint import Action, Endpoint, service_of
from stoker.server.errors import HttpError
from stoker.server.http.body import Body
from stoker.server.http.replies import JsonReply

_HEADER = "x-amzn-sagemaker-"  # how each of its headers begins
_SESSION_TIME = timedelta(minutes=20)


class SessionBody(Body, kw_only=True, rename="camel", forbid_unknown_fields=True):
    """Opens or closes a session."""

    request_type: Literal["NEW_SESSION", "CLOSE"]


def session(context: RequestContext, body: SessionBody) -> Response:
    """SageMaker sends a session's requests to one machine, and so to its prefix cache.

    That is all that a session is for, so nothing is kept of it here.
    """
    if body.request_type == "NEW_SESSION":
        expiry = datetime.now(timezone.utc) + _SESSION_TIME
        opened = f"{os.urandom(16).hex()}; Expires={expiry:%Y-%m-%dT%H:%M:%SZ}"
        return JsonReply({}, headers={f"{_HEADER}new-session-id": opened})
    if not (key := context.headers.get(f"{_HEADER}session-id")):
        raise HttpError(424, "CLOSE needs the header X-Amzn-SageMaker-Session-Id.")
    if not re.fullmatch("[0-9a-f]{32}", key):
        raise RequestError("X-Amzn-SageMaker-Session-Id is no id that NEW_SESSION has given.")
    return JsonReply({}, headers={f"{_HEADER}closed-session-id": key})


def _pooled(context: RequestContext, body: vectors.InputBody) -> Response:
    handlers = {"embed": vectors.embeddings, "classify": vectors.classify}
    return handlers.get(context.model.pooler.task.name, vectors.pooling)(context, body)


# By the field that tells them apart.
_GENERATING = {
    "messages": Action(chat.ChatBody, chat.chat),
    "prompt": Action(completions.CompletionBody, completions.complete),
    "state": Action(system_one.SystemOneBody, system_one.decide),
    "questions": Action(openai.DecisionsBody, openai.decide),
}
_POOLING = {
    **dict.fromkeys(("input", "messages"), Action(vectors.InputBody, _pooled)),
    "query": Action(scores.RerankBody, scores.rerank),
    **dict.fromkeys(("queries", "text_1", "data_1"), Action(scores.ScoreBody, scores.score)),
}


def _pick(request: Request, fields: Json) -> Action:
    if "requestType" in fields:
        return Action(SessionBody, session)
    if adapter := request.headers.get(f"{_HEADER}adapter-identifier"):
        fields["model"] = adapter
    name = fields.get("model")
    served = service_of(request).find(name if isinstance(name, str) else None)
    actions = _GENERATING if served.card.generates else _POOLING
    for field, action in actions.items():
        if field in fields:
            return action
    raise RequestError(f"For this model, the body needs one of {', '.join(actions)}.")


ROUTES = [Route("/invocations", Endpoint(_pick), methods=["POST"])]
