"""uvicorn, set up for token streams and for a prompt, quiet end."""

from __future__ import annotations

import asyncio
import socket
from types import FrameType

import uvicorn
import uvloop
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from stoker.llm.async_llm import AsyncLLM
from stoker.server.app import create_app
from stoker.server.entrance import Entrance
from stoker.server.guards import guarded
from stoker.server.listening import BACKLOG
from stoker.server.service import Service
from stoker.server.signals import exit_now
from stoker.server.stats_log import log_stats

_KEEP_ALIVE_SECONDS = 120  # longer than clients keep a connection, or one may close under a request
_FAREWELL_SECONDS = 1.0  # for clients to read their last bytes


class WebServer(uvicorn.Server):
    def __init__(self, llm: AsyncLLM, entrance: Entrance) -> None:
        self._args = args = entrance.args
        self._service = Service(llm, args)
        app: ASGIApp = create_app(self._service)
        if entrance.tracing:
            self._service.metrics.on_end = entrance.tracing.record
            app = entrance.tracing.around(app)
        super().__init__(
            uvicorn.Config(
                guarded(app, args),
                interface="asgi3",
                http=HttpToolsProtocol,
                ws="none",
                lifespan="off",
                log_level=args.uvicorn_log_level,
                access_log=args.uvicorn_log_level in ("info", "debug", "trace"),
                proxy_headers=False,
                server_header=False,
                backlog=BACKLOG,
                timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            )
        )
        self.config.load()
        self.config.ssl = entrance.tls

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        uvloop.run(self.serve(sockets))

    async def main_loop(self) -> None:
        if self._args.disable_log_stats:
            return await super().main_loop()
        reporter = asyncio.create_task(log_stats(self._service, self._args.log_stats_interval))
        try:
            return await super().main_loop()
        finally:
            reporter.cancel()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A second signal does not wait for the engine's step."""
        if self.should_exit:
            exit_now(sig, frame)
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Requests end with an error from the engine, so no task needs to be cancelled."""
        await asyncio.to_thread(self._service.llm.shutdown)
        asyncio.get_running_loop().call_later(_FAREWELL_SECONDS, self._hang_up)
        await super().shutdown(sockets)

    def _hang_up(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()
