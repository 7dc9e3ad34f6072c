"""Loading and unloading LoRA adapters while serving, as vLLM, SGLang and SageMaker do."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated, ClassVar

import msgspec
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from stoker.errors import RequestError
from stoker.lora.request import LoRARequest
from stoker.server.endpoint import service_of, short_body
from stoker.server.errors import HttpError, quoted
from stoker.server.http.body import AnyBody, Body
from stoker.server.http.replies import JsonReply
from stoker.server.served import ServedModel

Name = Annotated[str, msgspec.Meta(min_length=1, max_length=1024)]


class UnloadBody(Body, kw_only=True):
    """The body of /unload_lora_adapter."""

    lora_name: Name


class LoadBody(UnloadBody, kw_only=True):
    """The body of /load_lora_adapter."""

    lora_path: Name
    load_inplace: bool = False


class SagemakerBody(Body, kw_only=True):
    """The body of /adapters."""

    harmless: ClassVar[frozenset[str]] = frozenset(("preload", "pin"))

    name: Name
    src: Name


async def load(served: ServedModel, body: LoadBody) -> str:
    name, adapters = body.lora_name, served.model.adapters
    if name in served.names:
        raise RequestError(f"{name!r} is the model's own name; choose another.", "lora_name")
    if name in adapters.named and not body.load_inplace:
        raise RequestError(
            f"The adapter {name!r} has already been loaded; set load_inplace to replace it.",
            "lora_name",
        )
    if os.path.isabs(body.lora_path) and not os.path.lexists(body.lora_path):  # noqa: PTH117
        raise HttpError(404, f"There is no folder {quoted(body.lora_path)}.", "lora_path")
    request = LoRARequest(name, max(adapters.ids, default=0) + 1, body.lora_path)
    await asyncio.to_thread(adapters.add, request)
    return f"Success: the adapter {name!r} was loaded successfully."


async def unload(served: ServedModel, body: UnloadBody) -> str:
    name, adapters = body.lora_name, served.model.adapters
    if name not in adapters.named:
        raise HttpError(404, f"The adapter {name!r} is not loaded.", "lora_name")
    adapters.remove(adapters.named[name].request.lora_int_id)
    return f"Success: the adapter {name!r} was unloaded successfully."


async def _sagemakers_load(request: Request) -> LoadBody:
    body = await short_body(request, SagemakerBody)
    return LoadBody(lora_name=body.name, lora_path=body.src)


async def _sagemakers_unload(request: Request) -> UnloadBody:
    return UnloadBody(lora_name=request.path_params["name"])


def _route(
    path: str,
    read: Callable[[Request], Awaitable[AnyBody]],
    change: Callable[[ServedModel, AnyBody], Awaitable[str]],
    method: str = "POST",
) -> Route:
    async def answer(request: Request) -> Response:
        if not service_of(request).args.allow_runtime_lora_updating:
            raise HttpError(404, f"The route {path} needs --allow-runtime-lora-updating.")
        served, body = service_of(request).served, await read(request)
        async with served.changing_adapters:
            message = await change(served, body)
        if path.startswith("/v1/"):
            return PlainTextResponse(message)
        named = served.model.adapters.named
        loaded = {name: each.request.lora_path for name, each in named.items()}
        return JsonReply({"success": True, "error_message": "", "loaded_adapters": loaded})

    return Route(path, answer, methods=[method])


ROUTES = [
    _route("/v1/load_lora_adapter", partial(short_body, schema=LoadBody), load),
    _route("/v1/unload_lora_adapter", partial(short_body, schema=UnloadBody), unload),
    _route("/load_lora_adapter", partial(short_body, schema=LoadBody), load),
    _route("/unload_lora_adapter", partial(short_body, schema=UnloadBody), unload),
    _route("/adapters", _sagemakers_load, load),
    _route("/adapters/{name}", _sagemakers_unload, unload, "DELETE"),
]
