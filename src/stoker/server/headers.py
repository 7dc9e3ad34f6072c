"""Headers that replies get for proxies: the request's id, and the server's load."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Awaitable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stoker.server.http.body import DRAWN_ID, MAX_LABEL_LENGTH
from stoker.server.service import Service

_REPEATABLE_ID = re.compile(b"[ -~]{1,%d}" % MAX_LABEL_LENGTH)


def with_request_ids(app: ASGIApp) -> ASGIApp:
    """Replies repeat their request's `X-Request-Id`, or have a random one."""

    def answer(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        name = _header(scope, b"x-request-id")
        if not _REPEATABLE_ID.fullmatch(name):
            name = os.urandom(16).hex().encode()
            scope["headers"] = [(DRAWN_ID.encode(), name), *scope["headers"]]

        def sending(message: Message) -> Awaitable[None]:
            if "status" in message:
                message["headers"] = [*message["headers"], (b"x-request-id", name)]
            return send(message)

        return app(scope, receive, sending)

    return answer


def with_load_reports(app: ASGIApp, service: Service) -> ASGIApp:
    """A request that asks for it gets an ORCA report, by which Envoy and its like balance load."""

    def answer(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        form = _header(scope, b"endpoint-load-metrics-format").upper()

        def sending(message: Message) -> Awaitable[None]:
            if "status" in message:
                report = b"endpoint-load-metrics", _load_report(service, form).encode()
                message["headers"] = [*message["headers"], report]
            return send(message)

        return app(scope, receive, sending if form in (b"TEXT", b"JSON") else send)

    return answer


def _load_report(service: Service, form: bytes) -> str:
    stats = [each.metrics.stats for each in service.models]
    load = {
        "kv_cache_usage_perc": max(each.kv_cache_usage for each in stats),
        "num_requests_waiting": float(sum(each.num_waiting for each in stats)),
    }
    if form == b"JSON":
        return f"JSON {json.dumps({'named_metrics': load})}"
    return "TEXT " + ", ".join(f"named_metrics.{name}={value}" for name, value in load.items())


def _header(scope: Scope, name: bytes) -> bytes:
    return next((value for key, value in scope["headers"] if key == name), b"")
