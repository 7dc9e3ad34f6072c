"""All that the server's own flags can fail on, made before the model is read."""

from __future__ import annotations

import os
import socket
from typing import TYPE_CHECKING

from stoker.config.server import ServerArgs
from stoker.errors import Problems
from stoker.server.http.listening import is_loopback, listen, url

if TYPE_CHECKING:
    from ssl import SSLContext

    from stoker.server.tracing import Tracing


class Entrance:
    """The port, the certificate and the way to the trace collector. Raises `StartError`."""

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
            self.sockets = listen(args.host, args.port)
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
        return url(self.sockets[0], "https" if self.tls else "http")

    @property
    def access(self) -> str:
        """Whether a key is needed, for the start's summary."""
        if count := len(self.args.api_key):
            return "needs the API key" if count == 1 else f"needs one of {count} API keys"
        return "needs no API key" + ", even from other machines" * self._is_for_others

    @property
    def _is_for_others(self) -> bool:
        """With --allowed-hosts, a proxy leads other machines to a server on loopback."""
        return bool(self.args.allowed_hosts) or not is_loopback(self.args.host)

    def close(self) -> None:
        for each in self.sockets:
            each.close()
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
