"""OpenTelemetry traces: a span for each prompt, with vLLM's name and attributes."""

from __future__ import annotations

import logging
import os
import threading
import time
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from stoker import __version__
from stoker.errors import StartError

if TYPE_CHECKING:
    from stoker.server.metrics import RequestMeter

_HTTP_PORT = 4318  # OTLP's; gRPC has 4317
_FLUSH_SECONDS = 3.0  # a collector that is down must not hold up the exit

_caller: ContextVar[Context | None] = ContextVar("caller", default=None)


class Tracing:
    """Exports traces. A span is made when its prompt has ended, and sent by another thread."""

    def __init__(self, endpoint: str) -> None:
        try:
            resource = Resource.create({"service.version": __version__})
            if str(resource.attributes["service.name"]).startswith("unknown_service"):
                resource = resource.merge(Resource({"service.name": "stoker"}))
            self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
            self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        except (ValueError, OSError) as error:
            raise StartError(f"Cannot send traces to --otlp-traces-endpoint: {error}.") from None
        self._tracer = self._provider.get_tracer("stoker", __version__)

    def around(self, app: ASGIApp) -> ASGIApp:
        """Wraps an app so that a request's spans join the trace of its `traceparent` header."""
        propagator = TraceContextTextMapPropagator()

        async def traced(scope: Scope, receive: Receive, send: Send) -> None:
            _caller.set(propagator.extract(Headers(scope=scope)))
            await app(scope, receive, send)

        return traced

    def record(self, meter: RequestMeter) -> None:
        seconds = time.monotonic() - meter.prepared.arrival_time
        now = time.time_ns()
        span = self._tracer.start_span(
            "llm_request",
            _caller.get(),
            SpanKind.SERVER,
            _attributes(meter, seconds),
            start_time=now - int(seconds * 1e9),
        )
        if "error" in meter.finish_reasons:
            span.set_status(StatusCode.ERROR)
        span.end(now)

    def close(self) -> None:
        flushing = threading.Thread(target=self._provider.shutdown, daemon=True)
        flushing.start()
        flushing.join(_FLUSH_SECONDS)
        if flushing.is_alive():
            logging.getLogger("stoker").warning("The collector did not take the last traces.")


def _attributes(meter: RequestMeter, seconds: float) -> dict[str, Any]:
    """A span's attributes: counts and times, and never the text of a prompt or a reply."""
    prepared, params, times = meter.prepared, meter.prepared.params, meter.times
    values = {
        "request.id": meter.request_id,
        "request.max_tokens": prepared.requests[0].max_tokens,
        "request.n": params.n,
        "request.temperature": params.temperature,
        "request.top_p": params.top_p,
        "response.model": meter.metrics.model_name,
        "response.finish_reasons": meter.finish_reasons,
        "usage.prompt_tokens": len(prepared.prompt_token_ids),
        "usage.completion_tokens": sum(meter.lengths),
        "latency.e2e": seconds,
    }
    for name, start, end in (
        ("time_in_queue", times.arrival_time, times.first_scheduled_time),
        ("time_to_first_token", times.arrival_time, times.first_token_time),
        ("time_in_model_prefill", times.first_scheduled_time, times.first_token_time),
        ("time_in_model_decode", times.first_token_time, times.last_token_time),
        ("time_in_model_inference", times.first_scheduled_time, times.last_token_time),
    ):
        if start is not None and end is not None:
            values[f"latency.{name}"] = end - start
    return {f"gen_ai.{name}": value for name, value in values.items()}


def _exporter(endpoint: str) -> SpanExporter:
    url = urlsplit(endpoint if "://" in endpoint else f"//{endpoint}")
    if url.scheme not in ("", "grpc", "http", "https") or not url.hostname:
        raise ValueError("it must be like grpc://HOST:4317 or http://HOST:4318/v1/traces")
    path = url.path.rstrip("/")
    looks_like_http = (url.port == _HTTP_PORT or path) and url.scheme != "grpc"
    protocol = _setting("PROTOCOL") or ("http/protobuf" if looks_like_http else "grpc")
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc

        wants_tls = _setting("CERTIFICATE") or _setting("INSECURE").lower() == "false"
        return grpc.OTLPSpanExporter(url.netloc, insecure=not (url.scheme == "https" or wants_tls))
    if protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as http

        scheme = "https" if url.scheme == "https" else "http"
        whole = url._replace(scheme=scheme, path=path or "/v1/traces")
        return http.OTLPSpanExporter(whole.geturl())
    raise ValueError(f"the environment asks for {protocol!r}, not for grpc or http/protobuf")


def _setting(name: str) -> str:
    general = os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or general
