"""Routes for trainers, under vLLM's names and SGLang's. They change the server, so need a flag."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any, Literal

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from stoker.contracts.runner import Tag
from stoker.errors import RequestError
from stoker.llm.async_controls import AsyncControls
from stoker.llm.control.state import TAGS
from stoker.llm.thread_pools import on_own_thread
from stoker.server.endpoint import service_of, short_body
from stoker.server.errors import HttpError
from stoker.server.http.body import Body, parse_body, read_body
from stoker.server.http.decoding import in_utf8
from stoker.server.http.replies import JsonReply

Action = Callable[[AsyncControls, Request], Awaitable[object]]

_SWITCHES = {"true": True, "1": True, "false": False, "0": False}
_SGLANG_MODES: dict[str, Literal["abort", "keep"]] = {
    "abort": "abort",
    "retract": "keep",
    "in_place": "keep",
}
_OTHER_TRANSFERS = (
    *("init_weight_transfer_engine", "start_weight_update", "finish_weight_update"),
    *("init_weights_update_group", "update_weights_from_distributed", "update_weights_from_tensor"),
)


class FromDisk(Body, kw_only=True):
    """The body of /update_weights_from_disk."""

    model_path: str
    weight_version: str | int | None = None
    abort_all_requests: bool = False
    keep_pause: bool = False
    load_format: Literal["auto", "safetensors"] = "auto"


class Call(Body, kw_only=True):
    """The body of /collective_rpc."""

    method: str
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] | None = None
    timeout: float | None = None


class Occupation(Body, kw_only=True):
    """The body of SGLang's routes that release and resume memory."""

    tags: list[Literal["weights", "kv_cache", "cuda_graph"]] | None = None

    @property
    def own_tags(self) -> list[Tag]:
        return [tag for tag in TAGS if not self.tags or tag in self.tags]


class Pause(Body, kw_only=True):
    """The body of /pause_generation."""

    mode: Literal["abort", "retract", "in_place"] = "abort"


class WeightCheck(Body, kw_only=True):
    """The body of /weight_checker."""

    action: Literal["checksum", "reset", "compare"]
    baseline: dict[str, str] | None = None


async def sleep(controls: AsyncControls, request: Request) -> object:
    level = _query(request, "level", "1")
    level = {"0": 0, "1": 1, "2": 2}.get(level, level)
    await controls.sleep(level, _query(request, "mode", "abort"))
    return {"status": "sleeping", "level": level}


async def wake_up(controls: AsyncControls, request: Request) -> object:
    tags = request.query_params.getlist("tags") or None
    await controls.wake_up(tags)
    return {"status": "sleeping" if await controls.is_sleeping() else "awake", "tags": tags}


async def is_sleeping(controls: AsyncControls, _request: Request) -> object:
    return {"is_sleeping": await controls.is_sleeping()}


async def pause(controls: AsyncControls, request: Request) -> object:
    waits = _switch(request, "wait_for_inflight_requests", default=False)
    mode = _query(request, "mode", "wait" if waits else "abort")
    await controls.pause_generation(
        mode=mode, clear_cache=_switch(request, "clear_cache", default=True)
    )
    return {"status": "paused"}


async def resume(controls: AsyncControls, _request: Request) -> object:
    await controls.resume_generation()
    return {"status": "resumed"}


async def is_paused(controls: AsyncControls, _request: Request) -> object:
    return {"is_paused": await controls.is_paused()}


async def reset_prefix_cache(controls: AsyncControls, _request: Request) -> object:
    return {"success": await controls.reset_prefix_cache()}


async def reset_encoder_cache(controls: AsyncControls, _request: Request) -> object:
    await controls.reset_encoder_cache()
    return {"success": True}


async def reset_mm_cache(controls: AsyncControls, _request: Request) -> object:
    await controls.reset_mm_cache()
    return {"success": True}


async def weight_version(controls: AsyncControls, _request: Request) -> object:
    return {"weight_version": await controls.get_weight_version()}


async def update_weights(controls: AsyncControls, request: Request) -> object:
    from stoker.server.http.uploads import uploaded_tensors

    if request.headers.get("content-type", "").startswith("application/json"):
        await other_transfer(controls, request)
    tensors: Any = await uploaded_tensors(request, service_of(request).client_timeout)
    version, mode = request.query_params.get("weight_version"), _query(request, "mode", "wait")
    return _updated(await controls.update_weights(tensors, version=version, mode=mode))


async def update_weights_from_disk(controls: AsyncControls, request: Request) -> object:
    body = await short_body(request, FromDisk)
    mode: Literal["abort", "wait"] = "abort" if body.abort_all_requests else "wait"
    if body.keep_pause:
        await controls.pause_generation(mode=mode)
    version = await controls.update_weights(body.model_path, version=body.weight_version, mode=mode)
    return _updated(version)


async def collective_rpc(controls: AsyncControls, request: Request) -> object:
    body = await short_body(request, Call)
    results = await controls.collective_rpc(body.method, body.timeout, body.args, body.kwargs)
    return {"results": results}


async def check_weights(_controls: AsyncControls, request: Request) -> object:
    service = service_of(request)
    with service.admission.slot() as slot:  # a baseline is no short body
        data = await read_body(request, service.client_timeout, slot)
        body = await on_own_thread(parse_body, in_utf8(data), WeightCheck, slot)
    control, baseline = service.served.model.control, body.baseline
    if body.action == "reset":
        await on_own_thread(control.zero_weights)
        return {"status": "reset"}
    if body.action == "checksum":
        return {"checksums": await on_own_thread(control.checksums)}
    if baseline is None:
        raise RequestError("baseline is required, as the action is compare.", "baseline")
    found = await on_own_thread(control.checksums)
    mismatches = sorted({key for key, _ in found.items() ^ baseline.items()})
    return {"match": not mismatches, "mismatches": mismatches}


async def release_memory(_controls: AsyncControls, request: Request) -> None:
    if tags := (await short_body(request, Occupation)).own_tags:
        control = service_of(request).served.model.control
        await on_own_thread(control.sleep, 2, "wait", tags)


async def resume_memory(controls: AsyncControls, request: Request) -> None:
    if tags := (await short_body(request, Occupation)).own_tags:
        await controls.wake_up(tags)


async def pause_generation(controls: AsyncControls, request: Request) -> object:
    mode = (await short_body(request, Pause)).mode
    await controls.pause_generation(mode=_SGLANG_MODES[mode], clear_cache=mode == "retract")
    return {"status": "ok", "message": "Generation is paused."}


async def continue_generation(controls: AsyncControls, _request: Request) -> object:
    await controls.resume_generation()
    return {"status": "ok", "message": "Generation goes on."}


async def other_transfer(_controls: AsyncControls, _request: Request) -> None:
    raise RequestError(
        "stoker takes no weights by NCCL, by CUDA IPC or in pickles: name a folder to "
        "/update_weights_from_disk, or send a safetensors file to /update_weights."
    )


def _updated(version: str) -> object:
    return {"success": True, "message": "The weights are updated.", "weight_version": version}


def _query(request: Request, name: str, default: str) -> Any:
    """A query parameter, which `Control` checks."""
    return request.query_params.get(name, default)


def _switch(request: Request, name: str, *, default: bool) -> bool:
    if (value := _SWITCHES.get(_query(request, name, str(default)).lower())) is None:
        raise RequestError(f"{name} must be true or false.", name)
    return value


def _route(name: str, action: Action, *methods: str) -> Route:
    async def endpoint(request: Request) -> Response:
        service = service_of(request)
        if not service.args.enable_control_routes:
            raise HttpError(404, f"/{name} is off: start the server with --enable-control-routes.")
        service.served.check_health()
        return JsonReply(await action(AsyncControls(service.served.model), request))

    return Route(f"/{name}", endpoint, methods=list(methods or ["POST"]))


ROUTES = [
    _route("sleep", sleep),
    _route("wake_up", wake_up),
    _route("is_sleeping", is_sleeping, "GET"),
    _route("pause", pause),
    _route("resume", resume),
    _route("is_paused", is_paused, "GET"),
    _route("reset_prefix_cache", reset_prefix_cache),
    _route("reset_encoder_cache", reset_encoder_cache),
    _route("reset_mm_cache", reset_mm_cache),
    _route("update_weights", update_weights, "POST", "PUT"),
    _route("update_weights_from_disk", update_weights_from_disk),
    _route("collective_rpc", collective_rpc),
    _route("weight_checker", check_weights),
    _route("get_weight_version", weight_version, "GET"),
    _route("weight_version", weight_version, "GET"),
    _route("release_memory_occupation", release_memory),
    _route("resume_memory_occupation", resume_memory),
    _route("pause_generation", pause_generation),
    _route("continue_generation", continue_generation),
    *(_route(name, other_transfer) for name in _OTHER_TRANSFERS),
]
