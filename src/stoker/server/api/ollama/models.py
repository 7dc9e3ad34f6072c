"""The routes that describe models: /api/tags, ps, show, pull and version. None loads one."""

from __future__ import annotations

import asyncio
import hashlib
import time
from typing import ClassVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from stoker import __version__
from stoker.machine import describe_count
from stoker.server.api.common import Json
from stoker.server.api.ollama.body import find_model, timestamp
from stoker.server.endpoint import service_of, short_body
from stoker.server.http.body import Body
from stoker.server.http.replies import JsonReply
from stoker.server.served import ServedModel

API_VERSION = "0.13.0"  # the release whose routes these are: clients compare it to find features
_LONGEST_STAY_SECONDS = 10**9  # "for ever", as a date


class NameBody(Body, kw_only=True):
    """The body of /api/show and /api/pull."""

    harmless: ClassVar[frozenset[str]] = frozenset(("verbose", "stream", "insecure"))

    name: str | None = None  # the older field


async def tags(request: Request) -> Response:
    models = [
        _entry(served, name) | {"modified_at": timestamp(served.created)}
        for served in service_of(request).models
        for name in (*served.names, *served.adapter_names)
    ]
    return JsonReply({"models": models})


async def ps(request: Request) -> Response:
    service, models = service_of(request), []
    for served in service.loaded:
        size, left = served.card.contents.num_bytes, float(_LONGEST_STAY_SECONDS)
        if service.residency:
            resident = service.residency.residents[served]
            size, left = (
                resident.listed.num_bytes,
                min(left, resident.expires_at - time.monotonic()),
            )
        fields = {
            "size": size,
            "size_vram": 0 if served.is_on_cpu else size,
            "expires_at": timestamp(time.time() + left),
            "context_length": served.card.max_model_len,
        }
        models.append(_entry(served, served.names[0]) | fields)
    return JsonReply({"models": models})


async def show(request: Request) -> Response:
    card = (served := await _named(request)).card
    capabilities = ["completion", "tools"] if card.generates else ["embedding"] * card.embeds
    if card.generates and (model := served.loaded):  # which has read its template
        capabilities += ["thinking"] * await asyncio.to_thread(lambda: model.can_think)
    family = card.contents.model_type
    info = {
        "general.architecture": family,
        "general.parameter_count": card.contents.parameters,
        f"{family}.context_length": card.max_model_len,
    }
    return JsonReply(
        {
            "details": _details(served),
            "model_info": info,
            "capabilities": capabilities + ["vision"] * (card.takes_media and card.generates),
            "modified_at": timestamp(served.created),
        }
    )


async def pull(request: Request) -> Response:
    """A listed model is already here, and no other is fetched."""
    await _named(request)
    return JsonReply({"status": "success"})


async def version(_request: Request) -> Response:
    return JsonReply({"version": API_VERSION, "stoker_version": __version__})


async def _named(request: Request) -> ServedModel:
    body = await short_body(request, NameBody)
    body.model = body.model or body.name
    return find_model(service_of(request), body)


def _entry(served: ServedModel, name: str) -> Json:
    """The digest tells models apart. It is no hash of their files."""
    contents = served.card.contents
    facts = contents.model_type, contents.parameters, contents.format, contents.num_bytes
    digest = hashlib.sha256(ascii((name, facts)).encode()).hexdigest()
    names = {"name": name, "model": name}
    return names | {"size": contents.num_bytes, "digest": digest, "details": _details(served)}


def _details(served: ServedModel) -> Json:
    contents = served.card.contents
    return {
        "parent_model": "",
        "format": "gguf" if served.card.is_gguf else "safetensors",
        "family": contents.model_type,
        "families": [contents.model_type],
        "parameter_size": describe_count(contents.parameters),
        "quantization_level": contents.format,
    }


ROUTES = [
    Route("/api/tags", tags),
    Route("/api/ps", ps),
    Route("/api/show", show, methods=["POST"]),
    Route("/api/pull", pull, methods=["POST"]),
    Route("/api/version", version),
]
