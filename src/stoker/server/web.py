"""uvicorn, set up for token streams and for a prompt, quiet end."""

from __future__ import annotations

import asyncio
import socket
from types import FrameType

import uvicorn
import uvloop
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from stoker.llm.async_llm import AsyncLLM
from stoker.server.app import create_app
from stoker.server.listening import BACKLOG
from stoker.server.signals import exit_now
from stoker.settings.server import ServerArgs

_KEEP_ALIVE_SECONDS = 120  # longer than clients keep a connection, or one may close under a request
_FAREWELL_SECONDS = 1.0  # for clients to read their last bytes


class WebServer(uvicorn.Server):
    def __init__(self, llm: AsyncLLM, args: ServerArgs) -> None:
        self._llm = llm
        super().__init__(
            uvicorn.Config(
                create_app(llm, args),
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

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        uvloop.run(self.serve(sockets))

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A second signal does not wait for the engine's step."""
        if self.should_exit:
            exit_now(sig, frame)
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Requests end with an error from the engine, so no task needs to be cancelled."""
        await asyncio.to_thread(self._llm.shutdown)
        asyncio.get_running_loop().call_later(_FAREWELL_SECONDS, self._hang_up)
        await super().shutdown(sockets)

    def _hang_up(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()
