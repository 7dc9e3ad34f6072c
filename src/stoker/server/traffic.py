"""The metrics of HTTP itself, under the names that vLLM has from FastAPI's instrumentator."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Iterable, Iterator, Sequence

from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stoker.server.metrics import Family, Histogram

# They come by the clock, and would drown the requests in every rate and quantile.
_PROBES = ("/metrics", "/health", "/health_generate", "/ping", "/load", "/version", "/server_info")
_METHODS = ("GET", "HEAD", "POST", "PUT", "DELETE", "OPTIONS")
_FEW_SECONDS = (0.1, 0.5, 1.0)


class Traffic:
    """Counts requests on the event loop. No label holds a client's own words, so they are few."""

    def __init__(self) -> None:
        self._requests: Counter[tuple[str, str, str]] = Counter()
        self._seconds = Histogram("http_request_duration_highr_seconds", "Head to last byte.")
        self._route_seconds: defaultdict[tuple[str, str], Histogram] = defaultdict(
            lambda: Histogram("http_request_duration_seconds", "The same, by route.", _FEW_SECONDS)
        )
        # A count and a sum, by route and by the message that they describe.
        self._sizes: defaultdict[tuple[str, str], list[int]] = defaultdict(lambda: [0, 0])

    def around(self, app: ASGIApp, routes: Sequence[Route], root_path: str) -> ASGIApp:
        plain = {each.path for each in routes if not each.param_convertors}
        patterns = [each for each in routes if each.param_convertors]

        def route_of(path: str) -> str | None:
            if path in plain:
                return path
            return next(
                (each.path_format for each in patterns if each.path_regex.match(path)), None
            )

        async def counted(scope: Scope, receive: Receive, send: Send) -> None:
            path = scope["path"]
            route = route_of(path) or route_of(path.removeprefix(root_path)) or "none"
            if route in _PROBES:
                return await app(scope, receive, send)
            began, head, has_ended = time.monotonic(), {"status": 499, "headers": ()}, False

            def sending(message: Message) -> Awaitable[None]:
                nonlocal has_ended
                if "status" in message:
                    head.update(message)
                elif not message.get("more_body"):  # a background response runs on from here
                    has_ended = True
                    self._count(route, scope, head, time.monotonic() - began)
                return send(message)

            try:
                await app(scope, receive, sending)
            finally:
                if not has_ended:  # the client has left
                    self._count(route, scope, head, time.monotonic() - began)

        return counted

    def families(self) -> Iterator[Family]:
        requests = [
            ("_total", {"handler": route, "method": method, "status": status}, float(count))
            for (route, method, status), count in self._requests.items()
        ]
        yield "counter", "http_requests", "Requests that have ended.", requests
        yield self._seconds.family()
        for (route, method), histogram in self._route_seconds.items():
            yield histogram.family(handler=route, method=method)
        for (route, kind), (count, total) in self._sizes.items():
            sizes = [
                ("_count", {"handler": route}, float(count)),
                ("_sum", {"handler": route}, total),
            ]
            yield "summary", f"http_{kind}_size_bytes", f"A {kind}'s Content-Length.", sizes

    def _count(self, route: str, scope: Scope, head: Message, seconds: float) -> None:
        method = scope["method"] if scope["method"] in _METHODS else "other"
        self._requests[route, method, f"{head['status'] // 100}xx"] += 1
        self._seconds.observe(seconds)
        self._route_seconds[route, method].observe(seconds)
        for kind, message in (("request", scope), ("response", head)):
            sizes = self._sizes[route, kind]
            sizes[0] += 1
            sizes[1] += _content_length(message["headers"])


def _content_length(headers: Iterable[tuple[bytes, bytes]]) -> int:
    return next((int(value) for name, value in headers if name == b"content-length"), 0)
