"""GET /v1/models, /health, /version and /metrics"""

from __future__ import annotations

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from stoker import __version__
from stoker.server.endpoint import service_of
from stoker.server.metrics import CONTENT_TYPE
from stoker.server.replies import JsonReply


async def models(request: Request) -> Response:
    service = service_of(request)
    card = {
        "object": "model",
        "created": service.created,
        "owned_by": "stoker",
        "root": service.llm.core.args.model,
        "parent": None,
        "max_model_len": service.context,
        "permission": [],
    }
    cards = [{"id": name, **card} for name in service.model_names]
    return JsonReply({"object": "list", "data": cards})


async def health(request: Request) -> Response:
    service_of(request).check_health()
    return Response()


async def version(_request: Request) -> Response:
    return JsonReply({"version": __version__})


async def metrics(request: Request) -> Response:
    return Response(service_of(request).metrics.render(), media_type=CONTENT_TYPE)


ROUTES = [
    Route("/v1/models", models),
    Route("/health", health),
    Route("/version", version),
    Route("/metrics", metrics),
]
