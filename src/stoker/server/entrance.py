"""All that the server's own flags can fail on, made before the model is read."""

from __future__ import annotations

import socket
from typing import TYPE_CHECKING

from stoker.errors import Problems
from stoker.server.listening import listen, url
from stoker.settings.server import ServerArgs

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
        with problems.gathering():
            self.sockets = listen(args.host, args.port)
        with problems.gathering():
            if any(value for name, value in vars(args).items() if name.startswith("ssl_")):
                from stoker.server.tls import tls_context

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
