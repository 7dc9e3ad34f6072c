"""The server's port, certificate and trace exporter, all claimed before the model is read."""

from __future__ import annotations

import errno
import ipaddress
import os
import resource
import socket
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from stoker.config.server import ServerArgs
from stoker.errors import Problems, StartError

if TYPE_CHECKING:
    from ssl import SSLContext

    from stoker.server.tracing import Tracing


BACKLOG = 2048
_OPEN_FILES = (2**20, 10240)  # macOS may grant only the second

_NO_SUCH_ADDRESS = (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)


class Listener:
    """The server's open sockets, TLS context and tracing. Creating it may raise `StartError`."""

    def __init__(self, args: ServerArgs) -> None:
        self.args = args
        self.sockets: list[socket.socket] = []
        self.tls: SSLContext | None = None
        self.tracing: Tracing | None = None
        problems = Problems()
        # As a container's `VLLM_API_KEY=$KEY` is, where nothing has set KEY.
        if not args.api_key and "VLLM_API_KEY" in os.environ and self._is_for_others:
            problems.append(
                "VLLM_API_KEY is blank, which would let other machines in without a key: set it to "
                "a key, or unset it for an open server."
            )
        with problems.gathering():
            self.sockets = [listen_unix(args.uds)] if args.uds else listen(args.host, args.port)
        with problems.gathering():
            if any(value for name, value in vars(args).items() if name.startswith("ssl_")):
                from stoker.server.http.tls import tls_context

                self.tls = tls_context(args)
        with problems.gathering():
            if args.otlp_traces_endpoint:
                self.tracing = _start_tracing(args.otlp_traces_endpoint, problems)
        if problems:
            self.close()
        problems.raise_if_any()

    @property
    def url(self) -> str:
        if self.args.uds:
            return f"unix:{self.args.uds}"
        return _url(self.sockets[0], "https" if self.tls else "http")

    @property
    def access(self) -> str:
        """Whether a key is needed, for the start's summary."""
        if count := len(self.args.api_key):
            return "needs the API key" if count == 1 else f"needs one of {count} API keys"
        return "needs no API key" + ", even from other machines" * self._is_for_others

    @property
    def _is_for_others(self) -> bool:
        """Whether other machines can reach it. --allowed-hosts implies a proxy that can."""
        args = self.args
        return bool(args.allowed_hosts) or not (args.uds or is_loopback(args.host))

    def close(self) -> None:
        for each in self.sockets:
            each.close()
        if self.sockets and self.args.uds:
            _remove_if_dead(self.args.uds)  # the next server may have taken the path by now
        if self.tracing:
            self.tracing.close()


def _start_tracing(endpoint: str, problems: Problems) -> Tracing | None:
    try:
        from stoker.server.tracing import Tracing

        return Tracing(endpoint)
    except ImportError as error:
        problems.append(
            f"--otlp-traces-endpoint needs OpenTelemetry ({error}); install stoker's otel extra."
        )
        return None


def listen(host: str, port: int) -> list[socket.socket]:
    """Listen on every address of `host` that this machine has, on one port.

    Binding alone would not keep a second server off the port while the model loads. Clients that
    come early wait in the backlog.
    """
    sockets: list[socket.socket] = []
    for family, address in _resolve(host):
        try:
            sockets.append(
                socket.create_server(
                    (address[0], port, *address[2:]),
                    family=family,
                    backlog=BACKLOG,
                    dualstack_ipv6=address[0] == "::" and socket.has_dualstack_ipv6(),
                )
            )
        except OSError as error:
            if error.errno in _NO_SUCH_ADDRESS:  # as ::1 is for "localhost" where IPv6 is off
                continue
            for opened in sockets:
                opened.close()
            raise StartError(_explain(error, host, port)) from None
        port = sockets[0].getsockname()[1]
    if not sockets:
        raise StartError(
            f"--host {host!r} is not an address of this machine; use 127.0.0.1, or 0.0.0.0 for "
            "every interface."
        )
    return sockets


def listen_unix(path: str) -> socket.socket:
    """Listen on a Unix socket. It replaces one that a server has left behind, and no other file."""
    try:
        _remove_if_dead(path)
        return socket.create_server(path, family=socket.AF_UNIX, backlog=BACKLOG)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else error
        raise StartError(f"Cannot listen on {path!r} ({reason}); check --uds.") from None


def _remove_if_dead(path: str) -> None:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)  # or a server whose backlog is full would hold it up
        if Path(path).is_socket() and probe.connect_ex(path) == errno.ECONNREFUSED:
            Path(path).unlink(missing_ok=True)


def allow_many_connections() -> int:
    """Raise the limit on open files, often 1,024, and return it: connections beyond it are lost."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in _OPEN_FILES:
        granted = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        with suppress(ValueError, OSError):
            if 0 <= soft < granted:
                resource.setrlimit(resource.RLIMIT_NOFILE, (granted, hard))
            break
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return _OPEN_FILES[0] if soft == resource.RLIM_INFINITY else soft


def _url(bound: socket.socket, scheme: str = "http") -> str:
    host, port = bound.getsockname()[:2]
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def is_loopback(host: str) -> bool:
    return all(ipaddress.ip_address(str(each[0])).is_loopback for _, each in _resolve(host))


def _resolve(host: str) -> list[tuple[socket.AddressFamily, tuple[object, ...]]]:
    name = host.removeprefix("[").removesuffix("]")
    try:
        found = socket.getaddrinfo(name, 0, type=socket.SOCK_STREAM)
    except (OSError, ValueError):  # a malformed name is a UnicodeError
        return []
    return sorted({(family, address) for family, *_, address in found})  # IPv4 first


def _explain(error: OSError, host: str, port: int) -> str:
    if error.errno == errno.EADDRINUSE:
        return f"Port {port} on {host} is already in use; choose another with --port."
    if error.errno == errno.EACCES:
        return f"This user may not listen on port {port}; choose one from 1024 up with --port."
    reason = os.strerror(error.errno) if error.errno else error
    return f"Cannot listen on port {port} of {host} ({reason}); check --host and --port."
