"""Routes that describe, probe or flush the server, under vLLM's names and SGLang's."""

from __future__ import annotations

from collections.abc import Iterator

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from stoker import __version__
from stoker.contracts.cache import PAGE_TOKENS
from stoker.errors import EngineError
from stoker.llm.model import Model
from stoker.llm.request import GenerationRequest
from stoker.pooling_params import PoolingParams
from stoker.sampling_params import SamplingParams
from stoker.server.endpoint import model_in_query, service_of
from stoker.server.errors import HttpError
from stoker.server.http.replies import JsonReply
from stoker.server.registry import CONTENT_TYPE, Registry
from stoker.server.served import ServedModel
from stoker.server.service import Service

OPEN_PATHS = frozenset({"/health", "/ping", "/metrics"})  # which need no key


async def models(request: Request) -> Response:
    return JsonReply({"object": "list", "data": list(_model_cards(service_of(request)))})


async def model(request: Request) -> Response:
    name = request.path_params["id"]
    for card in _model_cards(service_of(request)):
        if card["id"] == name:
            return JsonReply(card)
    raise HttpError(404, f"The model {name!r:.200} does not exist; see /v1/models.", "model")


def _model_cards(service: Service) -> Iterator[dict[str, object]]:
    for served in service.models:
        status: dict[str, object] = {"value": served.state}
        if service.residency and (failure := service.residency.residents[served].failure):
            status["error"] = failure
        card = {
            "object": "model",
            "created": served.created,
            "owned_by": "stoker",
            "root": served.card.args.model,
            "parent": None,
            "max_model_len": served.card.max_model_len,
            "permission": [],
            "status": status,
            "runner": "generate" if served.card.generates else "pooling",
            "input_modalities": ["text", "image"] if served.card.takes_media else ["text"],
        }
        yield from ({"id": name, **card} for name in served.names)
        for name, path, base in served.adapters:
            yield {"id": name, **card, "root": path, "parent": base or served.names[0]}


async def health(request: Request) -> Response:
    """Of a listing, a model that has failed is loaded again, so it fails no probe."""
    service = service_of(request)
    service.admission.check_open()
    if service.residency is None:
        service.served.check_health()
    for served in service.models:
        if served.watchdog.complaint:
            raise HttpError(503, served.watchdog.complaint)
    return Response()


async def health_generate(request: Request) -> Response:
    """Health, proved by a probe that no metric counts. A busy engine needs none."""
    await health(request)
    for probed in [each.model for each in service_of(request).loaded]:
        if not (probed.stats.num_running or probed.control.is_stopped):
            try:
                await _probe(probed)
            except EngineError as error:
                if any(probed is each.model for each in service_of(request).loaded):
                    raise HttpError(503, str(error)) from None
    return await health(request)


async def _probe(model: Model) -> None:
    """Run a prompt of one token."""
    if model.info.generates:
        request = GenerationRequest([0], SamplingParams(max_tokens=1, temperature=0))
        async for _ in model.stream(model.prepare(request), "health"):
            pass
    else:
        batch = model.pooler.pool(None, [[0]], [PoolingParams()])
        if not (states := await model.pool(batch, "health"))[0].is_aborted:
            batch.outputs(states)


async def model_info(request: Request) -> Response:
    async with model_in_query(request) as served:
        return JsonReply(_model_info(served))


async def server_info(request: Request) -> Response:
    async with model_in_query(request) as served:
        return JsonReply(_model_info(served) | _settings(served))


def _settings(served: ServedModel) -> dict[str, object]:
    """They are picked one by one, so that no key or password can slip in."""
    info = served.model.info
    args = info.args
    return {
        "version": __version__,
        "status": "ready",
        "served_model_name": served.names[0],
        "dtype": args.dtype,
        "kv_cache_dtype": args.kv_cache_dtype,
        "quantization": args.quantization,
        "random_seed": args.seed,
        "context_length": info.max_model_len,
        "max_req_input_len": info.max_model_len - 1,
        "max_running_requests": info.max_num_seqs,
        "chunked_prefill_size": info.max_num_batched_tokens,
        "max_total_num_tokens": info.num_pages * PAGE_TOKENS,
        "max_mamba_cache_size": info.num_slots or None,
        "page_size": PAGE_TOKENS,
        "disable_radix_cache": not args.enable_prefix_caching,
    }


def _model_info(served: ServedModel) -> dict[str, object]:
    args = served.model.info.args
    return {
        "model_path": args.model,
        "tokenizer_path": args.tokenizer or args.model,
        "weight_version": served.model.control.version,
        "is_generation": served.model.info.generates,
        "preferred_sampling_params": args.override_generation_config or None,
    }


async def flush_cache(request: Request) -> Response:
    for served in service_of(request).loaded:
        served.check_health()
        served.model.reset_prefix_cache()
    return PlainTextResponse("Cache flushed.\n")


async def load(request: Request) -> Response:
    return JsonReply({"server_load": len(service_of(request).admission)})


async def version(_request: Request) -> Response:
    return JsonReply({"version": __version__})


async def metrics(request: Request) -> Response:
    service = service_of(request)
    owners = [each.metrics for each in service.models]
    registry = Registry(owners, service.admission, service.traffic)
    return Response(registry.render(), media_type=CONTENT_TYPE)


ROUTES = [
    Route("/v1/models", models),
    Route("/v1/models/{id:path}", model),
    Route("/health", health),
    Route("/ping", health, methods=["GET", "POST"]),
    Route("/load", load),
    Route("/version", version),
    Route("/metrics", metrics),
    Route("/health_generate", health_generate),
    Route("/model_info", model_info),
    Route("/get_model_info", model_info),
    Route("/server_info", server_info),
    Route("/get_server_info", server_info),
    Route("/flush_cache", flush_cache, methods=["GET", "POST"]),
]
