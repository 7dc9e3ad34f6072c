"""GET /openapi.json: the routes and their request bodies, as an OpenAPI document."""

from __future__ import annotations

import asyncio
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from stoker import __version__
from stoker.config.server import ServerArgs
from stoker.server.api import control, lora, page, status
from stoker.server.api.common import Json
from stoker.server.api.ollama.models import NameBody
from stoker.server.api.scale_out.generate import AbortBody
from stoker.server.endpoint import Endpoint, service_of
from stoker.server.errors import HttpError
from stoker.server.http.replies import JsonReply

# Of the routes that read their own body. The others name theirs to `post`.
_BODIES: dict[str, Any] = {
    **dict.fromkeys(("/api/show", "/api/pull"), NameBody),
    "/adapters": lora.SagemakerBody,
    **dict.fromkeys(("/v1/load_lora_adapter", "/load_lora_adapter"), lora.LoadBody),
    **dict.fromkeys(("/v1/unload_lora_adapter", "/unload_lora_adapter"), lora.UnloadBody),
    **dict.fromkeys(
        ("/release_memory_occupation", "/resume_memory_occupation"), control.Occupation
    ),
    **dict.fromkeys(("/inference/v1/abort_requests", "/abort_requests"), AbortBody),
    "/collective_rpc": control.Call,
    "/pause_generation": control.Pause,
    "/update_weights_from_disk": control.FromDisk,
    "/weight_checker": control.WeightCheck,
}


async def openapi(request: Request) -> Response:
    args, state = service_of(request).args, request.app.state
    if not isinstance(args, ServerArgs) or args.disable_fastapi_docs:
        raise HttpError(404, "/openapi.json is off, as --disable-fastapi-docs is set.")
    if not hasattr(state, "openapi"):
        state.openapi = await asyncio.to_thread(_document, request.app.routes, args)
    return JsonReply(state.openapi)


def _document(routes: Sequence[Route], args: ServerArgs) -> Json:
    routes = [each for each in routes if each.path not in page.PUBLIC_PATHS]
    bodies = {each.path: body for each in routes if (body := _body_of(each))}
    references, schemas = _components(bodies.values())
    by_path = dict(zip(bodies, references, strict=True))
    return {
        "openapi": "3.1.0",
        "info": {"title": "stoker", "version": __version__},
        "servers": [{"url": args.root_path or "/"}],
        "paths": {each.path_format: _path_item(each, by_path.get(each.path)) for each in routes},
        "security": [{"key": []}] if args.api_key else [],
        "components": {
            "schemas": schemas,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _components(bodies: Iterable[Any]) -> tuple[list[Json], Json]:
    """A reference for each body, and the schemas by name. Client generators go by their titles.

    msgspec tells classes of one name apart by their modules. Here their dialects do.
    """
    made = msgspec.json.schema_components(bodies, ref_template="#/components/schemas/{name}")
    text = re.sub(
        rf"{re.escape(__package__)}\.(\w+)[\w.]*\.",
        lambda module: module[1].title().replace("_", ""),
        msgspec.json.encode(made).decode(),
    )
    references, schemas = json.loads(text, object_hook=_for_generators)
    assert len(schemas) == len(made[1]), "Two classes of one dialect have one name."
    return references, {name: schema | {"title": name} for name, schema in schemas.items()}


def _for_generators(schema: Json) -> Json:
    """Some drop a route for an array with no `items`, or for a default that is a struct."""
    if schema.get("type") == "array":
        schema.setdefault("items", {})
    if schema.keys() & {"$ref", "anyOf"} and isinstance(schema.get("default"), dict):
        del schema["default"]
    return schema


def _body_of(route: Route) -> Any:
    if isinstance(route.endpoint, Endpoint):
        return getattr(route.endpoint.action, "schema", dict)  # or its fields pick among several
    return _BODIES.get(route.path)


def _path_item(route: Route, body: Json | None) -> Json:
    operation: Json = {
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in route.param_convertors
        ],
        "responses": {"default": {"description": "The reply, or an error."}},
    }
    if route.path in status.OPEN_PATHS:
        operation["security"] = []
    if body:
        content = {"application/json": {"schema": body}}
        operation["requestBody"] = {"required": True, "content": content}
    return {method.lower(): operation for method in sorted(route.methods or ()) if method != "HEAD"}


ROUTES = [Route("/openapi.json", openapi)]
