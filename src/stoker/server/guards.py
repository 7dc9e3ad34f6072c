"""Who may use the server. Each layer looks at a request's head, and is then out of the way."""

from __future__ import annotations

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import RedirectResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from stoker.config.server import ServerArgs
from stoker.server.api import status
from stoker.server.api.page import PUBLIC_PATHS
from stoker.server.app import ROUTES, error_reply
from stoker.server.errors import HttpError, quoted
from stoker.server.http.listener import is_loopback

_OPEN_PATHS = PUBLIC_PATHS | status.OPEN_PATHS
_ALSO_UNDER_A_PREFIX = ("/api/generate", "/api/version")  # of /api, whose meaning then wins
# No stranger's name server can answer for these.
_LOCAL_NAMES = ("localhost", "*.localhost", "host.docker.internal")


def guarded(app: ASGIApp, args: ServerArgs) -> ASGIApp:
    """`app` inside the layers that the flags ask for. A request meets the last one first."""
    if args.api_key:
        app = _KeyGuard(app, args.api_key)
    if args.allowed_origins:  # outside the key's guard, as a browser's preflight carries no key
        app = CORSMiddleware(
            app,
            allow_origins=args.allowed_origins,
            allow_methods=[method.upper() for method in args.allowed_methods] or ["*"],
            allow_headers=args.allowed_headers or ["*"],
            allow_credentials=args.allow_credentials,
        )
    if args.allowed_hosts or (not args.api_key and is_loopback(args.host)):
        app = _BrowserGuard(app, args)
    routes = [each for each in ROUTES if each.path not in _ALSO_UNDER_A_PREFIX]
    return _RootPath(app, args.root_path, routes) if args.root_path else app


class _KeyGuard:
    """Lets in the holders of a key, each a tenant. The scope's `user` is a hash of the key."""

    def __init__(self, app: ASGIApp, keys: Collection[str]) -> None:
        self._app = app
        self._digests = [_digest(key.encode()) for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._app
        if scope["path"] not in _OPEN_PATHS:
            try:
                scope = {**scope, "user": self._tenant(scope)}
            except HttpError as refusal:
                answer = error_reply(scope["path"], refusal, {"www-authenticate": "Bearer"})
        await answer(scope, receive, send)

    def _tenant(self, scope: Scope) -> int:
        headers = dict(scope["headers"])
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        offered = [token if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"")]
        digests = [_digest(key.strip()) for key in offered if key]
        if not digests:
            ways = "'Authorization: Bearer KEY' or 'x-api-key: KEY'"
            raise HttpError(401, f"This server needs a key, as {ways}.")
        tenants = [
            int.from_bytes(own[:16], "big")  # a cache on disk may outlast the keys' order
            for digest in digests
            for own in self._digests
            if hmac.compare_digest(digest, own)
        ]
        if not tenants:
            raise HttpError(401, "The API key is not one of this server's.")
        return tenants[0]


def _digest(key: bytes) -> bytes:
    """A key's hash. Hashes have one length, so the time to compare them does not tell a key's."""
    return hashlib.sha256(key).digest()


class _BrowserGuard:
    """Keeps foreign web pages from using the server through their visitor's browser.

    Such a page either calls across origins, which `Origin` or `Sec-Fetch-Site` shows, or has its
    own name resolve to this machine, which `Host` shows.
    """

    def __init__(self, app: ASGIApp, args: ServerArgs) -> None:
        self._app = app
        self._hosts = [*_LOCAL_NAMES, args.host.lower(), *args.allowed_hosts]
        self._proxies = [name for name in args.allowed_hosts if "*" not in name]
        self._origins = args.allowed_origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._app
        if problem := self._problem(scope):
            answer = error_reply(scope["path"], HttpError(403, problem))
        await answer(scope, receive, send)

    def _problem(self, scope: Scope) -> str | None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", "localhost").lower(), headers.get("origin")
        if not self._knows(name := _without_port(host)):
            return f"{quoted(name)} is not a name of this server; add it to --allowed-hosts."
        site = headers.get("sec-fetch-site", "none")
        if origin is None:  # browsers leave it out for a link or an image
            if site in ("none", "same-origin") or scope["path"] in _OPEN_PATHS:
                return None
            return "A page of another site may not link to this route."
        if self._trusts(origin.lower(), host):
            return None
        return (
            f"Pages of {quoted(origin)} may not use this server; add that to --allowed-origins, "
            "or a proxy's name to --allowed-hosts."
        )

    def _knows(self, name: str) -> bool:
        return _is_address(name) or any(fnmatchcase(name, each) for each in self._hosts)

    def _trusts(self, origin: str, host: str) -> bool:
        site = origin.partition("://")[2]
        is_own = site == host or _without_port(site) in self._proxies  # which may rewrite Host
        return is_own or origin in self._origins or "*" in self._origins


def _without_port(host: str) -> str:
    return re.sub(r":\d*$", "", host).removesuffix(".")


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name.removeprefix("[").removesuffix("]"))
    except ValueError:
        return False
    return True


class _RootPath:
    """Takes off the prefix if the proxy has not, so that guards and routes see the same path."""

    def __init__(self, app: ASGIApp, prefix: str, routes: Sequence[Route]) -> None:
        self._app = app
        self._prefix = prefix
        # With a prefix such as /v1, a path may begin with it although it has been taken off.
        self._lookalikes = [each.path_regex for each in routes if each.path.startswith(prefix)]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer, path = self._app, scope["path"]
        if not any(route.match(path) for route in self._lookalikes):
            if path == self._prefix:  # the chat page's links are relative
                answer = RedirectResponse(f"{path}/")
            elif path.startswith(f"{self._prefix}/"):
                scope = {**scope, "path": path.removeprefix(self._prefix)}
        await answer(scope, receive, send)
