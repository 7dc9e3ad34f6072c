"""Routes that describe, probe or flush the server, under vLLM's names and SGLang's."""

from __future__ import annotations

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from stoker import __version__
from stoker.contracts.cache import PAGE_TOKENS
from stoker.errors import EngineError
from stoker.sampling_params import SamplingParams
from stoker.server.endpoint import service_of
from stoker.server.errors import HttpError
from stoker.server.http.replies import JsonReply
from stoker.server.metrics import CONTENT_TYPE
from stoker.server.service import Service


async def models(request: Request) -> Response:
    return JsonReply({"object": "list", "data": _cards(service_of(request))})


async def model(request: Request) -> Response:
    service, name = service_of(request), request.path_params["id"]
    for card in _cards(service):
        if card["id"] == name:
            return JsonReply(card)
    raise HttpError(404, f"The model {name!r:.200} does not exist; see /v1/models.", "model")


def _cards(service: Service) -> list[dict[str, object]]:
    card = {
        "object": "model",
        "created": service.created,
        "owned_by": "stoker",
        "root": service.llm.core.args.model,
        "parent": None,
        "max_model_len": service.context,
        "permission": [],
    }
    cards: list[dict[str, object]] = [{"id": name, **card} for name in service.model_names]
    for name, adapter in service.llm.core.adapters.named.items():
        parent = adapter.request.base_model_name or service.model_names[0]
        cards.append({"id": name, **card, "root": adapter.request.lora_path, "parent": parent})
    return cards


async def health(request: Request) -> Response:
    service = service_of(request)
    service.admission.check_open()
    service.check_health()
    if service.watchdog.complaint:
        raise HttpError(503, service.watchdog.complaint)
    return Response()


async def health_generate(request: Request) -> Response:
    """A busy engine needs no probe, which would only wait in its queue. Metrics do not see it."""
    await health(request)
    llm = service_of(request).llm
    if not (llm.core.stats.num_running or llm.core.dispatcher.control.is_stopped):
        params = SamplingParams(max_tokens=1, temperature=0)
        pools = llm.core.planned.task is not None
        probe = llm.encode([0], None, "health") if pools else llm.generate([0], params, "health")
        try:
            async for _ in probe:
                pass
        except EngineError as error:
            raise HttpError(503, str(error)) from None
    return await health(request)


async def model_info(request: Request) -> Response:
    return JsonReply(_model_info(service_of(request)))


async def server_info(request: Request) -> Response:
    """Settings are picked one by one, so that no key or password can slip in."""
    service = service_of(request)
    args, planned = service.llm.core.args, service.llm.core.planned
    settings = {
        "version": __version__,
        "status": "ready",
        "served_model_name": service.model_names[0],
        "dtype": args.dtype,
        "kv_cache_dtype": args.kv_cache_dtype,
        "quantization": args.quantization,
        "random_seed": args.seed,
        "context_length": service.context,
        "max_req_input_len": service.context - 1,
        "max_running_requests": planned.limits.max_sequences,
        "chunked_prefill_size": planned.limits.max_tokens,
        "max_total_num_tokens": planned.cache.num_pages * PAGE_TOKENS,
        "page_size": PAGE_TOKENS,
        "disable_radix_cache": not args.enable_prefix_caching,
    }
    return JsonReply(_model_info(service) | settings)


def _model_info(service: Service) -> dict[str, object]:
    args = service.llm.core.args
    return {
        "model_path": args.model,
        "tokenizer_path": args.tokenizer or args.model,
        "weight_version": service.llm.core.dispatcher.control.version,
        "is_generation": service.llm.core.planned.task is None,
        "preferred_sampling_params": args.override_generation_config or None,
    }


async def flush_cache(request: Request) -> Response:
    service = service_of(request)
    service.check_health()
    await service.llm.reset_prefix_cache()
    return PlainTextResponse("Cache flushed.\n")


async def version(_request: Request) -> Response:
    return JsonReply({"version": __version__})


async def metrics(request: Request) -> Response:
    return Response(service_of(request).metrics.render(), media_type=CONTENT_TYPE)


ROUTES = [
    Route("/v1/models", models),
    Route("/v1/models/{id:path}", model),
    Route("/health", health),
    Route("/version", version),
    Route("/metrics", metrics),
    Route("/health_generate", health_generate),
    Route("/model_info", model_info),
    Route("/get_model_info", model_info),
    Route("/server_info", server_info),
    Route("/get_server_info", server_info),
    Route("/flush_cache", flush_cache, methods=["GET", "POST"]),
]
